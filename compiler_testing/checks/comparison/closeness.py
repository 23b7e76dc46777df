"""Comparing numbers by given tolerances, as ``torch.testing.assert_close`` does."""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch

from ..._base.values import is_array

# The defaults of torch.testing.assert_close, as (rtol, atol). It takes both or neither.
_TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
    torch.complex32: (1e-3, 1e-5),
    torch.complex64: (1.3e-6, 1e-5),
    torch.complex128: (1e-7, 1e-7),
    **dict.fromkeys((torch.quint8, torch.quint2x4, torch.quint4x2, torch.qint8, torch.qint32), (1.3e-6, 1e-5)),
}


def check_tolerances(**given: float | None) -> None:
    for name, value in given.items():
        if value is not None and not (isinstance(value, numbers.Real) and value >= 0):
            raise ValueError(f"{name} must be a number that is not negative, or None; got {value!r}.")


def is_numeric(value: Any) -> bool:
    return isinstance(value, torch.Tensor | numbers.Number) or is_array(value)


def default_tolerances(value: Any) -> tuple[float, float]:
    """Return the tolerances for a dtype, or for a value that has one."""
    dtype = getattr(value, "dtype", torch.float64 if isinstance(value, float | complex) else value)
    if is_array(value):
        dtype = torch.as_tensor(value).dtype
    return _TOLERANCES.get(dtype, (0.0, 0.0)) if isinstance(dtype, torch.dtype) else (0.0, 0.0)


def rms(values: torch.Tensor) -> float:
    largest = float(values.abs().max()) if values.numel() else 0.0
    if not 0 < largest < float("inf"):
        return largest
    return largest * float((values.abs() / largest).square().mean().sqrt())  # squares alone could overflow


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the RMS error as a share of the scale, where both are finite. Against zeros, it is the error itself."""
    is_finite = actual.isfinite() & expected.isfinite()
    return rms((actual - expected)[is_finite]) / (rms(expected[is_finite]) or 1.0)


def why_too_noisy(actual: torch.Tensor, expected: torch.Tensor, min_snr: float) -> str | None:
    """Say how a result falls short of a signal-to-noise ratio, or return None."""
    is_finite = actual.isfinite() & expected.isfinite()
    if not actual[~is_finite].isclose(expected[~is_finite], equal_nan=True).all():
        return "NaN or infinity is in other places"
    error = relative_error(actual, expected)
    if error <= 10 ** (-min_snr / 20):
        return None
    return f"the signal-to-noise ratio is {-20 * math.log10(error):.1f} dB, and min_snr is {min_snr:g}"


def _is_float8(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype.itemsize == 1


def why_not_close(actual: Any, expected: Any, rtol: float | None, atol: float | None, **options: Any) -> str | None:
    """Return ``torch.testing.assert_close``'s complaint, or None. A tolerance that is not given has its default."""
    if (rtol is None) != (atol is None) or _is_float8(expected):
        default = default_tolerances(expected)
        rtol, atol = default[0] if rtol is None else rtol, default[1] if atol is None else atol
    if _is_float8(actual) and _is_float8(expected) and actual.dtype == expected.dtype:  # it has no arithmetic
        actual, expected = actual.float(), expected.float()
    try:
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, **options)
    except AssertionError as error:
        return str(error)
    return None
