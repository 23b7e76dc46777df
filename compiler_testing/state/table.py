"""Reading, comparing and restoring a list of rows."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Collection, Iterable
from typing import Any

from .row import UNSET, Change, LastingLeak, Leak, Restored, Row, differing, failure
from .values import same, surely_equal

_call = getattr(operator, "call", lambda get: get())  # the C version is new in Python 3.11

Snapshot = list[Any]  # one value for each row of a table


@dataclasses.dataclass(eq=False)
class _Unreadable:
    error: Exception


def _readable(*values: Any) -> bool:
    return not any(isinstance(value, _Unreadable) for value in values)


class Table:
    """Rows, in the order in which they have to be restored."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self.rows = list(rows)
        self._getters = [row.get for row in self.rows]
        self._index = {row: index for index, row in enumerate(self.rows)}

    def read(self, strict: bool = False) -> Snapshot:
        """The current values. A getter that raises is an error now if ``strict``, or else in ``restore``."""
        try:
            return list(map(_call, self._getters))
        except Exception:
            values = []
            for row in self.rows:
                try:
                    values.append(row.get())
                except Exception as error:
                    if strict:
                        raise failure(row.name, "getter", error) from error
                    values.append(_Unreadable(error))
            return values

    def diff(self, before: Snapshot, after: Snapshot) -> list[Change]:
        if surely_equal(before, after):
            return []
        changes = []
        for row, old, new in zip(self.rows, before, after, strict=True):
            if old is new or surely_equal(old, new) or same(old, new) or not _readable(old, new):
                continue
            if row.keyed:
                changes += [Change(row, key, old.get(key, UNSET), new.get(key, UNSET)) for key in differing(old, new)]
            else:
                changes.append(Change(row, None, old, new))
        return changes

    def apply(self, snapshot: Snapshot, changes: Iterable[Change]) -> Snapshot:
        """A snapshot with each change made to it. Changes to the rows of other tables are passed over."""
        result = list(snapshot)
        for row, key, _, after in changes:
            index = self._index.get(row)
            if index is None or not _readable(result[index]):
                continue
            if not row.keyed:
                result[index] = after
            elif after is UNSET:
                result[index] = {other: value for other, value in result[index].items() if other != key}
            else:
                result[index] = result[index] | {key: after}
        return result

    def revert(self, snapshot: Snapshot, changes: Iterable[Change]) -> Snapshot:
        """A snapshot with each change taken back, unless something else has been written there since."""
        in_place = [change for change in changes if same(self._value(snapshot, change), change.after)]
        return self.apply(snapshot, [Change(row, key, after, before) for row, key, before, after in in_place])

    def _value(self, snapshot: Snapshot, change: Change) -> Any:
        value = snapshot[self._index[change.row]]
        return value.get(change.key, UNSET) if change.row.keyed and _readable(value) else value

    def names(self, snapshot: Snapshot, change: Change) -> list[str]:
        """What a report would call a change to a snapshot."""
        index = self._index[change.row]
        leaks = change.row.leaks(snapshot[index], self.apply(snapshot, [change])[index])
        return [*(leak.name for leak in leaks), *change.row.entry_names_of(change.key)]

    def leaks(self, before: Snapshot, after: Snapshot) -> list[tuple[Row, Leak]]:
        if surely_equal(before, after):
            return []
        return [
            (row, leak)
            for row, old, new in zip(self.rows, before, after, strict=True)
            if old is not new and not surely_equal(old, new) and _readable(old, new)
            for leak in row.leaks(old, new)
        ]

    def restore(self, target: Snapshot, seen: Snapshot, spared: Collection[Row] = ()) -> Restored:
        """Write ``target`` wherever it differs, and return the leaks that ``seen`` showed.

        One setter can undo or disturb the state of a later row, so each row is read again in its
        turn. A leak counts only if it is both in ``seen`` and still there. A row that is ``spared``
        is written only if an earlier setter has disturbed it.
        """
        restored = Restored()
        if surely_equal(target, seen):
            return restored
        found = {leak.name: leak for row, leak in self.leaks(target, seen) if row not in spared}
        for row, wanted, as_seen in zip(self.rows, target, seen, strict=True):
            names = []
            try:
                now = row.get()
            except Exception as error:
                restored.errors.append(failure(row.name, "getter", error))
            else:
                if same(now, wanted) or (row in spared and same(now, as_seen)):
                    continue
                if _readable(wanted):
                    names = [leak.name for leak in row.leaks(wanted, now) if leak.name in found]
            left = set(names)
            if row.set is not None and _readable(wanted):
                try:
                    row.set(wanted)
                    left = {leak.name for leak in row.leaks(wanted, row.get())}
                except Exception as error:
                    restored.errors.append(failure(row.name, "setter", error))
            restored.leaks += [
                LastingLeak(*found[name]) if name in left else found[name] for name in dict.fromkeys(names)
            ]
        return restored
