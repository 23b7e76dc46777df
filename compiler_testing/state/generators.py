"""Saving and restoring random number generators. Drawing from one is no leak, so the journal does not follow them."""

from __future__ import annotations

from collections.abc import Iterable

from .row import Restored, Row
from .table import Snapshot
from .values import same


class SavedGenerators:
    """The state of some generators at one moment."""

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self._saved: Snapshot = {}
        self.save(rows)

    def save(self, rows: Iterable[Row]) -> None:
        self._saved |= {row: row.read() for row in rows}

    def save_again(self, rows: Iterable[Row]) -> None:
        """Take these as they are now, if they are among those that have been saved."""
        self.save([row for row in rows if row in self._saved])

    def forget(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self._saved.pop(row, None)

    def moved(self) -> list[Row]:
        """List those that have been seeded or drawn from since."""
        return [row for row, value in self._saved.items() if not same(value, row.read())]

    def hand_over(self, rows: Iterable[Row], heir: SavedGenerators) -> None:
        """Leave it to ``heir``, which was saved later and ends later, to restore these."""
        for row in self._saved.keys() & set(rows):
            heir._saved[row] = self._saved.pop(row)

    def restore(self, rewind: bool) -> Restored:
        """Put each back. One that nobody had seeded gets new entropy instead, unless ``rewind`` is given."""
        restored = Restored()
        for row, value in self._saved.items():
            try:
                if rewind or not row.renew(value):
                    row.write(value)
            except Exception as error:
                restored.note_error(row, "setter", error)
        return restored
