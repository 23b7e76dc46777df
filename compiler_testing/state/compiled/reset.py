"""Resetting Dynamo: only if it was used, and without losing what belongs to the surroundings."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Sized
from typing import Any

from ..._base.patching import patched
from ..._torch import exists, load_dynamo, resolve
from ..objects.introspection import namespace
from ..rows import compiler
from ..rows.binding import table_of
from ..rows.inductor import KERNEL_TABLE
from . import kept_code

CODE_NAME = "Dynamo's compiled code and automatic dynamic shapes"

_PENDING = "_CompilationCallbackHandler__pending_callbacks_counter"
# Any use of Dynamo shows in these, which a reset leaves empty or zero.
_SIGNS_OF_USE = (
    "torch._dynamo.convert_frame.input_codes.seen",
    "torch._dynamo.convert_frame.output_codes.seen",
    "torch._dynamo.convert_frame.FRAME_COUNTER",
    "torch._dynamo.mutation_guard.GenerationTracker.generation",
    "torch._dynamo.utils.curr_frame",
    "torch._dynamo.utils.warn_once_cache",
    "torch._dynamo.utils.graph_break_reasons",
    "torch._dynamo.code_context.code_context.code_context.values",
    "torch._dynamo.pgo._CODE_STATE",
    f"torch._dynamo.callback_handler.{_PENDING}",
)
# By device: the module that captures its graphs, and the function there that drops them.
GRAPH_TREES = {
    "cuda": ("torch._inductor.cudagraph_trees", "reset_cudagraph_trees"),
    "npu": ("torch_npu.npu._graph_tree", "reset_npugraph_trees"),
}


class _Dynamo:
    def __init__(self) -> None:
        self.module = load_dynamo()
        self.reset: Callable[[], None] = self.module.reset
        found = [path.rpartition(".") for path in _SIGNS_OF_USE if exists(path)]
        self.owners, self.names = [resolve(owner) for owner, _, _ in found], [name for _, _, name in found]
        self.can_tell = len(found) == len(_SIGNS_OF_USE)
        self.after_last_reset: Any = None
        self.wrapped_earlier = False

    def signs(self) -> list[Any]:
        autograd_has_compiled = repr(self.module.compiled_autograd.COMPILE_COUNTER) != "count(0)"
        return [*map(getattr, self.owners, self.names), autograd_has_compiled]

    def fingerprint(self) -> Any:
        return [len(sign) if isinstance(sign, Sized) else sign for sign in self.signs()], kept_code.fingerprint()

    def is_clean(self) -> bool:
        if not self.can_tell:
            return False
        return self.fingerprint() == self.after_last_reset if kept_code.KEPT else not any(self.signs())

    def reset_all(self) -> None:
        # A callback that raised is counted as running for ever, which makes every reset fail.
        if getattr(self.module.callback_handler, _PENDING, 0):
            setattr(self.module.callback_handler, _PENDING, 0)
        try:
            self.reset()
        except Exception:
            self.module.eval_frame.cached_backends.clear()  # or a backend's own reset() would raise every time
            self.reset()
            raise


_dynamo = functools.cache(_Dynamo)


def _reset_graph_trees() -> None:
    """Dynamo's reset reaches CUDA's only on some releases, and never the NPU's."""
    # The trees belong to the thread that imported them. Some releases raise on any other, which has none to reset.
    on_main_thread = threading.current_thread() is threading.main_thread()
    for module, function in GRAPH_TREES.values():
        if module in sys.modules and function in namespace(sys.modules[module]):
            with contextlib.suppress(*([] if on_main_thread else [RuntimeError, AssertionError])):
                getattr(sys.modules[module], function)()


def reset_dynamo() -> None:
    """Empty Dynamo's caches. Kept code stays, as do the surroundings' callbacks and Triton kernels."""
    dynamo = _dynamo()
    if not kept_code.KEPT:
        _reset_graph_trees()
    if not kept_code.forget_other_resets() and dynamo.is_clean():
        return
    table = table_of((*compiler.LOST_IN_RESET, KERNEL_TABLE))
    before = table.read()
    with dynamo.module.convert_frame.compile_lock:
        try:
            with patched(kept_code.withdraw()):
                dynamo.reset_all()
        finally:
            kept_code.reinstate()
            table.restore(before, table.read())
    dynamo.wrapped_earlier = False
    dynamo.after_last_reset = dynamo.fingerprint()


def finish_wrapping() -> None:
    """A callable that an earlier test wrapped needs the patches that ``torch.compile()`` itself would have made."""
    patch = _dynamo().module.eval_frame.TorchPatcher.patch
    if not patch.cache_info().currsize:
        _dynamo().wrapped_earlier = True
        patch()


def resume_shared_code() -> None:
    """Code that was compiled after ``finish_wrapping`` has guards on what that did."""
    if _dynamo().wrapped_earlier:
        finish_wrapping()
