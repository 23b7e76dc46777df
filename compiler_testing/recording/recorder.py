"""``record_compiles()``, the one source of events behind every assertion."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from .._patching import RECORDINGS, Patch
from . import dynamo, lowering
from .block import RecordingBlock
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


def record_compiles() -> RecordingBlock:
    """Record what the compiler does during a block, on any thread, for a check that no assertion makes.

    The block gets a :class:`CompileRecord`. Recording changes neither the graphs nor the caching.

    >>> with record_compiles() as record:
    ...     result = torch.compile(lambda x: x * 2, backend="eager")(torch.ones(2))
    >>> len(record.graphs)
    1
    """
    return RecordingBlock("record_compiles", recording)
