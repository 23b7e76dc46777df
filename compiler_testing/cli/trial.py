"""A trial: all that one child process has reported about its job."""

from __future__ import annotations

import dataclasses

from ..report.events import CRASHED, Ended
from ..report.findings import Finding
from . import protocol
from .protocol import Effects, Job, Loaded


@dataclasses.dataclass(eq=False)
class Trial:
    job: Job
    loaded: Loaded | None = None
    results: dict[str, Ended] = dataclasses.field(default_factory=dict)
    teardown_errors: dict[str, str] = dataclasses.field(default_factory=dict)
    effects: dict[str, Effects] = dataclasses.field(default_factory=dict)
    #: The events that are for the run's report, each with the test that was running or had just run.
    events: list[tuple[object, str | None]] = dataclasses.field(default_factory=list)
    left: dict[str, str] = dataclasses.field(default_factory=dict)
    running: str | None = None
    is_finished: bool = False
    #: The test that ended the run early: it crashed or hung, or told the runner to stop.
    stopped_by: str | None = None
    error: str | None = None
    cannot_fork: str | None = None
    is_declined: bool = False

    def take(self, event: object) -> None:
        match event:
            case Loaded():
                self.loaded = event
            case protocol.Started(test):
                self.running = test
            case Ended(test):
                self.results.setdefault(test, event)
                self.running = None
            case protocol.TeardownFailed(test, message):
                self.teardown_errors.setdefault(test, message)
            case Effects(test):
                self.effects[test] = event
            case protocol.Left(state):
                self.left = state
            case protocol.CannotLoad(error):
                self.error = error
            case protocol.CannotFork(reason):
                self.cannot_fork = reason
            case protocol.Declined():
                self.is_declined = True
            case protocol.Finished(reason):
                self.is_finished = True
                self._note_early_end(reason)
            case _:
                self.events.append((event, self.running or next(reversed(self.results), None)))

    @property
    def leaks(self) -> dict[Finding, str | None]:
        return {event: test for event, test in self.events if isinstance(event, Finding)}

    def waiting(self) -> list[str]:
        """Return the tests that were to run, and have no result."""
        labels = [test.label for test in self.loaded.tests] if self.loaded else []
        if self.job.until in labels:
            labels = labels[: labels.index(self.job.until) + 1]
        return [label for label in labels if label not in self.results]

    def _note_early_end(self, reason: str) -> None:
        if self.cannot_fork:
            return
        if self.running:
            self.cut_short(CRASHED, f"it ended the run: {reason}")
        elif self.waiting() and self.results:
            self.stopped_by = list(self.results)[-1]

    def cut_short(self, outcome: str, message: str) -> None:
        if not self.loaded:
            self.error = self.error or f"the process {outcome} while it loaded the tests: {message}"
            return
        # Between two tests, the fixtures of the next one are the likely cause.
        self.stopped_by = self.running or next(iter(self.waiting()), None)
        if self.stopped_by:
            self.results[self.stopped_by] = Ended(self.stopped_by, outcome, message)
        elif self.results:
            self.teardown_errors[list(self.results)[-1]] = f"the process {outcome}: {message}"
