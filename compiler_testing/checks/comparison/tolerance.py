"""The error limit: an error is allowed if it is of the size that rounding gives eager itself."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch

from . import limits
from .closeness import default_tolerances, rms


def unit_roundoff(dtype: torch.dtype) -> float:
    """Return the rounding that a dtype is held to."""
    return max(torch.finfo(dtype).eps / 2, limits.FLOAT64_ROUNDING)


class Error(NamedTuple):
    rms: float
    #: The most by which one element exceeds its own rounding.
    peak: float
    #: The same without the huge elements, such as those of a mask.
    peak_of_rest: float


_NO_ERROR = Error(0.0, 0.0, 0.0)


class Yardstick:
    """Measures one tensor against ``baseline``, wherever that and eager's own values are finite.

    All tensors are flat and wide, and ``dtype`` is the one that they had. ``zero_floor`` is the error that is
    allowed in a tensor that is zero but for rounding, and so has no scale of its own.
    """

    def __init__(self, eager: torch.Tensor, baseline: torch.Tensor, dtype: torch.dtype, zero_floor: float = 0) -> None:
        self._eager, self._dtype, self._unit, self._zero_floor = eager, dtype, unit_roundoff(dtype), zero_floor
        self._finest = torch.finfo(dtype).tiny * self._unit
        self.baseline = baseline
        self._finite = eager.isfinite() & (baseline.abs() <= torch.finfo(dtype).max)
        self._finite_baseline = baseline[self._finite]
        self._sizes = self._finite_baseline.abs()
        self.scale = rms(self._sizes)
        sizes = self._sizes[self._sizes > 0]
        rank = int(sizes.numel() * limits.SMALL_ELEMENTS) + 1
        self._small = float(sizes.kthvalue(rank).values) if sizes.numel() else 0.0
        self._is_huge = self._sizes > limits.HUGE_ELEMENT * self._small

    def _errors(self, values: torch.Tensor) -> torch.Tensor:
        return (values[self._finite] - self._finite_baseline).abs()

    def error_of(self, values: torch.Tensor) -> Error:
        errors = self._errors(values).nan_to_num(0.0, 0.0)
        excess = (errors - self._unit * self._sizes).clamp(min=0)
        if not excess.numel():
            return _NO_ERROR
        return Error(rms(errors), float(excess.max()), float(excess.masked_fill(self._is_huge, 0).max()))

    def _typical_rounding(self) -> float:
        """Return the rounding of a typical element. Huge ones, such as those of a mask, must not hide the rest."""
        return max(self._unit * min(self.scale, limits.TYPICAL_ELEMENT * self._small), self._finest)

    def _factor(self, is_coarse: bool) -> float:
        if self._dtype.itemsize == 1:
            return limits.FACTOR_IN_8_BITS
        return limits.FACTOR_IN_16_BITS if is_coarse else limits.FACTOR

    def _agrees_where_not_finite(self, values: torch.Tensor) -> bool:
        got, eager, baseline = (tensor[~self._finite] for tensor in (values, self._eager, self.baseline))
        options = {"rtol": limits.FACTOR_IN_16_BITS * self._unit, "atol": 0.0, "equal_nan": True}
        return bool((got.isclose(eager, **options) | got.isclose(baseline, **options)).all())  # type: ignore[arg-type]

    def _is_negligible(self, values: torch.Tensor) -> bool:
        got, eager = values[self._finite], self._eager[self._finite]
        is_close = bool(got.isclose(eager, *default_tolerances(self._dtype)).all())
        return is_close and rms(got - eager) <= limits.NEGLIGIBLE * rms(eager)

    def complaint(
        self, values: torch.Tensor, is_coarse: bool, usual: Sequence[Error] = (), rare: Sequence[Error] = ()
    ) -> str | None:
        """Say how a result is too far off, or return None.

        ``usual`` are errors that eager makes all the time, and ``rare`` those that it is seen to make at all, as when
        rounding tips a ReLU or the choice of an expert.
        """
        errors = self._errors(values)
        if not (self._agrees_where_not_finite(values) and bool(errors.isfinite().all())):
            return "NaN or infinity is in other places"
        median = Error(*(statistics.median(column) for column in zip(*usual or [_NO_ERROR], strict=True)))
        worst = Error(*map(max, zip(median, *rare, *usual, strict=True)))
        factor = self._factor(is_coarse)
        noise = median.rms + self._unit * self.scale + self._finest
        allowed = max(factor * noise, limits.WORST_RUN * worst.rms, self._zero_floor)
        for_huge, each = (
            max(factor * (usual_peak + self._typical_rounding()), limits.WORST_RUN * worst_peak, self._zero_floor)
            for usual_peak, worst_peak in ((median.peak, worst.peak), (median.peak_of_rest, worst.peak_of_rest))
        )
        excess = errors - factor * self._unit * self._sizes
        too_far = torch.where(self._is_huge, excess > for_huge, excess > each)
        if (rms(errors) <= allowed and not too_far.any()) or self._is_negligible(values):
            return None
        if rms(errors) > allowed:
            return f"the RMS error is {rms(errors):.2g} on a scale of {self.scale:.2g}, and {allowed:.2g} is allowed"
        return f"{int(too_far.sum())} of {values.numel()} elements are off by more than the {each:.2g} allowed"
