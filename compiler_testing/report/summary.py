"""The summary that a run ends with, which fits a screen under either runner."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from .findings import Finding, object_of

_MAX_LINES, _MAX_WIDTH, _MAX_EXAMPLES = 30, 200, 3


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _grouped(pairs: Iterable[tuple[str, str]]) -> Iterator[str]:
    """Yield each line under its heading, and only once, however many workers saw it."""
    groups: dict[str, dict[str, None]] = {}
    for heading, line in pairs:
        groups.setdefault(heading, {})[f"    {line}"] = None
    for heading, lines in groups.items():
        yield heading
        yield from lines


def _with_places(found: Finding) -> str:
    places = [f"{word} {line}" for word, line in (("at", found.where), ("from", found.called_from)) if line]
    return "\n        ".join([f"{found.state}: {found.change}", *places])


def leaks_by_owner(findings: Iterable[Finding]) -> Iterator[str]:
    """List every leak under its owner, with the line that made it."""
    return _grouped((found.label, _with_places(found)) for found in findings)


def leaks_by_object(findings: Iterable[Finding], max_lines: int = _MAX_LINES - 1) -> Iterator[str]:
    """Yield each object with its counts and a few examples, starting with the object that most owners leak."""
    groups: dict[str, list[Finding]] = collections.defaultdict(list)
    for found in findings:
        groups[object_of(found.state)].append(found)
    owners = {name: len({found.label for found in group}) for name, group in groups.items()}
    shown = sorted(groups, key=lambda name: (-owners[name], name))[: (max_lines - 1) // 2]
    for name in shown:
        states = {found.state for found in groups[name]}
        heading = f"{name}: {len(states)} entries" if len(states) > 1 else f"{min(states)}:"
        yield f"{heading} left by {counted(owners[name], 'owner')}"[:_MAX_WIDTH]
        examples = {found.label: found for found in reversed(groups[name])}
        for label in sorted(examples)[: min(_MAX_EXAMPLES, (max_lines - 1) // len(shown) - 1)]:
            state = f" {examples[label].state}:" if len(states) > 1 else ""
            yield f"    {label}:{state} {examples[label].change}"[:_MAX_WIDTH]
    if len(groups) > len(shown):
        yield f"and {counted(len(groups) - len(shown), 'more object')}"


def leaks_by_state(findings: Collection[Finding], where_all_are: Callable[[], str]) -> list[str]:
    """List every leak under its state. If that takes more than a screen, sum the leaks up by object."""
    lines = list(_grouped((found.state, f"{found.label}: {found.change}") for found in findings))
    return lines if len(lines) <= _MAX_LINES else [*leaks_by_object(findings), where_all_are()]


def first_of(items: Sequence[str], limit: int) -> list[str]:
    """Return a list as indented lines, with a count in the place of the items past a limit."""
    more = [f"and {len(items) - limit} more"] if len(items) > limit else []
    return [f"    {item}" for item in [*items[:limit], *more]]
