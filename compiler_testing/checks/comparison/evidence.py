"""Whether agreeing with an eager call shows anything."""

from __future__ import annotations

import numbers
import re
import traceback
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ..._base.origin import is_library_file
from ..._base.values import is_array
from . import internals
from .floats import as_floats, flat_values
from .outcome import Entry, Outcome

NO_NUMBERS = (
    "it returned no number and wrote to no tensor, so there was nothing to compare. "
    "Return the result, and check that it is not empty or ignored"
)


def _has_numbers(value: Any) -> bool:
    """Whether a value holds computed numbers.

    A Python int is left out, as it is most often a constant or a size, which no kernel has computed.
    """
    if isinstance(value, torch.Tensor):
        return not internals.has_no_values(value) and value.numel() > 0
    if is_array(value):
        return getattr(value, "size", 0) > 0 and value.dtype.kind in "biufc"
    return isinstance(value, float | complex)


def _floats(value: Any) -> torch.Tensor | None:
    """Return the floats of a value, with no copy where they are dense."""
    floats = as_floats(value)
    is_dense = floats is not None and floats.layout == torch.strided and floats.itemsize > 1 and not floats.is_nested
    return floats if is_dense else flat_values(value)


def _has_finite_number(value: Any) -> bool:
    floats = _floats(value)
    return floats is None or bool(floats.isfinite().any())


def is_all_nan(entry: Entry) -> bool:
    if entry.kind == "writes" or not entry.is_written or not _has_numbers(entry.value):
        return False
    floats = _floats(entry.value)
    return floats is not None and floats.numel() > 0 and bool(floats.isnan().all())


def _rank(entry: Entry) -> int:
    """Say which numbers speak for a result first: floats in a tensor, then other tensors, then Python's floats."""
    if isinstance(entry.value, float | complex):
        return 2
    return 0 if as_floats(entry.value) is not None else 1


def results_of(compared: Iterable[Entry], eager: Outcome) -> list[Entry]:
    """Return the numbers that judge a call: those that it computed and returned, or else those that it wrote.

    A count, an index or a learning rate does not speak for floats beside it that are all NaN.
    """
    entries = [entry for entry in compared if entry.is_written and not entry.is_from_backward]
    found = [entry for entry in entries if _has_numbers(entry.value)]
    returned = [entry for entry in found if entry.kind == "values"]
    found = [entry for entry in returned if entry.path not in eager.echoed] or [e for e in found if e.kind != "values"]
    if found := found or returned:
        first = min(map(_rank, found))
        return [entry for entry in found if _rank(entry) == first]
    if any(entry.kind == "values" and isinstance(entry.value, torch.Tensor) for entry in eager.entries.values()):
        return []
    return [entry for entry in entries if entry.kind == "values" and isinstance(entry.value, numbers.Integral)]


def finite_parts(compared: Iterable[Entry], eager: Outcome) -> dict[str, bool]:
    """Say of each tensor or array that a call has returned, and of its gradients, whether a number is finite."""
    found: dict[str, bool] = {}
    for entry in compared:
        is_output = entry.kind == "values" and entry.path not in eager.echoed
        is_gradient = entry.kind == "gradients" and entry.is_from_backward and entry.is_written
        if (is_output or is_gradient) and _has_numbers(entry.value) and not isinstance(entry.value, float | complex):
            part = entry.path if is_output else "gradients"
            found[part] = found.get(part, False) or _has_finite_number(entry.value)
    return found


def why_not_finite(results: Sequence[Entry]) -> str | None:
    if not results or any(_has_finite_number(entry.value) for entry in results):
        return None
    return (
        f"{results[0].path} is all NaN or infinite in eager, so no finite number was compared. "
        "Give inputs for which some of the result is finite"
    )


def has_non_finite_input(arguments: Iterable[Any]) -> bool:
    """Whether a call is there to test what becomes of NaN or infinity."""
    floats = (_floats(value) for value in arguments if _has_numbers(value))
    return any(values is not None and not values.isfinite().all() for values in floats)


def meant_errors(eager: Sequence[Outcome], raises: Sequence[type[BaseException]]) -> list[Exception]:
    """Return the errors that ``raises`` is about: for each type, those with the cause of the first."""
    errors = [outcome.any_error for outcome in eager if outcome.any_error]
    meant = []
    for kind in raises:
        of_kind = [error for error in errors if isinstance(error, kind) and not _is_wrong_call(error)]
        meant += [error for error in of_kind if _cause(error) == _cause(of_kind[0])]
    return meant


def _is_wrong_call(error: Exception) -> bool:
    """Whether the arguments did not fit the signature, so that none of the user's code ran."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    return isinstance(error, TypeError) and all(map(is_library_file, files))


def _cause(error: Exception) -> tuple[str, int, list[str]]:
    """Return the line that raised. One line in torch can raise many errors, which their first words tell apart."""
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    file = frame.f_code.co_filename
    return file, line, re.findall("[A-Za-z]+", str(error))[:5] if is_library_file(file) else []
