"""How one value differs from its counterpart in the eager run."""

from __future__ import annotations

import dataclasses
import enum
import inspect
import types
from typing import Any

import torch

from ..._base.showing import shown
from ..._base.values import has_only_identity, is_array, same
from . import internals
from .closeness import default_tolerances, why_not_close
from .criteria import Criteria, Kind
from .floats import FloatJudge, as_floats
from .outcome import Entry, is_identical
from .references import Key

VALUES_DIFFER = "values differ: "
# There is one object for each value of these, so another object is another value.
_SINGLETONS = (type, enum.Enum, types.ModuleType, torch.dtype, torch.layout, torch.memory_format, torch.qscheme)


class Doubt(str):
    """Stands where a difference would, for a value that could not be compared."""


class Inexact(str):
    """A difference in floats, which a lower precision may explain."""


def _describe(entry: Entry) -> str:
    if isinstance(entry.value, type):
        return f"a {entry.value.__name__}"
    if isinstance(entry.value, torch.Tensor):
        return "a tensor"
    # State includes a project's globals, which may be secrets.
    return repr(entry.value) if entry.kind == "values" else shown(entry.path, entry.value)


def _is_same_named_tuple(actual: Any, expected: Any) -> bool:
    """TorchScript and a saved export make a class of their own for one."""
    fields = [getattr(kind, "_fields", None) for kind in (actual, expected) if isinstance(kind, type)]
    return (
        len(fields) == 2 and fields[0] is not None and fields[0] == fields[1] and actual.__name__ == expected.__name__
    )


def _greatest_difference(actual: Any, expected: Any) -> str:
    got, wanted = as_floats(actual), as_floats(expected)
    if got is None or wanted is None or not (got.layout == wanted.layout == torch.strided):
        return ""
    got, wanted = (side.cpu().to(torch.complex128 if side.is_complex() else torch.float64) for side in (got, wanted))
    gaps = (got - wanted).abs().nan_to_num(torch.inf).masked_fill(got.isclose(wanted, 0, 0, equal_nan=True), 0)
    index = tuple(int(place) for place in torch.unravel_index(gaps.argmax(), gaps.shape)) if gaps.ndim else ()
    return f"{got[index].item():.6g} against {wanted[index].item():.6g}{f' at {index}' if index else ''}; "


def _objects_differ(got: Entry, wanted: Entry) -> str | None:
    """Say how two unequal objects of one type differ."""
    actual, expected = got.value, wanted.value
    if (inspect.isfunction(expected) and actual.__code__ == expected.__code__) or _is_same_named_tuple(
        actual, expected
    ):
        return None
    if has_only_identity(expected) and not (isinstance(expected, _SINGLETONS) or inspect.isroutine(expected)):
        return Doubt(f"is a {type(expected).__name__}, which cannot be compared")
    return f"is {_describe(got)}, expected {_describe(wanted)}"


@dataclasses.dataclass
class PairJudge:
    floats: FloatJudge
    criteria: Criteria

    def difference(self, key: Key, got: Entry, wanted: Entry) -> str | None:
        actual, expected = got.value, wanted.value
        # Compiled code may give zeros for an unused input, where eager gives None, and the other way round.
        if wanted.kind == "gradients" and actual is None and isinstance(expected, torch.Tensor):
            found = self.difference(
                key, dataclasses.replace(got, value=torch.zeros_like(expected), device=wanted.device), wanted
            )
            return found and "is None, but not zero in eager"
        if wanted.kind == "gradients" and expected is None and isinstance(actual, torch.Tensor):
            return "is not zero, but there is none in eager" if actual.to_dense().any() else None
        if isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor):
            return self._tensors_differ(key, got, wanted)
        if type(actual) is not type(expected):
            return f"is {_describe(got)}, expected {_describe(wanted)}"
        if same(actual, expected):
            return None
        if is_array(expected) and (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            return f"is {actual.dtype} of shape {actual.shape}, expected {expected.dtype} of shape {expected.shape}"
        if as_floats(expected) is not None:
            return self._numbers_differ(key, wanted.kind, actual, expected)
        return _objects_differ(got, wanted)

    def _tensors_differ(self, key: Key, got: Entry, wanted: Entry) -> str | None:
        actual, expected = got.value, wanted.value
        if wanted.kind == "gradients" and actual.layout != expected.layout:  # either form is right
            actual, expected = actual.to_dense(), expected.to_dense()
        for attribute in ("dtype", "shape", "layout"):
            if getattr(actual, attribute) != getattr(expected, attribute):
                return f"{attribute} is {getattr(actual, attribute)}, expected {getattr(expected, attribute)}"
        if got.device != wanted.device and not self.criteria.reference_device:
            return f"device is {got.device}, expected {wanted.device}"
        if internals.has_no_values(expected) or internals.has_no_values(actual):
            return Doubt("has no values to compare") if wanted.kind == "values" else None
        if is_identical(actual, expected):
            return None
        actual, expected = actual.cpu(), expected.cpu()
        found = self._numbers_differ(key, wanted.kind, actual, expected)
        has_default_rule = as_floats(expected) is not None and self.criteria.tolerances.of(wanted.kind) == (None, None)
        if not found and wanted.is_written and not got.is_written and has_default_rule:
            return "values differ: eager has written to it" if self.floats.has_missed_write(key, actual) else None
        return found

    def _numbers_differ(self, key: Key, kind: Kind, actual: Any, expected: Any) -> str | None:
        rtol, atol = self.criteria.tolerances.of(kind)
        if as_floats(expected) is None:
            complaint = why_not_close(actual, expected, 0, 0)
        elif rtol is not None or atol is not None:
            usual = max(default_tolerances(expected), default_tolerances(self.criteria.computes_in))
            rtol, atol = usual[0] if rtol is None else rtol, usual[1] if atol is None else atol
            complaint = why_not_close(actual, expected, rtol, atol, equal_nan=True)
        else:
            complaint = self.floats.complaint(key, actual)
            complaint = complaint and _greatest_difference(actual, expected) + complaint
        text = Inexact if as_floats(expected) is not None else str
        return complaint and text(VALUES_DIFFER + " ".join(complaint.split()))
