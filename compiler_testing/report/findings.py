"""A leak as plain data, which any process can send and print."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable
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
    #: For state that is a dict of flags, those that have changed.
    flags: tuple[str, ...] = ()

    def plain(self) -> dict[str, Any]:
        """Return the leak as the JSON report has it."""
        lines = {name: line and line._asdict() for name in _LINES for line in [getattr(self, name)]}
        return vars(self) | lines | {"ranks": list(self.ranks), "flags": list(self.flags)}

    @property
    def entries(self) -> list[str]:
        """The names that a baseline has for the leak."""
        return [f"{self.state}: {flag}" for flag in self.flags] or [self.state]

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


def summed_up(findings: Iterable[Finding]) -> list[Finding]:
    """Make one finding of the many that an owner has in one object, as when it has filled a dict."""
    groups: dict[tuple[str, str, str], list[Finding]] = {}
    for found in findings:
        groups.setdefault((found.owner, found.kind, object_of(found.state)), []).append(found)
    result = []
    for (owner, kind, name), group in groups.items():
        if len(group) <= MAX_OF_ONE_OWNER:
            result += group
        else:
            after = f"{len(group)} entries changed, such as {group[0].state}"
            is_restored = all(found.restored for found in group)
            result.append(Finding(owner, kind, name, "...", after, is_restored, ranks=group[0].ranks))
    return result
