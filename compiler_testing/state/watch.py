"""Following torch's state across a stretch of code, while setting aside what first imports do."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._blocks import OpenBlocks, Patch
from . import hooks
from .model import Leak
from .probes import catalogue
from .table import Snapshot, equal

_thread = threading.local()
_pinned: dict[int, Any] = {}


class Watch:
    """Remembers the state at its creation, until ``stop``."""

    def __init__(self, own_module: str | None = None, entry: Snapshot | None = None) -> None:
        self.table = catalogue().settings
        # The last part of the name of a module whose import is the code under watch.
        self.own_module = own_module
        self.entry = entry or self.table.read(strict=True)
        self._imported = self.entry
        _watches.enter(self)

    def accept(self, before: Snapshot, after: Snapshot) -> None:
        """Allow a change to stay. Code that puts the earlier value back is not at fault either."""
        self._imported = self.table.blend(self._imported, after, before, after)

    def adopt(self, before: Snapshot, after: Snapshot) -> None:
        """Treat a change as if it had been made before the watch began."""
        self.accept(before, after)
        self.entry = self.table.blend(self.entry, after, before, after)

    def stop(self) -> tuple[Snapshot, Snapshot]:
        """Return the state that tidy code would have left, and the state as it is."""
        _watches.leave(self)
        now = self.table.read()
        if self._imported is self.entry:
            return self.entry, now
        return self.table.blend(self.entry, self._imported, self.entry, now), now


def put_back(target: Snapshot, now: Snapshot, errors: list[Exception]) -> list[Leak]:
    """Restore torch's state from ``now`` to ``target``, and return the leaks."""
    if equal(target, now):
        return []
    table = catalogue().settings
    if table.leaks(target, now):
        _pin_open_contexts()
    leaks = table.restore(target, now, errors)
    if not all(leak.restored for leak in leaks):
        _accept_everywhere(target, table.read())  # or each enclosing scope would report it again
    return leaks


def watch_import(module: str) -> Callable[[], list[Leak]]:
    """Watch a test module's own top-level code. The returned function lists the settings that it changed."""
    watch = Watch(own_module=module.rpartition(".")[2])
    return lambda: [leak for probe, leak in watch.table.leaks(*watch.stop()) if not probe.declaration]


def _pin_open_contexts() -> None:
    """Keep open context managers alive: collecting one later would write old state over a restore."""
    generator_based = type(contextlib.contextmanager(lambda: iter(()))())

    def is_open(candidate: Any) -> bool:
        if type(candidate) is generator_based:
            gen = getattr(candidate, "gen", None)
            return inspect.isgenerator(gen) and inspect.getgeneratorstate(gen) == inspect.GEN_SUSPENDED
        return type(candidate) is torch.inference_mode

    alive = {id(c): c for c in gc.get_referrers(generator_based, torch.inference_mode) if is_open(c)}
    _pinned.clear()
    _pinned.update(alive)


def _accept_everywhere(before: Snapshot, after: Snapshot) -> None:
    if not equal(before, after):
        for watch in list(_watches):
            watch.accept(before, after)


def set_aside() -> Callable[[], None]:
    """Until the returned function is called, changes belong to the surroundings of every open watch."""
    around, inner = list(_watches), Watch()

    def finish() -> None:
        before, after = inner.stop()
        for watch in around:
            watch.adopt(before, after)

    return finish


def _begin_once_only(name: str | None = None) -> Snapshot | None:
    """Note the state before code that will never run again, unless such code is already running."""
    if not _watches or getattr(_thread, "busy", False) or name in sys.modules:
        return None
    if name and name.rpartition(".")[2] == _watches[-1].own_module:
        return None
    _thread.busy = True
    return catalogue().settings.read()


def _end_once_only(before: Snapshot | None) -> None:
    if before is not None:
        try:
            _accept_everywhere(before, catalogue().settings.read())
        finally:
            _thread.busy = False


@functools.cache
def _watching_imports(lock_manager: Any) -> type:
    """importlib holds this lock around each import. A wrapper would add a frame and misplace warnings."""

    class Manager(lock_manager):  # type: ignore[misc]
        # An import can happen in the eager part of a compiled function; Dynamo must not trace us.
        @hooks.untraced
        def __enter__(self) -> None:
            super().__enter__()
            self.before = _begin_once_only(self._name)

        @hooks.untraced
        def __exit__(self, *exc_info: object) -> None:
            try:
                _end_once_only(self.before)
            finally:
                super().__exit__(*exc_info)

    return Manager


def _once_only(fn: Callable[[], None]) -> Callable[[], None]:
    def run() -> None:
        before = _begin_once_only()
        try:
            fn()
        finally:
            _end_once_only(before)

    return run


def _patches() -> Iterator[Patch]:
    yield importlib._bootstrap, "_ModuleLockManager", _watching_imports
    yield from hooks.lazy_registrations(_once_only)


_watches: OpenBlocks[Watch] = OpenBlocks(_patches)
