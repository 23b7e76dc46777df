"""Putting state back to what the journal expects, and telling who left each leak."""

from __future__ import annotations

from typing import Any

from .._base.values import same, surely_equal
from .catalogue import in_order
from .contexts import pin_open_contexts
from .journal import Booking, Owner, Reading, Turn, by_place
from .names import NOTHING, Names, except_kept
from .row import Change, Restored
from .table import Snapshot, apply, diff, leaks, write


def restore(turn: Turn, owner: Owner, reading: Reading, kept: Names = NOTHING) -> Restored:
    """Undo an owner's changes to the tables of a turn, except for the state that is ``kept``."""
    expected, now = reading
    if surely_equal(expected, now):
        return Restored()
    target, spared = except_kept(in_order(expected), now, kept)
    own = {row for table in turn.tables for row in table.settings}
    spared |= target.keys() - own
    if any(row not in spared for row, _ in leaks(target, now)):
        pin_open_contexts(turn.contexts_at_start)
    restored = write(target, now, spared)
    turn.journal.catch_up()
    if not all(leak.restored for leak in restored.leaks):
        # Forget what could not be undone, or each enclosing scope would report it again.
        after = {row: value for table in turn.tables for row, value in table.read().items() if row not in spared}
        lasting = {change.place for change in diff(target, after)}
        owner.entries = [entry for entry in owner.entries if entry.change.place not in lasting]
    return restored


def except_put_back(reading: Reading, start: Snapshot) -> Reading:
    """Excuse state that is back at ``start``, as after ``patch.dict``, even if that undid another owner's work."""
    if not start or surely_equal(*reading):
        return reading
    changed = {change.place for change in diff(start, reading.now)}
    put_back = [change for change in diff(*reading) if change.row in start and change.place not in changed]
    return Reading(apply(reading.expected, put_back), reading.now)


class Teardown(Owner):
    """A fixture that is being torn down. Its changes may only put back earlier values, as ``monkeypatch`` does."""


def _culprit(entries: list[Booking], value: Any) -> Owner | None:
    """Return the owner that first gave a place the value that was left."""
    for index, entry in enumerate(entries):
        if same(entry.change.after, value):
            owner, earlier = entry.owner, entries[:index]
            if isinstance(owner, Teardown) and earlier and all(other.owner.name != owner.name for other in earlier):
                return earlier[-1].owner
            return owner
    return None


def culprits(owner: Owner, reading: Reading) -> dict[str, Owner]:
    """Map the name of each leak that a part of an owner has left, such as a test's fixture, to that part."""
    if all(entry.owner is owner for entry in owner.entries):
        return {}
    entries = by_place(owner.entries)
    changes: dict[Owner, list[Change]] = {}
    for change in diff(*reading):
        part = _culprit(entries.get(change.place, []), change.after)
        if part is not None and part is not owner:
            changes.setdefault(part, []).append(change)
    found: dict[str, Owner] = {}
    for part, own in changes.items():
        found |= {leak.name: part for _, leak in leaks(reading.expected, apply(reading.expected, own))}
    return found
