"""Turning the judge's verdicts on some calls into a failure or a warning."""

from __future__ import annotations

import os
import re
import sys
import typing
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..._base.origin import user_frame
from ..._base.values import same
from ..comparison import evidence, walk
from ..comparison.copying import Call
from ..comparison.criteria import IGNORABLE_KINDS, Kind, Tolerances
from ..comparison.eager_side import EagerSide
from ..comparison.floats import flat_values
from ..comparison.further import LAYOUTS
from ..comparison.half_precision import deviation
from ..comparison.judge import Difference, ending
from ..comparison.originals import PythonCalls
from ..comparison.outcome import Outcome
from ..comparison.pairs import Inexact
from ..comparison.watching import current_watch
from ..sites.reproducer import Reproducer
from ..sites.site import Site

__unittest = True

_KINDS = typing.get_args(Kind)
_MAX_LISTED = 10
_ABOUT_FURTHER_CALL = "That is a further call, whose arguments are in the error's .call. vary=() makes only your own."
_ABOUT_FROZEN_STATE = (
    "It has frozen state that decides the next output, such as a Python counter or random number. "
    "Keep that state in a buffer, and update it in place."
)
_ROUGHLY, _A_TRACE, _FEW = 0.04, 0.01, 8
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
    #: The further call that has failed, which has ``args`` and ``kwargs``, and which ``also`` takes as it is. It is
    #: None if a call of your own has failed.
    call: Any = None

    def __init__(self, message: str, kind: str = "values") -> None:
        super().__init__(message)
        self.kind = kind
        # All the kinds of difference that were seen. There is none if the check itself was at fault.
        self._differs: Collection[str] = ()
        # Why it says nothing about a backend, if it does not.
        self._says_nothing: str | None = None
        # The index of the first call that differs.
        self._index = 0
        self._reproducer: Reproducer | None = None

    def write_reproducer(self, folder: str | os.PathLike[str]) -> Path:
        """Write a script with the smallest graph that was shown to fail, and return its path.

        The script imports only torch and the backend's module, and exits with 0 once the fault is fixed. Its tensors,
        which are taken from your model and inputs, are in a file beside it. With no such graph, this raises a
        ``ValueError`` that says why.
        """
        if self._reproducer is None:
            raise ValueError(
                "There is no reproducer, as no part of a graph was shown to fail by itself. "
                "That needs locate=True, and a site that names an operator."
            )
        return self._reproducer.write(Path(folder))


def mismatch(message: str, *kinds: str) -> ParityError:
    """Make the error for a difference from eager."""
    error = ParityError(message, min(kinds, key=_KINDS.index))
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
    if any(found.is_plain_fault for found in differences):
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


def _looks_like_rounding(actual: Outcome, eager: Outcome) -> bool:
    """Whether no output is far off, off in a few elements alone, or off by one factor throughout."""
    for path, entry in eager.entries.items():
        if entry.kind != "values" or path not in actual.entries:
            continue
        got, wanted = flat_values(actual.entries[path].value), flat_values(entry.value)
        if got is None or wanted is None or got.shape != wanted.shape:
            continue
        found = deviation(got, wanted)
        is_wrong = ((got - wanted).abs() > _A_TRACE * (got - wanted).abs().nan_to_num(0.0).max()) if len(got) else got
        has_pattern = 2 * is_wrong.sum() < wanted.count_nonzero() or found.scatter < _A_TRACE * found.rms
        if found.rms > _ROUGHLY or (has_pattern and found.rms > 0 and wanted.unique().numel() > _FEW):
            return False
    return True


def _fails_on_a_device(eager: Outcome) -> bool:
    return bool(eager.any_error) and bool(eager.devices - {"cpu", "meta"})


def check_is_not_the_original(subject: str, eager: EagerSide, seen: PythonCalls) -> None:
    """Fail if the latest call has run all the Python code that eager runs, as a runtime's silent fallback does."""
    if seen.has_run_original and not eager.criteria.ignored.covers("fallbacks"):
        wanted = PythonCalls(eager.runner.fn)
        eager.runner.run_eagerly(wanted)
        if wanted.counts <= seen.counts:
            raise mismatch(
                f"{subject} only runs the original code, so eager was compared with itself. Check that the compiler "
                "has not fallen back. If it has to run that code, as under a dispatch mode, pass ignore=['fallbacks'].",
                "not compiled",
            )


def check_runs_as_shipped(subject: str, outcomes: Sequence[Outcome], eager: Sequence[Outcome]) -> None:
    for actual, expected in zip(outcomes, eager, strict=False):
        if actual.any_error and not expected.any_error:
            message = f"{subject} matches eager only with Inductor's fallback_random, which the comparison has set."
            raise mismatch(f"{message} As it ships, it {ending(actual.any_error)}", "exception") from actual.any_error


class Verdicts:
    """The verdicts on the calls of one run, of which ``subject`` says what was run."""

    def __init__(self, subject: str, eager: EagerSide, outcomes: Sequence[Outcome]) -> None:
        self._subject, self._eager, self._calls, self._outcomes = subject, eager, eager.runner.calls, outcomes
        self._judge = eager.judge_of_given
        self._verdicts = [self._judge.verdict(index, outcomes[index]) for index in range(len(eager.given))]
        if watch := current_watch():
            for index, verdict in enumerate(self._verdicts):
                watch.note(outcomes[index], self._judge.expected[index])
                if watch.has_our_inputs:
                    verdict.differences = self._judge.certain(index, outcomes[index], verdict.differences)
                error = self._judge.expected[index].backward_error
                if error and outcomes[index].error:  # a compiler traces the backward pass during the call
                    verdict.differences, verdict.unasked_error = [], f"eager's backward pass {ending(error)}"

    def _error_of(self, index: int) -> Exception | None:
        return self._outcomes[index].any_error or self._judge.expected[index].any_error

    def _numbers_agree_in(self, dtype: torch.dtype, failed: Mapping[int, list[Difference]]) -> bool:
        inexact = [index for index, differences in failed.items() if _has_inexact(differences)]
        if not all(_looks_like_rounding(self._outcomes[index], self._judge.expected[index]) for index in inexact):
            return False
        judge = self._judge.allowing(dtype)
        return not any(_has_inexact(judge.verdict(index, self._outcomes[index]).differences) for index in inexact)

    def _advice_on_devices(self, failed: Mapping[int, list[Difference]]) -> list[str]:
        """Return the keyword that describes what the backend or the device seems to do."""
        criteria, eager = self._judge.criteria, self._judge.expected
        differences = [found for own in failed.values() for found in own]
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
            if wider in dtypes and self._numbers_agree_in(lower[0], failed):
                keywords = " or ".join(f"computes_in={dtype}" for dtype in lower)
                return [f"The numbers agree to a lower precision. If the backend computes in one, pass {keywords}."]
        return []

    def _has_other_draws(self, index: int) -> bool:
        """Whether the two sides of a further call need not have the same random numbers, which follow the layout."""
        eager, further = self._judge.expected, self._calls[index].further
        is_in_step = same(self._outcomes[index - 1].random_state, eager[index - 1].random_state)
        # A compile sets the generators, after which cuDNN's dropout draws a new seed.
        draws_alone = self._outcomes[index].has_drawn and not eager[index].has_drawn
        has_other_layout = further and (further.name == LAYOUTS or 1 in further.sizes.values())
        is_random = any(outcome.has_drawn for outcome in eager[: index + 1])
        return is_random and bool(has_other_layout or draws_alone or not is_in_step)

    def _first_further_failure(self) -> dict[int, list[Difference]]:
        """Judge the further calls. Their inputs are ours, so numbers for which eager has no one answer are excused."""
        self._judge = self._eager.judge
        for index in range(len(self._verdicts), len(self._outcomes)):
            differences = self._judge.verdict(index, self._outcomes[index]).differences
            if differences and self._has_other_draws(index):
                certain = [found for found in differences if found.kind == "exception"]
            else:
                certain = self._judge.certain(index, self._outcomes[index], differences)
            if certain:
                return {index: certain}
            if any(found.kind == "writes" for found in differences):  # later calls would start from other state
                break
        return {}

    def check_differences(self, advice: str = "") -> None:
        """Fail on any difference in the given calls, or else in a further one. ``advice`` is for one in gradients."""
        failed = {index: verdict.differences for index, verdict in enumerate(self._verdicts) if verdict.differences}
        failed = failed or self._first_further_failure()
        if not failed:
            return
        differences = [found for own in failed.values() for found in own]
        kinds, first = {found.kind for found in differences}, self._calls[min(failed)]
        title = f"{self._subject} differs from eager in {len(differences)} place(s)"
        if first.further:
            message = [_numbered(f"{title}, in {first.label}:", [found.text for found in differences])]
        else:
            message = [_numbered(f"{title}:", [_of(self._calls[i], found.text) for i in failed for found in failed[i]])]
        message += self._advice_on_devices(failed) + _advice(differences)
        has_backward_error = any(self._outcomes[index].backward_error for index in failed)
        if advice and (min(kinds, key=_KINDS.index) == "gradients" or has_backward_error):
            message.append(advice)
        if first.further:
            message.append(_ABOUT_FURTHER_CALL if first.further.name else _ABOUT_FROZEN_STATE)
        error = mismatch("\n".join(message), *kinds)
        if all(self._judge.is_erratic(index, found) for index in failed for found in failed[index]):
            error._says_nothing = "eager itself differs from run to run"
        error._index, error.call = min(failed), Call(first.args, first.kwargs) if first.further else None
        raise error from next(filter(None, map(self._error_of, failed)), None)

    def _check_finite_parts(self, title: str) -> None:
        is_finite: dict[str, bool] = {}
        for verdict in self._verdicts:
            is_finite |= {part: is_finite.get(part, False) or has for part, has in verdict.is_finite.items()}
        if parts := [part for part, has in is_finite.items() if not has]:
            message = (
                f"{title} eager has no finite number in {' or in '.join(parts).replace('gradients', 'any gradient')}. "
                f"Give inputs for which there is one. If that part is not promised, pass ignore={parts!r}."
            )
            raise inconclusive(message, "a part of its result has no finite number")

    def check_evidence(self, advice_on_errors: str) -> None:
        """Fail if agreement with eager shows nothing, and warn of parts that could not be compared."""
        title = f"{self._subject} was not checked:"
        for index, (call, verdict) in enumerate(zip(self._eager.given, self._verdicts, strict=True)):
            if verdict.unasked_error:
                message = f"{title} {_of(call, verdict.unasked_error)}\n{advice_on_errors}"
                raise inconclusive(message, "eager raises too", "exception") from self._error_of(index)
        has_evidence = any(verdict.has_evidence for verdict in self._verdicts)
        for call, verdict in zip(self._eager.given, self._verdicts, strict=True):
            if not verdict.not_finite:
                continue
            if not (has_evidence and evidence.has_non_finite_input(walk.reachable({"call": call}))):
                raise inconclusive(f"{title} {_of(call, verdict.not_finite)}.", "its result has no finite number")
        doubts = [
            _of(call, text)
            for call, verdict in zip(self._eager.given, self._verdicts, strict=True)
            for text in verdict.doubts
        ]
        if not has_evidence:
            raise inconclusive(_numbered(f"{title} {evidence.NO_NUMBERS}.", doubts), "its result has no number")
        self._check_finite_parts(title)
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
