"""Comparing two leaves: tensors, numbers or anything else."""

from __future__ import annotations

import numbers
from typing import Any

import torch

from .._values import same

# The defaults of torch.testing.assert_close, as (rtol, atol). It takes both or neither.
_TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
    torch.complex32: (1e-3, 1e-5),
    torch.complex64: (1.3e-6, 1e-5),
    torch.complex128: (1e-7, 1e-7),
}


def check_tolerances(rtol: float | None, atol: float | None) -> None:
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and not (isinstance(value, numbers.Real) and value >= 0):
            raise ValueError(f"{name} must be a number that is not negative, or None; got {value!r}.")


def is_numeric(value: Any) -> bool:
    return isinstance(value, torch.Tensor | numbers.Number) or hasattr(type(value), "__array_interface__")


def default_tolerances(value: Any) -> tuple[float, float]:
    dtype = getattr(value, "dtype", torch.float64 if isinstance(value, float | complex) else None)
    if hasattr(type(value), "__array_interface__"):
        dtype = torch.as_tensor(value).dtype
    return _TOLERANCES.get(dtype, (0.0, 0.0))  # type: ignore[arg-type]


def why_not_close(actual: Any, expected: Any, rtol: float | None, atol: float | None, **options: Any) -> str | None:
    """``torch.testing.assert_close``'s complaint, or None. A tolerance that is not given has its default."""
    if (rtol is None) != (atol is None):
        default = default_tolerances(expected)
        rtol, atol = default[0] if rtol is None else rtol, default[1] if atol is None else atol
    try:
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, **options)
    except AssertionError as error:
        return str(error)
    return None


def leaf_difference(actual: Any, expected: Any, rtol: float | None, atol: float | None) -> str | None:
    """How a compiled run's leaf differs from the reference run's, on one line, or None."""
    if isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor):
        for attribute in ("dtype", "shape", "requires_grad"):
            if (got := getattr(actual, attribute)) != (wanted := getattr(expected, attribute)):
                return f"{attribute} is {got}, expected {wanted}"
    elif type(actual) is not type(expected):
        return f"is {_describe(actual)}, expected {_describe(expected)}"
    if is_numeric(expected):
        complaint = why_not_close(actual, expected, rtol, atol, equal_nan=True)
        return complaint and "values differ: " + " ".join(complaint.split())
    # Each run makes its own closures, locks and the like, and they can be compared only by identity.
    opaque = not isinstance(expected, type) and " at 0x" in repr(expected)
    if opaque or same(actual, expected):
        return None
    return f"is {_describe(actual)}, expected {_describe(expected)}"


def _describe(value: Any) -> str:
    if isinstance(value, type):
        return f"a {value.__name__}"
    return "a tensor" if isinstance(value, torch.Tensor) else repr(value)
