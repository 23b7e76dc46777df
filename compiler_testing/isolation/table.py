"""Reading a group of rows, and comparing and writing what was read."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Collection, Iterable
from typing import Any

from .._base.values import same, surely_equal
from .row import UNSET, Change, Leak, Policy, Restored, Row, differing

_call = getattr(operator, "call", lambda get: get())  # the C version is new in Python 3.11

#: The value of each row at one moment. It is never changed in place.
Snapshot = dict[Row, Any]


class Table:
    """Rows that are saved together. Rows that cannot work on the installed torch are left out on first use."""

    def __init__(self, rows: Iterable[Row], neighbours: Iterable[Row] = ()) -> None:
        self.rows = list(rows)
        #: Rows of another table that change along with this table's rows. They are read too, but not restored.
        self.neighbours = list(neighbours)
        self.is_users = any(row.is_users for row in self.rows)
        self._latest: tuple[list[Any] | None, Snapshot] = None, {}

    def _with_policy(self, *policies: Policy) -> list[Row]:
        return [row for row in self.rows if row.policy in policies and row.works]

    @functools.cached_property
    def settings(self) -> list[Row]:
        return self._with_policy(Policy.REPORT, Policy.RESTORE)

    @functools.cached_property
    def generators(self) -> list[Row]:
        return self._with_policy(Policy.RESEED)

    @functools.cached_property
    def caches(self) -> list[Row]:
        return self._with_policy(Policy.CLEAR)

    @functools.cached_property
    def _getters(self) -> dict[Row, Any]:
        return {row: row.read for row in [*self.settings, *self.neighbours] if row.works}

    def load(self) -> list[Row]:
        """Look up what each row needs, and list the rows that work."""
        return self._with_policy(*Policy)

    def read(self, strict: bool = False) -> Snapshot:
        """Read the settings. While nothing changes, the result is the same object, which is quick to compare.

        A row whose getter raises is left out, or with ``strict`` is an error.
        """
        try:
            values = list(map(_call, self._getters.values()))
        except Exception:
            return self._read_each(strict)
        earlier, snapshot = self._latest
        if not surely_equal(values, earlier):
            snapshot = dict(zip(self._getters, values, strict=True))
            if not self.is_users:  # a copy of the user's value may be large
                self._latest = values, snapshot
        return snapshot

    def _read_each(self, strict: bool) -> Snapshot:
        snapshot, restored = {}, Restored()
        for row in self._getters:
            with restored.catching(row, "getter") if strict else contextlib.suppress(Exception):
                snapshot[row] = row.read()
        if restored.errors:
            raise restored.errors[0]
        return snapshot


def _differing_rows(before: Snapshot, after: Snapshot) -> list[Row]:
    rows = []
    for row, new in after.items():
        old = before.get(row, new)
        if old is not new and not surely_equal(old, new) and not same(old, new):
            rows.append(row)
    return rows


def diff(before: Snapshot, after: Snapshot) -> list[Change]:
    """List the changes in the rows that both snapshots have, with one change for each entry of a keyed row."""
    changes = []
    for row in _differing_rows(before, after):
        old, new = before[row], after[row]
        if row.keyed:
            changes += [Change(row, key, old.get(key, UNSET), new.get(key, UNSET)) for key in differing(old, new)]
        else:
            changes.append(Change(row, None, old, new))
    return changes


def apply(snapshot: Snapshot, changes: Iterable[Change]) -> Snapshot:
    """Return a copy of a snapshot with the changes applied."""
    result = dict(snapshot)
    for row, key, _, after in changes:
        if not row.keyed:
            result[row] = after
            continue
        if result[row] is snapshot[row]:
            result[row] = dict(result[row])
        if after is UNSET:
            result[row].pop(key, None)
        else:
            result[row][key] = after
    return result


def leaks(before: Snapshot, after: Snapshot) -> list[tuple[Row, Leak]]:
    """List the leaks between two snapshots, each with its row."""
    return [(row, leak) for row in _differing_rows(before, after) for leak in row.leaks(before[row], after[row])]


def write(target: Snapshot, seen: Snapshot, spared: Collection[Row] = ()) -> Restored:
    """Write the rows that differ from ``target``, in its order, and return the leaks that ``seen`` showed.

    One setter can undo or disturb the state of a later row, so from the first change on each row is read again. A leak
    counts only if it is both in ``seen`` and still there. A row that is ``spared`` is written only if it has
    been disturbed.
    """
    restored = Restored()
    if surely_equal(target, seen):
        return restored
    found = {leak.name: leak for row, leak in leaks(target, seen) if row not in spared}
    for row, wanted in itertools.dropwhile(lambda item: item[1] is seen.get(item[0], UNSET), target.items()):
        names: list[str] = []
        try:
            now = row.read()
            if surely_equal(now, wanted) or same(now, wanted) or (row in spared and same(now, seen.get(row))):
                continue
            names = [leak.name for leak in row.leaks(wanted, now) if leak.name in found]
        except Exception as error:
            restored.note_error(row, "getter", error)
        left = set(names)
        if row.set is not None:
            with restored.catching(row, "setter"):
                row.write(wanted)
                left = {leak.name for leak in row.leaks(wanted, row.read())}
        for name in dict.fromkeys(names):
            restored.leaks.append(Leak(name, found[name].before, found[name].after, restored=name not in left))
    return restored


def clear(caches: Iterable[Row]) -> Restored:
    """Empty each cache, whether or not another fails."""
    restored = Restored()
    for row in caches:
        try:
            row.write()
        except Exception as error:
            restored.note_error(row, "clear function", error)
    return restored
