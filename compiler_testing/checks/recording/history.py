"""The graph breaks and fallbacks in code that Dynamo has cached, or has given up on."""

from __future__ import annotations

from collections.abc import Iterator
from types import CodeType
from typing import Any

from ..._base.gate import CLEARED_METRICS, LIMIT_REACHED, load_dynamo, resolve
from ..._base.origin import is_library_file
from .events import Fallback, GraphBreak
from .messages import LIMIT_FIX, explain

Hidden = GraphBreak | Fallback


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
        return any(LIMIT_REACHED.search(self.failures.get(number, "")) for number in numbers)


def cached_code() -> Iterator[tuple[CodeType, list[Any]]]:
    for reference in load_dynamo().convert_frame.input_codes.seen:
        if (code := reference()) is not None:
            yield code, resolve("torch._C._dynamo.eval_frame._debug_get_cache_entry_list")(code)


def suspects() -> Iterator[tuple[CodeType, CodeType, list[Hidden]]]:
    """Yield code that may run, the code that it was made from, and what it would hide."""
    history, config = _History(), load_dynamo().config
    for code, entries in cached_code():
        limit: list[Hidden] = [Fallback(*_place(code), "hit the recompile limit before the block", LIMIT_FIX, True)]
        has_hit_limit = history.has_hit_limit(entries)
        for entry in entries:
            if getattr(entry, "code", None) is not None:
                yield entry.code, code, history.breaks(code, entry) + (limit if has_hit_limit else [])
        if has_hit_limit or len(entries) >= config.recompile_limit:
            yield code, code, limit
        elif entries or not is_library_file(code.co_filename):
            yield code, code, history.why_skipped(code)
