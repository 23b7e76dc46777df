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

from .criteria import Kind
from .tolerance import rms

# The figures were tuned with benchmarks/calibration, and docs/tolerances.rst lists them.
# What is always allowed, in roundings of the dtype. Two roundings of one factor can scale a whole tensor.
_LEAST_RMS, _LEAST_PEAK, _LEAST_SLOPE = 2.0, 3.0, 2.1
# Times the worst nudged run. A gradient gets more, as its backward pass may be summed in another way.
_WORST_FACTOR, _GRADIENTS_FACTOR = 1.3, 1.5
# Times the median nudged run, for an output with so many elements that its peak varies little from run to run.
_PEAK_FACTOR, _MANY = 0.9, 512
# Times the standard deviation of the nudged runs' slopes, for a large tensor.
_SLOPE_FACTOR = 3.5
# A result that scatters less than the nudged runs is held to a smaller slope, down to this share.
_LEAST_SCATTER = 0.45
# Fewer elements say nothing about scatter, and more are not needed for a slope.
_FEW, _ENOUGH = 16, 2**16
# A run with this many times the median's peak has had a threshold tipped, as in the choice of an expert.
_TIPPED = 2.2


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
    """Return the smaller deviation of each kind.

    A result may take after eager or after the float64 run, or lie between the two.
    """
    slope = min(from_eager.slope, from_reference.slope, key=abs)
    if from_eager.slope * from_reference.slope <= 0:
        slope = 0.0
    return Deviation(*map(min, from_eager, from_reference))._replace(slope=slope)


@dataclasses.dataclass
class Suspect:
    """A result, which has ``count`` elements and was computed with roundings of the size ``unit``."""

    found: Deviation
    count: int
    unit: float
    kind: Kind
    #: What each limit is multiplied by.
    slack: float = 1.0

    def _allowed_slope(self, runs: Sequence[Deviation]) -> float:
        spread = math.sqrt(statistics.fmean(run.slope**2 for run in runs))
        scatter = statistics.fmean(run.scatter for run in runs)
        if self.count >= _FEW and self.found.scatter < scatter:
            spread *= max(self.found.scatter / scatter, _LEAST_SCATTER)
        for_size = 1 + 6 / math.sqrt(self.count)  # the slope of a few elements has heavier tails
        return _SLOPE_FACTOR * for_size * (spread + self.unit / 10)

    def complaint(self, usual: Sequence[Deviation] = (), rare: Sequence[Deviation] = ()) -> str | None:
        """Say how a result is too far off, or return None.

        ``usual`` are eager's own deviations, and ``rare`` those of runs that were nudged further.
        """
        is_gradient = self.kind == "gradients"
        allowed_rms, peak, slope = (least * self.unit for least in (_LEAST_RMS, _LEAST_PEAK, _LEAST_SLOPE))
        zeroed = max([_LEAST_RMS * self.unit, *(2 * run.zeroed for run in (*usual, *rare))])
        if usual:
            median = statistics.median(run.peak for run in usual)
            worst = max(run.peak for run in (*usual, *rare))
            is_steady = self.kind == "values" and worst <= _TIPPED * median
            worst_rms = max(run.rms for run in (usual if is_steady else (*usual, *rare)))
            allowed_rms = max(allowed_rms, (_GRADIENTS_FACTOR if is_gradient else _WORST_FACTOR) * worst_rms)
            peak = max(peak, _PEAK_FACTOR * median if is_steady and self.count >= _MANY else _WORST_FACTOR * worst)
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
        if found.peak > peak and not is_gradient:  # one ReLU that tips changes an element of a gradient wholly
            return f"an element is off by {found.peak:.2%}, and rounding explains {peak:.2%}"
        return None
