"""Following the rows of a table across a stretch of code, and putting them back."""

from __future__ import annotations

import contextlib
import gc
import inspect
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import inference_mode

from .._base.patching import OpenBlocks, Patch
from .._torch import unseen_by_dynamo
from . import imports, registrations
from .names import NOTHING, Names, spare
from .objects import modules
from .row import Change, Leak, Restored
from .rows import config, npu
from .table import Snapshot, Table
from .values import surely_equal

_watches: OpenBlocks[Watch] = OpenBlocks()
_pinned: list[Any] = []


def _patches() -> list[Patch]:
    return [*imports.patches(_watches, _patch_late_modules), *config.patches()]


@unseen_by_dynamo
def _patch_late_modules() -> None:
    if npu.LOADER in sys.modules:
        _watches.add(npu.loader_patches(once_only))


class Reading(NamedTuple):
    tidy: Snapshot  # the state that tidy code would have left
    now: Snapshot


class Watch:
    """Remembers the state at ``start``. What a first import does from then until ``stop`` is no change."""

    def __init__(self, table: Table, own_module: str | None = None) -> None:
        self.table = table
        self.thread = threading.get_ident()
        # The last part of the name of a module whose import is the code under watch.
        self.own_module = own_module
        self.entry: Snapshot | None = None
        self._allowed: list[tuple[Sequence[Change], imports.Import]] = []

    def start(self, entry: Snapshot | None = None) -> Watch:
        if not _watches:
            modules.settle()
        _watches.enter(self, _patches)
        try:
            _patch_late_modules()
            self.entry = entry or self.table.read(strict=True)
        except BaseException:
            self.stop()
            raise
        return self

    def restart(self, entry: Snapshot) -> None:
        self.entry, self._allowed = entry, []

    def stop(self) -> None:
        _watches.leave(self)

    def allow(self, changes: Sequence[Change], cause: imports.Import | None = None) -> None:
        """Let changes stay, unless their cause will run again. Code that undoes them is not at fault either."""
        self._allowed.append((changes, cause or imports.Import()))

    def rebase(self, changes: Sequence[Change]) -> None:
        """Treat changes as if they had been made before the start."""
        if changes and self.entry is not None:
            self.allow(changes)
            self.entry = self.table.apply(self.entry, changes)

    def read(self) -> Reading:
        now = self.table.read()
        entry = now if self.entry is None else self.entry
        if not self._allowed:
            return Reading(entry, now)
        changed = {change.place for change in self.table.diff(entry, now)}
        lasting = [change for changes, cause in self._allowed for change in changes if cause.is_lasting(change)]
        return Reading(self.table.apply(entry, [change for change in lasting if change.place in changed]), now)

    def finish(self) -> Reading:
        self.stop()
        return self.read()

    def restore(self, kept: Names = NOTHING) -> Restored:
        return put_back(self.table, *self.read(), kept)


def put_back(table: Table, target: Snapshot, now: Snapshot, kept: Names = NOTHING) -> Restored:
    """Restore torch's state from ``now`` to ``target``, all but what is ``kept``."""
    if surely_equal(target, now):
        return Restored()
    target, spared = spare(table, target, now, kept)
    if any(row not in spared for row, _ in table.leaks(target, now)):
        _pin_open_contexts()
    restored = table.restore(target, now, spared)
    if not all(leak.restored for leak in restored.leaks):
        lasting = [change for change in table.diff(target, table.read()) if change.row not in spared]
        for watch in _watches:  # or each enclosing scope would report it again
            watch.allow(lasting)
    return restored


def _pin_open_contexts() -> None:
    """Keep open context managers alive: collecting one later would write old state over a restore."""
    generator_based = type(contextlib.contextmanager(lambda: iter(()))())

    def is_open(candidate: Any) -> bool:
        if type(candidate) is generator_based:
            gen = getattr(candidate, "gen", None)
            return inspect.isgenerator(gen) and inspect.getgeneratorstate(gen) == inspect.GEN_SUSPENDED
        return type(candidate) is inference_mode

    _pinned[:] = filter(is_open, gc.get_referrers(generator_based, inference_mode))


class Aside:
    """A stretch of code whose changes belong to the surroundings of every watch that is open at its start."""

    def __init__(self, table: Table) -> None:
        self._around = list(_watches)
        self._watch = Watch(table).start()
        self.read = self._watch.read
        self._owner = registrations.Owner()
        registrations.begin(self._owner)

    def finish(self) -> Reading:
        registrations.end(self._owner)
        reading = self._watch.finish()
        changes = self._watch.table.diff(*reading)
        for watch in self._around:
            watch.rebase(changes)
        return reading


def once_only(set_up: Callable[[], None]) -> None:
    imports.run_once_only(set_up, _watches)


def watch_import(table: Table, module: str) -> Callable[[], list[Leak]]:
    """Watch a test module's own top-level code. The returned function lists the settings that it changed."""
    watch = Watch(table, own_module=module.rpartition(".")[2]).start()
    return lambda: [leak for row, leak in table.leaks(*watch.finish()) if not row.declaration]
