"""The survey for people: a summary that fits a screen, and a support table in Markdown."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

from . import markdown
from .summary import counted
from .survey import NOT_CALLED, SIDES, VERDICTS, WRONG, Break, Row, SurveyScope

_MAX_WRONG, _MAX_BREAKS, _WIDTH = 5, 6, 160


def _title(scopes: Sequence[SurveyScope]) -> str:
    packages = ", ".join(sorted({package for scope in scopes for package in scope.packages}))
    return f"Survey of {packages}, compiled with {' and '.join(sorted({scope.backend for scope in scopes}))}"


def _counts(rows: Sequence[Row]) -> list[list[object]]:
    return [[side, *(sum(row[side] == verdict for row in rows) for verdict in VERDICTS)] for side in SIDES]


def _wrong_results(rows: Sequence[Row]) -> Iterator[str]:
    wrong = [(row, side) for row in rows for side in SIDES if row[side] == WRONG]
    for row, side in wrong[:_MAX_WRONG]:
        yield f"{side} is wrong: {row['name']}"
        yield from (f"    {text}" for text in (row[f"{side}_reason"], row["site"], f"Rerun {row['test']}") if text)
    if more := wrong[_MAX_WRONG:]:
        names = dict.fromkeys(row["name"] for row, _ in more)
        yield f"and {counted(len(more), 'more wrong result')}: {', '.join(names)}"


def _graph_breaks(rows: Sequence[Row]) -> Iterator[str]:
    """List the lines that break the graphs of the most callables."""
    breaks = [Break(**found) for row in rows for found in row["graph_breaks"]]
    costs = collections.Counter(found[:2] for found in breaks)
    by_place = {found[:2]: found for found in breaks}
    if costs:
        yield f"Graph breaks at {counted(len(costs), 'line')}, by the callables that each affects:"
    for place, count in costs.most_common(_MAX_BREAKS):
        found = by_place[place]
        yield f"{count:>5}  {found.file}:{found.line} in {found.function}: {found.headline}"
        yield from [f"         Fix: {found.fix}"] if found.fix else []


def summary(rows: Sequence[Row], scopes: Sequence[SurveyScope]) -> list[str]:
    lines = [f"{_title(scopes)}:"]
    headings: list[object] = ["", *VERDICTS]
    for cells in [headings, *_counts(rows)]:
        lines.append("".join(f"{cell:>13}" for cell in cells))
    lines += [*_wrong_results(rows), *_graph_breaks(rows)]
    return [line if "Rerun " in line or len(line) <= _WIDTH else f"{line[: _WIDTH - 3]}..." for line in lines]


def _notes(row: Row) -> str:
    notes = [f"checked as a part of {row['part_of']}"] if row["part_of"] else []
    reasons = {row[f"{side}_reason"]: None for side in SIDES if row[f"{side}_reason"]}
    return "; ".join([*notes, *reasons])


def support_table(rows: Sequence[Row], scopes: Sequence[SurveyScope]) -> str:
    """Return a page for a library's own docs."""
    cells = []
    for row in rows:
        breaks = None if row["compile"] == NOT_CALLED or row["part_of"] else len(row["graph_breaks"])
        serves = {True: "yes", False: "no", None: None}[row["serves_other_batch_sizes"]]
        cells.append([row["name"], row["compile"], breaks, row["export"], serves, _notes(row)])
    headings = ["Name", "Compile", "Graph breaks", "Export", "Other batch sizes", "Notes"]
    return markdown.page(_title(scopes), [(["", *VERDICTS], _counts(rows)), (headings, cells)])
