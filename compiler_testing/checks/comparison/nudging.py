"""Running eager code with other rounding errors, such as another correct implementation might make."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Collection
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..._base.blocks import Manager
from . import internals, limits, walk
from .precision import coarsest_of, replace_values, shortcut
from .variations import Variation

# Operations that only move or choose values. Both sides get those exactly alike.
_EXACT = re.compile(
    r"__get|__set|^_?_?(to|float|double|half|bfloat16|type|type_as|cpu|cuda|abs|neg|relu6?|a?m(ax|in)(imum)?)_?_?$|"
    r"clone|contiguous|detach|reshape|flatten|cat|stack|pad|repeat|tile|roll|flip|tri[lu]|index|gather|select|"
    r"embedding|where|masked|clamp|clip|sort|topk|max_pool|round|floor|ceil|trunc|sign|_like|^new_"
)
# Sums, whose error is a share of their terms however small the result is.
_SUMS = re.compile(r"mm|matmul|linear|conv|einsum|norm|lstm|gru|rnn")


@dataclasses.dataclass(frozen=True)
class Nudges:
    """Some runs, in which each result that was rounded is moved by up to so many times the precision of its dtype."""

    seeds: range
    steps: float
    steps_in_16_bits: float
    #: Whether every gradient is moved too. Those of operations that may use TF32 always are.
    in_backward: bool = False

    @classmethod
    def usual(cls) -> Nudges:
        return cls(range(limits.USUAL_RUNS), limits.NUDGE, limits.NUDGE_IN_16_BITS)

    @classmethod
    def rare(cls) -> Nudges:
        start = cls.usual().seeds.stop
        return cls(range(start, start + limits.RARE_RUNS), limits.RARE_NUDGE, limits.RARE_NUDGE_IN_16_BITS)

    @classmethod
    def more_of_the_usual(cls) -> Nudges:
        start = cls.rare().seeds.stop
        return dataclasses.replace(cls.usual(), seeds=range(start, start + limits.MORE_RUNS_IN_16_BITS))


def _memory(tensor: torch.Tensor) -> int:
    """Identify a tensor's memory. Where a tensor has no address, it counts as having memory of its own."""
    return tensor.untyped_storage().data_ptr() if internals.is_plain(tensor) else id(tensor)


def _largest(values: torch.Tensor) -> float:
    return float(values.abs().nan_to_num(0.0, 0.0, 0.0).max())


def _is_rounded(value: Any) -> bool:
    """Whether this is a dense tensor of floats that can be moved."""
    if not isinstance(value, torch.Tensor) or not (internals.is_plain(value) or internals.is_storageless(value)):
        return False
    return (value.is_floating_point() or value.is_complex()) and value.itemsize > 1 and value.numel() > 0


class Nudged(Variation, TorchFunctionMode):
    """One run of ``nudges``, of code that is meant for ``devices`` and may be computed in ``computes_in``.

    Equal values stay equal, and round ones stay as they are: code that is exact on them has to remain so.
    """

    def __init__(
        self, seed: int, nudges: Nudges, devices: Collection[str] = (), computes_in: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self._seed, self._nudges, self._devices = seed, nudges, devices
        self._computes_in = computes_in or torch.float64

    def applied(self, roots: Any) -> Manager:
        if self._computes_in != torch.float64:
            replace_values(walk.tensors(roots), self._rounded)
        return self

    def _rounded(self, values: torch.Tensor) -> torch.Tensor:
        if values.is_complex():
            return values.clone()
        return values.to(coarsest_of([values.dtype, self._computes_in])).to(values.dtype, copy=True)

    def _steps(self, dtype: torch.dtype) -> float:
        steps = self._nudges.steps_in_16_bits if dtype.itemsize == 2 else self._nudges.steps
        return steps * torch.finfo(dtype).eps

    def _inside(self, name: str, values: torch.Tensor) -> torch.dtype:
        """Return the precision in which the terms of a sum are taken."""
        if values.dtype != torch.float32:
            return torch.float32
        return shortcut(name, self._devices or [values.device.type])

    def _moved(self, name: str, values: torch.Tensor) -> torch.Tensor:
        if values.is_complex():
            return torch.view_as_complex(self._moved(name, torch.view_as_real(values.resolve_conj())).contiguous())
        dtype = coarsest_of([values.dtype, self._computes_in])
        exact = values.detach().cpu().to(dtype).to(torch.float64)  # in this order, as MPS has no float64
        digits = exact.frexp().mantissa.abs()
        is_round = ((digits * 2**limits.ROUND_BITS).frac() == 0) | ~exact.isfinite()
        reach = self._steps(dtype) * exact.abs()
        if _SUMS.search(name) and dtype != torch.float64:
            reach += self._steps(self._inside(name, values)) * exact.abs().nanmedian()
        moved = torch.where(is_round, exact, exact + reach * torch.sin(digits * (12345.678 * (self._seed + 1))))
        return moved.to(dtype).to(values.dtype).to(values.device)

    def _check(self, moved: torch.Tensor, values: torch.Tensor) -> None:
        """Check that a nudged copy is what it should be.

        A device that garbles a copy would pass that off as rounding, so ask the device itself.
        """
        if not _largest(moved - values) <= limits.LARGEST_NUDGE * _largest(values):
            raise ValueError(f"a nudge on {values.device.type} gave other values")

    def _moved_gradient(self, name: str, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None or not _is_rounded(gradient):
            return None
        moved = self._moved(name, gradient)
        self._check(moved, gradient.detach())
        return moved

    def _nudge(self, name: str, output: torch.Tensor) -> torch.Tensor:
        before = output.detach().clone()
        if internals.is_plain(output):
            output.data.copy_(self._moved(name, before))  # unseen by autograd, which may have saved it
        else:
            output = output + (self._moved(name, before) - before).nan_to_num(0.0, 0.0, 0.0)
        self._check(output.detach(), before)
        if output.grad_fn is not None and (self._nudges.in_backward or self._inside(name, output) != torch.float32):
            output.register_hook(functools.partial(self._moved_gradient, name))
        return output

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        result = func(*args, **kwargs)
        if _EXACT.search(name):
            return result
        given = {_memory(value) for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)}
        if not given:
            return result

        def is_new(output: Any) -> bool:
            if not _is_rounded(output) or _memory(output) in given or 0 in output.stride():
                return False
            return internals.is_plain(output) or (output is result and internals.base_of(output) is None)

        if not isinstance(result, tuple):
            return self._nudge(name, result) if is_new(result) else result
        for output in filter(is_new, result):
            self._nudge(name, output)
        return result
