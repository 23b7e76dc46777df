"""Leaks as plain data, for the processes that print them and have no torch."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator


@dataclasses.dataclass(frozen=True)
class Finding:
    """One leak and its owner. The fields are the keys of a leak in the JSON report."""

    owner: str
    kind: str
    state: str
    before: str
    after: str
    restored: bool

    @property
    def change(self) -> str:
        return f"{self.before} -> {self.after}" + ("" if self.restored else ", could not be restored")

    @property
    def label(self) -> str:
        return self.owner if self.kind == "test" else f"{self.owner} ({self.kind})"


def _grouped(pairs: Iterable[tuple[str, str]]) -> Iterator[str]:
    """Each line under its heading, and only once, however many workers saw it."""
    groups: dict[str, dict[str, None]] = {}
    for heading, line in pairs:
        groups.setdefault(heading, {})[f"    {line}"] = None
    for heading, lines in groups.items():
        yield heading
        yield from lines


def list_by_owner(findings: Iterable[Finding]) -> Iterator[str]:
    return _grouped((found.label, f"{found.state}: {found.change}") for found in findings)


def list_by_state(findings: Iterable[Finding]) -> Iterator[str]:
    return _grouped((found.state, f"{found.label}: {found.change}") for found in findings)
