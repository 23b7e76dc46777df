"""The one engine of comparison, behind parity, export and the audit."""

from __future__ import annotations

import dataclasses
import functools
import textwrap
from collections.abc import Iterator

import torch

from .._compat import is_compiler_error, is_tracing_error
from .._values import is_array
from ..recording.messages import own_error
from . import internals
from .floats import FloatJudge, Key, RunEagerly, as_floats
from .outcome import Entry, Outcome, Role, is_identical
from .pairs import Doubt, PairJudge, Tolerances
from .precision import Variation

Raises = type[BaseException] | tuple[type[BaseException], ...]


@dataclasses.dataclass
class Verdict:
    differences: list[str]
    #: What could not be compared, and so is no evidence either way.
    doubts: list[str]


def _same_error(actual: Exception, expected: Exception) -> bool:
    if is_compiler_error(actual) and not is_compiler_error(expected):
        # Dynamo reports an error that it meets while tracing as one of its own, and quotes it.
        return is_tracing_error(actual) and type(expected).__name__ in str(actual)
    return type(actual) is type(expected)


def ending(error: Exception | None) -> str:
    if error is None:
        return "returned"
    if hasattr(error, "inner_exception"):
        return f"raised {type(error).__name__}: {own_error(error)}"
    text = textwrap.shorten(str(error), 300) if is_compiler_error(error) else str(error).strip()
    return f"raised {type(error).__name__}: {text}"


def _is_all_nan(entry: Entry) -> bool:
    values = as_floats(entry.value)
    if entry.role is Role.STATE or not entry.is_written or values is None or not internals.is_plain(values):
        return False
    return bool(values.numel()) and bool(values.isnan().all())


class Judge:
    """Holds an eager run, and compares others with it. Errors of the types in ``raises`` are meant to happen.

    An export keeps no promise about autograd, views or the model's untouched state, so ``is_export`` drops those.
    """

    def __init__(self, run: RunEagerly, tolerances: Tolerances, raises: Raises = (), is_export: bool = False) -> None:
        self.expected = run(Variation())
        self._run, self._raises, self._is_export = run, raises, is_export
        self._pairs = PairJudge(FloatJudge(run, self.expected), tolerances, checks_requires_grad=not is_export)
        self._side = "exported" if is_export else "compiled"

    def verdict(self, index: int, actual: Outcome) -> Verdict:
        expected = self.expected[index]
        found = list(self._errors("call", actual.error, expected.error))
        if not (actual.error or expected.error):
            found += self._entries(index, actual)
            found += self._sharing(index, actual)
            found += self._errors("backward pass", actual.backward_error, expected.backward_error)
            found += [Doubt(f"{path} is all NaN") for path, entry in expected.entries.items() if _is_all_nan(entry)]
        doubts: list[str] = [text for text in found if isinstance(text, Doubt)]
        return Verdict([text for text in found if not isinstance(text, Doubt)], doubts)

    def _errors(self, what: str, actual: Exception | None, expected: Exception | None) -> Iterator[str]:
        if not (actual and expected and _same_error(actual, expected)):
            if actual or expected:
                label = "exception" if what == "call" else f"exception in the {what}"
                yield f"{label}: {self._side} {ending(actual)}, but eager {ending(expected)}"
        elif not isinstance(expected, self._raises):
            is_repeat = str(actual).startswith(str(expected)) or is_compiler_error(actual)
            other = "" if is_repeat else f", and {self._side} {ending(actual)}"
            yield Doubt(f"both sides raised in the {what}: eager {ending(expected)}{other}")

    @functools.cached_property
    def _second_run(self) -> list[Outcome]:
        return self._run(Variation())

    def _matters(self, key: Key, got: Entry | None, wanted: Entry | None) -> bool:
        """Whether a piece of state is the call's to answer for."""
        entries = [entry for entry in (got, wanted) if entry]
        if entries[0].role is Role.OUTPUT:
            return True
        if self._is_export and (entries[0].role is Role.GRADIENT or not any(entry.is_written for entry in entries)):
            return False
        if any(isinstance(entry.value, torch.Tensor) or is_array(entry.value) for entry in entries):
            return True
        # A count or a flag that only the compiled run changes may be the backend's own, and a time never agrees.
        if not (wanted and wanted.is_written) or (got and is_identical(got.value, wanted.value)):
            return False
        again = self._second_run[key[0]].entries.get(key[1])
        return again is not None and is_identical(again.value, wanted.value)

    def _entries(self, index: int, actual: Outcome) -> Iterator[str]:
        expected, seen = self.expected[index], set()
        has_both_gradients = not (actual.backward_error or expected.backward_error)
        for path in expected.entries | actual.entries:
            got, wanted = actual.entries.get(path), expected.entries.get(path)
            is_from_backward = path.startswith("gradient of ") or path.endswith("(after the backward pass)")
            if not self._matters((index, path), got, wanted) or (is_from_backward and not has_both_gradients):
                continue
            if got and wanted:
                pair = id(got.value), id(wanted.value), got.requires_grad, wanted.requires_grad
                is_repeat = pair in seen and isinstance(wanted.value, torch.Tensor)  # by another path, or unchanged
                found = None if is_repeat else self._pairs.difference((index, path), got, wanted)
                seen.add(pair)
            elif self._is_export and path.startswith("model"):
                found = Doubt("is written in eager, but cannot be seen after export") if wanted else None
            elif is_from_backward and not any(entry and entry.is_written for entry in (got, wanted)):
                continue
            else:
                found = "is missing" if wanted else "is not there in eager"
            if found:
                yield type(found)(f"{path} {found}")

    def _sharing(self, index: int, actual: Outcome) -> Iterator[str]:
        for path, wanted in self.expected[index].sharing.items():
            got = actual.sharing.get(path, wanted)
            extra, lost = got.paths - wanted.paths, wanted.paths - got.paths
            if self._is_export and wanted.paths:  # a model's state may have other names there
                extra = frozenset(other for other in extra if not other.startswith("model"))
            if extra:
                yield f"{path} shares memory with {min(extra)}, but does not in eager"
            elif lost and not (self._is_export or wanted.is_same_object):  # torch may copy for a no-op
                yield f"{path} is a copy, but in eager is a view of {min(lost)}"
