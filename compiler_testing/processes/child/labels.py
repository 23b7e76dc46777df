"""Naming a runner's tests, and finding them again in another process."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from typing import TypeVar

from ..protocol import Test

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
        tests[Test(label, name, module, cls, (stem, stems[stem]), totals[name] > 1)] = test
        names[name] += 1
        stems[stem] += 1
    return tests


def chosen(found: dict[Test, T], wanted: Sequence[Test]) -> dict[Test, T]:
    """The wanted tests in their order, less those that are not there."""
    by_label = {test.label: item for test, item in found.items()}
    by_place = {test.place: item for test, item in found.items()}
    items = ((test, by_label.get(test.label, by_place.get(test.place))) for test in wanted)
    return {test: item for test, item in items if item is not None}
