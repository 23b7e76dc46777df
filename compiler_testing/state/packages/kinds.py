"""The kinds of place that only a package has."""

from __future__ import annotations

import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ..model import UNSET, Leak
from ..objects import from_class, is_a, namespace
from ..places import Attributes, Place


class Globals(Attributes):
    def _is_loaded_lazily(self, key: str, value: Any) -> bool:
        """A module with a ``__getattr__`` keeps what that has fetched from elsewhere in its package."""
        if "__getattr__" not in self.entries and from_class(type(self.owner), "__getattr__") is None:
            return False
        top = self.label.partition(".")[0]
        if is_a(value, types.ModuleType) or (is_a(value, type) and f"{value.__module__}.".startswith(f"{top}.")):
            return True
        others = (module for name, module in list(sys.modules.items()) if name.startswith(f"{top}."))
        return any(namespace(module).get(key) is value for module in others if module is not self.owner)

    def stays(self, key: Any, old: Any, new: Any) -> bool:
        return super().stays(key, old, new) or (old is UNSET and self._is_loaded_lazily(key, new))


class Results(Place):
    """A ``functools`` cache. It loses what a test added, and keeps what an import or a fixture did."""

    def __init__(self, label: str, cached: Any, results: dict[Any, Any]) -> None:
        self._cached = cached
        super().__init__(label, results)

    def name(self, key: Any) -> str:
        return self.label

    def put(self, wanted: dict[Any, Any]) -> None:
        for key, change in wanted.items():
            if self.value(key, change) is UNSET:
                self.entries.pop(key, None)
        if not self.entries:
            self._cached.cache_clear()  # which also zeroes its counts

    def stays(self, key: Any, old: Any, new: Any) -> bool:
        return new is UNSET  # what has gone cannot be put back

    def is_quiet(self, key: Any, old: Any, new: Any) -> bool:
        return True


class _Saved:
    """A gradient with the values that it had. Two are never equal, as comparing would run a tensor operation."""

    def __init__(self, grad: torch.Tensor) -> None:
        self.grad, self.values = grad, grad.detach().clone()


class _LastSeen(NamedTuple):
    grad: torch.Tensor | None
    version: int
    saved: _Saved | None


class Gradient(Place):
    """The ``.grad`` of one tensor. A test's modes may be on whenever it is read, so they are set aside."""

    has_version = False
    _last = _LastSeen(None, 0, None)

    def _grad(self) -> tuple[torch.Tensor | None, int]:
        with torch._C.DisableTorchFunction():
            grad = self.entries.grad if self.entries.is_leaf else None
            return grad, 0 if grad is None or grad.is_inference() else grad._version

    def _is_as_last_seen(self) -> bool:
        grad, version = self._grad()
        return grad is self._last.grad and version == self._last.version

    def has_changed(self) -> bool:
        return not self._is_as_last_seen() or self._last.saved is not self.value("grad", self.changes.get("grad"))

    def read(self) -> dict[Any, Any]:
        if not self._is_as_last_seen():
            grad, version = self._grad()
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
                self._last = _LastSeen(grad, version, None if grad is None else _Saved(grad))
        return {"grad": self._last.saved}

    def write(self, key: Any, value: _Saved | None) -> None:
        if value is not None:
            value.grad.detach().copy_(value.values)
        self.entries.grad = value and value.grad
        self._last = _LastSeen(*self._grad(), value)

    def name(self, key: Any) -> str:
        return f"{self.label}.grad"

    def leaks(self, before: dict[Any, Any], after: dict[Any, Any]) -> Iterator[Leak]:
        old, new = self.value("grad", before.get("grad")), self.value("grad", after.get("grad"))
        yield Leak(self.name("grad"), old and old.values, new and new.values)
