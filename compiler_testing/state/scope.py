"""``isolated()``, and the scope behind it."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from .._blocks import POLICIES, F, OpenBlocks, decorate
from . import hooks
from .disk import FreshCache
from .model import Cache, Leak, Setting
from .probes import accelerators, catalogue
from .report import announce, choose_on_leak, log
from .table import Snapshot, Table, equal, failure
from .watch import Watch, put_back

ExtraState = Iterable[Setting | Cache]

_open: OpenBlocks[Scope] = OpenBlocks(hooks.scope_patches)


def check_extra_state(extra_state: ExtraState) -> list[Setting | Cache]:
    if not isinstance(extra_state, Iterable):
        raise TypeError(f"extra_state must be a list of Setting and Cache objects, got {extra_state!r}.")
    rows = list(extra_state)
    for row in rows:
        if not isinstance(row, Setting | Cache):
            raise TypeError(f"extra_state holds {row!r}; wrap it as Setting(name, get, set) or Cache(name, clear).")
    return rows


def _clear(caches: Sequence[Cache], errors: list[Exception]) -> None:
    for cache in caches:
        try:
            cache.clear()
        except Exception as error:
            errors.append(failure(cache.name, "clear function", error))


class Scope:
    """One isolated stretch of code, open from its creation. ``leaks`` is filled in when it closes.

    With ``back_to_back``, the caller vouches that nothing has run since the previous scope at this
    depth closed. If that one left all as it found it, its readings are reused, which halves the cost.
    """

    def __init__(
        self,
        owner: str,
        on_leak: str | None = None,
        extra_state: ExtraState = (),
        kind: str = "test",
        back_to_back: bool = False,
    ) -> None:
        self.leaks: list[Leak] = []
        self._owner, self._kind, self._on_leak = owner, kind, choose_on_leak(on_leak)
        self._rows = extra = check_extra_state(extra_state)
        known = catalogue()
        self._caches = known.caches + [row for row in extra if isinstance(row, Cache)]
        self._extra = Table([row._probe() for row in extra if isinstance(row, Setting)])
        self._left_by_inner: tuple[Snapshot, Snapshot] | None = None
        entry: Snapshot | None = None
        if back_to_back and not extra and _open and (readings := _open[-1]._left_by_inner):
            entry, self._generators = readings
        else:
            errors: list[Exception] = []
            _clear(self._caches, errors)
            if errors:
                raise errors[0]
            self._extra_entry = self._extra.read(strict=True)
            self._generators = known.save_generators()
        self._disk = FreshCache()
        try:
            self._watch = Watch(entry=entry)
        except BaseException:
            self._disk.close()
            raise
        _open.enter(self)

    def close(self, failing: bool = False) -> None:
        """Restore, then report. If the code is ``failing`` already, nothing is raised over its error."""
        if self not in _open:
            return
        while _open[-1] is not self:
            _open[-1].close(failing=True)
        errors: list[Exception] = []
        try:
            self._restore(errors)
        finally:
            _open.leave(self)
            self._disk.close()
        leak_failure = announce(self._owner, self._kind, self.leaks, self._on_leak)
        raised = None if failing else errors.pop(0) if errors else leak_failure
        for error in errors:
            log.error("%s: %s", self._owner, error)
        if raised:
            raise raised

    def _restore(self, errors: list[Exception]) -> None:
        target, now = self._watch.stop()
        # torch comes first, so that the user's functions do not run under a leaked mode.
        is_clean = equal(target, now)
        self.leaks = [] if is_clean else put_back(target, now, errors)
        if self._extra.probes:
            self.leaks += self._extra.restore(self._extra_entry, self._extra.read(), errors)
        catalogue().restore_generators(self._generators, errors)
        _clear(self._caches, errors)
        if len(_open) > 1:
            # A guard policy may end before the next scope, and an accelerator may have started in this one.
            reusable = is_clean and not (self._rows or errors or POLICIES or accelerators.any_started())
            _open[-2]._left_by_inner = (now, self._generators) if reusable else None

    def __enter__(self) -> Scope:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(failing=kind is not None)


class isolated:
    """Run a block, or each call of a function, with empty compile caches, and restore torch's state after.

    ``on_leak`` is "warn", "fail" or "ignore"; None takes it from ``$COMPILER_TESTING_ON_LEAK``.
    ``extra_state`` lists further ``Setting`` and ``Cache`` objects. The block gets a scope whose
    ``leaks`` lists what was left changed.
    """

    def __init__(self, on_leak: str | None = "warn", extra_state: ExtraState = ()) -> None:
        if callable(on_leak):
            raise TypeError("Write @isolated(), with the parentheses, to decorate a function.")
        if on_leak is not None:
            choose_on_leak(on_leak)
        self._options: dict[str, Any] = {"on_leak": on_leak, "extra_state": check_extra_state(extra_state)}
        caller = sys._getframe(1)
        self._place = f"{caller.f_code.co_name} at {caller.f_code.co_filename}:{caller.f_lineno}"
        self._scopes: list[Scope] = []

    def __enter__(self) -> Scope:
        self._scopes.append(Scope(self._place, **self._options))
        return self._scopes[-1]

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._scopes.pop().close(failing=kind is not None)

    def __call__(self, fn: F) -> F:
        owner = f"{fn.__module__}.{fn.__qualname__}" if hasattr(fn, "__qualname__") else self._place
        return decorate(fn, lambda: Scope(owner, **self._options), "make it a subclass of CompilerTestCase")
