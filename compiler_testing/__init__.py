"""A test behaves in a suite as it does alone, and a test that leaves state behind is named.

PYTEST_DONT_REWRITE: this spares a warning where the package is imported before pytest starts.
"""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

from ._base import twister as twister  # looks at ``random`` before anything can draw from it

if TYPE_CHECKING:
    from ._base.options import Cache, Setting
    from .checks.assertions.counts import (
        assert_compiles,
        assert_graph_break_count,
        assert_max_compiles,
        assert_no_recompile,
        assert_recompile_count,
    )
    from .checks.assertions.eager_ops import assert_no_eager_ops
    from .checks.assertions.export import assert_export_matches_eager
    from .checks.assertions.ops import assert_ops
    from .checks.assertions.parity import assert_matches_eager
    from .checks.assertions.snapshots import assert_expected_graph
    from .checks.assertions.verdicts import InconclusiveWarning, ParityError
    from .checks.guards.audit import audit_guard_filter
    from .checks.guards.filters import FilterFn, make_npu_guard_filter
    from .checks.guards.findings import Audit, Mismatch, Unchecked
    from .checks.guards.policy import DroppedGuard, NpuGuardPolicy, get_installed_guard_filter
    from .checks.operators.case import OperatorTestCase
    from .checks.operators.of_model import operators_of
    from .checks.recording.events import Compile, CompileRecord, Fallback, GraphBreak, Recompile
    from .checks.recording.recorder import RecordingBlock, record_compiles
    from .checks.sites.site import Site
    from .isolation.isolated import Scope, isolated
    from .isolation.row import Leak
    from .mixins import (
        CounterClearMixin,
        DynamoResetMixin,
        ExecutorOptimizeMixin,
        GradModeMixin,
        GuardPolicyMixin,
        TorchStateMixin,
    )
    from .runners.lifecycle.run_tests import run_tests
    from .runners.lifecycle.skipping import skip_unless_compiles
    from .test_case import CompilerTestCase, InductorTestCase

# Loaded on first use, so that the pytest plugin and the command line start without torch.
_MODULES = {
    "_base.options": "Cache Setting",
    "checks.assertions.counts": (
        "assert_compiles assert_graph_break_count assert_max_compiles assert_no_recompile assert_recompile_count"
    ),
    "checks.assertions.eager_ops": "assert_no_eager_ops",
    "checks.assertions.export": "assert_export_matches_eager",
    "checks.assertions.ops": "assert_ops",
    "checks.assertions.parity": "assert_matches_eager",
    "checks.assertions.snapshots": "assert_expected_graph",
    "checks.assertions.verdicts": "InconclusiveWarning ParityError",
    "checks.guards.audit": "audit_guard_filter",
    "checks.guards.filters": "FilterFn make_npu_guard_filter",
    "checks.guards.findings": "Audit Mismatch Unchecked",
    "checks.guards.policy": "DroppedGuard NpuGuardPolicy get_installed_guard_filter",
    "runners.lifecycle.run_tests": "run_tests",
    "runners.lifecycle.skipping": "skip_unless_compiles",
    "mixins": "CounterClearMixin DynamoResetMixin ExecutorOptimizeMixin GradModeMixin GuardPolicyMixin TorchStateMixin",
    "checks.operators.case": "OperatorTestCase",
    "checks.operators.of_model": "operators_of",
    "checks.recording.events": "Compile CompileRecord Fallback GraphBreak Recompile",
    "checks.recording.recorder": "RecordingBlock record_compiles",
    "checks.sites.site": "Site",
    "isolation.isolated": "Scope isolated",
    "isolation.row": "Leak",
    "test_case": "CompilerTestCase InductorTestCase",
}

__all__ = [
    "Audit",
    "Cache",
    "Compile",
    "CompileRecord",
    "CompilerTestCase",
    "CounterClearMixin",
    "DroppedGuard",
    "DynamoResetMixin",
    "ExecutorOptimizeMixin",
    "Fallback",
    "FilterFn",
    "GradModeMixin",
    "GraphBreak",
    "GuardPolicyMixin",
    "InconclusiveWarning",
    "InductorTestCase",
    "Leak",
    "Mismatch",
    "NpuGuardPolicy",
    "OperatorTestCase",
    "ParityError",
    "Recompile",
    "RecordingBlock",
    "Scope",
    "Setting",
    "Site",
    "TorchStateMixin",
    "Unchecked",
    "assert_compiles",
    "assert_expected_graph",
    "assert_export_matches_eager",
    "assert_graph_break_count",
    "assert_matches_eager",
    "assert_max_compiles",
    "assert_no_eager_ops",
    "assert_no_recompile",
    "assert_ops",
    "assert_recompile_count",
    "audit_guard_filter",
    "get_installed_guard_filter",
    "isolated",
    "make_npu_guard_filter",
    "operators_of",
    "record_compiles",
    "run_tests",
    "skip_unless_compiles",
]

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names.split():
                importlib.import_module(".runners.default_backend", __name__).heed_variable()
                try:
                    globals()[name] = getattr(importlib.import_module(f".{module}", __name__), name)
                except AttributeError as error:  # Python would hide it, and say only that the name is not there
                    raise ImportError(f"compiler_testing cannot load {name}: {error}") from error
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    # Tools such as freezegun read every attribute that a module lists, and must not import torch that way.
    return sorted({*globals(), *(__all__ if "torch" in sys.modules else ())})
