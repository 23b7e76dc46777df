"""``record_compiles()``, the one source of events behind every assertion."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from .._patching import RECORDINGS, Patch
from . import dynamo, lowering
from .block import Block
from .cached import Sightings
from .events import CompileRecord
from .sink import Sink


class _Recording:
    def __init__(self, sightings: Sightings | None) -> None:
        self.record, self._sightings = CompileRecord(), sightings

    def __repr__(self) -> str:
        return "record_compiles()"

    def open(self) -> None:
        RECORDINGS.enter(self, _patches)
        if self._sightings:
            self._sightings.open()

    def close(self) -> None:
        if self._sightings:
            self._sightings.close()
        RECORDINGS.leave(self)


def _patches() -> list[Patch]:
    sink = Sink(RECORDINGS)
    return [*dynamo.observe(sink), *lowering.observe(sink)]


@contextlib.contextmanager
def recording(sightings: Sightings | None = None) -> Iterator[CompileRecord]:
    """``sightings`` is filled in too, which costs each compiled call some microseconds."""
    opened = _Recording(sightings)
    try:
        opened.open()
        yield opened.record
    finally:
        opened.close()


def record_compiles() -> Block:
    """Record the compiles, recompiles, graph breaks, fallbacks and graphs of a block, on any thread."""
    return Block("record_compiles", recording)
