"""Turning the judge's verdicts on some calls into a failure or a warning."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._inconclusive import warn_inconclusive
from ..comparison.judge import Judge
from ..comparison.outcome import Outcome

__unittest = True

_MAX_LISTED = 10


def name_of(fn: Any) -> str:
    return str(getattr(fn, "__qualname__", type(fn).__name__))


def _numbered(title: str, items: Sequence[str]) -> str:
    lines = [f"{number}. {item}" for number, item in enumerate(items[:_MAX_LISTED], start=1)]
    return "\n".join([title, *lines])


def check_outcomes(subject: str, judge: Judge, outcomes: Sequence[Outcome]) -> list[str]:
    """Fail on any difference, and return the doubts."""
    differences, doubts, errors = [], [], []
    for index, (actual, expected) in enumerate(zip(outcomes, judge.expected, strict=True)):
        verdict, call = judge.verdict(index, actual), f"also[{index - 1}]: " if index else ""
        differences += [call + text for text in verdict.differences]
        doubts += [call + text for text in verdict.doubts]
        if verdict.differences:
            errors += [actual.error, actual.backward_error, expected.error, expected.backward_error]
    if differences:
        title = f"{subject} differs from eager in {len(differences)} place(s):"
        raise AssertionError(_numbered(title, differences)) from next(filter(None, errors), None)
    return doubts


def warn_of(subject: str, doubts: Sequence[str], advice: str = "") -> None:
    if doubts:
        title = f"{subject} shows no difference from eager, but not all of it was compared:"
        warn_inconclusive(_numbered(title, list(dict.fromkeys(doubts))) + advice)
