"""Noting what each test of a run changes and compiles, to know whom to suspect."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

from ..recording.recorder import record_compiles
from ..state.probes import catalogue
from ..state.report import as_finding
from ..state.watch import Watch


class Observer:
    """Restores nothing, so the tests behave as they do without it."""

    def __init__(self) -> None:
        self._for_good = contextlib.ExitStack()
        self._record = self._for_good.enter_context(record_compiles())
        self._watch = Watch(catalogue().settings).start()

    def since_last(self) -> dict[str, Any]:
        record, reading = self._record, self._watch.read()
        self._watch.restart(reading.now)
        changes = self._watch.table.leaks(*reading)
        effects = {
            "changes": [dataclasses.asdict(as_finding("", "test", leak)) for _, leak in changes],
            "compiled": sorted(set(map(str, record._attempts))),
        }
        for events in vars(record).values():
            events.clear()
        return effects
