"""How one value differs from its counterpart in the eager run."""

from __future__ import annotations

import dataclasses
import enum
import inspect
import types
from typing import Any

import torch

from .._values import has_only_identity, is_array, same
from . import internals
from .closeness import check_tolerances, why_not_close
from .floats import FloatJudge, Key, as_floats
from .outcome import Entry, Role, is_identical

# There is one object for each value of these, so another object is another value.
_SINGLETONS = (type, enum.Enum, types.ModuleType, torch.dtype, torch.layout, torch.memory_format, torch.qscheme)


@dataclasses.dataclass(frozen=True)
class Tolerances:
    rtol: float | None = None
    atol: float | None = None
    grad_rtol: float | None = None
    grad_atol: float | None = None

    def __post_init__(self) -> None:
        check_tolerances(**vars(self))

    def of(self, role: Role) -> tuple[float | None, float | None]:
        if role is not Role.GRADIENT:
            return self.rtol, self.atol
        rtol = self.rtol if self.grad_rtol is None else self.grad_rtol
        return rtol, self.atol if self.grad_atol is None else self.grad_atol


class Doubt(str):
    """Stands where a difference would, for a value that could not be compared."""


def _describe(value: Any) -> str:
    if isinstance(value, type):
        return f"a {value.__name__}"
    return "a tensor" if isinstance(value, torch.Tensor) else repr(value)


def _greatest_difference(actual: Any, expected: Any) -> str:
    got, wanted = as_floats(actual), as_floats(expected)
    if got is None or wanted is None or not (got.layout == wanted.layout == torch.strided):
        return ""
    got, wanted = (side.cpu().to(torch.complex128 if side.is_complex() else torch.float64) for side in (got, wanted))
    gaps = (got - wanted).abs().nan_to_num(torch.inf).masked_fill(got.isclose(wanted, 0, 0, equal_nan=True), 0)
    index = tuple(int(place) for place in torch.unravel_index(gaps.argmax(), gaps.shape)) if gaps.ndim else ()
    return f"{got[index].item():.6g} against {wanted[index].item():.6g}{f' at {index}' if index else ''}; "


def _objects_differ(actual: Any, expected: Any) -> str | None:
    """For two objects of one type that are not equal."""
    if inspect.isfunction(expected) and actual.__code__ == expected.__code__:
        return None
    if has_only_identity(expected) and not (isinstance(expected, _SINGLETONS) or inspect.isroutine(expected)):
        return Doubt(f"is a {type(expected).__name__}, which cannot be compared")
    return f"is {_describe(actual)}, expected {_describe(expected)}"


@dataclasses.dataclass
class PairJudge:
    floats: FloatJudge
    tolerances: Tolerances
    checks_requires_grad: bool

    def difference(self, key: Key, got: Entry, wanted: Entry) -> str | None:
        actual, expected = got.value, wanted.value
        # Compiled code may give zeros for an unused input, where eager gives None, and the other way round.
        if wanted.role is Role.GRADIENT and actual is None and isinstance(expected, torch.Tensor):
            found = self.difference(key, got._replace(value=torch.zeros_like(expected)), wanted)
            return found and "is None, but not zero in eager"
        if wanted.role is Role.GRADIENT and expected is None and isinstance(actual, torch.Tensor):
            return "is not zero, but there is none in eager" if actual.to_dense().any() else None
        if isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor):
            return self._tensors_differ(key, got, wanted)
        if type(actual) is not type(expected):
            return f"is {_describe(actual)}, expected {_describe(expected)}"
        if same(actual, expected):
            return None
        if is_array(expected) and (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            return f"is {actual.dtype} of shape {actual.shape}, expected {expected.dtype} of shape {expected.shape}"
        if as_floats(expected) is not None:
            return self._numbers_differ(key, wanted.role, actual, expected)
        return _objects_differ(actual, expected)

    def _tensors_differ(self, key: Key, got: Entry, wanted: Entry) -> str | None:
        actual, expected = got.value, wanted.value
        if wanted.role is Role.GRADIENT and actual.layout != expected.layout:  # either form is right
            actual, expected = actual.to_dense(), expected.to_dense()
        for attribute in ("dtype", "shape", "layout", "device"):
            if getattr(actual, attribute) != getattr(expected, attribute):
                return f"{attribute} is {getattr(actual, attribute)}, expected {getattr(expected, attribute)}"
        if got.requires_grad != wanted.requires_grad and self.checks_requires_grad:
            return f"requires_grad is {got.requires_grad}, expected {wanted.requires_grad}"
        if internals.has_no_values(expected) or internals.has_no_values(actual):
            return Doubt("has no values to compare") if wanted.role is Role.OUTPUT else None
        if is_identical(actual, expected):
            return None
        found = self._numbers_differ(key, wanted.role, actual, expected)
        has_default_rule = as_floats(expected) is not None and self.tolerances.of(wanted.role) == (None, None)
        if not found and wanted.is_written and not got.is_written and has_default_rule:
            return "values differ: eager has written to it" if self.floats.has_missed_write(key, actual) else None
        return found

    def _numbers_differ(self, key: Key, role: Role, actual: Any, expected: Any) -> str | None:
        rtol, atol = self.tolerances.of(role)
        if as_floats(expected) is None:
            complaint = why_not_close(actual, expected, 0, 0)
        elif rtol is not None or atol is not None:
            complaint = why_not_close(actual, expected, rtol, atol, equal_nan=True)
        else:
            complaint = self.floats.complaint(key, actual)
            complaint = complaint and _greatest_difference(actual, expected) + complaint
        return complaint and "values differ: " + " ".join(complaint.split())
