"""Leaks as plain data, for the processes that print them and have no torch."""

from __future__ import annotations

import dataclasses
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

    def plain(self) -> dict[str, Any]:
        return vars(self) | {"where": self.where and self.where._asdict()}

    @classmethod
    def from_plain(cls, fields: dict[str, Any]) -> Finding:
        return dataclasses.replace(cls(**fields), where=Line(**fields["where"]) if fields["where"] else None)

    @property
    def leftover(self) -> tuple[str, str] | None:
        return LEFTOVERS.get(self.state.partition(" (")[0])

    @property
    def change(self) -> str:
        if self.leftover:
            return self.after
        return f"{self.before} -> {self.after}" + ("" if self.restored else ", could not be restored")

    @property
    def label(self) -> str:
        return self.owner if self.kind == "test" else f"{self.owner} ({self.kind})"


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
        return f"{found.state}: {found.change}" + (f"\n        at {found.where}" if found.where else "")

    return _grouped((found.label, text(found)) for found in findings)


def list_by_state(findings: Iterable[Finding]) -> Iterator[str]:
    return _grouped((found.state, f"{found.label}: {found.change}") for found in findings)
