"""The survey's results as plain data: an event for each call that was checked, and the row that those add up to."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from .._base.secrets import shown_id
from .baseline import Observation

#: In a row, the first of these that any of its calls has got stands for all.
VERDICTS = WRONG, UNSUPPORTED, PASSED, UNCHECKED, NOT_CALLED = (
    *("wrong", "unsupported", "passed", "unchecked", "not called"),
)
SIDES = "compile", "export"
#: So many calls of one callable are checked.
MAX_CHECKED = 3

Row = dict[str, Any]

_PIN = re.compile(r"checked with (.*) \(variant (\w+)\)", re.DOTALL)


class Break(NamedTuple):
    file: str
    line: int
    function: str
    reason: str
    fix: str | None

    @property
    def headline(self) -> str:
        """The part of the reason that is the same each time."""
        return self.reason.partition(": ")[0].partition(" [")[0]


class Judgement(NamedTuple):
    """What one comparison has shown of one call."""

    verdict: str = UNCHECKED
    reason: str | None = None
    site: str | None = None
    graph_breaks: tuple[Break, ...] = ()
    serves_other_batches: bool | None = None


class Surveyed(NamedTuple):
    """One call of a module, a function or a method."""

    name: str
    test: str
    #: A code for its dtypes, training mode and options.
    variant: str
    baseline: str | None
    compile: Judgement = Judgement()
    export: Judgement = Judgement()
    #: The other module classes of the package that it has run.
    inner: tuple[str, ...] = ()

    @property
    def is_conclusive(self) -> bool:
        return self.compile.verdict != UNCHECKED or self.export.verdict not in (UNCHECKED, UNSUPPORTED)

    @property
    def pin(self) -> str:
        """The entry by which a baseline has later runs check this very call."""
        return f"checked with {shown_id(self.test)} (variant {self.variant})"

    def entries(self) -> Iterator[str]:
        """Yield what a baseline has to list for the call. None has a line's number."""
        for side, found in zip(SIDES, (self.compile, self.export), strict=True):
            if found.verdict != PASSED:
                yield f"{side}: {found.verdict}"
        counts = collections.Counter[str]()
        for place in self.compile.graph_breaks:
            entry = f"graph break in {place.function} of {place.file}: {place.headline}"
            counts[entry] += 1
            yield entry if counts[entry] == 1 else f"{entry} #{counts[entry]}"


class SurveyScope(NamedTuple):
    """What a process has surveyed, and with which backend."""

    packages: tuple[str, ...]
    backend: str
    module_classes: tuple[str, ...]


def pins_among(entries: Iterable[str]) -> dict[str, str]:
    """Return the tests that a callable's entries name, by variant."""
    return {pin[2]: pin[1] for pin in map(_PIN.fullmatch, sorted(entries)) if pin}


def _row(name: str, verdict: str = NOT_CALLED, **more: Any) -> Row:
    empty = dict.fromkeys(["compile_reason", "export_reason", "site", "serves_other_batch_sizes", "part_of"])
    return {"name": name, "test": None, "compile": verdict, "export": verdict, "graph_breaks": [], **empty, **more}


def _rows_of(call: Surveyed) -> Iterator[Row]:
    yield _row(
        call.name,
        test=call.test,
        compile=call.compile.verdict,
        export=call.export.verdict if call.is_conclusive else UNCHECKED,
        graph_breaks=[found._asdict() for found in call.compile.graph_breaks],
        compile_reason=call.compile.reason,
        export_reason=call.export.reason,
        site=next((found.site for found in (call.compile, call.export) if found.verdict == WRONG), None),
        serves_other_batch_sizes=call.export.serves_other_batches,
    )
    for name in call.inner if call.is_conclusive else ():
        # What goes wrong in the whole need not be this part's fault.
        verdicts = {side: PASSED if getattr(call, side).verdict == PASSED else UNCHECKED for side in SIDES}
        yield _row(name, test=call.test, part_of=call.name, **verdicts)


def _rank(row: Row, side: str) -> int:
    return VERDICTS.index(row[side])


def joined(rows: Iterable[Row]) -> list[Row]:
    """Make one row of all those that have the same name, whichever process or shard they come from."""
    by_name: dict[str, list[Row]] = collections.defaultdict(list)
    for row in rows:
        by_name[row["name"]].append(row)
    result = []
    for _, own in sorted(by_name.items()):
        by_itself = [row for row in own if not row["part_of"]]
        if any(row[side] in (WRONG, UNSUPPORTED, PASSED) for row in by_itself for side in SIDES):
            own = by_itself
        worst = {side: min(own, key=lambda row, side=side: _rank(row, side)) for side in SIDES}  # type: ignore[misc]
        row = dict(min(worst.values(), key=lambda row: min(_rank(row, side) for side in SIDES)))
        for side in SIDES:
            row |= {key: worst[side][key] for key in (side, f"{side}_reason")}
        breaks = {(found["file"], found["line"]): found for row in own for found in row["graph_breaks"]}
        serves = [row["serves_other_batch_sizes"] for row in own if row["serves_other_batch_sizes"] is not None]
        row |= {"graph_breaks": [breaks[place] for place in sorted(breaks)]}
        result.append(row | {"serves_other_batch_sizes": all(serves) if serves else None})
    return result


def rows_of(calls: Iterable[Surveyed], scopes: Iterable[SurveyScope]) -> list[Row]:
    classes = [_row(name) for scope in scopes for name in scope.module_classes]
    return joined([*(row for call in calls for row in _rows_of(call)), *classes])


def observations(calls: list[Surveyed], listed: set[str]) -> Iterator[Observation]:
    """Turn the calls of one callable into evidence for its baseline, which has ``listed`` for it.

    The baseline pins the calls that were checked. An entry is fixed once all of those have been checked again. Another
    call stands in for one that is in another shard, and then only a wrong result counts.
    """
    pins = set(filter(is_pin, listed))
    has_a_verdict = bool(pins) or any(call.is_conclusive for call in calls)
    for call in calls:
        assert call.baseline is not None
        entries = list(call.entries())
        is_new = call.is_conclusive and call.variant not in pins_among(pins) and len(pins) < MAX_CHECKED
        if call.pin in pins or is_new:
            run = call.pin if call.pin in pins or not pins else None
            yield Observation(call.baseline, call.name, [*entries, call.pin], run, max(len(pins), 1))
        elif not has_a_verdict:
            yield Observation(call.baseline, call.name, [f"{side}: {UNCHECKED}" for side in SIDES], None)
        else:
            yield Observation(call.baseline, call.name, [entry for entry in entries if entry.endswith(WRONG)], None)


def is_pin(entry: str) -> bool:
    return bool(_PIN.fullmatch(entry))
