"""Five cooperative ``setUp``/``tearDown`` pairs, each of which works alone.

In a ``CompilerTestCase`` the test's scope does the same work, with the same functions, at a point
that no subclass can skip. There the pairs only pass the call on.
"""

from __future__ import annotations

import contextlib
import functools
import unittest
from collections.abc import Callable

from ._compat import load_dynamo
from ._lifecycle import is_scoped, pending_cleanups, teardown_is_postponed
from .guards.policy import NpuGuardPolicy
from .state.model import Probe
from .state.probes.autograd import GRAD_MODE
from .state.probes.compiler import clear_counters, reset_dynamo
from .state.probes.rows import table_of
from .state.probes.torchscript import EXECUTOR_OPTIMIZE
from .state.report import announce, choose_on_leak

Undo = Callable[[], None]


class _Cleanup(functools.partial[None]):
    """Tells the mixins' cleanups from the test's own."""


class _Mixin(unittest.TestCase):
    def _begin(self, key: str, start: Callable[[], Undo]) -> None:
        """Call ``start``. The undo that it returns is also a cleanup, for when ``tearDown`` is skipped."""
        if not is_scoped(self):
            undo = vars(self).setdefault("_undos", {})[key] = start()
            self.addCleanup(_Cleanup(lambda: None if teardown_is_postponed(self) else undo()))

    def _end(self, key: str) -> None:
        undo = vars(self).get("_undos", {}).pop(key, None)
        # The test's own cleanups may yet tidy up; ours runs after them.
        if undo and all(isinstance(cleanup[0], _Cleanup) for cleanup in pending_cleanups(self)):
            undo()

    def _watch(self, probe: Probe) -> Undo:
        on_leak, table = choose_on_leak(getattr(self, "on_leak", None)), table_of([probe])
        before = table.read()

        def restore() -> None:
            if failure := announce(self.id(), "test", table.restore(before, table.read(), []), on_leak):
                raise failure

        return restore


def _now_and_later(clear: Undo) -> Undo:
    load_dynamo()
    clear()
    return clear


class DynamoResetMixin(_Mixin):
    """Resets Dynamo before and after each test."""

    def setUp(self) -> None:
        self._begin("dynamo", lambda: _now_and_later(reset_dynamo))
        super().setUp()

    def tearDown(self) -> None:
        super().tearDown()
        self._end("dynamo")


class CounterClearMixin(_Mixin):
    """Clears Dynamo's counters before and after each test, and logs them at DEBUG first."""

    def setUp(self) -> None:
        self._begin("counters", lambda: _now_and_later(clear_counters))
        super().setUp()

    def tearDown(self) -> None:
        super().tearDown()
        self._end("counters")


class GradModeMixin(_Mixin):
    """Restores grad mode, and warns about a test that changed it."""

    def setUp(self) -> None:
        self._begin("grad mode", lambda: self._watch(GRAD_MODE))
        super().setUp()

    def tearDown(self) -> None:
        # torch's own class restores grad mode, so when it follows we have to look first.
        if hasattr(self, "_prior_is_grad_enabled"):
            try:
                self._end("grad mode")
            finally:
                super().tearDown()
        else:
            super().tearDown()
            self._end("grad mode")


class ExecutorOptimizeMixin(_Mixin):
    """Restores the JIT's graph-executor-optimize flag, and warns about a test that changed it."""

    def setUp(self) -> None:
        self._begin("optimize", lambda: self._watch(EXECUTOR_OPTIMIZE))
        super().setUp()

    def tearDown(self) -> None:
        super().tearDown()
        self._end("optimize")


class GuardPolicyMixin(_Mixin):
    """Keeps ``guard_policy`` active for each test."""

    guard_policy: NpuGuardPolicy | None = None

    def setUp(self) -> None:
        self._begin("policy", self._enter_guard_policy)
        super().setUp()

    def tearDown(self) -> None:
        super().tearDown()
        self._end("policy")

    def _enter_guard_policy(self) -> Undo:
        if self.guard_policy is None:
            return contextlib.ExitStack().close
        if not isinstance(self.guard_policy, NpuGuardPolicy):
            raise TypeError(
                f"guard_policy is {self.guard_policy!r}; set it to None or to an NpuGuardPolicy, "
                "such as NpuGuardPolicy(filter_fn=...)."
            )
        return self.guard_policy._activate().close_with_inner
