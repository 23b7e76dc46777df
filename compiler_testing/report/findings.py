"""Leaks as plain data, for the processes that print them and have no torch."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

ADVICE = 'To find the line that does it, run "python -m compiler_testing leaks" on the test; add --pytest for pytest.'

MEMORY, THREAD, PROCESS, RECOMPILE_LIMIT = "memory", "running thread", "running child process", "recompile limit"
#: What is named although it is not a setting: the verb that a report uses for each, and what to do about it.
LEFTOVERS = {
    MEMORY: ("kept", "Drop the references to it."),
    THREAD: ("left a", "Stop it and join it."),
    PROCESS: ("left a", "End it and wait for it."),
    RECOMPILE_LIMIT: ("hit the", "Put each case in isolated(), or raise torch._dynamo.config.recompile_limit."),
}
#: How many leaks of one owner a message lists, and how many in one object are reported one by one.
MAX_OF_ONE_OWNER = 25
REPORT_VERSION = 1

_LINES = ("where", "called_from")
_OBJECTS = [
    (re.compile(r"([^\[(]+)\[.*", re.DOTALL), r"\1[*]"),
    (re.compile(r"([\w.]+)\('.*", re.DOTALL), r"\1(*)"),
    (re.compile(r"([\w. ]+)\.(?:\w+|\*)"), r"\1.*"),
]


def object_of(state: str) -> str:
    """Give the name for all entries or attributes of what holds some state, such as ``os.environ[*]``."""
    for pattern, name in _OBJECTS:
        if match := pattern.fullmatch(state):
            return match.expand(name)
    return state


class Line(NamedTuple):
    """The line of the user's code that made a change."""

    file: str
    line: int
    code: str
    #: The function of a library that made it, if one did.
    call: str | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.code}" + (f"  (in {self.call})" if self.call else "")


@dataclasses.dataclass(frozen=True)
class Finding:
    """One leak and its owner. The fields are the keys of a leak in the JSON report."""

    owner: str
    kind: str
    state: str
    before: str
    after: str
    restored: bool
    where: Line | None = None
    #: The line of the test or the fixture that has led to ``where``, if that is another.
    called_from: Line | None = None
    #: The ranks that have left it, if it is not in the process of the test's runner.
    ranks: tuple[int, ...] = ()
    #: Whether one of the test's function fixtures may have left it instead.
    or_fixture: bool = False

    def plain(self) -> dict[str, Any]:
        lines = {name: line and line._asdict() for name in _LINES for line in [getattr(self, name)]}
        return vars(self) | lines | {"ranks": list(self.ranks)}

    @classmethod
    def from_plain(cls, fields: dict[str, Any]) -> Finding:
        fields = fields | {name: Line(**fields[name]) for name in _LINES if fields[name]}
        return dataclasses.replace(cls(**fields), ranks=tuple(fields["ranks"]))

    @property
    def leftover(self) -> tuple[str, str] | None:
        return LEFTOVERS.get(self.state.partition(" (")[0])

    @property
    def change(self) -> str:
        text = self.after if self.leftover else f"{self.before} -> {self.after}"
        if self.ranks:
            text += f" on rank{'s' if len(self.ranks) > 1 else ''} {', '.join(map(str, self.ranks))}"
        if not (self.restored or self.leftover or self.kind == "import"):
            text += ", could not be restored"
        return text

    @property
    def culprit(self) -> str:
        return f"{self.owner} or one of its fixtures" if self.or_fixture else self.owner

    @property
    def label(self) -> str:
        return self.culprit if self.kind == "test" else f"{self.owner} ({self.kind})"


def _grouped(pairs: Iterable[tuple[str, str]]) -> Iterator[str]:
    """Yield each line under its heading, and only once, however many workers saw it."""
    groups: dict[str, dict[str, None]] = {}
    for heading, line in pairs:
        groups.setdefault(heading, {})[f"    {line}"] = None
    for heading, lines in groups.items():
        yield heading
        yield from lines


def list_by_owner(findings: Iterable[Finding]) -> Iterator[str]:
    def text(found: Finding) -> str:
        places = [f"{word} {line}" for word, line in (("at", found.where), ("from", found.called_from)) if line]
        return "\n        ".join([f"{found.state}: {found.change}", *places])

    return _grouped((found.label, text(found)) for found in findings)


def list_by_state(findings: Iterable[Finding]) -> Iterator[str]:
    return _grouped((found.state, f"{found.label}: {found.change}") for found in findings)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def list_by_object(findings: Iterable[Finding], max_lines: int) -> Iterator[str]:
    """Yield each object with its counts and a few examples, starting with that which most owners leak."""
    groups: dict[str, list[Finding]] = collections.defaultdict(list)
    for found in findings:
        groups[object_of(found.state)].append(found)
    owners = {name: len({found.label for found in group}) for name, group in groups.items()}
    shown = sorted(groups, key=lambda name: (-owners[name], name))[: (max_lines - 1) // 2]
    for name in shown:
        states = {found.state for found in groups[name]}
        heading = f"{name}: {len(states)} entries" if len(states) > 1 else f"{min(states)}:"
        yield f"{heading} left by {_counted(owners[name], 'owner')}"
        examples = {found.label: found for found in reversed(groups[name])}
        for label in sorted(examples)[: min(3, (max_lines - 1) // len(shown) - 1)]:
            state = f" {examples[label].state}:" if len(states) > 1 else ""
            yield f"    {label}:{state} {examples[label].change}"
    if len(groups) > len(shown):
        yield f"and {_counted(len(groups) - len(shown), 'more object')}"
