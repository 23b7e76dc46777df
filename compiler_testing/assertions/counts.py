"""Assertions on the compiles, graph breaks and fallbacks of a block."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence

from ..recording.events import CompileRecord, Fallback, GraphBreak, Recompile
from ..recording.recorder import record_compiles

__unittest = True  # keeps these frames out of unittest's tracebacks

Assertion = contextlib.AbstractContextManager[CompileRecord]

NOTHING_COMPILED = (
    "Nothing was compiled: Dynamo captured no graph. Check that a compiled function with tensor "
    "operations is called, that compiling is not disabled, and that the call is not served from the cache."
)


def listing(headline: str, offenders: Sequence[Recompile | GraphBreak | Fallback]) -> str:
    lines = [headline]
    for number, offender in enumerate(offenders, start=1):
        lines.append(f"{number}. {offender}")
        if offender.fix:
            lines.append(f"   Likely fix: {offender.fix}")
    return "\n".join(lines)


@contextlib.contextmanager
def _checking(complaint: Callable[[CompileRecord], str | None]) -> Iterator[CompileRecord]:
    with record_compiles() as record:
        yield record
    if message := complaint(record):
        raise AssertionError(message)


def _check_count(n: int) -> None:
    if isinstance(n, bool) or not isinstance(n, int):
        raise TypeError(f"The expected count must be an int, got {n!r}.")
    if n < 0:
        raise ValueError(f"The expected count cannot be negative, got {n}. Pass 0 to expect none.")


def _limit_hits(record: CompileRecord) -> list[Fallback]:
    return [fallback for fallback in record.fallbacks if fallback.hit_recompile_limit]


def assert_no_recompile() -> Assertion:
    """The block recompiles nothing, and no frame hits the recompile limit. First compiles are fine."""

    def complaint(record: CompileRecord) -> str | None:
        offenders: list[Recompile | Fallback] = [*record.recompiles, *_limit_hits(record)]
        return listing(f"Expected no recompile, got {len(offenders)}:", offenders) if offenders else None

    return _checking(complaint)


def assert_recompile_count(n: int) -> Assertion:
    """The block recompiles exactly ``n`` times."""
    _check_count(n)

    def complaint(record: CompileRecord) -> str | None:
        if len(record.recompiles) == n:
            return None
        headline = f"Expected {n} recompile(s), got {len(record.recompiles)} in {len(record.compiles)} compile(s)"
        return listing(headline, [*record.recompiles, *_limit_hits(record)])

    return _checking(complaint)


def assert_graph_break_count(n: int, ignore: str | re.Pattern[str] | None = None) -> Assertion:
    """The block has graph breaks at ``n`` places, not counting those whose reason matches ``ignore``."""
    _check_count(n)
    if not isinstance(ignore, str | re.Pattern | None):
        raise TypeError(f"ignore must be one regular expression, got {ignore!r}. Join several with '|'.")
    try:
        pattern = None if ignore is None else re.compile(ignore)
    except re.error as error:
        raise ValueError(
            f"ignore={ignore!r} is not a valid regex: {error}. To match it literally, pass it through re.escape()."
        ) from None

    def complaint(record: CompileRecord) -> str | None:
        breaks = [found for found in record.graph_breaks if not (pattern and pattern.search(found.reason))]
        if len(breaks) == n:
            return None
        note = "" if record._attempts else f"\n{NOTHING_COMPILED}"
        return listing(f"Expected {n} graph break(s), got {len(breaks)}{note}", breaks)

    return _checking(complaint)


def assert_compiles() -> Assertion:
    """The block captures at least one graph, and no frame falls back to eager."""

    def complaint(record: CompileRecord) -> str | None:
        if record.fallbacks:
            return listing(f"{len(record.fallbacks)} frame(s) fell back to eager:", record.fallbacks)
        return None if record.graphs else listing(NOTHING_COMPILED, record.graph_breaks)

    return _checking(complaint)
