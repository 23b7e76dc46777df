"""Applying the default rule to the floats of a run. Eager is run again only as far as a difference calls for it."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .half_precision import Deviation, Suspect, deviation, nearest
from .nudging import Nudged
from .outcome import Outcome
from .precision import Widened
from .tolerance import Error, Yardstick, rms, unit_roundoff
from .variations import Variation

RunEagerly = Callable[[Variation], list[Outcome]]
Key = tuple[int, str]  # the call, and the path in its outcome

# The seeds of some nudged runs, and how far they move a result in 32 bits and in 16.
_USUAL = range(3), 1, 0.5
_MORE_OF_THE_USUAL = range(12, 21), 1, 0.5
_RARE = range(3, 12), 4, 0.75
# Eager's error as a share of the scale, beyond which the float64 run has probably computed something else.
_TRUSTED_ERROR = {False: 1e-4, True: 0.25}
_BACKWARD_ROUNDINGS = 16
_LARGEST_DENSE = 2**24


def _is_coarse(dtype: torch.dtype) -> bool:
    return unit_roundoff(dtype) > unit_roundoff(torch.float32)


def as_floats(value: Any) -> torch.Tensor | None:
    """A float, or an array or tensor of them, as a tensor."""
    if isinstance(value, float | complex):  # most often from item(), and so no better than float32
        return torch.tensor(
            value, dtype=torch.complex128 if isinstance(value, complex) else torch.float64, device="cpu"
        )
    if getattr(getattr(value, "dtype", None), "kind", None) in ("f", "c"):
        return torch.as_tensor(value.copy(), device="cpu")
    is_float = isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())
    return value if is_float else None


def flat_values(value: Any) -> torch.Tensor | None:
    """The floats of a value in a row, in float64 on the CPU, or None if it has none."""
    return _flat(value, value)


def _flat(value: Any, like: Any) -> torch.Tensor | None:
    """The values in a row and in float64, or None if they cannot be matched with those of ``like``."""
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
    return tensor.detach().cpu().to(torch.complex128 if tensor.is_complex() else torch.float64).flatten()


class _Basis(NamedTuple):
    yardstick: Yardstick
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
    def __init__(self, run_eagerly: RunEagerly, expected: list[Outcome]) -> None:
        self._run_eagerly = run_eagerly
        entries = {(index, path): entry for index, seen in enumerate(expected) for path, entry in seen.entries.items()}
        self._expected = {key: entry.value for key, entry in entries.items() if as_floats(entry.value) is not None}
        self._written = [key for key in self._expected if entries[key].is_written]
        self._gradients = {key for key in self._expected if entries[key].kind == "gradients"}
        self._widened = Widened()
        self._samples = functools.cache(self._run_nudged)

    def _run(self, variation: Variation) -> dict[Key, Any] | str:
        """The values of a further eager run, or why there are none."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the first run has given them
                outcomes = self._run_eagerly(variation)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        values = {(index, path): e.value for index, seen in enumerate(outcomes) for path, e in seen.entries.items()}
        errors = list(filter(None, (seen.error or seen.backward_error for seen in outcomes)))
        return values if values or not errors else f"{type(errors[0]).__name__}: {errors[0]}"

    @functools.cached_property
    def _reference(self) -> dict[Key, Any] | str:
        return self._run(self._widened)

    @functools.cached_property
    def _repeat(self) -> dict[Key, Any] | str:
        return self._run(Variation())

    def _is_repeatable(self, key: Key, eager: torch.Tensor) -> bool:
        """If state that is out of reach changes the result, further runs would pass that off as rounding."""
        again = None if isinstance(self._repeat, str) else _flat(self._repeat.get(key), self._expected[key])
        if again is None:
            return True
        finite, unit = eager.isfinite(), unit_roundoff(self._dtype(key))
        share = max(_TRUSTED_ERROR[False], 4 * unit)
        return rms((again - eager)[finite]) <= max(share * rms(eager[finite]), self._nil_floor(key))

    def _nil_floor(self, key: Key) -> float:
        return min(1e-5, 64 * unit_roundoff(self._dtype(key)) * self._largest)

    @functools.cached_property
    def _largest(self) -> float:
        scales = [rms(flat[flat.isfinite()]) for v in self._expected.values() if (flat := _flat(v, v)) is not None]
        return max(scales, default=0.0)

    def _dtype(self, key: Key) -> torch.dtype:
        value = self._expected[key]
        return torch.float32 if isinstance(value, float | complex) else as_floats(value).dtype  # type: ignore[union-attr]

    def _precise(self, key: Key) -> torch.Tensor | None:
        return None if isinstance(self._reference, str) else _flat(self._reference.get(key), self._expected[key])

    def _basis(self, key: Key) -> _Basis:
        value, dtype, reference = self._expected[key], self._dtype(key), self._reference
        eager = _flat(value, value)
        assert eager is not None
        precise, may_be_coarse = self._precise(key), _is_coarse(dtype) or _is_coarse(self._widened.coarsest)
        nil_floor = self._nil_floor(key)
        if self._widened.coarsest == torch.float64 and dtype.to_real() == torch.float64:
            why = "nothing is more precise than float64"
        elif precise is None:
            cause = reference.splitlines()[0] if isinstance(reference, str) else "it did not give this value"
            why = f"no float64 run was possible ({cause})"
        else:
            yardstick = Yardstick(eager, precise, dtype, None)
            error = yardstick.error_of(eager)
            if yardstick.scale <= max(1e-3 * error.rms, 1e-14 * self._largest):
                return _Basis(
                    Yardstick(eager, precise, dtype, nil_floor), [error], "a float64 run, where it is zero", False
                )
            if error.rms <= _TRUSTED_ERROR[may_be_coarse] * yardstick.scale:
                is_coarse = _is_coarse(dtype) or (may_be_coarse and error.rms > _TRUSTED_ERROR[False] * yardstick.scale)
                return _Basis(yardstick, [error], f"a float64 run, where eager's error is {error.rms:.2g}", is_coarse)
            why = "the float64 run is too far from eager to be a reference"
        is_nil = not eager.any()
        yardstick = Yardstick(eager, eager, dtype, nil_floor if is_nil else None)
        return _Basis(yardstick, [], f"eager by scale, as {why}", may_be_coarse)

    def _run_nudged(self, seeds: range, *steps: float) -> dict[Key, list[_Sample]]:
        """Only the errors are kept, as the runs may be large."""
        bases = {key: self._basis(key) for key in self._written}
        found: dict[Key, list[_Sample]] = {}
        for seed in seeds:
            values = self._run(Nudged(seed, *steps))
            for key, basis in bases.items():
                if not isinstance(values, str) and (flat := _flat(values.get(key), self._expected[key])) is not None:
                    closer = deviation(flat, basis.yardstick.baseline) if basis.is_coarse else None
                    found.setdefault(key, []).append(_Sample(basis.yardstick.error_of(flat), closer))
        return found

    def _errors(self, key: Key, runs: tuple[Any, ...]) -> list[Error]:
        return [sample.error for sample in self._samples(*runs).get(key, [])]

    def _deviations(self, key: Key, runs: tuple[Any, ...]) -> list[Deviation]:
        return [sample.deviation for sample in self._samples(*runs).get(key, []) if sample.deviation]

    def complaint(self, key: Key, actual: Any) -> str | None:
        value, dtype = self._expected[key], self._dtype(key)
        got, eager = _flat(actual, value), _flat(value, value)
        if got is None or eager is None:
            return "other elements are stored"
        by_scale = Yardstick(eager, eager, dtype, None).complaint(got, [], [], _is_coarse(dtype))
        if not by_scale and not (dtype.itemsize == 2 and self._suspect(key, deviation(got, eager), dtype).complaint()):
            return None
        if not self._is_repeatable(key, eager):
            return by_scale and f"{by_scale}. Judged against eager by scale, as eager itself differs from run to run"
        basis = self._basis(key)
        found = by_scale and self._beyond_eagers_error(key, basis, got, eager)
        found = found or self._beyond_half_precision(key, basis, got, eager)
        return found and f"{found}. Judged against {basis.description}"

    def _beyond_eagers_error(self, key: Key, basis: _Basis, got: torch.Tensor, eager: torch.Tensor) -> str | None:
        check = functools.partial(basis.yardstick.complaint, got, is_coarse=basis.is_coarse)
        if not check(basis.eagers_error, []) or self._is_better_than_eager(key, got, eager):
            return None
        usual = basis.eagers_error + self._errors(key, _USUAL)
        unseen = []
        if not basis.eagers_error and key in self._gradients:  # only a reference shows a backward's rounding
            size = _BACKWARD_ROUNDINGS * unit_roundoff(self._dtype(key)) * basis.yardstick.scale
            unseen = [Error(size, 3 * size)]
        return check(usual, unseen) and check(usual, unseen + self._errors(key, _RARE))

    def _suspect(self, key: Key, found: Deviation, dtype: torch.dtype) -> Suspect:
        count = max(as_floats(self._expected[key]).numel(), 1)  # type: ignore[union-attr]
        return Suspect(found, count, unit_roundoff(dtype), key in self._gradients)

    def _beyond_half_precision(self, key: Key, basis: _Basis, got: torch.Tensor, eager: torch.Tensor) -> str | None:
        coarsest = max(self._dtype(key), self._widened.coarsest, key=unit_roundoff)
        if not (basis.is_coarse and basis.eagers_error) or coarsest.itemsize != 2:
            return None
        reference = basis.yardstick.baseline
        suspect = self._suspect(key, nearest(deviation(got, eager), deviation(got, reference)), coarsest)
        if not suspect.complaint():
            return None
        usual = [
            deviation(eager, reference),
            *self._deviations(key, _USUAL),
            *self._deviations(key, _MORE_OF_THE_USUAL),
        ]
        if len(usual) == 1:  # no nudged run gave this value
            return None
        return suspect.complaint(usual) and suspect.complaint(usual, self._deviations(key, _RARE))

    def has_missed_write(self, key: Key, unchanged: Any) -> bool:
        """Whether eager's write is a real one, which a small update is even if it could pass for rounding."""
        value, dtype = self._expected[key], self._dtype(key)
        old, eager, precise = _flat(unchanged, value), _flat(value, value), self._precise(key)
        if old is None or eager is None or precise is None:
            return True
        change = (precise - old).abs()
        is_agreed = (eager - precise).abs() < change / 2
        is_clear = is_agreed & (change > 3 * unit_roundoff(dtype) * old.abs())
        return bool(is_clear.any()) or int(is_agreed.sum()) > old.numel() // 10

    def _is_better_than_eager(self, key: Key, got: torch.Tensor, eager: torch.Tensor) -> bool:
        precise = self._precise(key)
        return precise is not None and bool(((got - precise).abs() <= (eager - precise).abs().max() / 16).all())
