"""The base classes, and ``run_tests``."""

from __future__ import annotations

import contextlib
import importlib
import sys
import unittest
import warnings
from collections.abc import Sequence
from typing import Any

import expecttest
import torch

from ._compat import YieldGradMode, load_dynamo, patch_config, resolve
from ._lifecycle import Close, Scoped
from .assertions.methods import CompileAssertions
from .mixins import (
    CounterClearMixin,
    DynamoResetMixin,
    ExecutorOptimizeMixin,
    GradModeMixin,
    GuardPolicyMixin,
)
from .state.model import Cache, Setting
from .state.probes.generators import seed_all
from .state.report import choose_on_leak
from .state.scope import Scope

_DEVICES = ("cuda", "npu", "xpu", "mps", "mtia")


class CompilerTestCase(
    Scoped,
    GuardPolicyMixin,
    DynamoResetMixin,
    CounterClearMixin,
    GradModeMixin,
    ExecutorOptimizeMixin,
    YieldGradMode,
    CompileAssertions,
    expecttest.TestCase,
):
    """Runs every test, and the class as a whole, inside ``isolated()``."""

    #: "warn", "fail" or "ignore". None takes it from $COMPILER_TESTING_ON_LEAK, else "warn".
    on_leak: str | None = None
    #: Applied before ``setUpClass``. None leaves the generators unseeded.
    seed: int | None = 1234
    #: Further state to restore or clear.
    extra_state: Sequence[Setting | Cache] = ()

    _config_patches: dict[str, Any] = {
        "torch._dynamo.config.suppress_errors": False,
        "torch._dynamo.config.raise_on_ctx_manager_usage": True,
        "torch._dynamo.config.log_compilation_metrics": False,
    }

    @classmethod
    def _open_class(cls, stack: contextlib.ExitStack) -> None:
        def on_class(name: str, default: Any) -> Any:  # a property has a value only on a test
            return default if isinstance(value := getattr(cls, name), property) else value

        if not isinstance(cls.seed, int | None):
            raise TypeError(f"{cls.__name__}.seed is {cls.seed!r}; set it to an int, or to None.")
        # A class is named but not failed: runners would pin the failure on its last test.
        on_leak = "ignore" if choose_on_leak(on_class("on_leak", None)) == "ignore" else "warn"
        load_dynamo()
        name = f"{cls.__module__}.{cls.__qualname__}"
        stack.enter_context(Scope(name, on_leak, on_class("extra_state", ()), kind="class"))
        for patch in patch_config(cls._config_patches):
            stack.enter_context(patch)
        cls._exit_stack = stack.enter_context(contextlib.ExitStack())
        stack.callback(lambda: cls._exit_stack.close())  # torch's class puts its own in its place
        if cls.seed is not None:
            seed_all(cls.seed)

    def _open_test(self, back_to_back: bool) -> Close:
        if self.guard_policy is None:
            return Scope(self.id(), self.on_leak, self.extra_state, back_to_back=back_to_back).close
        with contextlib.ExitStack() as stack:
            stack.callback(self._enter_guard_policy())  # first, so that the scope takes it as given
            scope = Scope(self.id(), self.on_leak, self.extra_state)
            policy = stack.pop_all()

        def close(failing: bool) -> None:
            with policy:
                scope.close(failing)

        return close


class InductorTestCase(CompilerTestCase):
    """A ``CompilerTestCase`` whose tests each get empty, enabled graph caches on disk."""

    _config_patches = CompilerTestCase._config_patches | {
        "torch._inductor.config.fx_graph_cache": True,
        "torch._inductor.config.force_disable_caches": False,
        "torch._functorch.config.enable_autograd_cache": True,
    }

    @classmethod
    def _open_class(cls, stack: contextlib.ExitStack) -> None:
        super()._open_class(stack)
        for path, value in cls._config_patches.items():
            if resolve(path) != value:
                message = f"{cls.__name__} cannot set {path} to {value}: an environment variable forces it."
                warnings.warn(message, RuntimeWarning, stacklevel=2)


def _unmet(need: str) -> str | None:
    try:
        if need not in _DEVICES:
            importlib.import_module(need)
            return None
        if need == "npu" and not hasattr(torch, need):
            importlib.import_module("torch_npu")
    except ImportError as error:
        return f"needs {need} ({error})"
    return None if hasattr(torch, need) and getattr(torch, need).is_available() else f"needs a {need} device"


def run_tests(needs: str | Sequence[str] = ()) -> None:
    """Run the tests of ``__main__``. They are reported as skipped if a device or module in ``needs`` is missing."""
    reason = "; ".join(filter(None, map(_unmet, [needs] if isinstance(needs, str) else needs)))

    class Program(unittest.TestProgram):
        def runTests(self) -> None:
            if reason:
                print(f"Skipping all tests: {reason}", file=sys.stderr)
                _skip_all(self.test, reason)  # type: ignore[attr-defined]
            super().runTests()

    Program()


def _skip_all(tests: Any, reason: str) -> None:
    if isinstance(tests, unittest.TestSuite):
        for test in tests:
            _skip_all(test, reason)
    else:
        unittest.skip(reason)(type(tests))
