"""The hooks of the trials that watch torch's state through the journal."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator

from ..._base.options import Options, with_classes_of
from ...checks.recording.recorder import recording
from ...isolation import journal
from ...isolation.catalogue import ALL_TABLES, TORCH_STATE
from ...isolation.generators import SavedGenerators, new_entropy
from ...isolation.journal import SURROUNDINGS, Owner, Reading, Turn
from ...isolation.names import named
from ...isolation.reporting import as_finding, as_findings
from ...isolation.restoring import restore
from ...isolation.row import Leak, Row
from ...isolation.scope import watched_tables
from ...isolation.table import clear, leaks
from ...isolation.top_level import unexcused
from ...report.findings import Finding, summed_up
from ...report.runner import current_runner
from ..protocol import Effects, Job, Left, Mode
from .hooks import TrialHooks

COMPILED = "Dynamo's cache"
_MAX_FRAMES = 5
_INDUCTOR = "torch._inductor.compile_fx"


def _leaks(reading: Reading) -> list[tuple[Row, Leak]]:
    return [(row, leak) for row, leak in leaks(*reading) if leak.name not in current_runner().own_state]


class ImportObserver(TrialHooks):
    """Finds the settings that each test module changes at its top level."""

    @contextlib.contextmanager
    def importing(self, module: str, owner: str) -> Iterator[list[Finding]]:
        findings: list[Finding] = []
        turn = journal.begin(Owner(), watched_tables(), module=module.rpartition(".")[2])
        try:
            yield findings
        finally:
            turn.end()
        settings = [leak for row, leak in _leaks(turn.read()) if not row.declaration]
        if self.job.mode is Mode.OBSERVE:  # an excuse does not keep a setting from breaking a test
            findings += summed_up(as_findings(owner, "import", settings))
        else:
            findings += unexcused(owner, settings, with_classes_of(sys.modules[module], Options()))


class Observer(ImportObserver):
    """Notes what each test changes and compiles, to know whom to suspect. It restores nothing."""

    def loaded(self) -> None:
        self._for_good = contextlib.ExitStack()
        self._record = self._for_good.enter_context(recording())
        self._turn = journal.begin(Owner(), watched_tables(self.job.invocation.watch_packages))

    def ended(self, test: str) -> None:
        changes = tuple(as_finding(test, "test", leak) for _, leak in _leaks(self._turn.read()))
        self._turn.owner = Owner()
        frames = tuple(sorted(set(map(str, self._record._attempts))))
        self.send(Effects(test, changes, frames, has_inductor=_INDUCTOR in sys.modules))
        for events in filter(None, vars(self._record).values()):
            events.clear()


class Inspector(TrialHooks):
    """Finds what other tests have left when the last test of a job starts, and restores some of it.

    The last test's own module and fixtures count as its surroundings, as it would have them alone too.
    """

    def __init__(self, job: Job, send: Callable[[object], None]) -> None:
        super().__init__(job, send)
        self._module = next(test.module for test in job.tests or () if test.label == job.until)
        self._tables = watched_tables(job.invocation.watch_packages)
        self._turn: Turn | None = None
        self._stack = contextlib.ExitStack()
        self._is_over = False

    def _start(self) -> Turn:
        """Start watching at the first test module. A test that runs alone also sees all that came before."""
        if self._turn is None:
            self._turn = journal.begin(Owner(), self._tables)
            self._generators = SavedGenerators(TORCH_STATE.generators)
            self._record = self._stack.enter_context(recording())
        return self._turn

    def loaded(self) -> None:
        self._start()

    @contextlib.contextmanager
    def importing(self, module: str, owner: str) -> Iterator[list[Finding]]:
        turn = self._start()
        turn.module = module.rpartition(".")[2]
        try:
            with self.setting_up_for_last_test() if owner == self._module else contextlib.nullcontext():
                yield []
        finally:
            turn.module = None

    @contextlib.contextmanager
    def setting_up_for_last_test(self) -> Iterator[None]:
        if self._is_over:
            yield
            return
        before = SavedGenerators(TORCH_STATE.generators)
        try:
            with journal.begin(SURROUNDINGS):
                yield
        finally:
            self._generators.save_again(before.moved())

    def approaching(self, test: str) -> None:
        if test != self.job.until or self._is_over:
            return
        self._is_over = True
        self._stack.close()
        turn = self._start()
        turn.end()
        reading = turn.read()
        left = {leak.name: as_finding("", "test", leak) for _, leak in _leaks(reading)}
        lines = {name: f"{name}: {finding.change}" for name, finding in left.items()}
        lines |= {row.name: f"{row.name}: seeded or drawn from" for row in self._generators.moved()}
        if frames := sorted(set(map(str, self._record._attempts))):
            more = f" and {len(frames) - _MAX_FRAMES} more" if len(frames) > _MAX_FRAMES else ""
            lines[COMPILED] = f"{COMPILED} for {', '.join(frames[:_MAX_FRAMES])}{more}"
        self.send(Left(lines))

        if left.keys() & set(self.job.names):
            restore(turn, turn.owner, reading, named(tuple(left.keys() - set(self.job.names))))
        self._generators.forget(row for row in TORCH_STATE.generators if row.name not in self.job.names)
        self._generators.restore()
        self._generators.reseed(new_entropy)
        if COMPILED in self.job.names:
            clear(row for table in ALL_TABLES for row in table.caches)
