"""Altering one of an operator's samples into a harder one, in the ways that ``vary`` lacks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ..comparison import inputs
from ..comparison.copying import Call
from ..comparison.further import SPECIALS, inputs_of, with_inputs
from .tested import OperatorSample, detached
from .traits import special_values

FOR_INFERENCE = "without gradients"
#: No narrower integer holds these, and float32 does not either.
_LARGE_INTEGERS = {torch.int32: 2**24 + 1, torch.int64: 2**32 + 1}


def tensors_of(call: Call) -> dict[str, torch.Tensor]:
    return inputs_of(call._asdict())


def for_inference(call: Call, is_in_place: bool = False) -> OperatorSample:
    """Which gradients of special values are NaN depends on how a formula is written, so those get none."""
    specials = sorted({words for tensor in tensors_of(call).values() for words in special_values(tensor)})
    return OperatorSample(detached(call), f"with {' and '.join(specials)}" if specials else FOR_INFERENCE, is_in_place)


def _with_options(call: Call, change: Any) -> Call:
    args = tuple(change(index, value) for index, value in enumerate(call.args))
    return call._replace(args=args, kwargs={key: change(key, value) for key, value in call.kwargs.items()})


def from_the_end(call: Call, dim_arguments: set[int | str]) -> Call:
    rank = next((tensor.dim() for tensor in tensors_of(call).values()), 0)

    def negative(key: int | str, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(negative(key, item) for item in value)
        return value - rank if key in dim_arguments and type(value) is int and 0 <= value < rank else value

    return _with_options(call, negative)


def has_floats(call: Call) -> bool:
    return any(type(value) is float and value != value / 2 for value in (*call.args, *call.kwargs.values()))


def with_other_floats(call: Call) -> Call:
    return _with_options(call, lambda _, value: value / 2 if type(value) is float else value)


def with_mixed_types(call: Call) -> Iterator[Call]:
    """Make one of two tensors an integer and the other a float, and then put a number in the second's place."""
    tensors = [value for value in call.args if isinstance(value, torch.Tensor) and inputs.is_varied(value)]
    tensors = [tensor for tensor in tensors if tensor.dtype == tensors[-1].dtype and not tensor.is_complex()]
    if len(tensors) == 2:
        first, second = tensors
        cast = {id(first): first.long()} if first.is_floating_point() else {id(second): second.float() + 0.25}
        yield with_inputs(call, cast)
        yield _with_options(call, lambda _, value: 2.5 if value is second else value)


def with_special(call: Call, *kinds: str) -> Call:
    new, generator = {}, torch.Generator().manual_seed(0)
    for tensor in tensors_of(call).values():
        if inputs.is_varied(tensor) and inputs.has_free_floats(tensor):
            values = inputs.with_special(tensor, [value for kind in kinds for value in SPECIALS[kind]], generator)
            new[id(tensor)] = inputs.placed(values, tensor, tensor.stride())
    return with_inputs(call, new)


def with_hard_numbers(call: Call) -> Iterator[OperatorSample]:
    """Yield a sample with ties, and one with a large integer."""
    tensors = [tensor for tensor in tensors_of(call).values() if tensor.numel() and inputs.is_varied(tensor)]
    if floats := [tensor for tensor in tensors if tensor.is_floating_point()]:
        yield OperatorSample(with_inputs(call, {id(tensor): tensor.sign() for tensor in floats}), "with ties")
    # The first alone, as a second may be the degree of a polynomial, which takes as many steps.
    if tensors and tensors[0].dtype in _LARGE_INTEGERS:
        values = tensors[0].flatten().clone()
        values[0] = _LARGE_INTEGERS[values.dtype]
        yield OperatorSample(with_inputs(call, {id(tensors[0]): values.view_as(tensors[0])}), "with a large integer")


def put_extremes_last(tensor: torch.Tensor) -> None:
    """Have the least and the greatest element in the last partial tile, or a maximum would pass without that."""
    if tensor.is_contiguous() and tensor.numel() > 1 and tensor.is_floating_point():
        values = tensor.detach().view(-1)
        for place, find in ((-1, torch.argmax), (-2, torch.argmin)):
            index = int(find(values))
            values[[place, index]] = values[[index, place]]


def following_the_shape(base: Call, call: Call) -> Call:
    """Resize the options that repeat the first tensor's last sizes too, as a layer norm's ``normalized_shape`` does."""
    old, new = (next(iter(tensors_of(each).values())).shape for each in (base, call))

    def follow(_: object, value: Any) -> Any:
        is_sizes = isinstance(value, list | tuple) and value and all(type(item) is int for item in value)
        return tuple(new[-len(value) :]) if is_sizes and tuple(value) == old[-len(value) :] else value

    return _with_options(call, follow)
