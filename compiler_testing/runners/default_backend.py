"""The backend of every ``torch.compile`` that names none. It is set as soon as torch is there, and imports nothing."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

from .._base.import_hooks import around_first_imports
from .._base.patching import OpenBlocks
from ..report.runner import current_runner

BACKEND_VARIABLE = "COMPILER_TESTING_BACKEND"

_REGISTRY = "torch._dynamo.backends.registry"


class _Backend:
    """Stands for a backend by its name, which need not be registered yet."""

    def __init__(self, name: str) -> None:
        self.__name__ = name
        self._owes_init = False

    def __repr__(self) -> str:
        return repr(self.__name__)

    def _found(self) -> Any:
        registry = sys.modules[_REGISTRY]
        try:
            return registry.lookup_backend(self.__name__)
        except Exception as error:
            message = (
                f"--compiler-backend or ${BACKEND_VARIABLE} is {self.__name__!r}, which is no backend. Import the "
                f"package that registers it, or choose from {', '.join(registry.list_backends(exclude_tags=()))}."
            )
            current_runner().notify(message)  # the suite may have Dynamo suppress errors
            raise ValueError(message) from error

    def _dynamo_backend_init(self) -> None:
        """Pass on Dynamo's call to set a backend up. One that is not registered yet gets it with its first graph."""
        try:
            backend = sys.modules[_REGISTRY].lookup_backend(self.__name__)
        except Exception:  # a compile says so if there is no such backend
            self._owes_init = True
            return
        self._owes_init = False
        if init := getattr(backend, "_dynamo_backend_init", None):
            init()

    def __call__(self, graph: Any, inputs: Any, **tuning: Any) -> Any:
        """Compile a graph. Inductor's ``mode`` and ``options`` go only to a backend that takes them."""
        backend = self._found()
        if self._owes_init:
            self._dynamo_backend_init()
        try:
            inspect.signature(backend).bind(graph, inputs, **tuning)
        except (TypeError, ValueError):
            tuning = {}
        return backend(graph, inputs, **tuning)

    def reset(self) -> None:
        with contextlib.suppress(Exception):  # a compile says so if there is no such backend
            getattr(sys.modules[_REGISTRY].lookup_backend(self.__name__), "reset", bool)()


class DefaultBackend:
    """A context manager, during which a backend is torch's default."""

    def __init__(self, name: str) -> None:
        self._backend = _Backend(name)
        self._undo = contextlib.ExitStack()
        self._hooks: OpenBlocks[None] = OpenBlocks()

    def _set(self, module: str) -> None:
        members = getattr(sys.modules.get(module), "__dict__", {})
        if module == _REGISTRY and "set_default_backend" in members:
            self._undo.callback(members["set_default_backend"], members["get_default_backend"]())
            members["set_default_backend"](self._backend)
        elif module == "torch" and "compile" in members:  # older releases have the default in the signature
            defaults = inspect.unwrap(members["compile"]).__kwdefaults__
            if defaults["backend"] is not None:
                self._undo.callback(defaults.update, backend=defaults["backend"])
                defaults["backend"] = self._backend

    def _on_import(self, module: str, file: str | None) -> Callable[[], None]:
        return functools.partial(self._set, module)

    def __enter__(self) -> None:
        _open.append(self)
        self._undo.callback(_open.remove, self)
        if self._backend.__name__ == "inductor":
            return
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
