"""Telling the open watches what first imports change. CPython's private import machinery is used only here.

A module that stays imported will not run again, so what it did has to stay too. Each module is
credited with its own part, as one that fails may have imported others that did not.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from .._base.patching import Patch
from .._torch import unseen_by_dynamo
from .objects.modules import is_second_import
from .row import Change
from .table import Snapshot, Table

_SETTLING_ROUNDS, _SETTLING_SECONDS = 20, 0.002


@dataclasses.dataclass
class Import:
    """Code that runs once: a module's top level, or with no name some other one-time set-up."""

    name: str = ""
    module: object = None  # known once it has run

    @property
    def is_torchs(self) -> bool:
        """torch does not survive a second run of its modules, so their work stays whatever becomes of them."""
        return self.name.partition(".")[0] in ("", "torch")

    @property
    def stays(self) -> bool:
        return self.is_torchs or (self.module is not None and sys.modules.get(self.name) is self.module)

    def is_lasting(self, change: Change) -> bool:
        if self.stays:
            return not is_second_import(change.row, change.key)
        # Dropped from sys.modules, it may still hang on its package, and "from package import name" finds it there.
        package, _, name = self.name.rpartition(".")
        is_reachable = (
            self.module is not None and getattr(sys.modules.get(package), "__dict__", {}).get(name) is self.module
        )
        return is_reachable and change.row.declaration


class Listener(Protocol):
    table: Table
    thread: int
    own_module: str | None

    def allow(self, changes: Sequence[Change], cause: Import) -> None: ...


def _position(thread: int) -> tuple[Any, int] | None:
    frame = sys._current_frames().get(thread)
    return frame and (frame, frame.f_lasti)


def _is_starting_a_thread(position: tuple[Any, int] | None) -> bool:
    """That is no wait for an import: the thread goes on as soon as it is given a core."""
    frames = traceback.walk_stack(position[0]) if position else ()
    return any(frame.f_globals is vars(threading) and frame.f_code.co_name == "start" for frame, _ in frames)


def _settled_position(thread: int) -> tuple[Any, int] | None:
    """Where a thread is, once it has had a moment to get to where it waits for this one."""
    for _ in range(_SETTLING_ROUNDS):
        earlier = _position(thread)
        time.sleep(_SETTLING_SECONDS)
        if earlier == _position(thread) and not _is_starting_a_thread(earlier):
            break
    return _position(thread)


class _Stretch:
    """The time that one import spends in its own code, between those that it starts."""

    def __init__(self, cause: Import, listeners: Sequence[Listener], outer: _Stretch | None) -> None:
        self.cause, self.listeners = cause, listeners
        others = {listener.thread for listener in listeners} - {threading.get_ident()}
        self.positions: dict[int, Any] = outer.positions if outer else {t: _settled_position(t) for t in others}
        self.readings: dict[Table, Snapshot] = {}

    def resume(self, known: dict[Table, Snapshot]) -> None:
        tables = {listener.table for listener in self.listeners}
        self.readings = {table: known.get(table) or table.read() for table in tables}

    def pause(self) -> dict[Table, Snapshot]:
        now = {table: table.read() for table in self.readings}
        changes = {table: table.diff(before, now[table]) for table, before in self.readings.items()}
        for listener in self.listeners:
            own = changes.get(listener.table, [])
            # If the watched thread ran meanwhile, a change may be its doing. Registering is what imports do.
            if listener.thread in self.positions and self.positions[listener.thread] != _position(listener.thread):
                own = [change for change in own if change.row.declaration]
            if own:
                listener.allow([kept for one in own for kept in one.row.with_prerequisites(one)], self.cause)
        return now


class _Running(threading.local):
    def __init__(self) -> None:
        self.stretches: list[_Stretch] = []


_running = _Running()


@unseen_by_dynamo
def _begin(name: str, listeners: Sequence[Listener]) -> _Stretch | None:
    outer = _running.stretches[-1] if _running.stretches else None
    cause = Import(name)
    listeners = [listener for listener in listeners if listener.own_module != name.rpartition(".")[2]]
    if not listeners or (outer and outer.cause.is_torchs and outer.listeners == listeners):
        return None  # all that torch imports stays, so one reading around it will do
    stretch = _Stretch(cause, listeners, outer)
    stretch.resume(outer.pause() if outer else {})
    _running.stretches.append(stretch)
    return stretch


@unseen_by_dynamo
def _end(stretch: _Stretch | None) -> None:
    stretches = _running.stretches
    if stretch in stretches:
        del stretches[stretches.index(stretch) :]
        stretch.cause.module = sys.modules.get(stretch.cause.name)
        readings = stretch.pause()
        if stretches:
            stretches[-1].resume(readings)


def run_once_only(set_up: Callable[[], None], listeners: Sequence[Listener]) -> None:
    """Run one-time set-up of torch's as if it were an import."""
    stretch = _begin("", listeners)
    try:
        set_up()
    finally:
        _end(stretch)


def running() -> Import | None:
    """The import that this thread is in, if it began under a watch."""
    return _running.stretches[-1].cause if _running.stretches else None


def patches(listeners: Sequence[Listener], loaded: Callable[[], None]) -> Iterator[Patch]:
    yield importlib._bootstrap, "_load_unlocked", functools.partial(_watching_loads, listeners, loaded)


def _watching_loads(listeners: Sequence[Listener], loaded: Callable[[], None], load: Any) -> Any:
    def load_unlocked(spec: Any) -> Any:
        stretch = _begin(spec.name, listeners)
        try:
            return load(spec)
        finally:
            _end(stretch)
            loaded()

    load_unlocked.__code__ = _as_importlibs(load_unlocked.__code__)
    return load_unlocked


@functools.cache
def _as_importlibs(code: Any) -> Any:
    """Warnings, tracebacks and Dynamo all pass over a frame that has importlib's file name."""
    return code.replace(co_filename=importlib.__import__.__code__.co_filename)
