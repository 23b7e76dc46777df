"""Imports that outlast pytester, which forgets those of a run within a run. torch cannot be imported twice."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType

_imported_by_us: dict[str, ModuleType] = {}


@contextlib.contextmanager
def for_good() -> Iterator[None]:
    """Note what a block imports."""
    known = set(sys.modules)
    yield
    _imported_by_us.update({name: module for name, module in list(sys.modules.items()) if name not in known})


def bring_back() -> None:
    if not _imported_by_us.keys() <= sys.modules.keys():
        sys.modules.update({name: module for name, module in _imported_by_us.items() if name not in sys.modules})


def has_torch() -> bool:
    """Whether torch has been imported, and no stand-in has taken its place."""
    return "torch._C" in sys.modules and not is_torch_replaced() and "torch" in sys.modules


def is_torch_replaced() -> bool:
    """Whether ``sys.modules`` has a mock or a stub in the place of torch."""
    return "torch" in sys.modules and "__builtins__" not in getattr(sys.modules["torch"], "__dict__", ())
