"""How a mixin's ``tearDown`` gets done even if it is never called, and how the mixins' findings make one report."""

from __future__ import annotations

import dataclasses
import unittest
from collections.abc import Callable
from os import getpid
from typing import Any, Protocol

from ._audience import audience, choose_on_leak
from ._interrupts import to_the_end, uninterrupted
from ._lifecycle import Repeatable, cleanups_will_run, is_bracketed, pending_cleanups, teardown_is_postponed
from ._options import Options
from .state.model import Restored
from .state.report import report

__unittest = True


class AnyScope(Protocol):
    def open(self) -> object: ...
    def restore(self) -> Restored: ...
    def release(self) -> Restored: ...


@dataclasses.dataclass
class _Pending:
    """What the mixins of one running test have in common."""

    options: Options
    on_leak: str
    pid: int = dataclasses.field(default_factory=getpid)
    undos: list[Undo] = dataclasses.field(default_factory=list)
    restored: Restored = dataclasses.field(default_factory=Restored)


_pending: dict[int, _Pending] = {}


def options_of(test: unittest.TestCase) -> Options:
    return _pending[id(test)].options if id(test) in _pending else audience().options_for(test)


class Undo:
    """The other half of one mixin's ``setUp``. With no scope it does nothing, for a ``setUp`` that was skipped."""

    def __init__(self, scope: AnyScope | None = None) -> None:
        self.scope = scope

    def __reduce__(self) -> Any:
        return Undo, ()  # a copy of the test owns no state

    def run(self, test: unittest.TestCase) -> None:
        """Call from ``tearDown``. For a lone mixin more code may follow, so its cleanup then looks once more."""
        if self.scope is None:
            return
        for function, _, _ in pending_cleanups(test):
            if not isinstance(function, Repeatable):
                return  # other cleanups may yet tidy up, and ours follows them
        if not is_bracketed(test) and cleanups_will_run(test) and self._is_pending(test):
            _pending[id(test)].restored.add(uninterrupted(self.scope.restore))
        else:
            self._finish(test)

    def _is_pending(self, test: unittest.TestCase) -> bool:
        return id(test) in _pending and self in _pending[id(test)].undos

    def _clean_up(self, test: unittest.TestCase) -> None:
        if self._is_pending(test) and (is_bracketed(test) or not teardown_is_postponed(test)):
            self._finish(test)

    def _finish(self, test: unittest.TestCase) -> None:
        """The last mixin to finish reports for all."""
        assert self.scope is not None
        pending = _pending.get(id(test)) or _start(test)  # a test may have run its cleanups early
        pending.restored.add(to_the_end(self.scope.release))
        if pending.undos in ([], [self]):
            _pending.pop(id(test), None)
            if getpid() == pending.pid:  # a forked child leaves the report to its parent
                report(test.id(), "test", pending.restored, pending.on_leak)
        elif self in pending.undos:
            pending.undos.remove(self)


def _start(test: unittest.TestCase) -> _Pending:
    options = options_of(test)
    return _Pending(options, choose_on_leak(options.on_leak))


def begin(test: unittest.TestCase, make_scope: Callable[[Options], AnyScope]) -> Undo:
    """Open a mixin's scope. It is closed by the returned undo, or failing that by a cleanup."""
    pending = _pending.get(id(test)) or _start(test)
    scope = make_scope(pending.options)
    undo = Undo(scope)
    test.addCleanup(Repeatable(undo._clean_up, test))
    pending.undos.append(undo)
    _pending[id(test)] = pending
    scope.open()
    return undo
