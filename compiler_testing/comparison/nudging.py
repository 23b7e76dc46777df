"""Running eager code with other rounding errors, such as another correct implementation might make."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .._decorating import Manager
from . import internals
from .precision import shortcut
from .variations import Variation

# Operations that only move or choose values. Both sides get those exactly alike.
_EXACT = re.compile(
    r"__get|__set|^_?_?(to|float|double|half|bfloat16|type|type_as|cpu|cuda|abs|neg|relu6?|a?m(ax|in)(imum)?)_?_?$|"
    r"clone|contiguous|detach|reshape|flatten|cat|stack|pad|repeat|tile|roll|flip|tri[lu]|index|gather|select|"
    r"embedding|where|masked|clamp|clip|sort|topk|max_pool|round|floor|ceil|trunc|sign|_like|^new_"
)
# Sums, whose error is a share of their terms however small the result is.
_SUMS = re.compile(r"mm|matmul|linear|conv|einsum|norm|lstm|gru|rnn")


def _memory(value: Any) -> int | None:
    is_plain = isinstance(value, torch.Tensor) and internals.is_plain(value)
    return value.untyped_storage().data_ptr() if is_plain else None


class Nudged(Variation, TorchFunctionMode):
    """With each result that was rounded moved by up to ``steps`` times the precision of its dtype.

    Equal values stay equal, and round ones stay as they are: code that is exact on them has to remain so.
    """

    def __init__(self, seed: int, steps: float, steps_in_16_bits: float) -> None:
        super().__init__()
        self._seed, self._steps, self._steps_in_16_bits = seed, steps, steps_in_16_bits

    def applied(self, roots: Any) -> Manager:
        return self

    def _moved(self, values: torch.Tensor, name: str) -> torch.Tensor:
        exact = values.to("cpu", torch.float64)
        digits = exact.frexp().mantissa.abs()
        is_round = (digits * 16 == (digits * 16).round()) | ~exact.isfinite()
        steps = self._steps_in_16_bits if values.dtype.itemsize == 2 else self._steps
        reach = steps * torch.finfo(values.dtype).eps * exact.abs()
        if _SUMS.search(name) and values.dtype != torch.float64:
            inside = shortcut(name, values.device.type) if values.dtype == torch.float32 else torch.float32
            steps = self._steps if inside == torch.float32 else self._steps_in_16_bits
            reach += steps * torch.finfo(inside).eps * exact.abs().nanmedian()
        return torch.where(is_round, exact, exact + reach * torch.sin(digits * (12345.678 * (self._seed + 1))))

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        result = func(*args, **kwargs)
        if _EXACT.search(name):
            return result
        given = {_memory(value) for value in (*args, *kwargs.values())} - {None}
        for output in result if isinstance(result, tuple) else [result]:
            is_new = given and _memory(output) not in (None, *given) and 0 not in output.stride()
            if (
                is_new
                and output.numel()
                and (output.is_floating_point() or output.is_complex())
                and output.itemsize > 1
            ):
                values = torch.view_as_real(output.data) if output.is_complex() else output.data
                values.copy_(self._moved(values, name))
        return result
