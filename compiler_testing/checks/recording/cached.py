"""What Dynamo's events cannot show: calls with compiling off, and the breaks and fallbacks of earlier compiles.

Dynamo says nothing when it runs cached code, or skips code that it gave up on. A profile function looks out for
such code while Dynamo is in charge of the thread: until warm code has run, or throughout if some has a break.
"""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any

from ..._base.gate import Feature, lazy, load_dynamo, unseen_by_dynamo
from ..._base.patching import OpenBlocks, Patch, passing_through
from .history import Hidden, cached_code, suspects

_FRAMES = "torch._dynamo.eval_frame"
_MODE_CHECK = "torch.utils._python_dispatch.is_in_any_mode_without_ignore_compile_internals"
_MODE_FLAG = "torch.utils._python_dispatch._is_in_any_mode_without_ignore_compile_internals"
_UNDER_A_MODE = Feature(
    "A failure does not say that a dispatch mode kept Dynamo off", [_MODE_CHECK], only_with=[_MODE_CHECK, _MODE_FLAG]
)
_is_under_a_mode = lazy(_MODE_CHECK)
_STANCES_THAT_NEVER_COMPILE = ("force_eager", "eager_on_recompile")


def why_compiling_is_off() -> str | None:
    dynamo = load_dynamo()
    if dynamo.eval_frame._stance.stance in _STANCES_THAT_NEVER_COMPILE:
        return f"the stance is {dynamo.eval_frame._stance.stance!r}"
    if dynamo.config.disable:
        return "torch._dynamo.config.disable or $TORCH_COMPILE_DISABLE is set"
    return "$TORCHDYNAMO_DISABLE is set" if os.environ.get("TORCHDYNAMO_DISABLE") == "1" else None


@dataclasses.dataclass(eq=False)
class CachedCalls:
    """What was seen of compiled functions between ``open`` and ``close``."""

    #: Calls that Dynamo was free to compile, and why it was not for the others.
    calls: int = 0
    why_off: str | None = None
    has_run_compiled_code: bool = False
    #: Whether code that was compiled before ``open`` has run.
    has_run_warm_code: bool = False
    #: Whether another profiler was in the way.
    is_incomplete: bool = False
    _cached: dict[int, CodeType] = dataclasses.field(default_factory=dict)
    _suspects: dict[int, tuple[CodeType, CodeType, list[Hidden]]] = dataclasses.field(default_factory=dict)
    _ran: dict[int, None] = dataclasses.field(default_factory=dict)
    _retraced: set[int] = dataclasses.field(default_factory=set)

    def open(self) -> None:
        _COUNTING.require()
        self.why_off = why_compiling_is_off()
        for code, source, events in suspects():
            if code is not source:
                self._cached[id(code)] = code
            if events:
                self._suspects[id(code)] = code, source, events
        _open.enter(self, _patches)

    def close(self) -> None:
        _open.leave(self)
        if not _open:
            _look_out(False)

    def hidden(self) -> list[Hidden]:
        """List the breaks and fallbacks of the code that ran. A new trace of a function speaks for itself."""
        return self._events(self._ran)

    def unseen(self) -> list[Hidden]:
        """List the breaks and fallbacks of code that may have run while another profiler was in the way."""
        return self._events(self._suspects) if self.is_incomplete else []

    def _events(self, keys: Iterable[int]) -> list[Hidden]:
        found: list[Hidden] = []
        for key in keys:
            code, source, events = self._suspects[key]
            if not (code is source and id(source) in self._retraced):
                found += events
        return list(dict.fromkeys(found))

    def _needs_profile(self) -> bool:
        return bool(self._suspects) or (bool(self._cached) and not self.has_run_warm_code)


_open: OpenBlocks[CachedCalls] = OpenBlocks()


@unseen_by_dynamo
def _profile(frame: FrameType, event: str, _: object) -> None:
    if event == "call":
        for cached_calls in _open:
            if id(frame.f_code) in cached_calls._cached:
                cached_calls.has_run_compiled_code = cached_calls.has_run_warm_code = True
            if id(frame.f_code) in cached_calls._suspects:
                cached_calls._ran[id(frame.f_code)] = None


def _look_out(is_wanted: bool) -> None:
    watching = [cached_calls for cached_calls in _open if cached_calls._needs_profile()] if is_wanted else []
    if sys.getprofile() in (None, _profile):
        sys.setprofile(_profile if watching else None)
    else:
        for cached_calls in watching:
            cached_calls.is_incomplete = True
            cached_calls.has_run_compiled_code |= bool(cached_calls._cached)  # a compiled function is being called


def _on_call(original: Any, callback: Any) -> Any:
    if callback is not None:  # which is how compiling is disabled for a function
        why_off = why_compiling_is_off()
        if _UNDER_A_MODE.works and _is_under_a_mode()():
            why_off = "Dynamo compiles nothing under a torch dispatch mode"
        for cached_calls in _open:
            cached_calls.calls += why_off is None
            cached_calls.why_off = why_off or cached_calls.why_off
    return original(callback)


def _on_handover(original: Any, callback: Any) -> Any:
    _look_out(callback is not None)
    return original(callback)


def _on_compile(original: Any, code: CodeType, *args: Any, **kwargs: Any) -> Any:
    for cached_calls in _open:
        cached_calls._retraced.add(id(code))
    _look_out(False)  # it would slow the compiler down several times
    try:
        result = original(code, *args, **kwargs)
        for cached_calls in _open:
            cached_calls.has_run_compiled_code |= getattr(result, "guarded_code", None) is not None
        return result
    finally:
        _look_out(True)


def _on_disabled(original: Any, *args: Any, **kwargs: Any) -> Any:
    for cached_calls in _open:
        cached_calls.why_off = cached_calls.why_off or "torch.compile was given disable=True"
    return original(*args, **kwargs)


_COUNTING = Feature(
    "A counting assertion cannot work",
    [
        f"{_FRAMES}._stance",
        "torch._dynamo.config.recompile_limit",
        "torch._dynamo.convert_frame.input_codes.seen",
        "torch._dynamo.utils.get_compilation_metrics",
        "torch._C._dynamo.eval_frame._debug_get_cache_entry_list",
    ],
    {
        f"{_FRAMES}._callback_from_stance": passing_through(_on_call),
        f"{_FRAMES}._maybe_set_eval_frame": passing_through(_on_handover),
        f"{_FRAMES}._NullDecorator.__call__": passing_through(_on_disabled),
        "torch._dynamo.convert_frame._compile": passing_through(_on_compile),
    },
)


def _patches() -> list[Patch]:
    return _COUNTING.patches


def has_warm_code() -> bool:
    return _COUNTING.works and any(entries for _, entries in cached_code())
