"""``record_compiles()``, the one source of events behind every assertion."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from .._patching import RECORDINGS
from . import dynamo
from .events import Compile, CompileRecord, Fallback, GraphBreak, Recompile


class _Recording:
    def __init__(self) -> None:
        self.record = CompileRecord()
        self.break_locations: set[tuple[str, int]] = set()

    def __repr__(self) -> str:
        return "record_compiles()"

    def close(self) -> None:
        RECORDINGS.leave(self)


class _ToOpenRecordings:
    def attempt(self, event: Compile) -> None:
        for recording in RECORDINGS:
            recording.record._attempts.append(event)

    def compile(self, event: Compile) -> None:
        for recording in RECORDINGS:
            recording.record.compiles.append(event)
            if isinstance(event, Recompile):
                recording.record.recompiles.append(event)

    def graph_break(self, location: tuple[str, int], event: GraphBreak) -> None:
        for recording in RECORDINGS:
            if location not in recording.break_locations:
                recording.break_locations.add(location)
                recording.record.graph_breaks.append(event)

    def fallback(self, event: Fallback) -> None:
        for recording in RECORDINGS:
            recording.record.fallbacks.append(event)

    def graph(self, module: Any) -> None:
        for recording in RECORDINGS:
            recording.record.graphs.append(module)


@contextlib.contextmanager
def record_compiles() -> Iterator[CompileRecord]:
    """Record the compiles, recompiles, graph breaks, fallbacks and graphs of a block, on any thread."""
    recording = _Recording()
    try:
        RECORDINGS.enter(recording, lambda: dynamo.observe(_ToOpenRecordings()))
        yield recording.record
    finally:
        recording.close()
