"""What has become of each operator test, as plain data, and the table that a run ends with."""

from __future__ import annotations

import collections
import textwrap
from collections.abc import Iterable, Iterator
from typing import NamedTuple

STATUSES = PASSED, FELL_BACK, FAILED, KNOWN, SKIPPED = "passed", "fell back", "failed", "known", "skipped"

_WIDTH = 120


class OperatorResult(NamedTuple):
    cls: str
    operator: str
    dtype: str
    status: str
    #: The kinds of mismatch, for one that has failed.
    kinds: str = ""


def _names(results: list[OperatorResult], status: str) -> Iterator[str]:
    chosen = [result for result in results if result.status == status]
    for dtype, kinds in sorted({(result.dtype, result.kinds) for result in chosen}):
        names = sorted(result.operator for result in chosen if (result.dtype, result.kinds) == (dtype, kinds))
        title = f"{status} in {dtype}" + (f" ({kinds})" if kinds else "")
        yield from textwrap.wrap(f"{title}: {', '.join(names)}", _WIDTH, initial_indent="  ", subsequent_indent="    ")


def table(results: Iterable[OperatorResult]) -> Iterator[str]:
    """Yield the counts of each class by dtype, and the operators that need work. A test's last result counts."""
    by_class: dict[str, list[OperatorResult]] = {}
    for result in {result[:3]: result for result in results}.values():
        by_class.setdefault(result.cls, []).append(result)
    for cls, own in sorted(by_class.items()):
        counts = collections.Counter((result.dtype, result.status) for result in own)
        yield f"Operators of {cls}:"
        yield " " * 12 + "".join(f"{status:>11}" for status in STATUSES)
        for dtype in sorted({result.dtype for result in own}):
            yield f"  {dtype:<10}" + "".join(f"{counts[dtype, status]:>11}" for status in STATUSES)
        for status in (FAILED, KNOWN, FELL_BACK):
            yield from _names(own, status)
