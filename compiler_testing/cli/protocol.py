"""What a command asks of a child, and what the child tells it."""

from __future__ import annotations

import collections
import dataclasses
import enum
import glob
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from ..report.findings import Finding

POLL_SECONDS = 0.002
EXIT_SECONDS = 10  # for the suite's exit handlers


class Mode(enum.Enum):
    #: Only run the tests.
    RUN = enum.auto()
    #: Run each alone, in a fork of the process that has loaded them.
    EACH_ALONE = enum.auto()
    #: Also note what each changes and compiles.
    OBSERVE = enum.auto()
    #: Note what the others have left when the last one starts, and restore the state in ``Job.names``.
    INSPECT = enum.auto()
    #: Isolate them, and report the leaks.
    LEAKS = enum.auto()
    #: The same, with the line that changed each state in ``Job.names``.
    LOCATE = enum.auto()
    #: Run them under the survey.
    SURVEY = enum.auto()
    #: Run no test, but start the runner, import the project, and fork for other jobs.
    SERVE = enum.auto()


class Test(NamedTuple):
    #: The id, with a number if it shares that with an earlier test.
    label: str
    #: What a command line calls it.
    name: str
    module: str
    cls: str
    #: The id less its parameters, and the place among the tests that share that. This finds a test whose id changes.
    place: tuple[str, int]
    #: Whether a command can select it. It cannot if its id is shared, or changes from run to run.
    has_name: bool = True
    #: Whether unittest has to load its module and pick it with ``-k``, as for a dot in its name.
    needs_pattern: bool = False
    #: Whether ``load_tests`` has put it in a suite of the user's own class.
    is_wrapped: bool = False


@dataclasses.dataclass(frozen=True)
class Invocation:
    """How the user's suite is run."""

    runner: str
    targets: tuple[str, ...]
    watch_packages: tuple[str, ...] = ()
    survey: tuple[str, ...] = ()
    #: Those that the tests' own options name.
    packages_of_tests: tuple[str, ...] = ()
    #: For a command that names tests: the runner's options, and the folders that it needs on the path.
    options: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()
    #: The variable because of which the suite has to be imported before torch is, if there is one.
    torch_last: str | None = None


@dataclasses.dataclass(frozen=True)
class Job:
    invocation: Invocation
    mode: Mode = Mode.RUN
    #: The tests to load, in order. None stands for all of the targets.
    tests: tuple[Test, ...] | None = None
    #: The label of the last one to run.
    until: str | None = None
    names: tuple[str, ...] = ()
    #: Whether to use a new interpreter, and whether to load by name, exactly as a printed command does.
    is_fresh: bool = False
    by_name: bool = False
    #: Whether to import all the targets, however few tests are to run.
    imports_all: bool = False
    #: Whether to start beside the job before it, and wait for that one's end ahead of the first test module.
    waits: bool = False


@dataclasses.dataclass(frozen=True)
class Loaded:
    tests: tuple[Test, ...]
    invocation: Invocation


@dataclasses.dataclass(frozen=True)
class Started:
    test: str


@dataclasses.dataclass(frozen=True)
class TeardownFailed:
    """That of a class, a module or a wider fixture, which came after ``test``."""

    test: str
    message: str


@dataclasses.dataclass(frozen=True)
class Effects:
    test: str
    changes: tuple[Finding, ...] = ()
    compiled: tuple[str, ...] = ()
    #: Whether the run has needed Inductor so far.
    has_inductor: bool = False


@dataclasses.dataclass(frozen=True)
class Left:
    """A line on each piece of state that other tests had left, by its name."""

    state: dict[str, str]


@dataclasses.dataclass(frozen=True)
class CannotLoad:
    error: str


@dataclasses.dataclass(frozen=True)
class CannotFork:
    reason: str


@dataclasses.dataclass(frozen=True)
class Declined:
    """The server cannot stand for a new process in this trial."""


@dataclasses.dataclass(frozen=True)
class Finished:
    reason: str = ""


# What the command asks of the server, and what that answers. It tells a child by the stem of its files.


@dataclasses.dataclass(frozen=True)
class Start:
    stem: str
    job: Job


@dataclasses.dataclass(frozen=True)
class End:
    stem: str


@dataclasses.dataclass(frozen=True)
class WarmUp:
    with_inductor: bool


@dataclasses.dataclass(frozen=True)
class Serving:
    pass


@dataclasses.dataclass(frozen=True)
class Exited:
    stem: str
    status: int


T = TypeVar("T")


def labelled(found: Iterable[tuple[T, str, str, str]]) -> dict[Test, T]:
    """Give each of a runner's tests, which come with an id, a module and a class, a label of its own."""
    found = list(found)
    totals = collections.Counter(name for _, name, _, _ in found)
    names, stems = collections.Counter[str](), collections.Counter[str]()
    tests = {}
    for test, name, module, cls in found:
        stem = name.partition("[")[0] if "::" in name else name
        label = f"{name} #{names[name] + 1}" if names[name] else name
        tests[Test(label, name, module, cls, (stem, stems[stem]), totals[name] == 1)] = test
        names[name] += 1
        stems[stem] += 1
    return tests


def chosen(found: dict[Test, T], wanted: Sequence[Test]) -> dict[Test, T]:
    """Give the wanted tests in their order, less those that are not there."""
    by_label = {test.label: item for test, item in found.items()}
    by_place = {test.place: item for test, item in found.items()}
    items = {}
    for test in wanted:
        if test.label in by_label:
            items[test] = by_label[test.label]
        elif test.place in by_place:
            items[test._replace(has_name=False)] = by_place[test.place]
    return items


def selection(tests: Sequence[Test]) -> tuple[list[str], list[str]]:
    """Give the targets of a command that runs some tests, and unittest's ``-k`` patterns if it needs those."""
    if any(test.needs_pattern for test in tests):
        return list(dict.fromkeys(test.module for test in tests)), [f"*{glob.escape(test.name)}" for test in tests]
    return [test.name for test in tests], []
