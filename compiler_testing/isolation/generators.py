"""Saving and restoring random number generators. Drawing numbers is no leak, so the journal ignores generators."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .._base.values import same
from .row import Restored, Row
from .table import Snapshot


class SavedGenerators:
    """The state of some generators at one moment."""

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self._saved: Snapshot = {}
        self.save(rows)

    def __iter__(self) -> Iterator[Row]:
        return iter(self._saved)

    def __getitem__(self, row: Row) -> Any:
        return self._saved[row]

    def __len__(self) -> int:
        return len(self._saved)

    def save(self, rows: Iterable[Row]) -> None:
        self._saved |= {row: row.read() for row in rows}

    def save_again(self, rows: Iterable[Row]) -> None:
        """Save the present state of those ``rows`` that have been saved before."""
        self.save([row for row in rows if row in self._saved])

    def forget(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self._saved.pop(row, None)

    def moved(self) -> list[Row]:
        """List the generators that have been seeded or drawn from since they were saved."""
        return [row for row, value in self._saved.items() if not same(value, row.read())]

    def hand_over(self, rows: Iterable[Row], heir: SavedGenerators) -> None:
        """Move the saved states of some generators to ``heir``, which was saved later and is restored later."""
        for row in self._saved.keys() & set(rows):
            heir._saved[row] = self._saved.pop(row)

    def unseeded(self) -> list[Row]:
        """List the generators that were unseeded when they were saved."""
        return [row for row, value in self._saved.items() if row.is_unseeded(value)]

    def reseed(self, seed: Callable[[], str]) -> bool:
        """Seed the unseeded generators from the text that ``seed`` returns. Return True if there were any."""
        rows = self.unseeded()
        text = seed() if rows else ""
        for row in rows:
            row.reseed(f"{text} {row.name}")
        return bool(rows)

    def restore(self, rows: Iterable[Row] | None = None) -> Restored:
        """Restore the given generators, or by default all saved generators."""
        restored = Restored()
        for row in self._saved if rows is None else self._saved.keys() & set(rows):
            try:
                row.write(self._saved[row])
            except Exception as error:
                restored.note_error(row, "setter", error)
        return restored


def new_entropy() -> str:
    return os.urandom(16).hex()
