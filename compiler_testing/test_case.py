"""The base classes."""

from __future__ import annotations

import contextlib
import os
import sys
import unittest
import warnings
from collections.abc import Sequence
from typing import Any

import expecttest

from ._base.gate import exists, patched_config, resolve
from ._base.options import may_fork
from .checks.assertions.methods import CompileAssertions
from .isolation import default_seed
from .isolation.rows.generators import SEEDERS
from .isolation.scope import OwnerScope, prepare
from .mixins import (
    CounterClearMixin,
    DynamoResetMixin,
    ExecutorOptimizeMixin,
    GradModeMixin,
    GuardPolicyMixin,
    TorchStateMixin,
)
from .report.runner import current_runner
from .runners.lifecycle.bracket import Bracketed
from .runners.lifecycle.disabled import DisabledTestsMixin, load_disabled_tests
from .runners.own_process.child import prepare as prepare_to_fork
from .runners.own_process.with_unittest import run_in_own_process
from .runners.surveying import surveyor_of

_CONFIG = {
    "torch._dynamo.config.suppress_errors": False,
    "torch._dynamo.config.raise_on_ctx_manager_usage": True,
    "torch._dynamo.config.log_compilation_metrics": False,
}
_INDUCTOR_CONFIG = {
    "torch._inductor.config.fx_graph_cache": True,
    "torch._inductor.config.force_disable_caches": False,
    "torch._functorch.config.enable_autograd_cache": True,
}


class CompilerTestCase(
    Bracketed,
    DisabledTestsMixin,
    GuardPolicyMixin,
    TorchStateMixin,
    DynamoResetMixin,
    CounterClearMixin,
    GradModeMixin,
    ExecutorOptimizeMixin,
    CompileAssertions,
    expecttest.TestCase,
):
    """A ``unittest.TestCase`` whose tests behave in a suite as they do alone.

    Use it as the base of any class that compiles, exports or scripts. Each test starts with empty compile caches.
    State that it leaves changed is restored and reported, whether or not your ``setUp`` calls ``super()``.

    >>> class PrecisionTest(CompilerTestCase):
    ...     on_leak = "fail"
    ...
    ...     def test_double(self):
    ...         self.addCleanup(torch.set_default_dtype, torch.get_default_dtype())
    ...         torch.set_default_dtype(torch.float64)
    ...         self.assertEqual(torch.ones(1).dtype, torch.float64)
    """

    #: "warn", "fail" or "ignore". None takes it from $COMPILER_TESTING_ON_LEAK, else "warn".
    on_leak: str | None = None
    #: Applied before ``setUpClass``. The default yields to the module's seed. None leaves the generators unseeded.
    seed: int | None = 1234
    #: Names of state that is left alone: not restored, cleared or reported.
    keep_state: str | Sequence[str] = ()
    #: Names of state that is restored without a report.
    allowed_leaks: str | Sequence[str] = ()
    #: Whether the tests of the class share compiled code.
    reuse_compiled: bool = False
    #: Whether each test runs in a process of its own.
    own_process: bool = False
    #: A file of known leaks, relative to the file of the class that names it. Any other leak then fails.
    baseline: str | os.PathLike[str] | None = None
    #: Packages whose calls the tests are to have checked, compiled and exported.
    survey: str | Sequence[str] = ()

    _exit_stack: contextlib.ExitStack
    _compiler_testing_config = _CONFIG

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "<locals>" not in cls.__qualname__ and any(name.startswith("test") for name in dir(cls)):
            default_seed.note_class(cls.__module__)

    @classmethod
    def _compiler_testing_open_class(cls, stack: contextlib.ExitStack) -> None:
        if not isinstance(cls.seed, int | None):
            raise TypeError(f"{cls.__name__}.seed is {cls.seed!r}; set it to an int, or to None.")
        options = current_runner().options_for_class(cls)
        prepare()
        if options.own_process and may_fork():
            prepare_to_fork()
        if options.survey:
            surveyor_of(options.survey)
        load_disabled_tests()  # before the class can fake the file system
        scope = OwnerScope(f"{cls.__module__}.{cls.__qualname__}", options, "class", seed=cls.seed)
        scope.open()
        scope.share(vars(cls).values)
        stack.callback(lambda: scope.close(failing=not isinstance(sys.exc_info()[1], unittest.SkipTest | None)))
        stack.enter_context(patched_config(cls._compiler_testing_config))
        cls._exit_stack = stack.enter_context(contextlib.ExitStack())

        @stack.callback
        def close_exit_stack() -> None:  # torch's setUpClass replaces it with its own
            if hasattr(cls._exit_stack, "close"):
                cls._exit_stack.close()

        if cls.seed is None:
            return
        if next(base for base in cls.__mro__ if "seed" in vars(base)) is CompilerTestCase:
            default_seed.apply(cls.seed, cls.__module__, current_runner().id_of(scope.name))
        else:
            for seed_with in SEEDERS.values():
                seed_with(cls.seed)

    def run(self, result: Any = None) -> Any:
        if current_runner().should_fork(self):
            return run_in_own_process(self, result, super().run)
        outcome = super().run(result)
        if self.survey and current_runner().options_for(self).survey:
            surveyor_of(current_runner().options_for(self).survey).check_noted()
        return outcome

    def _compiler_testing_around_body(self) -> contextlib.AbstractContextManager[object]:
        runner = current_runner()
        if not (self.survey and (options := runner.options_for(self)).survey):
            return contextlib.nullcontext()
        return surveyor_of(options.survey).noting(runner.id_of(self.id()), options.baseline or runner.baseline)


class InductorTestCase(CompilerTestCase):
    """A ``CompilerTestCase`` with Inductor's and AOTAutograd's graph caches turned on, and empty for each test.

    Use it to test caching itself, whatever the environment has made of those settings.

    >>> class CacheTest(InductorTestCase):
    ...     def test_cache_is_on(self):
    ...         self.assertTrue(torch._inductor.config.fx_graph_cache)
    """

    _compiler_testing_config = _CONFIG | _INDUCTOR_CONFIG

    @classmethod
    def _compiler_testing_open_class(cls, stack: contextlib.ExitStack) -> None:
        super()._compiler_testing_open_class(stack)
        for path, value in _INDUCTOR_CONFIG.items():
            if exists(path) and resolve(path) != value:
                message = f"{cls.__name__} cannot set {path} to {value}: an environment variable forces it."
                warnings.warn(message, RuntimeWarning, stacklevel=2)
