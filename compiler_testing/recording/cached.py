"""What Dynamo's events cannot show: calls with compiling off, and the breaks and fallbacks of earlier compiles.

Dynamo says nothing when it runs cached code, or skips code that it gave up on. If there is such code with
something to hide, a profile function looks out for it, only while Dynamo is in charge of the thread.
"""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from .._compat import exists, is_library_file, load_dynamo, observing, resolve, unseen_by_dynamo
from .._patching import OpenBlocks, Patch
from ..state.probes.caches import CLEARED_METRICS
from .events import Fallback, GraphBreak
from .messages import LIMIT, LIMIT_FIX, explain

_FRAMES = "torch._dynamo.eval_frame"
_UNDER_A_MODE = "torch.utils._python_dispatch.is_in_any_mode_without_ignore_compile_internals"
_STANCES_THAT_NEVER_COMPILE = ("force_eager", "eager_on_recompile")

Hidden = GraphBreak | Fallback


def why_compiling_is_off() -> str | None:
    dynamo = load_dynamo()
    if dynamo.eval_frame._stance.stance in _STANCES_THAT_NEVER_COMPILE:
        return f"the stance is {dynamo.eval_frame._stance.stance!r}"
    if dynamo.config.disable:
        return "torch._dynamo.config.disable or $TORCH_COMPILE_DISABLE is set"
    return "$TORCHDYNAMO_DISABLE is set" if os.environ.get("TORCHDYNAMO_DISABLE") == "1" else None


def _place(code: CodeType) -> tuple[str, str, int]:
    return code.co_name, code.co_filename, code.co_firstlineno


class _History:
    """What torch's metrics, which hold only the latest compiles, still tell of each."""

    def __init__(self) -> None:
        current = list(load_dynamo().utils.get_compilation_metrics())
        self.latest: dict[Any, Any] = {}
        for metric in [*CLEARED_METRICS, *current]:
            place = metric.co_name, metric.co_filename, metric.co_firstlineno
            self.latest[place] = self.latest[place, str(metric.compile_id)] = metric
        # A compile that the limit refused has no name, and its number is not to be trusted for long.
        self.failures = {str(metric.compile_id).partition("/")[0]: metric.fail_reason or "" for metric in current}

    def breaks(self, code: CodeType, entry: Any) -> list[Hidden]:
        metric = self.latest.get((_place(code), str(entry.compile_id)))
        messages = [text for text in getattr(metric, "restart_reasons", None) or () if "Explanation:" in text]
        names = [*entry.code.co_names, *(getattr(constant, "co_name", "") for constant in entry.code.co_consts)]
        if not messages and any(name.startswith(("__resume_at", "torch_dynamo_resume_in")) for name in names):
            # A branch is the one break that needs no second trace.
            messages = ["Data-dependent branching" if metric else "its reason is no longer known"]
        return [GraphBreak(*_place(code), *explain(message)) for message in messages]

    def why_skipped(self, code: CodeType) -> list[Hidden]:
        message = getattr(self.latest.get(_place(code)), "fail_reason", None)
        if not message:
            return []
        reason, is_break = explain(message), "Explanation:" in message
        return [Fallback(*_place(code), *reason), *([GraphBreak(*_place(code), *reason)] if is_break else [])]

    def has_hit_limit(self, entries: list[Any]) -> bool:
        numbers = [str(entry.compile_id).partition("/")[0] for entry in entries if entry.compile_id]
        return any(LIMIT.search(self.failures.get(number, "")) for number in numbers)


def _cached_code() -> Iterator[tuple[CodeType, list[Any]]]:
    for reference in load_dynamo().convert_frame.input_codes.seen:
        if (code := reference()) is not None:
            yield code, resolve("torch._C._dynamo.eval_frame._debug_get_cache_entry_list")(code)


def _suspects() -> Iterator[tuple[CodeType, CodeType, list[Hidden]]]:
    """Code that may run, the code that it was made from, and what it would hide."""
    history, config = _History(), load_dynamo().config
    for code, entries in _cached_code():
        limit: list[Hidden] = [Fallback(*_place(code), "hit the recompile limit before the block", LIMIT_FIX, True)]
        has_hit_limit = history.has_hit_limit(entries)
        for entry in entries:
            if getattr(entry, "code", None) is not None:
                yield entry.code, code, history.breaks(code, entry) + (limit if has_hit_limit else [])
        if has_hit_limit or len(entries) >= config.recompile_limit:
            yield code, code, limit
        elif entries or not is_library_file(code.co_filename):
            yield code, code, history.why_skipped(code)


@dataclasses.dataclass(eq=False)
class Sightings:
    """What was seen of compiled functions between ``open`` and ``close``."""

    #: Calls that Dynamo was free to compile, and why it was not for the others.
    calls: int = 0
    why_off: str | None = None
    had_cached_code: bool = False
    #: Whether another profiler was in the way.
    is_incomplete: bool = False
    _suspects: dict[int, tuple[CodeType, CodeType, list[Hidden]]] = dataclasses.field(default_factory=dict)
    _ran: dict[int, None] = dataclasses.field(default_factory=dict)
    _retraced: set[int] = dataclasses.field(default_factory=set)

    def open(self) -> None:
        self.why_off = why_compiling_is_off()
        self.had_cached_code = any(entries for _, entries in _cached_code())
        self._suspects = {id(suspect[0]): suspect for suspect in _suspects() if suspect[2]}
        _open.enter(self, _patches)

    def close(self) -> None:
        _open.leave(self)
        if not _open:
            _look_out(False)

    def hidden(self) -> list[Hidden]:
        """The breaks and fallbacks of the code that ran. A new trace of a function speaks for itself."""
        ran = [self._suspects[key] for key in self._ran]
        found = [events for code, source, events in ran if not (code is source and id(source) in self._retraced)]
        return list(dict.fromkeys(event for events in found for event in events))


_open: OpenBlocks[Sightings] = OpenBlocks()


@unseen_by_dynamo
def _profile(frame: FrameType, event: str, _: object) -> None:
    if event == "call":
        for sightings in _open:
            if id(frame.f_code) in sightings._suspects:
                sightings._ran[id(frame.f_code)] = None


def _look_out(is_wanted: bool) -> None:
    watching = [sightings for sightings in _open if sightings._suspects] if is_wanted else []
    if sys.getprofile() in (None, _profile):
        sys.setprofile(_profile if watching else None)
    else:
        for sightings in watching:
            sightings.is_incomplete = True


def _on_call(original: Any, callback: Any) -> Any:
    if callback is not None:  # which is how compiling is disabled for a function
        why_off = why_compiling_is_off()
        if exists(_UNDER_A_MODE) and resolve(_UNDER_A_MODE)():
            why_off = "Dynamo compiles nothing under a torch dispatch mode"
        for sightings in _open:
            sightings.calls += why_off is None
            sightings.why_off = why_off or sightings.why_off
    return original(callback)


def _on_handover(original: Any, callback: Any) -> Any:
    _look_out(callback is not None)
    return original(callback)


def _on_compile(original: Any, code: CodeType, *args: Any, **kwargs: Any) -> Any:
    for sightings in _open:
        sightings._retraced.add(id(code))
    _look_out(False)  # it would slow the compiler down several times
    try:
        return original(code, *args, **kwargs)
    finally:
        _look_out(True)


def _on_disabled(original: Any, *args: Any, **kwargs: Any) -> Any:
    for sightings in _open:
        sightings.why_off = sightings.why_off or "torch.compile was given disable=True"
    return original(*args, **kwargs)


def _patches() -> Iterator[Patch]:
    methods: dict[str, Any] = {
        f"{_FRAMES}._callback_from_stance": _on_call,
        f"{_FRAMES}._maybe_set_eval_frame": _on_handover,
        f"{_FRAMES}._NullDecorator.__call__": _on_disabled,
        "torch._dynamo.convert_frame._compile": _on_compile,
    }
    return observing("A counting assertion", methods)
