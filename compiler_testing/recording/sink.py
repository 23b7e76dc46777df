"""Handing each event to the recordings that are open."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from .events import Compile, CompileRecord, Fallback, GraphBreak, Recompile


class Sink:
    """``recordings`` may change at any time. Each of them has a ``record``."""

    def __init__(self, recordings: Sequence[Any]) -> None:
        self._recordings = recordings
        self._muted_threads: list[int] = []

    def _records(self) -> list[CompileRecord]:
        if threading.get_ident() in self._muted_threads:
            return []
        return [recording.record for recording in self._recordings]

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """How an export uses Dynamo inside differs between releases, and is none of the user's doing."""
        self._muted_threads.append(threading.get_ident())
        try:
            yield
        finally:
            self._muted_threads.remove(threading.get_ident())

    def attempt(self, event: Compile) -> None:
        for record in self._records():
            record._attempts.append(event)

    def compile(self, event: Compile, again: Recompile | None = None, witnesses: Sequence[Any] = ()) -> None:
        """The recordings among ``witnesses`` saw the code compiled before, and get ``again`` instead."""
        for record in self._records():
            seen = again if again and any(witness.record is record for witness in witnesses) else event
            record.compiles.append(seen)
            if isinstance(seen, Recompile):
                record.recompiles.append(seen)

    def graph_break(self, place: Hashable, event: GraphBreak) -> None:
        for record in self._records():
            if place not in record._break_places:
                record._break_places.add(place)
                record.graph_breaks.append(event)

    def fallback(self, event: Fallback) -> None:
        for record in self._records():
            record.fallbacks.append(event)

    def rejection(self, event: Fallback) -> None:
        for record in self._records():
            record._rejections.append(event)

    def graph(self, module: Any) -> None:
        for record in self._records():
            record.graphs.append(module)

    def aot_graph(self, module: Any) -> None:
        for record in self._records():
            record._aot_graphs.append(module)
            record._lowered += record.graphs[-1:]

    def cached_aot_graphs(self, trace_into: Callable[[Sink], None]) -> None:
        def trace() -> list[Any]:
            holder = _Holder()
            with self.muted():
                trace_into(Sink([holder]))
            return holder.record._aot_graphs

        self.aot_graph(trace)

    def generated_code(self, source: str) -> None:
        for record in self._records():
            record.generated_code.append(source)

    def export(self, model: Any, module: Any) -> None:
        code = getattr(inspect.unwrap(model.forward), "__code__", None)
        event = Compile(type(model).__name__, *((code.co_filename, code.co_firstlineno) if code else ("", 0)))
        self.attempt(event)
        self.compile(event)
        self.graph(module)


class _Holder:
    def __init__(self) -> None:
        self.record = CompileRecord()
