"""Loading and running a trial's tests with unittest."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import os
import sys
import unittest
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._options import Options
from .worker import Session


def _flatten(suite: Any) -> Iterator[unittest.TestCase]:
    for test in suite:
        yield from _flatten(test) if isinstance(test, unittest.TestSuite) else [test]


class _Loader(unittest.TestLoader):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.paths: list[str] = []  # folders that a command needs on PYTHONPATH

    def _get_module_from_name(self, name: str) -> Any:
        with self.session.importing(name, name):
            return importlib.import_module(name)

    def _use_root_of(self, path: Path) -> Path:
        """The folder that names under ``path`` are relative to."""
        folder = path if path.is_dir() else path.parent
        if not path.is_dir() and path.is_relative_to(Path.cwd()):
            return Path.cwd()
        while (folder / "__init__.py").exists() and folder != Path.cwd():
            folder = folder.parent
        if folder != Path.cwd():
            self.paths.append(os.path.relpath(folder) if folder.is_relative_to(Path.cwd()) else str(folder))
            sys.path.insert(1, str(folder))
        return folder

    def target(self, target: str) -> Any:
        path = Path(os.path.abspath(target))
        if path.is_dir():
            return self.discover(str(path), top_level_dir=str(self._use_root_of(path)))
        if path.is_file():
            target = ".".join(path.relative_to(self._use_root_of(path)).with_suffix("").parts)
        elif target.endswith(".py") or os.sep in target:
            self.errors.append(f"there is no such file or folder: {target}")  # type: ignore[arg-type]
            return []
        for module in itertools.accumulate(target.split("."), lambda a, b: f"{a}.{b}"):
            if not self._import_if_new(module):
                break
        return self.loadTestsFromName(target)

    def _import_if_new(self, module: str) -> bool:
        try:
            return module in sys.modules or bool(self._get_module_from_name(module))
        except ImportError:  # loadTestsFromName tells a broken module from a class's name
            return False

    def named(self, names: list[str]) -> list[unittest.TestCase] | None:
        """The tests with these ids, or None if one has an id that ``python -m unittest`` cannot load."""
        try:
            tests = list(_flatten(self.loadTestsFromNames(names)))
        except Exception:
            tests = []
        self.errors.clear()
        return tests if [test.id() for test in tests] == names else None


class _Result(unittest.TestResult):
    """Gives every test one outcome, also those that a failed class or module fixture kept from running."""

    def __init__(self, session: Session, tests: list[unittest.TestCase]) -> None:
        super().__init__()
        self.session = session
        self.waiting = iter([test.id() for test in tests])
        self.running: str | None = None
        self.verdict = ("passed", "")
        self.stack = contextlib.ExitStack()

    def _decide(self, outcome: str, message: str) -> None:
        if self.verdict[0] != "failed" or not self.running:
            self.verdict = outcome, message

    def settle_until(self, test: str | None) -> None:
        for passed_over in itertools.takewhile(lambda waiting: waiting != test, self.waiting):
            if not self.shouldStop and self.session.finished(passed_over, *self.verdict):
                self.stop()

    def startTest(self, test: unittest.TestCase) -> None:
        self.settle_until(test.id())
        self.running, self.verdict = test.id(), ("passed", "")
        self.session.send(started=test.id())
        self.stack.enter_context(_scope(self.session, test.id(), "test", test))

    def stopTest(self, test: unittest.TestCase) -> None:
        if self.running is None:  # some versions of Python do not start a skipped test
            self.settle_until(test.id())
        self.stack.close()
        self.running = None
        if self.session.finished(test.id(), *self.verdict):
            self.stop()

    def addError(self, test: Any, err: Any) -> None:
        self._decide("failed", f"{err[0].__name__}: {err[1]}")

    addFailure = addError

    def addSubTest(self, test: Any, subtest: Any, err: Any) -> None:
        if err:
            self.addError(test, err)

    def addSkip(self, test: Any, reason: str) -> None:
        self._decide("skipped", reason)

    def addUnexpectedSuccess(self, test: Any) -> None:
        self._decide("failed", "unexpected success")


@contextlib.contextmanager
def _scope(session: Session, owner: str, kind: str, test: Any = None) -> Iterator[None]:
    if session.mode != "leaks":
        yield
        return
    from .._lifecycle import Mixin
    from ..state.probes.caches import FOLDER_NAME
    from ..state.probes.compiled import CODE_NAME
    from ..state.scope import Scope

    # What a class of ours keeps or shares, the scopes around its own have to leave alone too.
    own = session.options_for_class(type(test)) if isinstance(test, Mixin) else Options()
    shared = (CODE_NAME, FOLDER_NAME) if own.reuse_compiled and kind == "test" else ()
    with Scope(owner, Options("warn", keep_state=own.keep_state), kind, not_ours=shared):
        yield


class _ModuleSuite(unittest.TestSuite):
    """The tests of one module, with a scope from before each ``setUpClass`` to after its teardown."""

    def __init__(self, session: Session, tests: Any) -> None:
        super().__init__(tests)
        self.session, self.stack = session, contextlib.ExitStack()

    def _handleClassSetUp(self, test: Any, result: Any) -> None:
        if (cls := type(test)) is not getattr(result, "_previousTestClass", None):
            self.stack.enter_context(_scope(self.session, f"{cls.__module__}.{cls.__qualname__}", "class", test))
        super()._handleClassSetUp(test, result)  # type: ignore[misc]

    def _tearDownPreviousClass(self, test: Any, result: Any) -> None:
        super()._tearDownPreviousClass(test, result)  # type: ignore[misc]
        if type(test) is not getattr(result, "_previousTestClass", None):
            self.stack.close()


def _load(session: Session) -> tuple[list[unittest.TestCase], dict[str, Any]] | None:
    job, loader = session.job, _Loader(session)
    wanted = job.get("tests")
    if wanted is not None:
        sys.path[1:1] = map(os.path.abspath, job["suite"]["paths"])
        if (tests := loader.named(wanted)) is not None:
            return tests, {}
    found: dict[str, unittest.TestCase] = {}
    for target in job["targets"] or ["."]:
        for test in _flatten(loader.target(target)):
            found.setdefault(test.id(), test)
    if loader.errors:
        session.send(error="\n".join(map(str, loader.errors)))
        return None
    tests = list(found.values()) if wanted is None else [found[name] for name in wanted]
    return tests, {"paths": loader.paths, "by_name": False}


def run(session: Session) -> None:
    sys.argv = ["python -m unittest"]
    if (loaded := _load(session)) is None:
        return
    tests, details = loaded
    session.loaded([test.id() for test in tests], **details)
    result = _Result(session, tests)
    if session.mode == "leaks":
        session.take_over()
    for module, members in itertools.groupby(tests, lambda test: type(test).__module__):
        with _scope(session, module, "module"):
            result._previousTestClass = None  # type: ignore[attr-defined]
            _ModuleSuite(session, members).run(result)
    result.settle_until(None)
