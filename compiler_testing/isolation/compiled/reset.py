"""Resetting Dynamo without losing what belongs to the surroundings, and without waking a device's driver."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from threading import current_thread, get_ident, main_thread  # taken now, as tests mock them
from typing import Any

import torch

from ..._base.gate import GRAPH_TREES, Feature, lazy
from ..._base.introspection import is_tests_stand_in, namespace
from ..._base.patching import passing_through, patched
from ..row import Policy, Row
from ..rows import compiler
from ..rows.inductor import KERNEL_TABLE
from ..table import Table, write
from . import kept_code

_PENDING = "_CompilationCallbackHandler__pending_callbacks_counter"
_FIRST_PATCH = "torch._dynamo.eval_frame.TorchPatcher.patch"
_dynamo, _reset, _first_patch = lazy("torch._dynamo"), lazy("torch._dynamo.reset"), lazy(_FIRST_PATCH)

_LOST_IN_RESET = Table([*compiler.LOST_IN_RESET, KERNEL_TABLE])
_RECOVERY = Feature(
    "A compile callback or a backend that raises can make every later reset fail",
    [f"torch._dynamo.callback_handler.{_PENDING}", "torch._dynamo.eval_frame.cached_backends"],
)


_pools_in_use: list[tuple[object, list[Any]]] = []


def _keep_pools_of_live_outputs(trees: Any) -> None:
    """Keep the memory pool of a captured graph while its outputs are alive. A reset would leave them dangling."""
    _pools_in_use[:] = [(pool, outputs) for pool, outputs in _pools_in_use if not all(o.expired() for o in outputs)]
    for container in getattr(getattr(trees, "local", None), "tree_manager_containers", {}).values():
        if node := getattr(container.tree_manager, "current_node", None):
            _pools_in_use.append((container.tree_manager.graph, list(node.path_live_weakrefs())))


def _reset_graph_trees() -> None:
    """Drop captured graphs. Dynamo's reset reaches CUDA's only on some releases, and never the NPU's."""
    # The trees belong to the thread that imported them. On other threads, some releases raise.
    on_main_thread = current_thread() is main_thread()
    for module, function in GRAPH_TREES.values():
        if module in sys.modules and function in namespace(sys.modules[module]):
            with contextlib.suppress(*([] if on_main_thread else [RuntimeError, AssertionError])):
                _keep_pools_of_live_outputs(sys.modules[module])
                getattr(sys.modules[module], function)()


@contextlib.contextmanager
def _without_asking_the_driver() -> Iterator[None]:
    """Make CUDA look absent to this thread for a block.

    Some releases ask whether CUDA is available before they reset its graphs. A fork could then no longer use CUDA.
    """
    is_available, is_initialized, thread = torch.cuda.is_available, torch.cuda.is_initialized, get_ident()
    torch.cuda.is_available = lambda: get_ident() != thread and is_available()
    if is_tests_stand_in(is_initialized):  # other releases ask this, and a mock would record the call
        torch.cuda.is_initialized = bool
    try:
        yield
    finally:
        torch.cuda.is_available, torch.cuda.is_initialized = is_available, is_initialized


def _reset_whatever_raised() -> None:
    if not _RECOVERY.works:
        return _reset()()  # type: ignore[no-any-return]
    setattr(_dynamo().callback_handler, _PENDING, 0)  # a callback that raised is counted as running for ever
    try:
        _reset()()
    except Exception:
        _dynamo().eval_frame.cached_backends.clear()  # or a backend's own reset() would raise every time
        _reset()()
        raise


def reset_dynamo() -> None:
    """Empty Dynamo's caches. Kept code stays, as do the surroundings' callbacks and Triton kernels."""
    global _was_wrapped_earlier
    if vars(torch).get("_dynamo") is not _dynamo():  # a fixture has mocked Dynamo, and the reset would call the mock
        return
    if not kept_code.KEPT:
        _reset_graph_trees()
    before = _LOST_IN_RESET.read()
    with _dynamo().convert_frame.compile_lock, _without_asking_the_driver():
        try:
            with patched(kept_code.before_own_reset()):
                _reset_whatever_raised()
        finally:
            kept_code.reinstate()
            write(before, _LOST_IN_RESET.read())
    _was_wrapped_earlier = False


CODE = Row(
    "Dynamo's compiled code and automatic dynamic shapes",
    None,
    reset_dynamo,
    Policy.CLEAR,
    needs=["torch._dynamo.reset", "torch._dynamo.convert_frame.compile_lock"],
    api="torch._dynamo.reset",
)

_was_wrapped_earlier = False


def _finish_wrapping() -> None:
    """Make the patches that ``torch.compile()`` makes once, for a callable that an earlier test has wrapped."""
    global _was_wrapped_earlier
    if not _first_patch().cache_info().currsize:
        _was_wrapped_earlier = True
        _first_patch()()


def resume_shared_code() -> None:
    """Redo the patches of ``_finish_wrapping`` for a test that shares code, as the code has guards on them."""
    if _was_wrapped_earlier:
        _finish_wrapping()


def _before_each_frame(increment_frame: Any) -> None:
    _finish_wrapping()
    increment_frame()


FIRST_COMPILE = Feature(
    "A function that is wrapped in one test is compiled with distribution validation on in the next",
    [_FIRST_PATCH],
    {"torch._dynamo.convert_frame.increment_frame": passing_through(_before_each_frame)},
)
