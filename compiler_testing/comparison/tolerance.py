"""The default rule for floats: an error is allowed if it is of the size that rounding gives eager itself."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .closeness import default_tolerances

# How many times eager's error is allowed. Another order of summation alone has given 17 in float32.
# In 16 bits nearly all error is the rounding of results, which is alike for any implementation.
_LOOSE, _TIGHT, _TIGHTEST = 48.0, 4.0, 2.0
# With 16 bits in play, the loose factor holds only until it would allow this share of a tensor's scale.
_LOOSE_UP_TO = 6.4e-3
# What assert_close passes, passes, if the error is also below this share of the scale. That admits the
# approximations of fast functions, such as exp(x) - 1 for expm1.
_NEGLIGIBLE = 2.5e-4
_ATOL = 1e-5


def rms(values: torch.Tensor) -> float:
    largest = float(values.abs().max()) if values.numel() else 0.0
    if not 0 < largest < float("inf"):
        return largest
    return largest * float((values.abs() / largest).square().mean().sqrt())  # squares alone could overflow


def unit_roundoff(dtype: torch.dtype) -> float:
    """Return the rounding step that a dtype is held to.

    Code in float64 often has a step in float32, which no run of ours can tell.
    """
    return max(torch.finfo(dtype).eps / 2, 1e-7 / _LOOSE)


class Error(NamedTuple):
    rms: float
    #: The most by which one element exceeds its own rounding.
    peak: float


class Yardstick:
    """Measures one tensor against ``baseline``, wherever that and eager's own values are finite.

    All tensors are flat and wide, and ``dtype`` is the one that they had. ``nil_floor`` is given for a
    tensor that is zero but for rounding, and so has no scale of its own.
    """

    def __init__(
        self, eager: torch.Tensor, baseline: torch.Tensor, dtype: torch.dtype, nil_floor: float | None
    ) -> None:
        self._eager, self._dtype, self._unit, self._nil_floor = eager, dtype, unit_roundoff(dtype), nil_floor
        self.baseline = baseline
        self._finite = eager.isfinite() & (baseline.abs() <= torch.finfo(dtype).max)
        self._finite_baseline = baseline[self._finite]
        self._sizes = self._finite_baseline.abs()
        self.scale = rms(self._sizes)

    def _errors(self, values: torch.Tensor) -> torch.Tensor:
        return (values[self._finite] - self._finite_baseline).abs()

    def error_of(self, values: torch.Tensor) -> Error:
        errors = self._errors(values).nan_to_num(0.0, 0.0)
        excess = (errors - self._unit * self._sizes).clamp(min=0)
        return Error(rms(errors), float(excess.max()) if excess.numel() else 0.0)

    def _floor(self) -> float:
        """Return the rounding of a typical element. Huge ones, such as those of a mask, must not hide the rest."""
        sizes = self._sizes[self._sizes > 0]
        small = float(sizes.kthvalue(sizes.numel() // 10 + 1).values) if sizes.numel() else 0.0
        typical = self._unit * min(self.scale, 64 * small)
        finest = torch.finfo(self._dtype).tiny * self._unit
        return max(typical, min(self._unit * self.scale, _ATOL / _LOOSE), finest)

    def _factor(self, noise: float, is_coarse: bool) -> float:
        if self._dtype.itemsize == 1:
            return _TIGHTEST
        if self._nil_floor is not None or not is_coarse or not noise:
            return _LOOSE
        return min(_LOOSE, max(_TIGHT, _LOOSE_UP_TO * self.scale / noise))

    def _agrees_where_not_finite(self, values: torch.Tensor) -> bool:
        got, eager, baseline = (tensor[~self._finite] for tensor in (values, self._eager, self.baseline))
        options = {"rtol": _TIGHT * self._unit, "atol": 0.0, "equal_nan": True}
        return bool((got.isclose(eager, **options) | got.isclose(baseline, **options)).all())  # type: ignore[arg-type]

    def _is_negligible(self, values: torch.Tensor) -> bool:
        got, eager = values[self._finite], self._eager[self._finite]
        is_close = bool(got.isclose(eager, *default_tolerances(self._dtype)).all())
        return is_close and rms(got - eager) <= _NEGLIGIBLE * rms(eager)

    def complaint(
        self, values: torch.Tensor, usual: Sequence[Error], rare: Sequence[Error], is_coarse: bool
    ) -> str | None:
        """Say how a result is too far off, or return None.

        ``usual`` are errors that eager makes all the time, and ``rare`` those that it is seen to make at all.

        A rare one is a threshold that rounding tips, as in a ReLU or the choice of an expert.
        """
        errors = self._errors(values)
        if not (self._agrees_where_not_finite(values) and bool(errors.isfinite().all())):
            return "NaN or infinity is in other places"
        typical = Error(*(statistics.median(column) for column in zip(*usual or [Error(0.0, 0.0)], strict=True)))
        worst = Error(*map(max, zip(typical, *rare, *usual, strict=True)))
        noise = typical.rms + self._unit * self.scale
        factor, nil_floor = self._factor(noise, is_coarse), self._nil_floor or 0.0
        allowed = max(factor * (noise + torch.finfo(self._dtype).tiny * self._unit), _TIGHTEST * worst.rms, nil_floor)
        each = max(factor * (typical.peak + self._floor()), _TIGHTEST * worst.peak, nil_floor)
        too_far = errors > each + factor * self._unit * self._sizes
        if (rms(errors) <= allowed and not too_far.any()) or self._is_negligible(values):
            return None
        if rms(errors) > allowed:
            return f"the RMS error is {rms(errors):.2g} on a scale of {self.scale:.2g}, and {allowed:.2g} is allowed"
        return f"{int(too_far.sum())} of {values.numel()} elements are off by more than the {each:.2g} allowed"
