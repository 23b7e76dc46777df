"""Equality for values that hold tensors or arrays."""

from __future__ import annotations

import dataclasses
import types
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch

from ..._base.values import has_only_identity, same
from ..comparison.closeness import default_tolerances, is_numeric, why_not_close
from ..comparison.walk import has_own_attributes, parts

_SEQUENCES = (list, tuple, deque)
_RTOL_OF_NUMBERS = 1e-9  # that of math.isclose


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "__array_interface__") and hasattr(type(value), "__array_ufunc__")  # not a scalar


def _is_record(value: Any) -> bool:
    """Whether this is an object, such as a model's cache, whose own ``==`` cannot compare the tensors in it."""
    if isinstance(value, torch.nn.Module | type):
        return False
    return (
        dataclasses.is_dataclass(value)
        or isinstance(value, types.SimpleNamespace)
        or (has_only_identity(value) and has_own_attributes(value))
    )


def _fields(record: Any) -> dict[str, Any]:
    fields = dataclasses.fields(record) if dataclasses.is_dataclass(record) else ()
    ignored = {f".{field.name}" for field in fields if not field.compare}
    return {step: part for step, part in parts(record) or () if step not in ignored}


def holds_tensor(value: Any, or_array: bool = True, in_objects: bool = False) -> bool:
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        if isinstance(item, torch.Tensor) or (or_array and _is_array(item)):
            return True
        if id(item) in seen:
            continue
        if isinstance(item, (*_SEQUENCES, Mapping)):
            seen.add(id(item))
            pending.extend(item.values() if isinstance(item, Mapping) else item)
        elif in_objects and _is_record(item):
            seen.add(id(item))
            pending.extend(_fields(item).values())
    return False


def shapes_as_lists(value: Any, other: Any) -> Any:
    """Return ``value``, with each ``torch.Size`` that faces a list in ``other`` made into one."""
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
    return _facing(a, b) if _is_array(second) else _facing(b, a)[::-1]


def _unnested(value: Any) -> Any:
    return list(value.unbind()) if isinstance(value, torch.Tensor) and value.is_nested else value


def _facing(tensor: torch.Tensor, other: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a tensor and a number or list as two tensors of a dtype that rounds neither."""
    if isinstance(other, _SEQUENCES) and holds_tensor(other):
        other = [item.tolist() if isinstance(item, torch.Tensor) else item for item in other]
    exact = torch.as_tensor(other, device="cpu")
    if exact.is_complex():
        exact = torch.as_tensor(other, dtype=torch.complex128, device="cpu")
    elif exact.is_floating_point():
        exact = torch.as_tensor(other, dtype=torch.float64, device="cpu")
        if not (tensor.is_floating_point() or tensor.is_complex()) and torch.equal(exact.long().double(), exact):
            exact = exact.long()  # whole numbers are compared exactly
    if tensor.is_complex() or exact.is_complex():
        dtype = torch.complex128
    elif tensor.is_floating_point() or exact.is_floating_point():
        dtype = torch.float64
    else:
        dtype = torch.promote_types(tensor.dtype, exact.dtype)
    if exact.ndim == 0 and tensor.numel() == 1:  # as == would have it
        exact = exact.reshape(tensor.shape)
    tensor = tensor if tensor.is_meta else tensor.cpu()  # some devices have no float64
    return tensor.to(dtype), exact.to(tensor.device, dtype)


def _is_tensor_like(value: Any) -> bool:
    """Whether a value is a tensor or an array, or a list of nothing else, as opposed to plain numbers."""
    if isinstance(value, _SEQUENCES):
        return all(isinstance(item, torch.Tensor) or _is_array(item) for item in value)
    return isinstance(value, torch.Tensor) or _is_array(value)


def _with_tolerances(first: Any, second: Any, floors: tuple[float, float], options: dict[str, Any]) -> dict[str, Any]:
    """Return the options with both tolerances filled in, from the dtype of the tensor or else of the coarser array."""
    tensors = [side for side in (first, second) if isinstance(side, torch.Tensor)]
    typed = tensors or [_from_array(side) for side in (first, second) if _is_array(side)]
    rtol, atol = max(map(default_tolerances, typed or (first, second)))
    if not typed and not (hasattr(first, "dtype") or hasattr(second, "dtype")):
        rtol = min(rtol, _RTOL_OF_NUMBERS)
    least_rtol, least_atol = floors if typed else (0.0, 0.0)
    if not (_is_tensor_like(first) and _is_tensor_like(second)):
        atol = least_atol = 0.0  # a plain number may be as small as a learning rate
    if options["rtol"] is not None:
        rtol = options["rtol"]
    if options["atol"] is not None:
        atol = options["atol"]
    return options | {"rtol": max(rtol, least_rtol), "atol": max(atol, least_atol)}


def _why_numbers_differ(first: Any, second: Any, options: dict[str, Any]) -> str | None:
    options = dict(options)
    if not isinstance(first, torch.Tensor):
        if not hasattr(first, "shape") and not hasattr(second, "shape") and first == second:
            return None
        options["check_dtype"] = False  # 1 equals 1.0
    checks_coalescing = options.pop("check_is_coalesced", False)
    if checks_coalescing and all(getattr(side, "is_sparse", False) for side in (first, second)):
        states = first.is_coalesced(), second.is_coalesced()
        if states[0] != states[1]:
            return f"is_coalesced() differs: {states[0]} != {states[1]}"
    try:
        return why_not_close(first, second, **options)
    except TypeError:  # numbers that torch cannot compare, such as a bool and a float
        return f"{first!r} != {second!r}"


def _why_not_equal(
    first: Any, second: Any, floors: tuple[float, float], path: str, options: dict[str, Any], seen: dict[Any, Any]
) -> str | None:
    where = f"At {path}: " if path else ""
    first, second = _unnested(first), _unnested(second)
    as_given = first, second
    if _is_array(first) or _is_array(second):
        first, second = _arrays_as_tensors(first, second, options.get("check_dtype", False))
    if isinstance(first, torch.Tensor) != isinstance(second, torch.Tensor):
        try:
            first, second = _facing(first, second) if isinstance(first, torch.Tensor) else _facing(second, first)[::-1]
        except (TypeError, ValueError, RuntimeError):
            return f"{where}{first!r} != {second!r}"
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        if first.keys() != second.keys():
            return f"{where}the keys differ: {list(first)!r} != {list(second)!r}"
        pairs = [(f"[{key!r}]", first[key], second[key]) for key in first]
    elif isinstance(first, _SEQUENCES) and isinstance(second, _SEQUENCES):
        if len(first) != len(second):
            return f"{where}the lengths differ: {len(first)} != {len(second)}"
        pairs = [(f"[{index}]", a, b) for index, (a, b) in enumerate(zip(first, second, strict=True))]
    elif is_numeric(first) and is_numeric(second):
        complaint = _why_numbers_differ(first, second, _with_tolerances(*as_given, floors, options))
        if complaint and options["atol"] is None and sum(map(_is_tensor_like, as_given)) == 1:
            complaint += "\nA plain number gets no absolute tolerance. To allow one, pass atol."
        return complaint and where + complaint
    elif same(first, second) or (id(first), id(second)) in seen:  # objects may refer to each other
        return None
    elif type(first) is type(second) and _is_record(first) and holds_tensor([first, second], in_objects=True):
        seen[id(first), id(second)] = first, second
        ours, theirs = _fields(first), _fields(second)
        if ours.keys() != theirs.keys():
            return f"{where}the attributes differ: {list(ours)!r} != {list(theirs)!r}"
        pairs = [(step, ours[step], theirs[step]) for step in ours]
    else:
        return f"{where}{first!r} != {second!r}"
    return next(filter(None, (_why_not_equal(a, b, floors, path + step, options, seen) for step, a, b in pairs)), None)


def why_not_equal(first: Any, second: Any, floors: tuple[float, float], **options: Any) -> str | None:
    """Return the first difference between two values, or None.

    ``options`` are those of ``assert_close``, and ``floors`` the least ``rtol`` and ``atol`` for tensors.
    """
    return _why_not_equal(first, second, floors, "", options, {})
