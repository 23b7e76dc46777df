"""The runner, which supplies a test's options and seeds, and takes the events of whatever runs in its process."""

from __future__ import annotations

import argparse
import atexit
import collections
import dataclasses
import functools
import logging
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from typing import Any

from .._base.options import Options, attributes_of, check_on_leak, getenv, may_fork, parse_switch
from .._base.origin import stable_name
from .._base.secrets import shown_id
from .baseline import ACCEPT_VARIABLE, Observation, entry_for
from .events import Logged, Notice, Sink
from .findings import ADVICE, MAX_OF_ONE_OWNER, Finding, object_of
from .operator_table import about_unchecked, table
from .report import Report

ON_LEAK_VARIABLE = "COMPILER_TESTING_ON_LEAK"
BASELINE_VARIABLE = "COMPILER_TESTING_BASELINE"
SEED_VARIABLE = "COMPILER_TESTING_SEED"
REPRODUCERS_VARIABLE = "COMPILER_TESTING_REPRODUCERS"
WARNING_FILTERS = "warning filters"
ORDER = "python", "-m", "compiler_testing", "order"
#: Under unittest, so many owners of one object's leaks get a warning each. The summary has the rest.
MAX_REPEATS = 3

_INHERITED = ("on_leak", "enforces_baseline", "directory", "variables_at_start", "repeats")

log = logging.getLogger("compiler_testing")


@functools.cache
def _folder_of(file: str) -> str:
    return os.path.realpath(os.path.dirname(file))


class Runner:
    """The runner under unittest or in a script. The plugin puts a subclass in its place.

    A runner with a ``sink`` sends its events there, and one without keeps the report. ``inherited`` sets attributes.
    """

    #: For code that chooses none, ahead of the environment.
    on_leak: str | None = None
    #: The same behind the environment, and the same for the baseline.
    default_on_leak = "warn"
    default_baseline: str | None = None
    #: Whether a leak that a baseline does not list is a failure. A command only lists it.
    enforces_baseline = True
    #: Whether each fixture is watched by itself, however often it has been idle.
    is_thorough = False
    #: The run's seed, where that is not for the environment to give.
    seed: int | None = None
    #: The names of state that the runner itself puts back after each test.
    own_state: tuple[str, ...] = ()
    #: The kinds of owner that are judged in the parent process, although a child may run them too.
    kinds_of_parent: tuple[str, ...] = ()

    def __init__(self, sink: Sink | None = None, **inherited: Any) -> None:
        self.sink, self.report = sink, Report()
        #: While unittest's text runner is running: by object, the owners that have leaked it.
        self.repeats: dict[str, set[str]] | None = None
        # A suite may clear the environment, or change the directory.
        self.variables_at_start = {name: text for name, text in os.environ.items() if "COMPILER_TESTING_" in name}
        self.directory = os.path.realpath(os.curdir)
        self._new_seed = int.from_bytes(os.urandom(4), "big")
        self._attempts = collections.Counter[str]()
        #: By the name of the state, the latest change that has been undone, and the latest that was left. Oldest first.
        self.undone: dict[str, Finding] = {}
        self.left: dict[str, Finding] = {}
        #: The same two for the top levels of the other test modules.
        self.undone_for_others: list[Finding] = []
        self.left_by_others: list[Finding] = []
        self.has_run_a_test = False
        #: By their packages, this process's parts in the survey.
        self.surveyors: dict[tuple[str, ...], Any] = {}
        vars(self).update(inherited)

    def variable(self, name: str) -> str:
        """Give one of our environment variables, which is empty if it is not set."""
        return getenv(name, self.variables_at_start.get(name, "")).strip()

    def inheritance(self) -> dict[str, Any]:
        """Give the attributes that the runner of a child process has to share."""
        return {name: getattr(self, name) for name in _INHERITED} | {"seed": self.run_seed()}

    def given_seed(self) -> int | None:
        text = self.variable(SEED_VARIABLE)
        try:
            return int(text) if text and self.seed is None else self.seed
        except ValueError:
            raise ValueError(f"${SEED_VARIABLE} is {text!r}; set it to a whole number.") from None

    def run_seed(self) -> int:
        given = self.given_seed()
        return self._new_seed if given is None else given

    def seed_for(self, owner: str, kind: str) -> str:
        """Give the text from which an owner's random numbers follow. A test that is run again gets another."""
        owner = self.id_of(owner)
        if kind == "test":
            self._attempts[owner] += 1
        return f"{self.run_seed()} {kind} {owner} {self._attempts[owner]}"

    def how_to_replay(self) -> str:
        return f"To draw the same random numbers again, set {SEED_VARIABLE}={self.run_seed()}"

    def command_for(self, test: str) -> str:
        """Give the command that runs one test, given by its id."""
        return shlex.join(["python", "-m", "unittest", self.id_of(test)])

    def order_command(self, test: str) -> str:
        """Give the command that shows whether a test, given by its id, depends on the other tests of this run."""
        if "unittest" not in sys.orig_argv:
            test = self.id_of(test)
            return shlex.join([*ORDER, "--test", test, test.rsplit(".", 2)[0]])
        parser = argparse.ArgumentParser(add_help=False)
        parser.add_argument("-s", "--start-directory", action="append", default=[])
        parser.add_argument("-k", "-p", "--pattern", "-t", "--top-level-directory", "--durations")
        given, others = parser.parse_known_args(sys.orig_argv[sys.orig_argv.index("unittest") + 1 :])
        names = [word for word in others if not word.startswith("-")]
        targets = (given.start_directory or names[1:2]) if names[:1] == ["discover"] else names
        return shlex.join([*ORDER, "--test", test, *targets])

    def id_of(self, owner: str, baseline: str | None = None) -> str:
        """Give the name of an owner that is the same however the run was started, or its id in a baseline."""
        return stable_name(owner, _folder_of(baseline) if baseline else None)

    @property
    def baseline(self) -> str | None:
        """The baseline of code that chooses none."""
        path = self.variable(BASELINE_VARIABLE)
        return (
            os.path.normpath(os.path.join(self.directory, os.path.expanduser(path))) if path else self.default_baseline
        )

    @property
    def is_accepting(self) -> bool:
        return bool(parse_switch(ACCEPT_VARIABLE, self.variable(ACCEPT_VARIABLE)))

    def listed(self, baseline: str | None, owner: str) -> set[str]:
        """Return the entries that a baseline has for an owner's id."""
        return self.report.comparison(baseline).listed.get(shown_id(owner), set()) if baseline else set()

    def unlisted(self, seen: Observation) -> set[str]:
        """Compare what an owner has done with its baseline, and return the new names, unless all is accepted."""
        listed = self.listed(seen.baseline, seen.owner)
        entries = {name: entry_for(name, listed) or name for name in seen.names}
        if listed or (entries and self.is_accepting):
            self.emit(seen._replace(names=[*entries.values(), *listed.intersection(self.own_state)]))
        return set() if self.is_accepting else {name for name, entry in entries.items() if entry not in listed}

    def emit(self, event: object) -> None:
        """Take an event of this process, or of a child."""
        if isinstance(event, Finding) and self.repeats is not None:
            self.repeats.setdefault(object_of(event.state), set()).add(event.owner)
        if self.sink:
            return self.sink(event)
        if isinstance(event, Logged):
            self.tell(*event)
        elif isinstance(event, Notice) and event not in self.report.notices and not event.fails_run:
            self.tell(logging.WARNING, event.text)
        return self.report.add(event)

    def notify(self, message: str) -> None:
        """Say something about the run as a whole, once."""
        self.emit(Notice(message))

    def finish_survey(self) -> None:
        """Check the calls that are still waiting, now that no test is left."""
        while self.surveyors:
            self.surveyors.popitem()[1].finish()

    def conclude(self) -> None:
        """Print the table of operators and settle the baselines, unless the run is known to end later or elsewhere."""
        if self.sink or self.repeats is not None:
            return
        if operators := self.report.take_operators():
            self.tell(logging.WARNING, "\n".join(["", *table(operators)]))
        lines = self.report.settle_baselines(self.is_accepting)
        if summary := self.report.survey_summary():
            self.tell(logging.WARNING, "\n".join(["", *summary]))
        if lines:
            self.notify("\n".join(lines))
        if errors := [*about_unchecked(operators), *self.report.why_it_fails()]:
            self.report = Report()
            raise RuntimeError("\n".join(errors))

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

    def on_leaks(self, findings: Sequence[Finding], may_hold_back: bool = False, is_late: bool = False) -> None:
        """Log one scope's leaks, and emit them. Late ones are of a test that has ended, and have its name already."""
        repeats = (may_hold_back and self.repeats) or {}
        self.warn([found for found in findings if len(repeats.get(object_of(found.state), ())) < MAX_REPEATS])
        for found in findings:
            self.emit(found if is_late else dataclasses.replace(found, owner=self.name_of(found.owner, found.kind)))

    def warn(self, findings: Sequence[Finding]) -> None:
        for found in findings[:MAX_OF_ONE_OWNER]:
            verb, advice = found.leftover or ("changed", ADVICE)
            message = f"Running {found.kind} {verb} {found.state}: {found.culprit} ({found.change})"
            if found.leftover or (found is findings[-1] and not found.where and not found.ranks):
                message += f"\n  {advice}"
            self.tell(logging.WARNING, message)
        if more := findings[MAX_OF_ONE_OWNER:]:
            self.tell(logging.WARNING, f"{more[0].owner} has {len(more)} more leaks.\n  {ADVICE}")

    def real_stderr(self) -> int | None:
        """Return the descriptor that gets past the capturing of output, if it is not the usual one."""
        return None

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

    def take_over(self) -> Callable[[], None]:
        """Be the runner until the returned function is called. A run within a run has its own."""
        _runners.append(self)
        return lambda: _runners.remove(self)


_runners = [Runner()]


@atexit.register
def _conclude_at_exit() -> None:
    """Conclude for a lone mixin, whose class has no scope, and for a runner that never says that it has ended."""
    _runners[0].repeats = None
    _runners[0].finish_survey()
    _runners[0].conclude()


def current_runner() -> Runner:
    return _runners[-1]


def choose_on_leak(choice: str | None) -> str:
    """Give the ``on_leak`` in effect: the code's own choice, else the runner's, else the environment's."""
    runner = current_runner()
    if choice := choice or runner.on_leak:
        return choice
    return check_on_leak(f"${ON_LEAK_VARIABLE}", runner.variable(ON_LEAK_VARIABLE) or runner.default_on_leak)
