"""Holding torch's settings at a test module's top level to that module's own tests.

The first module may set variables that torch reads on import. So torch is not imported ahead of it, and it is watched
only once it has imported torch itself.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from ..._base.import_hooks import after_each_import, around_first_imports
from ..._base.options import Options, with_classes_of
from ..._base.origin import Origin, origin
from ..._base.patching import OpenBlocks, Patch
from ...report.findings import Finding, summed_up
from . import importing, internals
from .options import options_at
from .runner import PytestRunner

if TYPE_CHECKING:
    from ...isolation.table import Snapshot
    from ...isolation.top_level import Recording, Settings


def _state() -> Any:
    return importlib.import_module("...isolation.top_level", __package__)


@dataclasses.dataclass(eq=False)
class _Running:
    """A test module whose top level is running."""

    file: Path
    name: str
    recording: Recording | None = None
    #: Whether Dynamo was there when the recording last took on rows.
    saw_dynamo: bool | None = None
    #: The other test modules whose settings it has been given.
    given: set[Path] = dataclasses.field(default_factory=set)


class TopLevel:
    def __init__(self, config: pytest.Config, runner: PytestRunner) -> None:
        self._config, self._runner = config, runner
        # These do not last from a module's import to its tests, even if it is alone.
        self._undone_by_pytest = (*runner.own_state, "warnings.showwarning", "standard streams")
        self._settings: dict[Path, Settings] = {}
        self._modules: dict[int, Path] = {}  # by id, those that have settings
        self._changed: dict[Path, list[Finding]] = {}
        self._running: list[_Running] = []
        self._hooks: OpenBlocks[None] = OpenBlocks()
        self._thread: int | None = None  # that of the running modules, unless one is importing a library
        self._after_collection: Snapshot | None = None
        self._current: Path | None = None
        self._in_effect = contextlib.ExitStack()

    def close(self) -> None:
        self._current = None
        self._in_effect.close()

    def _name(self, file: Path) -> str:
        return Path(os.path.relpath(file, self._config.rootpath)).as_posix()

    def _is_test_file(self, file: Path) -> bool:
        patterns = self._config.getini("python_files")
        is_named_so = any(map(file.match, patterns))
        return is_named_so and file.stem not in ("__init__", "conftest") and origin(str(file)) is Origin.USER

    def _is_new_test_module(self, module: pytest.Module) -> bool:
        """With ``--doctest-modules``, pytest imports the code under test too."""
        is_test_module = not internals.is_for_doctests(module) or self._is_test_file(module.path)
        return is_test_module and _resolved(module.path) not in self._settings

    @contextlib.contextmanager
    def _unhooked(self) -> Iterator[None]:
        """Pass over the imports in a block: our own, or those inside a library."""
        thread, self._thread = self._thread, None
        try:
            yield
        finally:
            self._thread = thread

    def _record(self) -> None:
        """Have the journal follow each running module, with as many rows as can be read by now."""
        has_dynamo = "torch._dynamo" in sys.modules
        if not importing.has_torch() or all(module.saw_dynamo is has_dynamo for module in self._running):
            return
        with self._unhooked(), importing.for_good():
            for module in self._running:
                module.recording = module.recording or _state().Recording(module.name, module.file.stem)
                module.recording.watch_new_rows()
                module.saw_dynamo = has_dynamo

    @contextlib.contextmanager
    def _importing_library(self) -> Iterator[None]:
        recording = self._running[-1].recording
        with self._unhooked(), recording.importing_library() if recording else contextlib.nullcontext():
            yield
        self._record()

    @contextlib.contextmanager
    def _importing_test_module(self, file: Path, options: Callable[[], Options]) -> Iterator[None]:
        module, environment = _Running(file, self._name(file)), dict(os.environ)
        self._running.append(module)
        try:
            self._record()
            yield
        finally:
            self._running.pop()
            # The journal has not seen what came ahead of torch.
            names = [name for name, text in os.environ.items() if environment.get(name) != text]
            self._changed[file] = [_variable_set_by(module.name, name, name in environment) for name in names]
            if module.recording:
                self._finish(module, module.recording, options)

    def _finish(self, module: _Running, recording: Recording, options_of_node: Callable[[], Options]) -> None:
        loaded = _loaded_from(module.file)
        options = Options()
        with contextlib.suppress(TypeError, ValueError):  # its tests will report that
            options = options_of_node()
            options = with_classes_of(loaded, options) if loaded else options
        options = options.overridden(keep_state=_packages_around(module.name, loaded))
        with self._unhooked():
            settings = recording.finish(options.overridden(keep_state=self._undone_by_pytest))
        if loaded:
            self._settings[module.file] = settings
            self._modules |= {id(loaded): module.file} if settings else {}
        findings = [
            *self._changed[module.file],
            *summed_up(_state().as_findings(module.name, "import", settings.leaks)),
        ]
        self._changed[module.file] = list({found.state: found for found in findings}.values())
        unexcused = _state().unexcused(module.name, settings.leaks, options, is_complete=bool(loaded))
        for found in unexcused if self._runner.is_thorough else ():  # only ``leaks`` lists them
            self._runner.emit(found)

    def _on_first_import(self, session: pytest.Session, name: str, origin: str | None) -> Callable[[], None]:
        stack, file = contextlib.ExitStack(), Path(origin or "").resolve() if self._thread else None
        if file is None or self._thread != threading.get_ident() or file == self._running[-1].file:
            return stack.close
        if self._is_test_file(file):
            stack.callback(self._pass_on_settings_of, file)
            stack.enter_context(self._importing_test_module(file, functools.partial(options_at, session)))
        else:
            stack.enter_context(self._importing_library())
        return stack.close

    def _on_any_import(self, module: object) -> None:
        if id(module) in self._modules and self._running:
            self._pass_on_settings_of(self._modules[id(module)])

    def _pass_on_settings_of(self, file: Path) -> None:
        """Give the running module the settings of a test module that it imports, once, as a first import would."""
        importer, settings = self._running[-1], self._settings.get(file)
        if settings and importer.recording and file not in importer.given:
            importer.given.add(file)
            with self._unhooked():
                settings.make(importer.recording.owner)

    def _patches(self, session: pytest.Session) -> Iterator[Patch]:
        yield around_first_imports(functools.partial(self._on_first_import, session))
        if self._modules:
            yield from after_each_import(self._on_any_import)

    @contextlib.contextmanager
    def _collecting_anew(self, module: pytest.Module) -> Iterator[None]:
        internals.import_package_of(module)
        self._hooks.enter(None, functools.partial(self._patches, module.session))
        self._thread = threading.get_ident()
        try:
            with self._importing_test_module(module.path.resolve(), functools.partial(options_at, module)):
                yield
        finally:
            self._thread = None
            self._hooks.leave(None)

    def _switch_to(self, module: pytest.Module | None) -> None:
        """Put the settings of one module, or of none, in effect."""
        file = _resolved(module.path) if module else None
        if file != self._current:
            self.close()
            if file and (settings := self._settings.get(file)):
                self._in_effect.enter_context(settings.in_effect(self._name(file), self._after_collection))
            self._current = file
            self._runner.top_level = [found.state for found in self._changed.get(file, [])] if file else []
            others = [found for other, own in self._changed.items() if other != file for found in own]
            imported = [found for other, own in self._settings.items() if other != file for found in own.of_imports]
            self._runner.undone_for_others = [found for found in others if found.restored]
            self._runner.left_by_others = [*(found for found in others if not found.restored), *imported]

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        if isinstance(collector, pytest.Module) and self._is_new_test_module(collector):
            with self._collecting_anew(collector):
                return (yield)
        self._switch_to(collector.getparent(pytest.Module))  # a class's parameters may be made only now
        try:
            return (yield)
        finally:
            self.close()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        if self._modules and self._after_collection is None:
            self._after_collection = _state().snapshot()
        self._switch_to(item.getparent(pytest.Module))
        return (yield)


_resolved = functools.lru_cache(maxsize=1024)(Path.resolve)


def _variable_set_by(module: str, name: str, was_set: bool) -> Finding:
    return Finding(module, "import", f"os.environ[{name!r}]", "<hidden>" if was_set else "<unset>", "<hidden>", False)


def _packages_around(path: str, loaded: Any) -> list[str]:
    """Name a module's packages as state. With ``--import-mode=importlib``, pytest makes them up during its import."""
    parts = loaded.__name__.split(".") if loaded else path.split("/")
    return [f"sys.modules[{'.'.join(parts[:end])!r}]" for end in range(1, len(parts))]


def _loaded_from(file: Path) -> Any:
    """Find the module that has been imported from a file, if its import has succeeded."""
    for name, module in reversed(list(sys.modules.items())):
        own = getattr(module, "__file__", None) if name.rpartition(".")[2] == file.stem else None
        if isinstance(own, str) and _resolved(Path(own)) == file:
            return module
    return None
