"""Noting what each test of a run changes and compiles, to know whom to suspect."""

from __future__ import annotations

import contextlib
from typing import Any

from ..recording.recorder import record_compiles
from ..state.report import as_dict
from ..state.table import equal
from ..state.watch import Watch


class Observer:
    """Restores nothing, so the tests behave as they do without it."""

    def __init__(self) -> None:
        self._for_good = contextlib.ExitStack()
        self._record = self._for_good.enter_context(record_compiles())
        self._watch = Watch()

    def since_last(self) -> dict[str, Any]:
        record, previous, self._watch = self._record, self._watch, Watch()
        before, after = previous.stop()
        changes = [] if equal(before, after) else previous.table.leaks(before, after)
        effects = {
            "changes": [as_dict(leak) for _, leak in changes],
            "compiled": sorted(set(map(str, record._attempts))),
        }
        for events in vars(record).values():
            events.clear()
        return effects
