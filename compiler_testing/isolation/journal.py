"""The journal, which alone decides whose change a change is.

Code runs in turns. A turn belongs to an owner, such as a test, a fixture or a class. Whenever a turn begins or ends,
the journal reads the rows, and books each change to the owner whose turn it was. To undo an owner's work is to take
back the net effect of its changes, except what someone else has overwritten since, and what an import or a
library has set up.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .._base.gate import hide_from_dynamo, unseen_by_dynamo
from .._base.import_hooks import around_first_imports
from .._base.introspection import is_tests_stand_in
from .._base.patching import OpenBlocks, Patch
from .._base.values import same
from ..report.findings import Line
from .contexts import count_contexts
from .imports import Import
from .objects import modules
from .row import UNSET, Change, Leak, Policy, Row
from .rows import config, npu
from .table import Snapshot, Table, apply, diff


class Owner:
    """A test, a fixture or any other party that changes are booked to.

    An owner with a ``parent`` is named for its own changes, but they are undone together with the parent's.
    """

    #: Whether this is a test, as opposed to the surroundings that several tests have in common.
    is_test = False
    has_ended = False
    #: Whether the owner has left something that no row shows, such as a registration.
    has_acted = False
    #: The packages that count as the tests' own code during the owner's turns.
    packages: tuple[str, ...] = ()
    #: The list of warning filters that was in effect when the owner's turn began.
    warning_filters: object = None

    def __init__(self, name: str = "", kind: str = "", parent: Owner | None = None) -> None:
        self.name, self.kind, self.parent = name, kind, parent
        self.entries: list[Booking] = []
        #: Leaks that no row shows, each with the part that left it. They are reported with the other leaks.
        self.noted: list[tuple[Owner, Leak]] = []

    @property
    def root(self) -> Owner:
        return self.parent or self

    def note(self, leak: Leak) -> None:
        self.has_acted = True
        self.root.noted.append((self, leak))

    def may_drop(self, name: str) -> bool:
        """Whether a registration made during this owner's turns may be dropped to make room for another."""
        return False

    def report_late(self, name: str, kind: str, leak: Leak, where: Line) -> None:
        """Report a leak that has come to light after this owner's end."""


class Excused(Owner):
    """A part of a test whose changes are undone without a report."""


#: The owner of changes that are there to stay, such as those that a runner makes between tests.
SURROUNDINGS = Owner("the surroundings")


class Booking(NamedTuple):
    change: Change
    owner: Owner
    #: The import or the library's set-up that made the change, if any.
    cause: Import | None

    @property
    def stays(self) -> bool:
        return self.cause is not None and self.cause.keeps(self.change)


class Reading(NamedTuple):
    #: The state as it would be without an owner's changes.
    expected: Snapshot
    #: The state as it is, without any row whose getter has raised.
    now: Snapshot


def by_place(entries: Sequence[Booking]) -> dict[tuple[Row, Any], list[Booking]]:
    """Group entries by their row and key, in their order."""
    groups: dict[tuple[Row, Any], list[Booking]] = {}
    for entry in entries:
        groups.setdefault(entry.change.place, []).append(entry)
    return groups


def _net_effect(entries: list[Booking]) -> list[Booking]:
    """Drop the entries of one place that their owner has undone itself, by putting back an earlier value."""
    net: list[Booking] = []
    for entry in entries:
        for index in reversed(range(len(net))):
            if same(net[index].change.before, entry.change.after):
                del net[index:]
                break
        else:
            net.append(entry)
    return net


def _take_back(value: Any, entries: list[Booking], stop_at: Sequence[Any] = ()) -> Any:
    """Return a place's value from before its entries. Entries that have been overwritten are ignored."""
    for entry in reversed(_net_effect(entries)):
        if any(same(value, lasting) for lasting in stop_at):
            break
        if same(value, entry.change.after):
            value = entry.change.before
    return value


def _in_effect(snapshot: Snapshot, entries: Sequence[Booking]) -> Iterator[tuple[Any, list[Booking]]]:
    """Yield the value and the entries of each place that the entries have left changed."""
    for (row, key), own in by_place(entries).items():
        if row in snapshot:
            value = snapshot[row].get(key, UNSET) if row.keyed else snapshot[row]
            if not same(value, _take_back(value, own)):
                yield value, own


def _imports_value(entries: list[Booking]) -> list[Any]:
    """Return the value that imports have given a place for good, in a list that is empty if they were tidy."""
    lasting = [entry for entry in entries if entry.stays]
    if not lasting:
        return []
    value = lasting[-1].change.after
    return [] if same(value, _take_back(value, lasting)) else [value]


def _without(snapshot: Snapshot, entries: Sequence[Booking]) -> Snapshot:
    """Return a snapshot with the entries undone, except for the changes that have to stay."""
    undoing = []
    for value, own in _in_effect(snapshot, entries):
        undoing.append(Change(*own[0].change.place, value, _take_back(value, own, _imports_value(own))))
    return apply(snapshot, undoing)


def lasting_changes(owner: Owner, now: Snapshot) -> dict[tuple[Owner, str], list[Change]]:
    """Return, by owner and module, the changes that would undo the work of libraries and non-torch imports."""
    entries = [entry for entry in owner.entries if entry.stays and entry.change.row.policy is Policy.REPORT]
    undoing: dict[tuple[Owner, str], list[Change]] = {}
    for value, own in _in_effect(now, entries):
        change, part, cause = own[-1]
        if cause and not (cause.name and cause.is_torchs):
            undoing.setdefault((part, cause.name), []).append(Change(*change.place, value, _take_back(value, own)))
    return undoing


class Turn:
    """A period in which changes are booked to ``owner``, except during a later turn. It is a context manager."""

    def __init__(self, journal: Journal, owner: Owner, cause: Import | None, module: str | None) -> None:
        self.journal, self.owner, self.cause, self.module = journal, owner, cause, module
        #: The tables that are watched during the turn, each with its state at the start.
        self.tables: dict[Table, Snapshot] = {}
        self.contexts_at_start = count_contexts()
        self._at_end: tuple[Snapshot, Snapshot] | None = None

    def watch(self, table: Table) -> None:
        self.tables.setdefault(table, self.journal.watch(table))

    def hand_to(self, owner: Owner) -> None:
        """Book the following changes to another owner."""
        if owner is not self.owner and self._at_end is None:
            self.journal.book()
            self.owner = owner

    def end(self) -> None:
        """End the turn, even if later turns are still going on. It is safe to call this twice."""
        if self._at_end is None:
            try:
                self.journal.book(with_users=self.cause is None)
            finally:
                self._at_end = self.journal.latest(self.tables)
                self.journal.remove(self)

    def read(self, owner: Owner | None = None) -> Reading:
        """Read the turn's tables, as they are now or were at its end, with and without an owner's changes."""
        if self._at_end is None:
            self.journal.book()
        known, now = self._at_end or self.journal.latest(self.tables)
        entries = (owner or self.owner).root.entries
        if not entries:
            return Reading(known, now)
        expected = _without(known, entries)
        for start in self.tables.values():  # an entry that comes back takes its old place, as hooks run in order
            for row in start:
                if row.keyed and expected[row] is not known[row]:
                    expected[row] = {
                        key: expected[row][key] for key in start[row] | expected[row] if key in expected[row]
                    }
        return Reading(expected, now)

    def __enter__(self) -> Turn:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()


class Journal:
    """The turns of one thread. Each thread has its own, as some of torch's state belongs to the thread."""

    def __init__(self) -> None:
        self.turns: list[Turn] = []
        self._now: dict[Table, Snapshot] = {}  # the latest reading
        self._known: dict[Table, Snapshot] = {}  # the latest reading, with the earlier value where a getter raised

    def begin(self, owner: Owner, cause: Import | None = None, module: str | None = None) -> Turn:
        """Begin a turn. ``module`` is the last part of the name of a module whose import is the owner's own work."""
        if self.turns:
            self.book(with_users=cause is None)
        else:
            _active.enter(self, _patches)
            _patch_late_modules()
        self.turns.append(Turn(self, owner, cause, module))
        return self.turns[-1]

    def watch(self, table: Table) -> Snapshot:
        if table not in self._known:
            if not any(journal._known for journal in _active):
                modules.settle()
            self._known[table] = self._now[table] = table.read(strict=True)
        return self._known[table]

    def move(self, turns: Sequence[Turn], to_top: bool) -> None:
        """Move some turns above all others, or below them. Only the top turn has changes booked to it."""
        moved = [turn for turn in self.turns if turn in turns]
        others = [turn for turn in self.turns if turn not in turns]
        self.turns[:] = others + moved if to_top else moved + others

    def remove(self, turn: Turn) -> None:
        self.turns.remove(turn)
        for table in turn.tables:
            if not any(table in other.tables for other in self.turns):
                del self._known[table], self._now[table]
        if not self.turns:
            _active.leave(self)

    def _changes(self, with_users: bool) -> Iterator[Change]:
        """Read the tables, and yield what has changed since they were last read."""
        seen: set[tuple[Row, Any]] = set()  # a row may be the neighbour of another table too
        for table, known in list(self._known.items()):
            if table.is_users and not with_users:
                continue
            now = self._now[table] = table.read()
            if now is not known:
                self._known[table] = now if len(now) >= len(known) else known | now
                changes = [change for change in diff(known, now) if change.place not in seen]
                seen.update(change.place for change in changes)
                yield from changes

    def book(self, with_users: bool = True) -> None:
        """Book what has changed to the owner whose turn it is. The user's getters are not called inside an import."""
        turn = self.turns[-1]
        for change in self._changes(with_users):
            if turn.cause is None or change.row.is_users:
                self._enter(Booking(change, turn.owner, None))
            else:
                for needed in change.row.with_prerequisites(change):
                    self._enter(Booking(needed, turn.owner, turn.cause))

    def book_row(self, row: Row, cause: Import | None) -> None:
        """Book what has changed in one row, as the work of ``cause``."""
        for table, known in list(self._known.items()):
            if row in known and self.turns:
                now = {row: row.read()}
                for change in diff(known, now):
                    self._enter(Booking(change, self.turns[-1].owner, cause))
                self._known[table], self._now[table] = known | now, self._now[table] | now
                return

    def catch_up(self) -> None:
        """Read the tables after a restore, without booking the restore's changes to anyone."""
        for _ in self._changes(with_users=True):
            pass

    def _enter(self, entry: Booking) -> None:
        if entry.owner.root is not SURROUNDINGS:
            entry.owner.root.entries.append(entry)

    def latest(self, tables: Sequence[Table] | dict[Table, Snapshot]) -> tuple[Snapshot, Snapshot]:
        """Return the last known value of each row of some tables, and the tables' latest reading."""
        known: Snapshot = {}
        now: Snapshot = {}
        for table in tables:
            known |= self._known[table]
            now |= self._now[table]
        return known, now

    def pass_on(self, owner: Owner) -> None:
        """Book the changes that an owner has left in place at its end to the owner whose turn it is again."""
        entries, owner.entries = owner.entries, []
        if entries and self.turns:
            known, _ = self.latest(self._known)
            turn = self.turns[-1]
            for _, own in _in_effect(known, entries):
                for entry in own:
                    self._enter(Booking(entry.change, turn.owner, entry.cause or turn.cause))


class _Local(threading.local):
    def __init__(self) -> None:
        self.journal = Journal()


_local = _Local()
_active: OpenBlocks[Journal] = OpenBlocks(is_tests_stand_in)  # the journals that have a turn


def begin(owner: Owner, tables: Sequence[Table] = (), module: str | None = None) -> Turn:
    """Begin a turn in this thread's journal, and watch some tables until it ends."""
    turn = _local.journal.begin(owner, module=module)
    try:
        for table in tables:
            turn.watch(table)
    except BaseException:
        turn.end()
        raise
    return turn


def running_turns() -> list[Turn]:
    """List the running turns, innermost last. Other threads' turns come first, for a thread that has no turn."""
    others = [turn for journal in list(_active) if journal is not _local.journal for turn in journal.turns]
    return others + _local.journal.turns


def has_own_turn() -> bool:
    """Whether this thread has a turn of its own, as a thread that runs tests does."""
    return bool(_local.journal.turns)


def is_booking() -> bool:
    """Whether a change would be booked to an owner, and not to an import."""
    turns = running_turns()
    return bool(turns) and turns[-1].cause is None


def running_owner() -> Owner | None:
    """Return the owner whose turn it is. A nameless owner only watches, as for a comparison, and is skipped."""
    return next((turn.owner for turn in reversed(running_turns()) if turn.owner.name), None)


@unseen_by_dynamo
def _on_import(name: str, file: str | None = None) -> Callable[[], None]:
    """Begin a turn for an import, whose changes go to the present owner marked as the import's. Return its end."""
    journal, turns = _local.journal, running_turns()
    if not turns or turns[-1].module == name.rpartition(".")[2]:
        return _patch_late_modules
    outer = turns[-1].cause if journal.turns else None
    if outer and outer.includes(name):
        return functools.partial(_after_import, name, outer, None)
    is_concurrent = outer.is_concurrent if outer else not journal.turns
    cause = Import(name, is_concurrent, is_at_top_level=turns[-1].module is not None)
    turn = journal.begin(turns[-1].owner, cause)
    if cause.is_concurrent:
        for table in [table for other in turns for table in other.tables if not table.is_users]:
            with contextlib.suppress(RuntimeError):  # a getter that fails is for the test to report
                turn.watch(table)
    return functools.partial(_after_import, name, cause, turn)


@unseen_by_dynamo
def _after_import(name: str, cause: Import, turn: Turn | None) -> None:
    if name in sys.modules:
        cause.modules[name] = sys.modules[name]
        if cause.is_torchs:
            modules.hold(name)
    if turn:
        turn.end()
    _patch_late_modules()


def as_an_import(set_up: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call some one-time set-up of torch's, whose changes have to stay as an import's do."""
    finish = _on_import("")
    try:
        return set_up(*args, **kwargs)
    finally:
        finish()


def for_good(row: Row, setter: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the setter of a row that all threads share, and book the change as lasting, like an import's."""
    for journal in list(_active):
        journal.book_row(row, None)
    try:
        return setter(*args, **kwargs)
    finally:
        for journal in list(_active):
            journal.book_row(row, Import())


@unseen_by_dynamo
def _patch_late_modules() -> None:
    if npu.LOADER in sys.modules:
        _active.add(npu.loader_patches(as_an_import))


def _patches() -> list[Patch]:
    hide_from_dynamo()
    return [around_first_imports(_on_import), *config.patches()]
