"""The closer look at results that were computed in 16 bits.

There, rounding is as large as many plain faults, so a multiple of eager's error would let those pass. But rounding has
no direction, and correct code stays below the error of runs whose rounding has been made about twice as large.
"""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch

from . import limits
from .closeness import rms
from .criteria import Kind

_ENOUGH = 2**16  # elements to take a slope from


class Deviation(NamedTuple):
    """How a tensor differs from a baseline. Each figure is a share of the baseline's size."""

    rms: float
    peak: float
    #: By how much it is too large throughout.
    slope: float
    #: The error that no scaling explains.
    scatter: float
    #: The error in those elements that are exactly zero.
    zeroed: float


def _slope(errors: torch.Tensor, baseline: torch.Tensor) -> float:
    """Return the mean of the middle half of the relative errors, in which an element weighs as much as it is large."""
    step = -(-baseline.numel() // _ENOUGH)
    errors, baseline = errors[::step], baseline[::step]
    shares, order = (errors / baseline).real.nan_to_num(0.0, 0.0, 0.0).sort()
    weights = baseline.abs()[order]
    end = weights.cumsum(0)
    weights = (end.clamp(max=0.75 * end[-1]) - (end - weights).clamp(min=0.25 * end[-1])).clamp(min=0)
    return float((shares @ weights / weights.sum()).nan_to_num(0.0))


def deviation(values: torch.Tensor, baseline: torch.Tensor) -> Deviation:
    """Measure how one tensor departs from another.

    Both tensors are flat and wide. Elements that are not finite are judged elsewhere.
    """
    finite = values.isfinite() & baseline.isfinite()
    baseline = baseline[finite]
    scale = rms(baseline)
    if not scale:
        return Deviation(0.0, 0.0, 0.0, 0.0, 0.0)
    errors = values[finite] - baseline
    slope = _slope(errors, baseline)
    peak = float((errors.abs() / (baseline.abs() + scale)).max())
    scatter, zeroed = rms(errors - slope * baseline), rms(errors * (values[finite] == 0))
    return Deviation(rms(errors) / scale, peak, slope, scatter / scale, zeroed / scale)


def nearest(from_eager: Deviation, from_reference: Deviation) -> Deviation:
    """Return the smaller deviation of each kind, as a result may take after eager or after the float64 run."""
    return Deviation(*(min(pair, key=abs) for pair in zip(from_eager, from_reference, strict=True)))


@dataclasses.dataclass
class Suspect:
    """A result, which has ``count`` elements and was computed with roundings of the size ``unit``."""

    found: Deviation
    count: int
    unit: float
    kind: Kind
    #: What each limit is multiplied by.
    slack: float = 1.0

    def _allowed_slope(self, usual: Sequence[Deviation]) -> float:
        spread = math.sqrt(statistics.fmean(run.slope**2 for run in usual))
        scatter = statistics.fmean(run.scatter for run in usual)
        if self.found.scatter < scatter:
            spread *= max(self.found.scatter / scatter, limits.LEAST_SCATTER)
        return limits.SLOPE * (1 + limits.SLOPE_OF_FEW / math.sqrt(self.count)) * spread

    def _allowed_peak(self, usual: Sequence[Deviation], worst: float) -> float:
        median = statistics.median(run.peak for run in usual)
        if self.kind == "values" and self.count >= limits.MANY_ELEMENTS and worst <= limits.TIPPED * median:
            return limits.MEDIAN_PEAK * median  # such a peak varies little from run to run
        return limits.WORST_RUN_IN_16_BITS * worst

    def complaint(self, usual: Sequence[Deviation] = (), rare: Sequence[Deviation] = ()) -> str | None:
        """Say how a result is too far off, or return None.

        ``usual`` are the deviations of nudged runs, and ``rare`` those of runs that were nudged further.
        """
        allowed_rms = zeroed = limits.LEAST_RMS * self.unit
        peak, slope = limits.LEAST_PEAK * self.unit, limits.LEAST_SLOPE * self.unit
        if usual:
            worst = Deviation(*map(max, zip(*usual, *rare, strict=True)))
            allowed_rms = max(allowed_rms, limits.WORST_RUN_IN_16_BITS * worst.rms)
            zeroed = max(zeroed, limits.ZEROED * worst.zeroed)
            peak = max(peak, self._allowed_peak(usual, worst.peak))
            slope = max(slope, self._allowed_slope(usual))
        allowed_rms, peak, slope, zeroed = (self.slack * limit for limit in (allowed_rms, peak, slope, zeroed))

        found = self.found
        if abs(found.slope) > slope:
            direction = "large" if found.slope > 0 else "small"
            return f"it is {abs(found.slope):.2%} too {direction} throughout, and rounding explains {slope:.2%}"
        if found.rms > allowed_rms:
            return f"the RMS error is {found.rms:.2%} of the scale, and rounding explains {allowed_rms:.2%}"
        if found.zeroed > zeroed:
            return f"elements that make up {found.zeroed:.2%} of the scale are zero, and rounding explains {zeroed:.2%}"
        if found.peak > peak and self.kind != "gradients":  # one ReLU that tips changes an element of a gradient wholly
            return f"an element is off by {found.peak:.2%}, and rounding explains {peak:.2%}"
        return None
