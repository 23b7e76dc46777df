"""Cooperative ``setUp``/``tearDown`` pairs. Each works alone, and does the same work in a ``CompilerTestCase``."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

from .guards.policy import NpuGuardPolicy
from .lifecycle.bracket import Mixin
from .lifecycle.scopes import PolicyScope, TestScope, Undo, begin, isolated_subtest, options_of, share_code
from .lifecycle.torch_classes import leave_grad_mode_to_us
from .state.row import Cache, Setting
from .state.rows.autograd import GRAD_MODE, INFERENCE_MODE
from .state.rows.caches import CODE, COUNTERS
from .state.rows.torchscript import EXECUTOR_OPTIMIZE
from .state.small_scopes import CacheScope, RowScope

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

    __undo = Undo()

    def setUp(self) -> None:
        if self.guard_policy is not None:
            self.__undo = begin(self, lambda _: PolicyScope(self.guard_policy))
        super().setUp()

    def tearDown(self) -> None:
        super().tearDown()
        self.__undo.run(self)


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

    __undo = Undo()

    def setUp(self) -> None:
        self.__undo = begin(self, partial(TestScope, self, resets_code=isinstance(self, DynamoResetMixin)))
        super().setUp()

    def tearDown(self) -> None:
        super().tearDown()
        self.__undo.run(self)

    def subTest(self, *args: Any, **kwargs: Any) -> contextlib.AbstractContextManager[None]:
        subtest, options = super().subTest(*args, **kwargs), options_of(self)
        if not options.isolate_subtests:
            return subtest
        return isolated_subtest(self, subtest, options, share_code(type(self), options))


class DynamoResetMixin(Mixin):
    """Resets Dynamo before and after each test, so that none runs another's code or uses up its recompile limit.

    With ``reuse_compiled``, it does so before and after the class.

    >>> class Test(DynamoResetMixin, unittest.TestCase):
    ...     def test_compiles_afresh(self):
    ...         with assert_compiles():
    ...             torch.compile(torch.sin, backend="eager")(torch.ones(2))
    """

    __undo = Undo()

    def setUp(self) -> None:
        if not share_code(type(self), options_of(self)):
            self.__undo = begin(self, partial(CacheScope, CODE))
        super().setUp()

    def tearDown(self) -> None:
        super().tearDown()
        self.__undo.run(self)


class CounterClearMixin(Mixin):
    """Clears Dynamo's counters before and after each test, so that they count that test alone. Logs them at DEBUG.

    >>> class Test(CounterClearMixin, unittest.TestCase):
    ...     def test_starts_at_zero(self):
    ...         self.assertFalse(torch._dynamo.utils.counters)
    """

    __undo = Undo()

    def setUp(self) -> None:
        self.__undo = begin(self, partial(CacheScope, COUNTERS))
        super().setUp()

    def tearDown(self) -> None:
        super().tearDown()
        self.__undo.run(self)


class GradModeMixin(Mixin):
    """Restores grad mode, and warns about a test that changed it, which would break the next backward pass.

    >>> class Test(GradModeMixin, unittest.TestCase):
    ...     def test_leaks(self):
    ...         torch.set_grad_enabled(False)  # logs "Running test changed grad mode"
    """

    __undo = Undo()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        leave_grad_mode_to_us(cls)

    def setUp(self) -> None:
        self.__undo = begin(self, partial(RowScope, GRAD_MODE, set_by=INFERENCE_MODE))
        super().setUp()

    def tearDown(self) -> None:
        super().tearDown()
        self.__undo.run(self)


class ExecutorOptimizeMixin(Mixin):
    """Restores and reports the JIT's graph-executor-optimize flag, without which later tests run unoptimised.

    >>> class Test(ExecutorOptimizeMixin, unittest.TestCase):
    ...     def test_leaks(self):
    ...         torch._C._set_graph_executor_optimize(False)  # restored and reported
    """

    __undo = Undo()

    def setUp(self) -> None:
        self.__undo = begin(self, partial(RowScope, EXECUTOR_OPTIMIZE))
        super().setUp()

    def tearDown(self) -> None:
        super().tearDown()
        self.__undo.run(self)
