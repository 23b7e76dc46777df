"""What a run tells its report. Each event can be pickled, so it comes the same way from any process.

A leak is a ``Finding``, an owner's evidence for a baseline is an ``Observation``, and an operator test's result is an
``OperatorResult``. Those are events too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

PASSED, SKIPPED, FAILED, CRASHED, TIMED_OUT = "passed", "skipped", "failed", "crashed", "timed out"

#: Takes an event. It is a report's ``add``, or sends the event on to the process that has the report.
Sink = Callable[[object], None]

_MAX_MESSAGE = 300


class Collected(NamedTuple):
    """The ids of the tests that are to run."""

    tests: tuple[str, ...]


class Ended(NamedTuple):
    """A test's outcome. Of several for one test, the first that is no pass and no skip counts."""

    test: str
    outcome: str
    message: str = ""


class CutShort(NamedTuple):
    """The run may lack tests that it does not know of, as a module could not be collected or the run was stopped."""


class Notice(NamedTuple):
    """Something to say once about the run as a whole."""

    text: str
    fails_run: bool = False


class FailingOwner(NamedTuple):
    """A class, a module or a fixture whose leaks fail the run, although no test fails."""

    label: str


class Logged(NamedTuple):
    """A message that a child process has logged."""

    level: int
    message: str


class CompileCost(NamedTuple):
    """The time of one compile."""

    frame: str  # the same for two compiles of the same code on the same shapes
    seconds: float


class BackendUsed(NamedTuple):
    """The backend that was chosen for the run exists, and has been given so many more graphs."""

    graphs: int


def first_line(message: str) -> str:
    return message.strip().partition("\n")[0][:_MAX_MESSAGE]
