"""Leaks as plain data, for the processes that print them and have no torch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

ON_LEAK_CHOICES = ("warn", "fail", "ignore")


def describe_change(leak: dict[str, Any]) -> str:
    return f"{leak['before']} -> {leak['after']}" + ("" if leak["restored"] else ", could not be restored")


def list_leaks(leaks: Iterable[dict[str, Any]]) -> Iterator[str]:
    """Lines that list leaks under their owners, each once, however many workers saw it."""
    owners: dict[str, dict[str, None]] = {}
    for leak in leaks:
        owner = leak["owner"] if leak["kind"] == "test" else f"{leak['owner']} ({leak['kind']})"
        owners.setdefault(owner, {})[f"    {leak['state']}: {describe_change(leak)}"] = None
    for owner, lines in owners.items():
        yield owner
        yield from lines
