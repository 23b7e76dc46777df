"""How a mixin's ``tearDown`` gets done even if it is never called, and how the mixins' findings make one report."""

from __future__ import annotations

import contextlib
import dataclasses
import unittest
from collections.abc import Callable, Iterator
from os import getpid
from typing import Any, Protocol

from .._base.interrupts import to_the_end, uninterrupted
from .._base.options import Options
from .._base.patching import OpenBlocks
from .._base.runner import choose_on_leak, current_runner
from ..guards.policy import NpuGuardPolicy
from ..state.report import report
from ..state.row import Restored
from ..state.rows.autograd import GRAD_MODE
from ..state.rows.caches import CODE, COUNTERS
from ..state.rows.inductor import KERNEL_TABLE
from ..state.rows.torchscript import EXECUTOR_OPTIMIZE
from ..state.scope import Scope
from ..state.shared_code import SharedCode
from .bracket import (
    Bracketed,
    Repeatable,
    cleanups_will_run,
    is_bracketed,
    pending_cleanups,
    subtest_id,
    teardown_is_postponed,
)
from .torch_classes import around_torchs_fixtures, torchs_root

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
    return _pending[id(test)].options if id(test) in _pending else current_runner().options_for(test)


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


_OF_OTHER_MIXINS = (CODE.name, COUNTERS.name, GRAD_MODE.name, EXECUTOR_OPTIMIZE.name)

_shared: dict[type, SharedCode] = {}


def share_code(cls: type[unittest.TestCase], options: Options) -> SharedCode | None:
    """What the tests of a class share until it ends, with ``reuse_compiled``."""
    if not options.reuse_compiled:
        return None
    if cls not in _shared:
        if not issubclass(cls, Bracketed):  # whose class context does this
            cls.addClassCleanup(stop_sharing_code, cls)
        _shared[cls] = SharedCode(options)
    return _shared[cls]


def stop_sharing_code(cls: type) -> None:
    if cls in _shared:
        _shared.pop(cls).close()


class TestScope(Scope):
    """Everything that no other mixin owns. What torch's own ``setUp`` did is not held against the test."""

    __test__ = False

    def __init__(self, test: unittest.TestCase, options: Options, resets_code: bool) -> None:
        shared = share_code(type(test), options)
        is_seeded = getattr(test, "seed", None) is not None
        not_ours = _OF_OTHER_MIXINS if resets_code else (*_OF_OTHER_MIXINS, KERNEL_TABLE.name)
        super().__init__(test.id(), options, not_ours=not_ours, shared=shared, rewind=is_seeded)
        self._class, self._allowed_by_options = type(test), self.allowed
        self._patches: OpenBlocks[None] = OpenBlocks()

    def _enter(self) -> None:
        super()._enter()
        if torchs_root(self._class):
            self._patches.enter(None, lambda: around_torchs_fixtures(self._class, self._excuse, self._stop_excusing))

    def _excuse(self, torchs_set_up: Callable[[], Any]) -> Any:
        table = self.watch.table
        before = table.read()
        try:
            return torchs_set_up()
        finally:
            self.allowed += [leak.name for _, leak in table.leaks(before, table.read())]

    def _stop_excusing(self) -> None:
        self.allowed = self._allowed_by_options

    def _leave(self) -> Restored:
        self._patches.leave(None)
        return super()._leave()


class PolicyScope:
    def __init__(self, policy: object) -> None:
        if not isinstance(policy, NpuGuardPolicy):
            raise TypeError(
                f"guard_policy is {policy!r}; set it to None or to an NpuGuardPolicy, "
                "such as NpuGuardPolicy(filter_fn=...)."
            )
        self._activation = policy._activation()

    def open(self) -> None:
        self._activation.open()

    def restore(self) -> Restored:
        self._activation.close_with_inner()
        return Restored()

    release = restore


@contextlib.contextmanager
def isolated_subtest(
    test: unittest.TestCase, subtest: contextlib.AbstractContextManager[Any], options: Options, shared: Any
) -> Iterator[None]:
    """The scope is inside, so that a leak is a failure of that subtest."""
    with subtest, Scope(subtest_id(test), options, shared=shared):
        yield
