"""The runner, which supplies a test's options and tells people what isolation has found."""

from __future__ import annotations

import argparse
import atexit
import collections
import functools
import logging
import os
import shlex
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from .._base.options import Options, attributes_of, check_on_leak, getenv, may_fork, parse_switch
from .._base.origin import stable_name
from .baseline import ACCEPT_VARIABLE, Comparison, Observation
from .findings import ADVICE, MAX_OF_ONE_OWNER, Finding, object_of
from .operator_table import OperatorResult, table

ON_LEAK_VARIABLE = "COMPILER_TESTING_ON_LEAK"
BASELINE_VARIABLE = "COMPILER_TESTING_BASELINE"
SEED_VARIABLE = "COMPILER_TESTING_SEED"
WARNING_FILTERS = "warning filters"
ORDER = "python", "-m", "compiler_testing", "order"

_INHERITED = ("on_leak", "enforces_baseline", "directory", "variables_at_start", "seed")

log = logging.getLogger("compiler_testing")


@functools.cache
def _folder_of(file: str) -> str:
    return os.path.realpath(os.path.dirname(file))


class CompileCost(NamedTuple):
    frame: str  # the same for two compiles of the same code on the same shapes
    seconds: float


class Runner:
    """What holds under unittest or in a script. The plugin and the commands put a subclass in its place."""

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

    def __init__(self) -> None:
        # A suite may clear the environment, or change the directory.
        self.variables_at_start = {name: text for name, text in os.environ.items() if "COMPILER_TESTING_" in name}
        self.directory = os.path.realpath(os.curdir)
        self._new_seed = int.from_bytes(os.urandom(4), "big")
        self._attempts = collections.Counter[str]()
        self._comparisons: dict[str, Comparison] = {}
        self._has_said: set[str] = set()
        self._operators: list[OperatorResult] = []
        #: By the name of the state, the latest change that has been undone, and the latest that was left. Oldest first.
        self.undone: dict[str, Finding] = {}
        self.left: dict[str, Finding] = {}
        #: The same two for the top levels of the other test modules.
        self.undone_for_others: list[Finding] = []
        self.left_by_others: list[Finding] = []
        self.has_run_a_test = False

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

    def comparison(self, baseline: str) -> Comparison:
        """Give the comparison with a baseline, which is read on first use."""
        if baseline not in self._comparisons:
            self._comparisons[baseline] = Comparison(baseline)
        return self._comparisons[baseline]

    def is_listed(self, baseline: str | None, owner: str) -> bool:
        return baseline is not None and owner in self.comparison(baseline).listed

    def unlisted(self, seen: Observation) -> Collection[str]:
        """Compare what an owner has done with its baseline, and give the names that are new, unless all is accepted."""
        listed = self.comparison(seen.baseline).listed.get(seen.owner, set())
        entries = {name: object_of(name) if object_of(name) in listed else name for name in seen.names}
        if listed or (entries and self.is_accepting):
            self.observe(seen._replace(names=[*entries.values(), *listed.intersection(self.own_state)]))
        return () if self.is_accepting else [name for name, entry in entries.items() if entry not in listed]

    def observe(self, seen: Observation) -> None:
        self.comparison(seen.baseline).add(seen)

    def settle_baselines(self) -> list[str]:
        """Accept what has been observed, or else name what is fixed. Return the lines to show."""
        lines = []
        while self._comparisons:
            _, comparison = self._comparisons.popitem()
            lines += comparison.accept() if self.is_accepting else comparison.about_fixed()
        return lines

    def on_operator(self, result: OperatorResult) -> None:
        """Keep the result of an operator test for the table."""
        self._operators.append(result)

    def on_pause(self) -> None:
        """Take note that a class or a module has ended. unittest has no hook at the end of the run."""
        results, self._operators = self._operators, []
        if results:
            self.tell(logging.WARNING, "\n".join(["", *table(results)]))
        if lines := self.settle_baselines():
            self.notify("\n".join(lines))

    def notify(self, message: str) -> None:
        """Say something about the run as a whole, once."""
        if message not in self._has_said:
            self._has_said.add(message)
            self.tell(logging.WARNING, message)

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
        for found in findings[:MAX_OF_ONE_OWNER]:
            verb, advice = found.leftover or ("changed", ADVICE)
            message = f"Running {found.kind} {verb} {found.state}: {found.culprit} ({found.change})"
            if found.leftover or (found is findings[-1] and not found.where and not found.ranks):
                message += f"\n  {advice}"
            self.tell(logging.WARNING, message)
        if more := findings[MAX_OF_ONE_OWNER:]:
            self.tell(logging.WARNING, f"{more[0].owner} has {len(more)} more leaks.\n  {ADVICE}")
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
atexit.register(_runners[0].on_pause)  # for a lone mixin, whose class has no scope


def current_runner() -> Runner:
    return _runners[-1]


def choose_on_leak(choice: str | None) -> str:
    """Give the ``on_leak`` in effect: the code's own choice, else the runner's, else the environment's."""
    runner = current_runner()
    if choice := choice or runner.on_leak:
        return choice
    return check_on_leak(f"${ON_LEAK_VARIABLE}", runner.variable(ON_LEAK_VARIABLE) or runner.default_on_leak)
