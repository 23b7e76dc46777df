"""What has become of each operator test, as plain data, and the tables that are made of that."""

from __future__ import annotations

import collections
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from . import markdown

STATUSES = PASSED, FELL_BACK, FAILED, KNOWN, SKIPPED = "passed", "fell back", "failed", "known", "skipped"

_WIDTH = 120


class OperatorResult(NamedTuple):
    """One test. The defaults are those of a test that has not come to its samples."""

    test: str
    test_class: str
    operator: str
    dtype: str
    status: str = SKIPPED
    #: Each has a kind of mismatch, and then its sample if it has one.
    failures: tuple[str, ...] = ()
    #: How many have shown something.
    samples: int = 0
    worst_error: float | None = None
    #: torch's own kernels that have computed.
    fell_back: tuple[str, ...] = ()
    #: Why it was skipped.
    reason: str | None = None
    #: Whether it is as expected that the test has compared nothing.
    is_excused: bool = True

    @property
    def kinds(self) -> str:
        return ", ".join(sorted({failure.partition(": ")[0] for failure in self.failures}))

    def properties(self) -> list[tuple[str, str]]:
        """Return its JUnit properties."""
        values = {
            "status": self.status,
            "worst_error": self.worst_error,
            "fell_back": ", ".join(self.fell_back) or None,
        }
        return [(f"compiler_operator_{key}", str(value)) for key, value in values.items() if value is not None]


def _by_class(results: Iterable[OperatorResult]) -> list[tuple[str, list[OperatorResult]]]:
    by_class: dict[str, list[OperatorResult]] = collections.defaultdict(list)
    for result in results:
        by_class[result.test_class].append(result)
    return sorted(by_class.items())


def about_unchecked(results: Iterable[OperatorResult]) -> Iterator[str]:
    """Yield an error for each class whose tests have all been skipped, although the user has not asked for that."""
    for cls, own in _by_class(results):
        if all(result.status == SKIPPED for result in own) and not all(result.is_excused for result in own):
            reasons = collections.Counter(result.reason for result in own if not result.is_excused)
            yield (
                f"{cls} has compared nothing, as all its tests that ran were skipped: {reasons.most_common(1)[0][0]}. "
                "Run one sample's check by itself to see why, or choose other operators or dtypes."
            )


def _counts(results: Sequence[OperatorResult]) -> list[list[Any]]:
    counts = collections.Counter((result.dtype, result.status) for result in results)
    return [[dtype, *(counts[dtype, status] for status in STATUSES)] for dtype in sorted({key[0] for key in counts})]


def _names(results: list[OperatorResult], status: str) -> Iterator[str]:
    chosen = [result for result in results if result.status == status]
    for dtype, kinds in sorted({(result.dtype, result.kinds) for result in chosen}):
        names = sorted(result.operator for result in chosen if (result.dtype, result.kinds) == (dtype, kinds))
        title = f"{status} in {dtype}" + (f" ({kinds})" if kinds else "")
        yield from textwrap.wrap(f"{title}: {', '.join(names)}", _WIDTH, initial_indent="  ", subsequent_indent="    ")


def table(results: Iterable[OperatorResult]) -> Iterator[str]:
    """Yield the counts of each class by dtype, and the operators that need work."""
    for cls, own in _by_class(results):
        yield f"Operators of {cls}:"
        for dtype, *counts in [["", *STATUSES], *_counts(own)]:
            yield f"  {dtype:<10}" + "".join(f"{count:>11}" for count in counts)
        for status in (FAILED, KNOWN, FELL_BACK):
            yield from _names(own, status)


def support_tables(results: Iterable[OperatorResult]) -> Iterator[str]:
    """Yield a page for each class, for a backend's own docs."""
    headings = ["Operator", "Dtype", "Status", "Worst error", "Fell back to", "Notes"]
    for cls, own in _by_class(results):
        cells = []
        for result in sorted(own, key=lambda result: (result.operator, result.dtype)):
            error = None if result.worst_error is None else f"{result.worst_error:.2g}"
            notes = result.reason or result.kinds
            cells.append([result.operator, result.dtype, result.status, error, ", ".join(result.fell_back), notes])
        yield markdown.page(f"Operators of {cls}", [(["", *STATUSES], _counts(own)), (headings, cells)])
