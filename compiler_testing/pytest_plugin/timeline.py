"""Who changed what while a test's scope was open: the test, one of its fixtures, or the hooks of other plugins."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from .._torch import without_modes
from ..state.row import Change, Leak
from ..state.scope import Scope
from ..state.table import Snapshot
from ..state.values import same
from ..state.watch import Reading, Watch, put_back


class Actor(NamedTuple):
    role: str
    fixture: str = ""


TEST, WIDER_FIXTURE = Actor("test"), Actor("wider fixture")
HOOKS, TEARDOWN_HOOKS = Actor("hooks"), Actor("teardown hooks")
SET_UP, TEARDOWN = "set-up", "teardown"


class _Turn(NamedTuple):
    actor: Actor
    settings: Reading
    extra: Reading


def _net(turns: list[list[Change]]) -> list[Change]:
    net: dict[Any, Change] = {}
    for changes in turns:
        for change in changes:
            net[change.place] = change._replace(before=net.get(change.place, change).before)
    return [change for change in net.values() if not same(change.before, change.after)]


class Timeline:
    def __init__(self, scope: Scope) -> None:
        self._scope, self._table, self._extra = scope, scope.watch.table, scope.extra
        self._actors = [HOOKS]
        self._turns: list[_Turn] = []
        self._watch = Watch(self._table)
        self._extra_now = scope.extra_entry
        self._left_by_hooks: list[Change] = []

    def start(self) -> None:
        self._watch.start(self._scope.watch.entry)

    def _read_extra(self) -> Snapshot:
        if not self._extra.rows:
            return []
        with without_modes():  # a fixture's modes are active
            return self._extra.read()

    def _end_turn(self) -> None:
        watch, extra = self._watch, Reading(self._extra_now, self._read_extra())
        settings, self._extra_now = watch.read(), extra.now
        self._turns.append(_Turn(self._actors[-1], settings, extra))
        watch.restart(settings.now)

    def hand_to(self, actor: Actor) -> None:
        self._end_turn()
        self._actors[-1] = actor

    @contextlib.contextmanager
    def turn_of(self, actor: Actor) -> Iterator[None]:
        self._end_turn()
        self._actors.append(actor)
        try:
            yield
        finally:
            self._end_turn()
            self._actors.pop()

    def finish(self) -> None:
        """Make what hooks and wider fixtures did part of the scope's surroundings."""
        self._watch.stop()
        turns = [turn for turn in self._turns if turn.actor in (HOOKS, TEARDOWN_HOOKS, WIDER_FIXTURE)]
        extra = _net([self._extra.diff(*turn.extra) for turn in turns])
        self._scope.extra_entry = self._extra.apply(self._scope.extra_entry, extra)
        by_hooks = [(turn.actor, self._table.diff(*turn.settings)) for turn in turns if turn.actor != WIDER_FIXTURE]
        net = _net([changes for _, changes in by_hooks])
        self._scope.watch.rebase(net)
        tidied = {change.place for actor, changes in by_hooks if actor == TEARDOWN_HOOKS for change in changes}
        self._left_by_hooks = [change for change in net if change.place not in tidied]

    def undo_hooks(self) -> None:
        """Undo what the hooks changed during the test, once they have had every chance to do it themselves."""
        changes, self._left_by_hooks = self._left_by_hooks, []
        if changes:
            now = self._table.read()
            put_back(self._table, self._table.revert(now, changes), now, self._scope.kept)

    def fixture_behind(self, leak: Leak) -> str | None:
        """The fixture that first gave the state the value that was left, unless the test did."""
        changed_in_set_up = set()
        for actor, settings, extra in self._turns:
            for _, change in self._table.leaks(*settings) + self._extra.leaks(*extra):
                if change.name != leak.name:
                    continue
                if actor.role == SET_UP:
                    changed_in_set_up.add(actor.fixture)
                # A teardown may only be putting back what it found, as monkeypatch does.
                is_own_doing = actor.role != TEARDOWN or actor.fixture in changed_in_set_up
                if same(change.after, leak.after) and (is_own_doing or same(change.before, leak.before)):
                    return actor.fixture or None
        return None
