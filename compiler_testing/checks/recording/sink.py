"""Handing each event to the recordings that are open."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from ..._base.patching import RECORDINGS
from .events import Compile, CompileRecord, GraphBreak, Recompile

_muted_threads: list[int] = []


def records() -> list[CompileRecord]:
    """List the records that this thread's events go to."""
    if threading.get_ident() in _muted_threads:
        return []
    return [recording.record for recording in RECORDINGS]


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Record nothing on this thread, for compiles that are none of the user's doing."""
    _muted_threads.append(threading.get_ident())
    try:
        yield
    finally:
        _muted_threads.remove(threading.get_ident())


def emit(field: str, event: Any) -> None:
    """Add an event to one of the lists of each record."""
    for record in records():
        getattr(record, field).append(event)


def emit_compile(event: Compile, again: Recompile | None = None, witnesses: Sequence[Any] = ()) -> None:
    """Add a compile. The recordings among ``witnesses`` saw the code compiled before, and get ``again`` instead."""
    for record in records():
        seen = again if again and any(witness.record is record for witness in witnesses) else event
        record.compiles.append(seen)
        if isinstance(seen, Recompile):
            record.recompiles.append(seen)


def emit_graph_break(place: Hashable, event: GraphBreak) -> None:
    """Add a graph break to the records that do not have one at that place yet."""
    for record in records():
        if place not in record._break_places:
            record._break_places.add(place)
            record.graph_breaks.append(event)
