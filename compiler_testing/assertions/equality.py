"""Equality for values that hold tensors or arrays."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any

import torch

from .._values import same
from ..comparison.closeness import default_tolerances, is_numeric, why_not_close

_SEQUENCES = (list, tuple, deque)


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "__array_interface__") and hasattr(type(value), "__array_ufunc__")  # not a scalar


def holds_tensor(value: Any, or_array: bool = True) -> bool:
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        if isinstance(item, torch.Tensor) or (or_array and _is_array(item)):
            return True
        if isinstance(item, (*_SEQUENCES, Mapping)) and id(item) not in seen:
            seen.add(id(item))
            pending.extend(item.values() if isinstance(item, Mapping) else item)
    return False


def shapes_as_lists(value: Any, other: Any) -> Any:
    """``value``, with each ``torch.Size`` that faces a list in ``other`` made into one."""
    if isinstance(value, torch.Size):
        return list(value) if isinstance(other, list) else value
    if value is other or type(value) is not type(other):
        return value
    if type(value) in (list, tuple) and len(value) == len(other):
        return type(value)(map(shapes_as_lists, value, other))
    if type(value) is dict:
        return {key: shapes_as_lists(item, other.get(key)) for key, item in value.items()}
    return value


def _from_array(value: Any) -> Any:
    if not _is_array(value):
        return value
    try:
        if value.dtype.kind == "u" and value.itemsize > 1:  # torch can do little with these
            return torch.tensor(value.tolist())
        return torch.from_numpy(value.copy())  # the copy is writable, and has no negative stride
    except (TypeError, ValueError, RuntimeError):  # no tensor can hold strings, say
        return value.tolist()


def _arrays_as_tensors(first: Any, second: Any, exact_dtype: bool) -> tuple[Any, Any]:
    """Unless its dtype is to be compared, an array counts as so many numbers, like a list."""
    a, b = _from_array(first), _from_array(second)
    if exact_dtype or not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return a, b
    if _is_array(first) and _is_array(second):
        return _facing(a, b) if a.element_size() <= b.element_size() else _facing(b, a)[::-1]
    return _facing(a, b) if _is_array(second) else _facing(b, a)[::-1]


def _unnested(value: Any) -> Any:
    return list(value.unbind()) if isinstance(value, torch.Tensor) and value.is_nested else value


def _facing(tensor: torch.Tensor, other: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """A tensor and a number or list as two tensors of one dtype, without rounding a fraction to an int."""
    if isinstance(other, _SEQUENCES) and holds_tensor(other):
        other = [item.tolist() if isinstance(item, torch.Tensor) else item for item in other]
    exact = torch.as_tensor(other, device="cpu")
    if exact.is_complex():
        exact = torch.as_tensor(other, dtype=torch.complex128, device="cpu")
    elif exact.is_floating_point():
        exact = torch.as_tensor(other, dtype=torch.float64, device="cpu")
        if not (tensor.is_floating_point() or tensor.is_complex()) and torch.equal(exact.long().double(), exact):
            exact = exact.long()  # whole numbers are compared exactly
    dtype = tensor.dtype if torch.can_cast(exact.dtype, tensor.dtype) and tensor.is_floating_point() else None
    dtype = dtype or (tensor.dtype if tensor.is_complex() else torch.promote_types(tensor.dtype, exact.dtype))
    if exact.ndim == 0 and tensor.numel() == 1:  # as == would have it
        exact = exact.reshape(tensor.shape)
    return tensor.to(dtype), exact.to(tensor.device, dtype)


def _why_numbers_differ(first: Any, second: Any, floors: tuple[float, float], options: dict[str, Any]) -> str | None:
    if not isinstance(first, torch.Tensor):
        if not hasattr(first, "shape") and not hasattr(second, "shape") and first == second:
            return None
        options = options | {"check_dtype": False}  # 1 equals 1.0
    if any(floors):
        defaults = map(max, default_tolerances(first), default_tolerances(second))
        for name, default, floor in zip(("rtol", "atol"), defaults, floors, strict=True):
            options = options | {name: max(floor, default if options[name] is None else options[name])}
    options = dict(options)
    checks_coalescing = options.pop("check_is_coalesced", False)
    if checks_coalescing and all(getattr(side, "is_sparse", False) for side in (first, second)):
        states = first.is_coalesced(), second.is_coalesced()
        if states[0] != states[1]:
            return f"is_coalesced() differs: {states[0]} != {states[1]}"
    try:
        return why_not_close(first, second, **options)
    except TypeError as error:  # numbers that torch cannot compare, such as a bool and a float
        return str(error)


def why_not_equal(first: Any, second: Any, floors: tuple[float, float], path: str = "", **options: Any) -> str | None:
    """The first difference between two values, or None.

    ``options`` are those of ``assert_close``, and ``floors`` the least that its ``rtol`` and ``atol`` may be.
    """
    where = f"At {path}: " if path else ""
    if _is_array(first) or _is_array(second):
        first, second = _arrays_as_tensors(first, second, options.get("check_dtype", False))
    first, second = _unnested(first), _unnested(second)
    if isinstance(first, torch.Tensor) != isinstance(second, torch.Tensor):
        try:
            first, second = _facing(first, second) if isinstance(first, torch.Tensor) else _facing(second, first)[::-1]
        except (TypeError, ValueError, RuntimeError):
            return f"{where}{first!r} != {second!r}"
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        if first.keys() != second.keys():
            return f"{where}the keys differ: {list(first)!r} != {list(second)!r}"
        pairs = [(key, first[key], second[key]) for key in first]
    elif isinstance(first, _SEQUENCES) and isinstance(second, _SEQUENCES):
        if len(first) != len(second):
            return f"{where}the lengths differ: {len(first)} != {len(second)}"
        pairs = [(index, a, b) for index, (a, b) in enumerate(zip(first, second, strict=True))]
    elif is_numeric(first) and is_numeric(second):
        complaint = _why_numbers_differ(first, second, floors, options)
        return complaint and where + complaint
    else:
        return None if same(first, second) else f"{where}{first!r} != {second!r}"
    return next(filter(None, (why_not_equal(a, b, floors, f"{path}[{key!r}]", **options) for key, a, b in pairs)), None)
