"""Paying once, in a parent, for all that the first compile of a process imports and sets up."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import warnings
from collections.abc import Iterator

import torch

from .._base.gate import Feature, patched_config
from .._base.patching import patched
from .._base.processes.forking import devices
from ..isolation.isolated import isolated
from ..isolation.rows import interpreter
from ..isolation.scope import prepare
from ..report.runner import Runner

_ON_THIS_THREAD = {"torch._inductor.config.compile_threads": 1}
_COUNTERS = ("torch._functorch.aot_autograd.AOT_COUNTER", "torch._dynamo.bytecode_transformation._unique_id_counter")
_OWN_COUNTERS = Feature(
    "A test in its own process may see other numbers in the names of graphs than it does alone",
    wraps=dict.fromkeys(_COUNTERS, lambda _: itertools.count()),
)


@contextlib.contextmanager
def without_a_trace() -> Iterator[None]:
    """Open a block for a compile of our own, which leaves no state, warning or thread behind."""
    with contextlib.ExitStack() as stack:
        stack.callback(Runner().take_over())  # so that no later failure is told of this block
        stack.enter_context(isolated(on_leak="ignore"))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(patched_config(_ON_THIS_THREAD))
        stack.callback(interpreter.RECURSION_LIMIT.write, sys.getrecursionlimit())  # which Inductor raises
        yield


def _step(backend: str) -> None:
    """Compile with no gradients: a CUDA build with no GPU fakes devices, and autograd would start threads for those."""
    torch.compile(lambda x: x @ x, backend=backend)(torch.ones(2, 2, device="cpu"))


@functools.cache
def warm_up(with_inductor: bool = True) -> None:
    """Import and compile. With an accelerator it only imports, as after a compile no fork could use that."""
    prepare()
    if any(devices()):
        return
    for backend in ("aot_eager", "inductor") if with_inductor else ("aot_eager",):
        # A test that needs what is missing here, such as a C++ compiler, gets its own error.
        with contextlib.suppress(Exception), without_a_trace(), patched(_OWN_COUNTERS.patches):
            _step(backend)


def warm_up_for_checks() -> None:
    """Compile for any size and export, which import much more."""
    if any(devices()):
        return
    with contextlib.suppress(Exception), without_a_trace(), patched(_OWN_COUNTERS.patches), torch.no_grad():
        model, x = torch.nn.LayerNorm(3, device="cpu"), torch.ones(2, 3, device="cpu")
        torch.compile(lambda x: model(x @ x.t() @ x).reshape(-1), backend="aot_eager", dynamic=True)(x)
        torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim.AUTO}]).module()
