"""Cooperative ``setUp``/``tearDown`` pairs. Each works alone, and does the same work in a ``CompilerTestCase``."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

from ._base.options import Cache, Setting
from .checks.guards.policy import NpuGuardPolicy
from .isolation.catalogue import COUNTERS, DYNAMO_CODE, EXECUTOR_OPTIMIZE, GRAD_MODE, TORCH_STATE
from .runners.lifecycle.bracket import Mixin, subtest_id
from .runners.lifecycle.scopes import explained_subtest, isolated_subtest, scope_of
from .runners.lifecycle.torch_classes import leave_grad_mode_to_us

__unittest = True


class GuardPolicyMixin(Mixin):
    """Keeps ``guard_policy`` active for each test, so that a whole class runs with the guards that you ship.

    >>> class Test(GuardPolicyMixin, unittest.TestCase):
    ...     guard_policy = NpuGuardPolicy(disable_hasattr=True)
    ...
    ...     def test_is_filtered(self):
    ...         self.assertIsNotNone(get_installed_guard_filter())
    """

    #: The policy, or None for all guards.
    guard_policy: NpuGuardPolicy | None = None

    def setUp(self) -> None:
        if self.guard_policy is not None:
            scope_of(self).activate(self.guard_policy)
        super().setUp()

    def tearDown(self) -> None:
        super().tearDown()
        if self.guard_policy is not None:
            scope_of(self).deactivate()


class TorchStateMixin(Mixin):
    """Isolates your own state, and all of torch's that the other mixins do not, such as flags, modes and hooks.

    >>> class Test(TorchStateMixin, unittest.TestCase):
    ...     def test_leaks(self):
    ...         torch.set_default_dtype(torch.float64)  # restored and reported
    """

    #: Further state to restore or clear.
    extra_state: Sequence[Setting | Cache] = ()
    #: Whether each ``subTest`` block is isolated too.
    isolate_subtests: bool = False
    #: Names of packages or modules whose own state is watched.
    watch_packages: str | Sequence[str] = ()

    _compiler_testing_table = TORCH_STATE

    def setUp(self) -> None:
        scope_of(self).save(TORCH_STATE)
        super().setUp()

    def tearDown(self) -> None:
        super().tearDown()
        scope_of(self).restore(TORCH_STATE)

    def subTest(self, *args: Any, **kwargs: Any) -> contextlib.AbstractContextManager[None]:
        subtest, options = super().subTest(*args, **kwargs), scope_of(self).options
        subtest = explained_subtest(self, subtest)
        if not options.isolate_subtests:
            return subtest
        return isolated_subtest(subtest, partial(subtest_id, self), options)


class DynamoResetMixin(Mixin):
    """Resets Dynamo before and after each test, so that none runs another's code or uses up its recompile limit.

    With ``reuse_compiled``, it does so before and after the class.

    >>> class Test(DynamoResetMixin, unittest.TestCase):
    ...     def test_compiles_afresh(self):
    ...         with assert_compiles():
    ...             torch.compile(torch.sin, backend="eager")(torch.ones(2))
    """

    def setUp(self) -> None:
        scope_of(self).clear(DYNAMO_CODE)
        super().setUp()

    def tearDown(self) -> None:
        super().tearDown()
        scope_of(self).restore(DYNAMO_CODE)  # resets it again


class CounterClearMixin(Mixin):
    """Clears Dynamo's counters before and after each test, so that they count that test alone. Logs them at DEBUG.

    >>> class Test(CounterClearMixin, unittest.TestCase):
    ...     def test_starts_at_zero(self):
    ...         self.assertFalse(torch._dynamo.utils.counters)
    """

    def setUp(self) -> None:
        scope_of(self).clear(COUNTERS)
        super().setUp()

    def tearDown(self) -> None:
        super().tearDown()
        scope_of(self).restore(COUNTERS)  # clears them again


class GradModeMixin(Mixin):
    """Restores grad mode, and warns about a test that changed it, which would break the next backward pass.

    >>> class Test(GradModeMixin, unittest.TestCase):
    ...     def test_leaks(self):
    ...         torch.set_grad_enabled(False)  # logs "Running test changed grad mode"
    """

    _compiler_testing_table = GRAD_MODE

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        leave_grad_mode_to_us(cls)

    def setUp(self) -> None:
        scope_of(self).save(GRAD_MODE)
        super().setUp()

    def tearDown(self) -> None:
        super().tearDown()
        scope_of(self).restore(GRAD_MODE)  # warns "Running test changed grad mode"


class ExecutorOptimizeMixin(Mixin):
    """Restores and reports the JIT's graph-executor-optimize flag, without which later tests run unoptimised.

    >>> class Test(ExecutorOptimizeMixin, unittest.TestCase):
    ...     def test_leaks(self):
    ...         torch._C._set_graph_executor_optimize(False)  # restored and reported
    """

    _compiler_testing_table = EXECUTOR_OPTIMIZE

    def setUp(self) -> None:
        scope_of(self).save(EXECUTOR_OPTIMIZE)
        super().setUp()

    def tearDown(self) -> None:
        super().tearDown()
        scope_of(self).restore(EXECUTOR_OPTIMIZE)
