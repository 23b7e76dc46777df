"""``assert_no_eager_ops``."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from ..recording.events import CompileRecord
from ..recording.kernels import PROFILING, Kernels, is_profiling
from ..recording.operators import IDENTIFYING
from ..recording.recorder import RecordingBlock, recording
from .ops import operators_in

__unittest = True


class EagerOpsError(AssertionError):
    """torch's own kernels have computed something."""


def _names(allow: Any) -> set[str]:
    """Give the profiler's names of operators, which may be given as a failure lists them."""
    names = set()
    for item in allow if isinstance(allow, list | tuple | set | frozenset) else [allow]:
        if isinstance(item, str):
            parts = item.replace("::", ".").split(".")
            names.add(f"aten::{item}" if len(parts) == 1 else "::".join(parts[:2]))
        else:
            names.update(str(operator.name) for operator in operators_in("allow", item))
    return names


@contextlib.contextmanager
def _checking(allowed: set[str]) -> Iterator[CompileRecord]:
    if is_profiling():
        raise RuntimeError("assert_no_eager_ops() needs torch's profiler, which is on already. Do not nest the two.")
    with recording() as record, Kernels(allowed) as kernels:
        yield record
    if kernels.counts:
        lines = [f"  {name.replace('::', '.')}, {count} time(s)" for name, count in kernels.counts.items()]
        advice = "If the backend is meant to leave an operator to torch, name it in allow=."
        raise EagerOpsError("\n".join([f"torch's own kernels computed {len(lines)} operator(s):", *lines, advice]))
    if not kernels.has_seen_any:
        raise AssertionError(
            "assert_no_eager_ops() saw nothing happen in torch, so it checked nothing. "
            "Call the compiled code inside the block."
        )


def assert_no_eager_ops(allow: Any = ()) -> RecordingBlock:
    """Assert that torch's own kernels compute nothing during a block, whichever backend is used.

    A backend that hands an operator back to torch matches eager without having been tested. ``allow`` lists operators
    that it may hand back. Allocating, filling, copying, casting and taking views are not computing.

    >>> x, double = torch.ones(2), torch.compile(lambda x: x * 2, backend="eager")
    >>> with assert_no_eager_ops():
    ...     result = double(x)
    Traceback (most recent call last):
    compiler_testing.checks.assertions.eager_ops.EagerOpsError: torch's own kernels computed 1 operator(s):
      aten.mul, 1 time(s)...
    """
    PROFILING.require()
    IDENTIFYING.require()
    return RecordingBlock("assert_no_eager_ops", functools.partial(_checking, _names(allow)))
