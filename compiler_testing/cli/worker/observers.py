"""Noting what each module and each test of a run changes and compiles, to know whom to suspect."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from ..._base.findings import Finding
from ...recording.recorder import recording
from ...state.catalogue import catalogue
from ...state.names import named
from ...state.objects.packages import settings_with
from ...state.report import as_finding
from ...state.rows.saved_generators import SavedGenerators
from ...state.scope import clear
from ...state.watch import Aside, Watch, put_back, watch_import
from ..protocol import Effects, Job, Left
from .hooks import TrialHooks


class ImportObserver(TrialHooks):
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


COMPILED = "Dynamo's cache"
_MAX_FRAMES = 5


class Inspector(TrialHooks):
    """The test's own module and fixtures are its surroundings, which it would also have alone."""

    def __init__(self, job: Job, send: Callable[[object], None]) -> None:
        super().__init__(job, send)
        self._module = next(test.module for test in job.tests or () if test.label == job.until)
        self._table = settings_with(job.invocation.watch_packages)
        self._watch = Watch(self._table)
        self._stack = contextlib.ExitStack()
        self._is_over = False

    def loaded(self) -> None:
        """It starts at the first test module, as all that the runner did before then the test has alone too."""
        if self._watch.entry is None:
            self._watch.start()
            self._generators = SavedGenerators(catalogue().generators)
            self._record = self._stack.enter_context(recording())

    @contextlib.contextmanager
    def importing(self, module: str, owner: str) -> Iterator[list[Finding]]:
        self.loaded()
        self._watch.own_module = module.rpartition(".")[2]
        try:
            with self.setting_up_for_last_test() if owner == self._module else contextlib.nullcontext():
                yield []
        finally:
            self._watch.own_module = None

    @contextlib.contextmanager
    def setting_up_for_last_test(self) -> Iterator[None]:
        if self._is_over:
            yield
            return
        aside, before = Aside(self._table), SavedGenerators(catalogue().generators)
        try:
            yield
        finally:
            aside.finish()
            self._generators.renew(before.moved())

    def approaching(self, test: str) -> None:
        if test != self.job.until or self._is_over:
            return
        self._is_over = True
        self._stack.close()
        tidy, now = self._watch.finish()
        left = {leak.name: as_finding("", "test", leak) for _, leak in self._table.leaks(tidy, now)}
        lines = {name: f"{name}: {finding.change}" for name, finding in left.items()}
        lines |= {generator.name: f"{generator.name}: seeded or drawn from" for generator in self._generators.moved()}
        if frames := sorted(set(map(str, self._record._attempts))):
            more = f" and {len(frames) - _MAX_FRAMES} more" if len(frames) > _MAX_FRAMES else ""
            lines[COMPILED] = f"{COMPILED} for {', '.join(frames[:_MAX_FRAMES])}{more}"
        self.send(Left(lines))

        if left.keys() & set(self.job.names):
            put_back(self._table, tidy, now, named(tuple(left.keys() - set(self.job.names))))
        self._generators.only(self.job.names).restore(rewind=False)
        if COMPILED in self.job.names:
            clear(catalogue().caches)
