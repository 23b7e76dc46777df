"""Telling a test that fails what isolation has taken away from it. Nothing proves that this is why it fails."""

from __future__ import annotations

import re
import traceback
from collections.abc import Sequence

from .._base.findings import Finding
from .._base.origin import Origin, author
from .._base.runner import current_runner

_MAX_LISTED, _MAX_REMEMBERED = 3, 500


def remember(findings: Sequence[Finding]) -> None:
    """Keep leaks that have been undone."""
    undone = current_runner().undone
    for found in findings:
        undone.pop(found.state, None)
        undone[found.state] = found
    while len(undone) > _MAX_REMEMBERED:
        del undone[next(iter(undone))]


def _words_of(error: BaseException) -> set[str]:
    """Collect the words of an error, and the names and strings in the functions that it has come through."""
    texts = traceback.format_exception_only(error)
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if author(frame.f_globals) in (Origin.TESTS, Origin.USER, Origin.INSTALLED):
            texts += [*frame.f_code.co_names, *(text for text in frame.f_code.co_consts if isinstance(text, str))]
    return set(re.findall(r"\w+", " ".join(texts)))


def _likeliest(undone: list[Finding], error: BaseException) -> list[Finding]:
    """List the undone leaks whose names the failure mentions, or else all of them."""
    words = _words_of(error)
    return [found for found in undone if words.intersection(re.findall(r"\w+", found.state)[-1:])] or undone


def _listing(findings: Sequence[Finding]) -> list[str]:
    lines = [f"  {found.state}: {found.change}, by {found.label}" for found in findings[:_MAX_LISTED]]
    return lines + ([f"  and {len(findings) - _MAX_LISTED} more"] if len(findings) > _MAX_LISTED else [])


def about_undone_state(error: BaseException) -> str | None:
    """Give the note for a test's error, if anything has been undone before it."""
    undone = [*reversed(current_runner().undone.values()), *current_runner().lacking]
    if not undone or hasattr(error, "compiler_leaks"):
        return None
    findings = _likeliest(undone, error)
    return "\n".join(
        [
            "compiler_testing undid these changes before this test:",
            *_listing(findings),
            f"If the test relies on one, as on set-up that runs once, keep it with keep_state=[{findings[0].state!r}] "
            "(in pytest's ini file, compiler_keep_state), or make the change in a fixture.",
        ]
    )


def about_fixtures(findings: Sequence[Finding]) -> str:
    """Give the note for a test that has failed under the settings of wider fixtures which it does not use."""
    heading = "This test ran under these settings of fixtures that it does not use:"
    return "\n".join([heading, *_listing(findings), "Give such a fixture a narrower scope, or set them in each test."])
