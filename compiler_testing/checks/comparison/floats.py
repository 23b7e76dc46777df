"""Applying the default rule to the floats of a run. Eager is run again only as far as a difference calls for it."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import torch

from . import limits
from .closeness import rms, why_too_noisy
from .criteria import Criteria
from .half_precision import Deviation, Suspect, deviation, nearest
from .nudging import Nudges
from .outcome import Outcome
from .precision import coarsest_of
from .references import Key, References
from .tolerance import Error, Yardstick, unit_roundoff

_LARGEST_DENSE, _CHUNK = 2**24, 2**18


def _is_coarse(dtype: torch.dtype) -> bool:
    return unit_roundoff(dtype) > unit_roundoff(torch.float32)


def as_floats(value: Any) -> torch.Tensor | None:
    """Return a float, or an array or tensor of them, as a tensor."""
    if isinstance(value, float | complex):  # most often from item(), and so no better than float32
        return torch.tensor(
            value, dtype=torch.complex128 if isinstance(value, complex) else torch.float64, device="cpu"
        )
    if getattr(getattr(value, "dtype", None), "kind", None) in ("f", "c"):
        return torch.as_tensor(value.copy(), device="cpu")
    is_float = isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())
    return value if is_float else None


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().to(torch.complex128 if tensor.is_complex() else torch.float64).flatten()


def flat_values(value: Any) -> torch.Tensor | None:
    """Return the floats of a value in a row, in float64 on the CPU, or None if it has none."""
    return _flat(value, value)


def _flat(value: Any, like: Any) -> torch.Tensor | None:
    """Return the values in a row and in float64, or None if they cannot be matched with those of ``like``."""
    tensor, model = as_floats(value), as_floats(like)
    if tensor is None or model is None or tensor.shape != model.shape or tensor.is_complex() != model.is_complex():
        return None
    if tensor.layout != torch.strided and (tensor.is_mkldnn or tensor.numel() <= _LARGEST_DENSE):
        tensor = tensor.to_dense()
    elif tensor.layout != torch.strided or (model.numel() > _LARGEST_DENSE and model.layout != torch.strided):
        tensor, model = tensor.to_sparse_coo().coalesce(), model.to_sparse_coo().coalesce()
        if not torch.equal(tensor.indices(), model.indices()):
            return None
        tensor = tensor.values()
    return _wide(tensor)


class _Basis(NamedTuple):
    yardstick: Yardstick
    #: Empty if there is no reference to measure it against.
    eagers_error: list[Error]
    description: str
    #: Whether arithmetic in 16 bits has gone into the value.
    is_coarse: bool


class _Sample(NamedTuple):
    """What one nudged run made of one tensor."""

    error: Error
    #: Only for a tensor that was computed in 16 bits.
    deviation: Deviation | None


class FloatJudge:
    def __init__(self, references: References, expected: list[Outcome], criteria: Criteria) -> None:
        self._references, self._criteria = references, criteria
        entries = {(index, path): entry for index, seen in enumerate(expected) for path, entry in seen.entries.items()}
        self._entries = {key: entry for key, entry in entries.items() if as_floats(entry.value) is not None}
        self._written = [key for key, entry in self._entries.items() if entry.is_written]
        self._has_drawn = any(outcome.has_drawn for outcome in expected)
        self._samples: dict[Nudges, dict[Key, list[_Sample]]] = {}

    def complaint(self, key: Key, actual: Any) -> str | None:
        """Say how a result differs from eager's by more than rounding, or return None.

        These are the steps of docs/tolerances.rst, in its order.
        """
        min_snr = self._criteria.tolerances.min_snr
        if min_snr is None and self._is_close_in_chunks(key, actual):
            return None
        got, eager, dtype = self._flat(key, actual), self._eager(key), self._dtype(key)
        if got is None:
            return "other elements are stored"
        if min_snr is not None:
            return why_too_noisy(got, eager, min_snr)
        by_scale = Yardstick(eager, eager, dtype).complaint(got, _is_coarse(dtype))
        if not by_scale and self._is_always_allowed(key, got):
            return None
        if not self.is_repeatable(key):
            return by_scale and f"{by_scale}. Judged against eager by scale, as eager itself differs from run to run"
        basis = self._basis(key)
        found = by_scale and self._beyond_the_error_limit(key, basis, got)
        found = found or self._beyond_half_precision(key, basis, got)
        if not found or self._takes_after_distrusted_run(key, basis, got):
            return None
        return f"{found}. Judged against {basis.description}"

    def has_missed_write(self, key: Key, unchanged: Any) -> bool:
        """Whether eager's write is a real one, which a small update is even if it could pass for rounding."""
        old, eager, precise = self._flat(key, unchanged), self._eager(key), self._precise(key)
        if old is None or precise is None:
            return True
        change = (precise - old).abs()
        is_agreed = (eager - precise).abs() < limits.WRITE_ERROR * change
        is_clear = is_agreed & (change > limits.CLEAR_WRITE * unit_roundoff(self._dtype(key)) * old.abs())
        return bool(is_clear.any()) or int(is_agreed.sum()) > limits.WRITTEN_SHARE * old.numel()

    # The ways to pass

    def _is_close_in_chunks(self, key: Key, actual: Any) -> bool:
        """Make the first test for a large tensor, whose copies in float64 would take many times its memory."""
        value, dtype = self._entries[key].value, self._dtype(key)
        is_large = isinstance(value, torch.Tensor) and value.layout == torch.strided and value.numel() > _CHUNK
        if not is_large or _is_coarse(dtype) or actual.layout != torch.strided:
            return False
        for got, wanted in zip(actual.flatten().split(_CHUNK), value.flatten().split(_CHUNK), strict=True):
            got, wanted = _wide(got), _wide(wanted)
            if Yardstick(wanted, wanted, dtype).complaint(got, is_coarse=False):
                return False
        return True

    def _is_always_allowed(self, key: Key, got: torch.Tensor) -> bool:
        """Whether a result needs no closer look, as it is not in 16 bits or is within a few of their roundings."""
        dtype = self._dtype(key)
        return dtype.itemsize != 2 or not self._suspect(key, deviation(got, self._eager(key)), dtype).complaint()

    def _beyond_the_error_limit(self, key: Key, basis: _Basis, got: torch.Tensor) -> str | None:
        """Hold a result to eager's own error, then to that of the usual nudged runs, then to that of the rare ones."""
        check = functools.partial(basis.yardstick.complaint, got, basis.is_coarse)
        if not check(basis.eagers_error):
            return None
        usual = basis.eagers_error + [sample.error for sample in self._nudged(key, basis, Nudges.usual())]
        if not check(usual):
            return None
        return check(usual, [sample.error for sample in self._nudged(key, basis, Nudges.rare())])

    def _beyond_half_precision(self, key: Key, basis: _Basis, got: torch.Tensor) -> str | None:
        """Take the closer look at a result that was computed in 16 bits."""
        widened, criteria = self._references.widened, self._criteria
        coarsest = coarsest_of([self._dtype(key).to_real(), widened.coarsest])
        if not basis.is_coarse or coarsest.itemsize != 2:
            return None
        found = nearest(deviation(got, self._eager(key)), deviation(got, basis.yardstick.baseline))
        suspect = self._suspect(key, found, coarsest)
        if criteria.computes_in or criteria.reference_device or widened.has_shortcut or not basis.eagers_error:
            suspect.slack = limits.SLACK
        if not suspect.complaint():
            return None

        def deviations(nudges: Nudges) -> list[Deviation]:
            return [sample.deviation for sample in self._nudged(key, basis, nudges) if sample.deviation]

        usual = deviations(Nudges.usual()) + deviations(Nudges.more_of_the_usual())
        if not usual or not suspect.complaint(usual):  # with no nudged run of this value, the error limit decides
            return None
        return suspect.complaint(usual, deviations(Nudges.rare()))

    def _takes_after_distrusted_run(self, key: Key, basis: _Basis, got: torch.Tensor) -> bool:
        """Whether a result is right where eager is not, as when eager's kernel rounds a constant to 16 bits.

        A float64 run that is not trusted widens nothing, but a result may lie as near to it as it may to eager.
        """
        precise = self._precise(key)
        if precise is None or basis.eagers_error:
            return False
        moved = got - precise + self._eager(key)
        return not (self._beyond_the_error_limit(key, basis, moved) or self._beyond_half_precision(key, basis, moved))

    def _suspect(self, key: Key, found: Deviation, dtype: torch.dtype) -> Suspect:
        entry = self._entries[key]
        return Suspect(found, max(as_floats(entry.value).numel(), 1), unit_roundoff(dtype), entry.kind)  # type: ignore[union-attr]

    # What a result is measured against

    def _flat(self, key: Key, value: Any) -> torch.Tensor | None:
        return _flat(value, self._entries[key].value)

    def _eager(self, key: Key) -> torch.Tensor:
        eager = self._flat(key, self._entries[key].value)
        assert eager is not None
        return eager

    def _precise(self, key: Key) -> torch.Tensor | None:
        value = self._references.precise.values.get(key)
        if isinstance(value, torch.Tensor) and value.itemsize > 1 and value.dtype.to_real() != torch.float64:
            return None  # something on its way was not widened
        return self._flat(key, value)

    def _dtype(self, key: Key) -> torch.dtype:
        """Return the precision that a value is held to."""
        value = self._entries[key].value
        own = torch.float32 if isinstance(value, float | complex) else as_floats(value).dtype  # type: ignore[union-attr]
        return coarsest_of([own, self._criteria.computes_in or own])

    @functools.cached_property
    def _largest(self) -> float:
        return max((rms(flat[flat.isfinite()]) for flat in map(self._eager, self._entries)), default=0.0)

    def _zero_floor(self, key: Key) -> float:
        return min(limits.ZERO_AT_MOST, limits.ZERO_ROUNDINGS * unit_roundoff(self._dtype(key)) * self._largest)

    def is_repeatable(self, key: Key) -> bool:
        """Whether eager gives the same result twice, but for rounding.

        If state that is out of reach changes the result, further runs would pass that off as rounding.
        """
        eager, again = self._eager(key), self._flat(key, self._references.repeat.values.get(key))
        if again is None:
            return True
        finite = eager.isfinite()
        share = max(limits.TRUSTED_ERROR, limits.FACTOR_IN_16_BITS * unit_roundoff(self._dtype(key)))
        spread = rms((again - eager)[finite])
        if spread <= max(share * rms(eager[finite]), self._zero_floor(key)):
            return True
        # Atomic additions round in another order each time. Both runs then err alike, and float64 runs agree.
        precise = self._precise(key)
        if precise is None or rms((eager - precise)[finite]) > limits.WORST_RUN * rms((again - precise)[finite]):
            return False
        twice = self._flat(key, self._references.precise_repeat.values.get(key))
        return twice is not None and rms((twice - precise)[finite]) <= limits.TRUSTED_ERROR * spread

    def is_within_eagers_error(self, key: Key, actual: Any) -> bool:
        """Whether a result is as near to eager as that is to a float64 run, even to one that is too far to trust."""
        got, eager, precise = self._flat(key, actual), self._eager(key), self._precise(key)
        if got is None or precise is None or self._has_drawn or self._references.widened.has_drawn:
            return False
        is_distrusted = not self._basis(key).eagers_error and self._criteria.tolerances.min_snr is None
        return is_distrusted and rms(got - eager) <= limits.WORST_RUN * rms(eager - precise) < math.inf

    @functools.cached_property
    def _drift(self) -> dict[Key, float]:
        """How far nudges move each value from eager's. They leave the dtype, and so the random numbers, alone."""
        found = dict.fromkeys(self._written, 0.0)
        for values in self._references.nudged(dataclasses.replace(Nudges.usual(), in_backward=True), None):
            for key in self._written:
                if (flat := self._flat(key, values.get(key))) is not None:
                    found[key] = max(found[key], rms((flat - self._eager(key)).nan_to_num(0.0, 0.0, 0.0)))
        return found

    def _why_distrusted(self, key: Key, error: Error, scale: float, may_be_coarse: bool) -> str | None:
        if error.rms <= limits.TRUSTED_ERROR * scale:
            return None
        if not may_be_coarse or error.rms > limits.TRUSTED_ERROR_IN_16_BITS * scale:
            return "the float64 run is too far from eager to be a reference"
        # A kernel may deal out the same random numbers in another order in float64, as CUDA's dropout does.
        has_drawn = self._has_drawn or self._references.widened.has_drawn
        if has_drawn and error.rms > limits.TRUSTED_WITH_DRAWS * self._drift[key]:
            return "the float64 run seems to have drawn other random numbers"
        return None

    def _is_zero(self, error: Error, scale: float) -> bool:
        """Whether a value is zero but for rounding, as the gradient of a bias before a batch norm is."""
        return scale <= limits.ZERO_IN_FLOAT64 * error.rms and error.rms <= limits.ZERO_IN_EAGER * self._largest

    def _basis(self, key: Key) -> _Basis:
        """Choose the float64 run if it can be trusted, and otherwise eager."""
        eager, precise, dtype = self._eager(key), self._precise(key), self._dtype(key)
        widened = self._references.widened
        may_be_coarse = _is_coarse(dtype) or _is_coarse(widened.coarsest)
        why: str | None
        if precise is None:
            why = f"no float64 run was possible ({self._references.precise.problem or 'it did not give this value'})"
        elif widened.coarsest == torch.float64 and dtype.to_real() == torch.float64:
            why = "nothing is more precise than float64"
        else:
            name = "a float64 run" + (" on the CPU" if widened.device else "")
            yardstick = Yardstick(eager, precise, dtype)
            error = yardstick.error_of(eager)
            if self._is_zero(error, yardstick.scale):
                yardstick = Yardstick(eager, precise, dtype, self._zero_floor(key))
                return _Basis(yardstick, [error], f"{name}, where it is zero", is_coarse=False)
            why = self._why_distrusted(key, error, yardstick.scale, may_be_coarse)
            if not why:
                is_coarse = _is_coarse(dtype) or error.rms > limits.TRUSTED_ERROR * yardstick.scale
                return _Basis(yardstick, [error], f"{name}, where eager's error is {error.rms:.2g}", is_coarse)
        yardstick = Yardstick(eager, eager, dtype, 0 if eager.any() else self._zero_floor(key))
        return _Basis(yardstick, [], f"eager by scale, as {why}", may_be_coarse)

    def _nudged(self, key: Key, basis: _Basis, nudges: Nudges) -> list[_Sample]:
        # Without a reference, nothing else shows the rounding of the backward pass.
        if self._entries[key].kind == "gradients" and (self._criteria.computes_in or not basis.eagers_error):
            nudges = dataclasses.replace(nudges, in_backward=True)
        if nudges not in self._samples:
            self._samples[nudges] = self._run_nudged(nudges)
        return self._samples[nudges].get(key, [])

    def _run_nudged(self, nudges: Nudges) -> dict[Key, list[_Sample]]:
        """Run eager with nudged values. Only the errors are kept, as the runs may be large."""
        bases = {key: self._basis(key) for key in self._written}
        found: dict[Key, list[_Sample]] = {}
        for values in self._references.nudged(nudges, self._criteria.computes_in):
            for key, basis in bases.items():
                if (flat := self._flat(key, values.get(key))) is not None:
                    closer = deviation(flat, basis.yardstick.baseline) if basis.is_coarse else None
                    found.setdefault(key, []).append(_Sample(basis.yardstick.error_of(flat), closer))
        return found
