"""The backend of every ``torch.compile`` that names none. It is set as soon as torch is there, and imports nothing."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

from .._base.import_hooks import around_first_imports
from .._base.patching import OpenBlocks, passing_through, patched
from ..report.events import BackendUsed, Notice
from ..report.report import Report
from ..report.runner import current_runner
from ..report.summary import counted

BACKEND_VARIABLE = "COMPILER_TESTING_BACKEND"

_CHOICE = f"--compiler-backend or ${BACKEND_VARIABLE}"
_TOO_LATE = (
    "Code that was given to torch.compile before the backend {!r} was chosen has gone to Inductor. Put "
    "'from compiler_testing import ...' ahead of that code, or start pytest with -p compiler_testing.pytest_plugin."
)
_INDUCTOR = "_TorchCompileInductorWrapper"
_REGISTRY = "torch._dynamo.backends.registry"


class _Backend:
    """Stands for a backend by its name, which need not be registered yet."""

    def __init__(self, name: str) -> None:
        self.__name__ = name
        self._owes_init = False

    def __repr__(self) -> str:
        return repr(self.__name__)

    def find(self) -> Any:
        """Look the backend up, and return None if it is not registered."""
        try:
            return importlib.import_module(_REGISTRY).lookup_backend(self.__name__)
        except Exception:
            return None

    def is_unknown(self) -> Notice:
        names = ", ".join(sys.modules[_REGISTRY].list_backends(exclude_tags=()))
        text = f"{_CHOICE} is {self.__name__!r}, which is no backend. Import the package that registers it"
        return Notice(f"{text}, or choose from {names}.", fails_run=True)

    def _dynamo_backend_init(self) -> None:
        """Pass on Dynamo's call to set a backend up. One that is not registered yet gets it with its first graph."""
        backend = self.find()
        self._owes_init = backend is None
        if init := getattr(backend, "_dynamo_backend_init", None):
            init()

    def __call__(self, graph: Any, inputs: Any, **tuning: Any) -> Any:
        """Compile a graph. Inductor's ``mode`` and ``options`` go only to a backend that takes them."""
        backend = self.find()
        if backend is None:
            current_runner().emit(notice := self.is_unknown())  # the suite may have Dynamo suppress errors
            raise ValueError(notice.text)
        current_runner().emit(BackendUsed(1))
        if self._owes_init:
            self._dynamo_backend_init()
        try:
            inspect.signature(backend).bind(graph, inputs, **tuning)
        except (TypeError, ValueError):
            tuning = {}
        return backend(graph, inputs, **tuning)

    def reset(self) -> None:
        if reset := getattr(self.find(), "reset", None):
            reset()


class DefaultBackend:
    """A context manager, during which a backend is torch's default."""

    def __init__(self, name: str) -> None:
        self.backend = _Backend(name)
        self._undo = contextlib.ExitStack()
        self._hooks: OpenBlocks[None] = OpenBlocks()

    def _set(self, module: str) -> None:
        members = getattr(sys.modules.get(module), "__dict__", {})
        if self.backend.__name__ == "inductor":  # it is the default already, and only its graphs are counted
            if module == "torch" and _INDUCTOR in members:
                self._observe_inductor(members[_INDUCTOR], lambda _: BackendUsed(1))
        elif module == _REGISTRY and "set_default_backend" in members:
            self._undo.callback(members["set_default_backend"], members["get_default_backend"]())
            members["set_default_backend"](self.backend)
        elif module == "torch" and "compile" in members:  # older releases have the default in the signature
            defaults = inspect.unwrap(members["compile"]).__kwdefaults__
            if defaults["backend"] is not None:
                self._undo.callback(defaults.update, backend=defaults["backend"])
                defaults["backend"] = self.backend

    def _observe_inductor(self, wrapper: type, event_for: Callable[[object], object]) -> None:
        def observe(original: Any, compiler: object, *args: Any, **kwargs: Any) -> Any:
            if event := event_for(compiler):
                current_runner().emit(event)
            return original(compiler, *args, **kwargs)

        self._undo.enter_context(patched([(wrapper, "__call__", passing_through(observe))]))

    def _watch_earlier_code(self) -> None:
        """Fail the run if a callable that is wrapped already compiles. Nothing tells whether it has named Inductor."""
        wrapper = vars(sys.modules["torch"]).get(_INDUCTOR)
        earlier = {id(value): value for value in gc.get_objects() if type(value) is wrapper}
        notice = Notice(_TOO_LATE.format(self.backend.__name__), fails_run=True)
        if wrapper and earlier:
            self._observe_inductor(wrapper, lambda compiler: id(compiler) in earlier and notice)

    def _on_import(self, module: str, file: str | None) -> Callable[[], None]:
        return functools.partial(self._set, module)

    def __enter__(self) -> None:
        _open.append(self)
        self._undo.callback(_open.remove, self)
        if _REGISTRY in sys.modules and self.backend.__name__ != "inductor":
            self._watch_earlier_code()
        for module in ("torch", _REGISTRY):
            self._set(module)
        if _REGISTRY not in sys.modules:
            self._hooks.enter(None, lambda: [around_first_imports(self._on_import)])
            self._undo.callback(self._hooks.leave, None)

    def __exit__(self, *_: object) -> None:
        self._undo.close()


_open: list[DefaultBackend] = []


def heed_variable() -> None:
    """Use the backend that the environment names for the rest of the process, unless a runner has chosen one."""
    if not _open and (name := os.environ.get(BACKEND_VARIABLE, "").strip()):
        DefaultBackend(name).__enter__()


def look_for_backend() -> None:
    """Tell the report if this process has the chosen backend."""
    if _open and _REGISTRY in sys.modules and _open[-1].backend.find():
        current_runner().emit(BackendUsed(0))


def about_backend(report: Report) -> Notice | None:
    """Say at the end of a run how far the chosen backend was used, if one was chosen."""
    if not _open:
        return None
    backend = _open[-1].backend
    if report.graphs:
        return Notice(f"{counted(report.graphs, 'graph')} went to the backend {backend.__name__!r}.")
    if report.graphs is None and not backend.find():
        return None if any("is no backend" in error for error in report.errors) else backend.is_unknown()
    return Notice(f"No graph went to the backend {backend.__name__!r}, which serves only compiles that name none.")


def chosen_backend() -> str | None:
    return _open[-1].backend.__name__ if _open else None
