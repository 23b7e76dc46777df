"""Shrinking a list of tests to a set from which none can be dropped."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")

# Given subsets, returns one that reproduces the problem, or None. It may try several at a time.
FirstThatReproduces = Callable[[Iterable[list[T]]], "list[T] | None"]


def minimise(items: Sequence[T], first: FirstThatReproduces[T]) -> list[T]:
    """Shrink a list by Zeller's delta debugging. ``items`` must reproduce the problem, and the empty list must not.

    Order is kept. The search ends only when every single item has been dropped to no avail.
    """
    current, pieces = list(items), 2
    while len(current) > 1:
        size = len(current)
        pieces = min(pieces, size)
        cuts = [(size * index // pieces, size * (index + 1) // pieces) for index in range(pieces)]
        if found := first(current[start:end] for start, end in cuts):
            current, pieces = found, 2
        elif pieces > 2 and (found := first(current[:start] + current[end:] for start, end in cuts)):
            current, pieces = found, pieces - 1
        elif pieces == size:
            break
        else:
            pieces *= 2
    return current
