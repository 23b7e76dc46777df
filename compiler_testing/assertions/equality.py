"""Equality for values that hold tensors."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any

import torch

from ..comparison.closeness import is_numeric, why_not_close
from ..state.values import same

_SEQUENCES = (list, tuple, deque)


def holds_tensor(value: Any) -> bool:
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        if isinstance(item, torch.Tensor):
            return True
        if isinstance(item, (*_SEQUENCES, Mapping)) and id(item) not in seen:
            seen.add(id(item))
            pending.extend(item.values() if isinstance(item, Mapping) else item)
    return False


def _facing(tensor: torch.Tensor, other: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """A tensor and a number or list as two tensors of one dtype, without rounding a fraction to an int."""
    if isinstance(other, _SEQUENCES) and holds_tensor(other):
        other = [item.tolist() if isinstance(item, torch.Tensor) else item for item in other]
    exact = torch.as_tensor(other, device="cpu")
    if exact.is_floating_point():
        exact = torch.as_tensor(other, dtype=torch.float64, device="cpu")
        if not (tensor.is_floating_point() or tensor.is_complex()) and torch.equal(exact.long().double(), exact):
            exact = exact.long()  # whole numbers are compared exactly
    dtype = tensor.dtype if torch.can_cast(exact.dtype, tensor.dtype) and tensor.is_floating_point() else None
    dtype = dtype or (tensor.dtype if tensor.is_complex() else torch.promote_types(tensor.dtype, exact.dtype))
    if exact.ndim == 0 and tensor.numel() == 1:  # as == would have it
        exact = exact.reshape(tensor.shape)
    return tensor.to(dtype), exact.to(tensor.device, dtype)


def why_not_equal(first: Any, second: Any, path: str = "", **options: Any) -> str | None:
    """The first difference between two values, or None. ``options`` are those of ``assert_close``."""
    where = f"At {path}: " if path else ""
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
        if not isinstance(first, torch.Tensor):
            if not hasattr(first, "shape") and not hasattr(second, "shape") and first == second:
                return None
            options.setdefault("check_dtype", False)  # 1 equals 1.0
        try:
            complaint = why_not_close(first, second, **options)
        except TypeError as error:  # numbers that torch cannot compare, such as a bool and a float
            complaint = str(error)
        return complaint and where + complaint
    else:
        return None if same(first, second) else f"{where}{first!r} != {second!r}"
    return next(filter(None, (why_not_equal(a, b, f"{path}[{key!r}]", **options) for key, a, b in pairs)), None)
