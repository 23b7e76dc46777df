"""Assertions on the compiles, graph breaks and fallbacks of a block."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence

from ..recording.cached import CachedCalls
from ..recording.events import Compile, CompileRecord, Fallback, GraphBreak, Recompile
from ..recording.history import Hidden
from ..recording.messages import headline
from ..recording.recorder import RecordingBlock, recording

__unittest = True  # keeps these frames out of unittest's tracebacks

Complaint = Callable[[CompileRecord, list[Hidden]], str | None]

NOTHING_COMPILED = (
    "Nothing was compiled: Dynamo captured no graph. Check that a compiled function with tensor "
    "operations is called, that compiling is not disabled, and that the call is not served from the cache."
)
_FROM_THE_CACHE = "Move the first call into the block, or call torch.compiler.reset() before it."


def listing(title: str, offenders: Sequence[Compile]) -> str:
    lines = [title]
    for number, offender in enumerate(offenders, start=1):
        lines.append(f"{number}. {offender}")
        if fix := getattr(offender, "fix", None):
            lines.append(f"   Likely fix: {fix}")
    return "\n".join(lines)


def _limit_hits(events: Sequence[Compile]) -> list[Fallback]:
    return [event for event in events if isinstance(event, Fallback) and event.hit_recompile_limit]


def _why_no_count_holds(record: CompileRecord, cached_calls: CachedCalls, hidden: list[Hidden]) -> str | None:
    if cached_calls.why_off and not (cached_calls.calls or record._attempts):
        return f"Compiling is off, so there is nothing to count: {cached_calls.why_off}. Turn it on, or skip the test."
    if hits := _limit_hits([*record.fallbacks, *hidden]):
        return listing("The count is not to be trusted, as a function is no longer compiled for new inputs:", hits)
    return None


def _why_nothing_compiled_ran(name: str, record: CompileRecord, cached_calls: CachedCalls) -> str:
    title = f"{name}() saw no compiled code run in its block, so it checked nothing."
    if skipped := record.fallbacks + cached_calls.hidden():
        return listing(f"{title} Dynamo gave up on these:", skipped)
    if cached_calls.calls:
        return f"{title} The function that it calls has no tensor operation for Dynamo to compile."
    return (
        f"{title} Call what torch.compile returned, and not the original. "
        "To check that some code is not compiled at all, use record_compiles()."
    )


@contextlib.contextmanager
def _checking(name: str, complaint: Complaint, needs_compiled_code: bool) -> Iterator[CompileRecord]:
    cached_calls = CachedCalls()
    with recording(cached_calls) as record:
        yield record

    def complaints(hidden: list[Hidden]) -> str:
        return "\n".join(filter(None, [complaint(record, hidden), _why_no_count_holds(record, cached_calls, hidden)]))

    if found := complaints(cached_calls.hidden()):
        raise AssertionError(found)
    if complaints(cached_calls.unseen()):
        raise AssertionError(
            f"{name}() cannot see which cached code runs while a profiler is on, and some of it would fail the check. "
            f"Turn the profiler off. Or: {_FROM_THE_CACHE}"
        )
    if needs_compiled_code and not (record.compiles or cached_calls.has_run_compiled_code):
        raise AssertionError(_why_nothing_compiled_ran(name, record, cached_calls))


def _assertion(name: str, complaint: Complaint, needs_compiled_code: bool = True) -> RecordingBlock:
    return RecordingBlock(name, functools.partial(_checking, name, complaint, needs_compiled_code))


def _check_count(n: int) -> None:
    if isinstance(n, bool) or not isinstance(n, int):
        raise TypeError(f"The expected count must be an int, got {n!r}.")
    if n < 0:
        raise ValueError(f"The expected count cannot be negative, got {n}. Pass 0 to expect none.")


def assert_no_recompile() -> RecordingBlock:
    """Assert that the block recompiles nothing; first compiles are fine. A recompile is silent, and costs seconds.

    >>> double = torch.compile(lambda x: x * 2, backend="eager", dynamic=True)
    >>> with assert_no_recompile():
    ...     results = [double(torch.ones(size)) for size in (2, 3, 4)]
    """

    def complaint(record: CompileRecord, _: list[Hidden]) -> str | None:
        found: list[Recompile] = record.recompiles
        return listing(f"Expected no recompile, got {len(found)}:", found) if found else None

    return _assertion("assert_no_recompile", complaint)


def assert_recompile_count(n: int) -> RecordingBlock:
    """Assert that the block recompiles exactly ``n`` times, where some are expected and one more is a regression.

    >>> double = torch.compile(lambda x: x * 2, backend="eager")
    >>> with assert_recompile_count(1):  # the second size makes the code dynamic
    ...     results = [double(torch.ones(size)) for size in (2, 3, 4)]
    """
    _check_count(n)

    def complaint(record: CompileRecord, _: list[Hidden]) -> str | None:
        title = f"Expected {n} recompile(s), got {len(record.recompiles)} in {len(record.compiles)} compile(s)"
        return None if len(record.recompiles) == n else listing(title, record.recompiles)

    return _assertion("assert_recompile_count", complaint)


def assert_max_compiles(n: int) -> RecordingBlock:
    """Assert that the block compiles at most ``n`` frames, first compiles included. Use it to hold a warm-up's cost.

    >>> double = torch.compile(lambda x: x * 2, backend="eager")
    >>> with assert_max_compiles(2):
    ...     results = [double(torch.ones(size)) for size in range(2, 20)]
    """
    _check_count(n)

    def complaint(record: CompileRecord, _: list[Hidden]) -> str | None:
        title = f"Expected at most {n} compile(s), got {len(record.compiles)}:"
        return listing(title, record.compiles) if len(record.compiles) > n else None

    return _assertion("assert_max_compiles", complaint)


def _pattern(ignore: str | re.Pattern[str] | None) -> re.Pattern[str] | None:
    if not isinstance(ignore, str | re.Pattern | None):
        raise TypeError(f"ignore must be one regular expression, got {ignore!r}. Join several with '|'.")
    try:
        return None if ignore is None else re.compile(ignore)
    except re.error as error:
        raise ValueError(
            f"ignore={ignore!r} is not a valid regex: {error}. To match it literally, pass it through re.escape()."
        ) from None


def _was_traced_again(found: GraphBreak, record: CompileRecord) -> bool:
    """Whether the block met a cached break once more, and so has counted it."""
    same_function = any(attempt.function == found.function for attempt in record._attempts)
    return same_function and headline(found.reason) in [headline(other.reason) for other in record.graph_breaks]


def assert_graph_break_count(n: int, ignore: str | re.Pattern[str] | None = None) -> RecordingBlock:
    """Assert that the block has graph breaks at ``n`` places, less those whose reason matches the regex ``ignore``.

    ``fullgraph=True`` allows none. This lets known ones stay, and keeps new ones out.

    >>> @torch.compile(backend="eager")
    ... def fold(x):
    ...     return x + 1 if x.sum() > 0 else x - 1
    >>> with assert_graph_break_count(1):
    ...     result = fold(torch.ones(2))
    """
    _check_count(n)
    pattern = _pattern(ignore)

    def counted(events: Sequence[Compile]) -> list[GraphBreak]:
        breaks = [event for event in events if isinstance(event, GraphBreak)]
        return [found for found in breaks if not (pattern and pattern.search(found.reason))]

    def complaint(record: CompileRecord, hidden: list[Hidden]) -> str | None:
        breaks = counted(record.graph_breaks)
        cached = [found for found in counted(hidden) if not _was_traced_again(found, record)]
        title = f"Expected {n} graph break(s), got {len(breaks)}"
        if cached:
            more = listing("It also ran cached code with breaks, which cannot be counted:", cached)
            return "\n".join([listing(title, breaks), more, _FROM_THE_CACHE])
        if len(breaks) == n:
            return None
        return listing(title if record._attempts else f"{title}\n{NOTHING_COMPILED}", breaks)

    # A break that was counted is evidence, even if it cost the whole frame.
    return _assertion("assert_graph_break_count", complaint, needs_compiled_code=n == 0)


def assert_compiles() -> RecordingBlock:
    """Assert that the block captures a graph, and that no frame falls back to eager, which no result would show.

    >>> with assert_compiles():
    ...     result = torch.compile(lambda x: x * 2, backend="eager")(torch.ones(2))
    """

    def complaint(record: CompileRecord, hidden: list[Hidden]) -> str | None:
        earlier = [event for event in hidden if isinstance(event, Fallback)]
        fallbacks = [event for event in record.fallbacks + earlier if not event.hit_recompile_limit]
        if fallbacks or record._rejections:
            fallbacks = fallbacks or record._rejections
            return listing(f"{len(fallbacks)} frame(s) fell back to eager:", fallbacks)
        return None if record.graphs else listing(NOTHING_COMPILED, record.graph_breaks)

    return _assertion("assert_compiles", complaint)
