"""Whether agreeing with an eager call shows anything."""

from __future__ import annotations

import numbers
import traceback
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from .._values import is_array
from . import internals
from .floats import flat_values
from .outcome import Entry, Outcome

NO_NUMBERS = (
    "it returned no number and wrote to no tensor, so there was nothing to compare. "
    "Return the result, and check that it is not empty or ignored"
)


def _has_numbers(value: Any) -> bool:
    """A Python int is left out, as it is most often a constant or a size, which no kernel has computed."""
    if isinstance(value, torch.Tensor):
        return not internals.has_no_values(value) and value.numel() > 0
    if is_array(value):
        return getattr(value, "size", 0) > 0 and value.dtype.kind in "biufc"
    return isinstance(value, float | complex)


def _has_finite_number(value: Any) -> bool:
    floats = flat_values(value)
    return floats is None or bool(floats.isfinite().any())


def is_all_nan(entry: Entry) -> bool:
    if entry.kind == "writes" or not entry.is_written or not _has_numbers(entry.value):
        return False
    floats = flat_values(entry.value)
    return floats is not None and floats.numel() > 0 and bool(floats.isnan().all())


def results_of(entries: Iterable[Entry]) -> list[Entry]:
    """The numbers that a call stands or falls by: those that it returned, or else those that it wrote."""
    entries = [entry for entry in entries if entry.is_written and not entry.is_from_backward]
    found = [entry for entry in entries if _has_numbers(entry.value)]
    returned = [entry for entry in found if entry.kind == "values"]
    if returned:
        return returned
    whole_numbers = [entry for entry in entries if entry.kind == "values" and isinstance(entry.value, numbers.Integral)]
    floats = [entry for entry in found if flat_values(entry.value) is not None]
    return floats or found + whole_numbers  # a count of steps says nothing about statistics that are all NaN


def why_not_finite(results: Sequence[Entry]) -> str | None:
    if not results or any(_has_finite_number(entry.value) for entry in results):
        return None
    return (
        f"{results[0].path} is all NaN or infinite in eager, so no finite number was compared. "
        "Give inputs for which some of the result is finite"
    )


def has_non_finite_input(arguments: Iterable[Any]) -> bool:
    """Whether a call is there to test what becomes of NaN or infinity."""
    floats = (flat_values(value) for value in arguments if _has_numbers(value))
    return any(values is not None and not values.isfinite().all() for values in floats)


def meant_errors(eager: Sequence[Outcome], raises: Sequence[type[BaseException]]) -> list[Exception]:
    """The errors that ``raises`` is about: for each type, those from the line that raised it first."""
    errors = list(filter(None, (outcome.error or outcome.backward_error for outcome in eager)))
    meant = []
    for kind in raises:
        of_kind = [error for error in errors if isinstance(error, kind)]
        meant += [error for error in of_kind if _origin(error) == _origin(of_kind[0])]
    return meant


def _origin(error: Exception) -> tuple[str, int]:
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    return frame.f_code.co_filename, line
