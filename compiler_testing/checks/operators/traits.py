"""What a sample covers. Two samples with the same traits are unlikely to find different bugs."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from ..comparison import inputs, internals
from ..comparison.copying import Call
from ..comparison.further import inputs_of

Traits = frozenset[Hashable]

EMPTY = "empty"

_LARGE_NUMBER, _TINY_NUMBER, _RANKS = 100, 1e-20, 4
#: Only so many of a call's tensors have traits of their own.
_MAX_TENSORS = 3


def _of_option(value: Any) -> Iterator[str]:
    """Reduce an argument to what may lead a kernel another way."""
    if isinstance(value, list | tuple):
        yield ("no items", "one item", "several items")[min(len(value), 2)]
        yield from (trait for item in value for trait in _of_option(item))
    elif isinstance(value, bool | str | torch.memory_format | None):
        yield repr(value)
    elif isinstance(value, int):
        yield {-1: "-1", 0: "0", 1: "1"}.get(value, "negative" if value < 0 else "positive")
    elif isinstance(value, float):
        yield "a float" if math.isfinite(value) else "a float that is not finite"
    elif isinstance(value, torch.dtype):
        yield "a float dtype" if value.is_floating_point else "another dtype"
    else:
        yield type(value).__name__


def _layout(tensor: torch.Tensor) -> str:
    if not internals.is_plain(tensor):
        return str(tensor.layout)
    if tensor.is_contiguous():
        return "contiguous"
    if 0 in tensor.stride():
        return "expanded"
    order = inputs.order_of(tensor)
    if order == sorted(order):
        return "strided"
    return "channels last" if tensor.dim() > 2 and order[0] == 0 and order[-1] == 1 else "permuted"


def special_values(tensor: torch.Tensor) -> list[str]:
    if not (tensor.is_floating_point() or tensor.is_complex()) or not inputs.is_varied(tensor):
        return []
    sizes = tensor.detach().abs().float()
    found = {
        "a NaN": sizes.isnan(),
        "infinity": sizes.isinf(),
        "large numbers": sizes.nan_to_num(0, 0) > _LARGE_NUMBER,
        "tiny numbers": (sizes > 0) & (sizes < _TINY_NUMBER),
    }
    return [words for words, places in found.items() if places.any()]


def _of_tensor(tensor: torch.Tensor) -> Iterator[str]:
    yield _layout(tensor)
    yield from special_values(tensor)
    if inputs.is_varied(tensor) and not tensor.is_complex() and tensor.dtype.is_signed:
        yield from ["a zero"] if (tensor == 0).any() else []
        yield from ["a negative number"] if (tensor < 0).any() else []


def traits_of(call: Call) -> Traits:
    """An empty tensor or a scalar leaves a kernel little to do, so such a sample covers nothing else."""
    tensors = list(inputs_of(call._asdict()).values())
    if any(tensor.numel() == 0 for tensor in tensors):
        return frozenset([EMPTY])
    if tensors and all(tensor.numel() == 1 for tensor in tensors):
        return frozenset(["one element"])
    found: set[Hashable] = {("ranks", *(min(tensor.dim(), _RANKS) for tensor in tensors[:1]))}
    for key, value in [*enumerate(call.args), *call.kwargs.items()]:
        found.update((key, trait) for trait in _of_option(value))
    for number, tensor in enumerate(tensors[:_MAX_TENSORS]):
        found.update((number, trait) for trait in _of_tensor(tensor))
        found.add((number, "rank", max(-1, min(1, tensor.dim() - tensors[0].dim())), tensor.dim() == 0))
    found.add(("a dimension of size 1", any(1 in tensor.shape for tensor in tensors)))
    found.add(("shapes", len({tensor.shape for tensor in tensors}) > 1))
    found.add(("dtypes", *(tensor.dtype == tensors[0].dtype for tensor in tensors[:_MAX_TENSORS])))
    return frozenset(found)
