"""Patches that report imports. CPython's private import machinery is used only here."""

from __future__ import annotations

import builtins
import functools
import importlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from .patching import Patch

#: Called with the name and the file of a module that is about to run. Returns a callback for the end of the import.
OnImport = Callable[[str, str | None], Callable[[], None]]


@functools.cache
def _as_importlibs(code: types.CodeType) -> types.CodeType:
    """Relabel code with importlib's file name, so that warnings, tracebacks and Dynamo all skip its frames."""
    return code.replace(co_filename=importlib.__import__.__code__.co_filename)


def around_first_imports(on_import: OnImport) -> Patch:
    """Make the patch through which every first import passes."""

    def wrap(load: Any) -> Any:
        def load_unlocked(spec: Any) -> Any:
            finish = on_import(spec.name, spec.origin)
            try:
                return load(spec)
            finally:
                finish()

        load_unlocked.__code__ = _as_importlibs(load_unlocked.__code__)
        return functools.wraps(load)(load_unlocked)

    return importlib._bootstrap, "_load_unlocked", wrap


def after_each_import(on_module: Callable[[object], None]) -> Iterator[Patch]:
    """Make the patches that call ``on_module`` with the modules of every import, even those imported before."""

    def wrap(original: Any) -> Any:
        def import_module(name: str, *args: Any, **kwargs: Any) -> Any:
            module = original(name, *args, **kwargs)
            members = getattr(module, "__dict__", {})
            fromlist = kwargs.get("fromlist", args[2] if len(args) > 2 else None)
            for found in [module, *map(members.get, fromlist)] if fromlist else [module, sys.modules.get(name)]:
                on_module(found)
            return module

        import_module.__code__ = _as_importlibs(import_module.__code__)
        return functools.wraps(original)(import_module)

    yield builtins, "__import__", wrap
    yield importlib._bootstrap, "_gcd_import", wrap
