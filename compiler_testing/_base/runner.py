"""The runner, which supplies a test's options and tells people what isolation has found."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .findings import ADVICE, Finding
from .options import Options, attributes_of, check_on_leak, may_fork

ON_LEAK_VARIABLE = "COMPILER_TESTING_ON_LEAK"
WARNING_FILTERS = "warning filters"

log = logging.getLogger("compiler_testing")


class CompileCost(NamedTuple):
    frame: str  # the same for two compiles of the same code on the same shapes
    seconds: float


class Runner:
    """What holds under unittest or in a script. The plugin and the commands put a subclass in its place."""

    #: For code that chooses none, ahead of the environment.
    on_leak: str | None = None
    #: The names of state that the runner itself puts back after each test.
    own_state: tuple[str, ...] = ()

    def __init__(self) -> None:
        self.variable_at_start = os.environ.get(ON_LEAK_VARIABLE)  # a suite may clear the environment
        #: By the name of the state, the latest leak of it that has been undone, oldest first.
        self.undone: dict[str, Finding] = {}

    def options_for(self, test: Any) -> Options:
        return Options().overridden(**attributes_of(test))

    def options_for_class(self, cls: type) -> Options:
        return Options().overridden(**attributes_of(cls))

    def packages_of(self, test: Any) -> tuple[str, ...]:
        """Give the ``watch_packages`` of one of the runner's own tests, before it runs."""
        return ()

    def should_fork(self, test: Any) -> bool:
        """Whether a test case has to start a process for itself."""
        return test.own_process is True and may_fork()

    def name_of(self, owner: str, kind: str) -> str:
        """Give the runner's own name for the owner of a scope that is open."""
        return owner

    def tell(self, level: int, message: str) -> None:
        """Log a message. If logging is off or has no handler, print it to the real standard error instead."""
        handlers = [*log.handlers, *logging.root.handlers]
        if log.isEnabledFor(level) and any(type(handler) is not logging.NullHandler for handler in handlers):
            log.log(level, "%s", message)
        elif log.level <= level:
            self.show(level, message)

    def show(self, level: int, message: str) -> None:
        """Print a message that logging would lose."""
        print(message, file=sys.__stderr__)

    def on_leaks(self, findings: Sequence[Finding], is_late: bool = False) -> None:
        """Log leaks, and collect them."""
        for found in findings:
            verb, advice = found.leftover or ("changed", ADVICE)
            message = f"Running {found.kind} {verb} {found.state}: {found.owner} ({found.change})"
            if found.leftover or (found is findings[-1] and not found.where):
                message += f"\n  {advice}"
            self.tell(logging.WARNING, message)
        self.collect(findings, is_late)

    def collect(self, findings: Sequence[Finding], is_late: bool) -> None:
        """Keep leaks for a summary. Late ones are about a test that has ended, and have the runner's name for it."""

    def objects_of_test(self) -> list[Any]:
        """List what the runner holds for the running test, and will drop after it."""
        return []

    def add_note(self, error: BaseException, note: str) -> None:
        """Have a note shown with a test's failure."""
        if hasattr(error, "add_note"):
            error.add_note(note)
        else:  # before Python 3.11
            self.tell(logging.WARNING, note)

    def fail_run(self, error: Exception) -> Exception | None:
        """Have the leak of an owner that is wider than a test fail the run. Return the error if it has to be raised."""
        return error

    def on_compiles(self, costs: Sequence[CompileCost]) -> None:
        """Take note of what was compiled since Dynamo's metrics were last cleared."""

    def take_over(self) -> Callable[[], None]:
        """Be the runner until the returned function is called. A run within a run has its own."""
        _runners.append(self)
        return lambda: _runners.remove(self)


_runners = [Runner()]


def current_runner() -> Runner:
    return _runners[-1]


def choose_on_leak(choice: str | None) -> str:
    """Give the ``on_leak`` in effect: the code's own choice, else the runner's, else the environment's."""
    runner = current_runner()
    variable = os.environ.get(ON_LEAK_VARIABLE, runner.variable_at_start)
    return choice or runner.on_leak or check_on_leak(f"${ON_LEAK_VARIABLE}", variable or "warn")
