"""Copying and comparing the arbitrary values that settings hold."""

from __future__ import annotations

import copy
from typing import Any

from torch import Tensor, strided

CONTAINERS = (list, set, dict)


def detached_copy(value: Any) -> Any:
    """Return a copy that later in-place changes do not reach. Other objects are shared, never deep-copied."""
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = detached_copy(item)
        return result
    if type(value) in (list, tuple):
        return type(value)(map(detached_copy, value))
    if isinstance(value, Tensor):
        return value.detach().clone()
    return copy.copy(value) if isinstance(value, CONTAINERS) or is_array(value) else value


def is_array(value: Any) -> bool:
    """Whether this is a NumPy array or scalar."""
    return hasattr(type(value), "__array_interface__")


def has_only_identity(value: Any) -> bool:
    """Whether ``==`` tells no more than ``is``."""
    kind: Any = type(value)
    return kind.__eq__ is object.__eq__


def _are_equal_and_dense(a: Tensor, b: Any) -> bool:
    """Compare two dense tensors quickly, without allocating temporaries of their size."""
    is_float8 = a.is_floating_point() and a.itemsize == 1
    return a.dtype == b.dtype and isinstance(b, Tensor) and a.layout == strided and not is_float8 and a.equal(b)


def same(a: Any, b: Any) -> bool:
    """Whether two values are equal. NaN equals NaN, tensors compare by content, and nothing is raised."""
    if a is b:
        return True
    try:
        if isinstance(a, Tensor) and _are_equal_and_dense(a, b):
            return True
        if isinstance(a, Tensor) or is_array(a):
            return a.dtype == b.dtype and a.shape == b.shape and bool(((a == b) | (a != a) & (b != b)).all())
        if isinstance(a, dict) and isinstance(b, dict):
            return a.keys() == b.keys() and all(same(item, b[key]) for key, item in a.items())
        if isinstance(a, list | tuple) and type(a) is type(b):
            return len(a) == len(b) and all(map(same, a, b))
        return bool(a == b or (isinstance(a, float) and a != a and b != b))
    except Exception:
        return False


def surely_equal(a: Any, b: Any) -> bool:
    """Compare two values quickly. False is inconclusive, and means only that ``same`` has to decide."""
    try:
        return bool(a == b)
    except Exception:  # a value such as a tensor
        return False


def refill(container: Any, contents: Any) -> None:
    """Replace a container's contents in place, so that every holder sees them."""
    container.clear()
    (container.update if isinstance(container, set | dict) else container.extend)(contents)


class Held:
    """An object together with its contents at one moment."""

    __slots__ = ("contents", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        self.contents = detached_copy(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Held) and same(self.contents, other.contents)

    def is_intact(self) -> bool:
        return same(self.value, self.contents)
