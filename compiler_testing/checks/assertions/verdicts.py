"""Turning the judge's verdicts on some calls into a failure or a warning."""

from __future__ import annotations

import re
import sys
import typing
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import torch

from ..._base.origin import user_frame
from ..comparison import evidence, walk
from ..comparison.copying import Call
from ..comparison.criteria import IGNORABLE_KINDS, Kind, Tolerances
from ..comparison.floats import flat_values
from ..comparison.half_precision import deviation
from ..comparison.judge import Difference, Judge, Verdict
from ..comparison.outcome import Outcome
from ..comparison.pairs import Inexact
from ..sites.site import Site

__unittest = True

_MAX_LISTED = 10
_ROUGHLY = 0.04
_LOWER_PRECISIONS = {torch.float64: [torch.float32], torch.float32: [torch.bfloat16, torch.float16]}
_IF_NO_KERNEL = 'If the device cannot run this eagerly, pass reference_device="cpu".'
_AUTOCAST_ADVICE = (
    "The backward pass ran outside autocast, as in a training step. AOTAutograd compiles it as if it ran inside, "
    'unless torch._functorch.config.backward_pass_autocast is "off".'
)


class ParityError(AssertionError):
    """A comparison with eager has failed. Catch it to sort failures, as when you count what a backend gets wrong.

    >>> def doubling(graph, example_inputs):
    ...     return lambda x: [2 * result for result in graph(x)]
    >>> try:
    ...     assert_matches_eager(torch.sin, (torch.ones(2),), backend=doubling)
    ... except ParityError as error:
    ...     print(error.kind)
    values
    """

    #: The first that applies of ``"not compiled"``, ``"exception"``, ``"values"``, ``"writes"``, ``"gradients"``,
    #: ``"aliasing"`` and ``"strides"``. Shapes and dtypes count as values.
    kind: str
    #: Where it has gone wrong, or None if that was not looked for or not found.
    site: Site | None = None

    def __init__(self, message: str, kind: str = "values") -> None:
        super().__init__(message)
        self.kind = kind
        # All the kinds of difference that were seen. There is none if the check itself was at fault.
        self._differs: Collection[str] = ()
        # Why it says nothing about a backend, if it does not.
        self._says_nothing: str | None = None


def mismatch(message: str, *kinds: str) -> ParityError:
    """Make the error for a difference from eager."""
    error = ParityError(message, min(kinds, key=typing.get_args(Kind).index))
    error._differs = kinds
    return error


def inconclusive(message: str, reason: str, kind: str = "values") -> ParityError:
    """Make the error for a comparison that has not put a backend to the test."""
    error = ParityError(message, kind)
    error._says_nothing = reason
    return error


def name_of(fn: Any) -> str:
    return str(getattr(fn, "__qualname__", type(fn).__name__))


def _numbered(title: str, items: Sequence[str]) -> str:
    lines = [f"{number}. {item}" for number, item in enumerate(items[:_MAX_LISTED], start=1)]
    return "\n".join([title, *lines])


def _of(call: Call, text: str) -> str:
    return f"{call.label}: {text}" if call.label else text


def _outermost(paths: Sequence[str]) -> list[str]:
    """Return the fewest paths that cover these. An attribute stands for its items, if several of them are listed."""
    attributes = [re.sub(r"(?<=\w)(?:\[[^][]*\])+$", "", path) if "." in path else path for path in paths]
    chosen = [whole if attributes.count(whole) > 1 else path for path, whole in zip(paths, attributes, strict=True)]
    chosen = list(dict.fromkeys(chosen))
    return [path for path in chosen if not path.startswith(tuple(other + step for other in chosen for step in ".[:"))]


def _patterns(differences: Sequence[Difference]) -> list[str]:
    """Return what ``ignore`` would have to list, or nothing if the failure is not one to ignore."""
    if any(found.path == "" or (found.kind, found.path) == ("values", "output") for found in differences):
        return []
    patterns = []
    for kind in dict.fromkeys(found.kind for found in differences):
        paths = list(dict.fromkeys(found.path for found in differences if found.kind == kind))
        paths = _outermost(paths) if len(paths) <= _MAX_LISTED**2 else paths
        if kind != "aliasing" and kind not in paths and len(paths) <= _MAX_LISTED:
            patterns += paths
        elif kind in IGNORABLE_KINDS:
            patterns.append(kind)
        else:
            return []
    return patterns


def _advice(differences: Sequence[Difference]) -> list[str]:
    lines = []
    if patterns := _patterns(differences):
        lines.append(f"If that is not promised, pass ignore={patterns!r}.")
    devices = ["cpu", getattr(torch.accelerator.current_accelerator(), "type", "cpu")]
    if {found.kind for found in differences} == {"gradients"} and any(map(torch.is_autocast_enabled, devices)):
        lines.append(_AUTOCAST_ADVICE)
    return lines


def _has_inexact(differences: Sequence[Difference]) -> bool:
    return any(isinstance(found.text, Inexact) for found in differences)


def _is_roughly_right(actual: Outcome, eager: Outcome) -> bool:
    for path, entry in eager.entries.items():
        if entry.kind == "values" and path in actual.entries:
            got, wanted = flat_values(actual.entries[path].value), flat_values(entry.value)
            if (
                got is not None
                and wanted is not None
                and got.shape == wanted.shape
                and deviation(got, wanted).rms > _ROUGHLY
            ):
                return False
    return True


def _fails_on_a_device(eager: Outcome) -> bool:
    return bool(eager.any_error) and bool(eager.devices - {"cpu", "meta"})


class Verdicts:
    """The verdicts on the calls of one run, of which ``subject`` says what was run."""

    def __init__(self, subject: str, judge: Judge, calls: Sequence[Call], outcomes: Sequence[Outcome]) -> None:
        self._subject, self._judge, self._calls, self._outcomes = subject, judge, calls, outcomes
        self._verdicts: list[Verdict] = [judge.verdict(index, outcomes[index]) for index in range(len(calls))]

    def _error_of(self, index: int) -> Exception | None:
        actual, expected = self._outcomes[index], self._judge.expected[index]
        return actual.any_error or expected.any_error

    def _numbers_agree_in(self, dtype: torch.dtype) -> bool:
        if not all(map(_is_roughly_right, self._outcomes, self._judge.expected)):  # spares a plain fault many runs
            return False
        judge = self._judge.allowing(dtype)
        inexact = [index for index, verdict in enumerate(self._verdicts) if _has_inexact(verdict.differences)]
        return not any(_has_inexact(judge.verdict(index, self._outcomes[index]).differences) for index in inexact)

    def _advice_on_devices(self, differences: Sequence[Difference]) -> list[str]:
        """Return the keyword that describes what the backend or the device seems to do."""
        criteria, eager = self._judge.criteria, self._judge.expected
        kinds = {found.kind for found in differences}
        if "strides" in kinds:
            return ["Strides are compared because of exact_stride=True."]
        if not criteria.reference_device and "exception" in kinds and any(map(_fails_on_a_device, eager)):
            return [_IF_NO_KERNEL]
        if not _has_inexact(differences):
            return []
        if criteria.reference_device and any(outcome.has_drawn for outcome in eager):
            return [
                "The code draws random numbers, and each device has its own. "
                "If it draws them on the device, turn that off, as model.eval() does for dropout."
            ]
        if criteria.computes_in or criteria.tolerances != Tolerances():
            return []
        dtypes = {getattr(entry.value, "dtype", None) for outcome in eager for entry in outcome.entries.values()}
        for wider, lower in _LOWER_PRECISIONS.items():
            if wider in dtypes and self._numbers_agree_in(lower[0]):
                keywords = " or ".join(f"computes_in={dtype}" for dtype in lower)
                return [f"The numbers agree to a lower precision. If the backend computes in one, pass {keywords}."]
        return []

    def check_differences(self, advice: str = "") -> None:
        """Fail on any difference. ``advice`` is for one in the gradients."""
        differences, lines, cause = [], [], None
        for index, (call, verdict) in enumerate(zip(self._calls, self._verdicts, strict=True)):
            differences += verdict.differences
            lines += [_of(call, found.text) for found in verdict.differences]
            if verdict.differences:
                cause = cause or self._error_of(index)
        if not differences:
            return
        kind = min((found.kind for found in differences), key=typing.get_args(Kind).index)
        message = [_numbered(f"{self._subject} differs from eager in {len(lines)} place(s):", lines)]
        message += self._advice_on_devices(differences) + _advice(differences)
        if advice and (kind == "gradients" or any(outcome.backward_error for outcome in self._outcomes)):
            message.append(advice)
        raise mismatch("\n".join(message), *{found.kind for found in differences}) from cause

    def check_evidence(self, advice_on_errors: str) -> None:
        """Fail if agreement with eager shows nothing, and warn of parts that could not be compared."""
        title = f"{self._subject} was not checked:"
        for index, (call, verdict) in enumerate(zip(self._calls, self._verdicts, strict=True)):
            if verdict.unasked_error:
                message = f"{title} {_of(call, verdict.unasked_error)}\n{advice_on_errors}"
                raise inconclusive(message, "eager raises too", "exception") from self._error_of(index)
        has_evidence = any(verdict.has_evidence for verdict in self._verdicts)
        for call, verdict in zip(self._calls, self._verdicts, strict=True):
            if not verdict.not_finite:
                continue
            if not (has_evidence and evidence.has_non_finite_input(walk.reachable({"call": call}))):
                raise inconclusive(f"{title} {_of(call, verdict.not_finite)}.", "its result has no finite number")
        doubts = [
            _of(call, text)
            for call, verdict in zip(self._calls, self._verdicts, strict=True)
            for text in verdict.doubts
        ]
        if not has_evidence:
            raise inconclusive(_numbered(f"{title} {evidence.NO_NUMBERS}.", doubts), "its result has no number")
        if doubts:
            title = f"{self._subject} shows no difference from eager, but not all of it was compared:"
            warn_inconclusive(_numbered(title, list(dict.fromkeys(doubts))))


class InconclusiveWarning(UserWarning):
    """A comparison with eager found equal numbers, beside a part that it could not compare.

    Name that part in ``ignore`` to say that you know, or make this an error.

    >>> import warnings
    >>> handle = torch.compiler.disable(lambda: object())
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", InconclusiveWarning)
    ...     assert_matches_eager(lambda x: (x + 1, handle()), (torch.ones(2),), backend="eager")
    Traceback (most recent call last):
    compiler_testing.checks.assertions.verdicts.InconclusiveWarning: ...output[1] is a object, which cannot be compared
    """


def warn_inconclusive(message: str) -> None:
    """Point to the user's line, however deep in the library this is."""
    frame = user_frame() or sys._getframe()
    module = frame.f_globals.get("__name__")
    warnings.warn_explicit(message, InconclusiveWarning, frame.f_code.co_filename, frame.f_lineno, module)
