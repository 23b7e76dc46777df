"""Noting what each module and each test of a run changes and compiles, to know whom to suspect."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ..._findings import Finding
from ...recording.recorder import recording
from ...state.packages import settings_with
from ...state.probes import catalogue
from ...state.report import as_finding
from ...state.watch import Watch, watch_import
from ..protocol import Effects
from .watcher import Watcher


class ImportObserver(Watcher):
    @contextlib.contextmanager
    def importing(self, module: str, owner: str) -> Iterator[list[Finding]]:
        findings: list[Finding] = []
        finish = watch_import(catalogue().settings, module)
        try:
            yield findings
        finally:
            findings += [as_finding(owner, "import", leak) for leak in finish()]


class Observer(ImportObserver):
    """Restores nothing, so the tests behave as they do without it."""

    def loaded(self) -> None:
        self._for_good = contextlib.ExitStack()
        self._record = self._for_good.enter_context(recording())
        self._watch = Watch(settings_with(self.job.invocation.watch_packages)).start()

    def ended(self, test: str) -> None:
        reading = self._watch.read()
        self._watch.restart(reading.now)
        changes = tuple(as_finding(test, "test", leak) for _, leak in self._watch.table.leaks(*reading))
        compiled = tuple(sorted(set(map(str, self._record._attempts))))
        self.send(Effects(test, changes, compiled, uses_inductor=bool(self._record.generated_code)))
        for events in vars(self._record).values():
            events.clear()
