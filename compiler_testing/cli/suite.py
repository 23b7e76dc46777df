"""The user's suite, as seen from the parent process."""

from __future__ import annotations

import dataclasses
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..report.events import FAILED, PASSED, SKIPPED, Collected, Ended, Notice
from ..report.report import Report
from ..report.runner import current_runner
from .pool import Pool
from .protocol import Invocation, Job, Mode, Test, selection
from .trial import Trial

_shown = ""


def show_progress(text: str) -> None:
    """Replace the status line, which is shown only on a terminal. Empty text clears it."""
    global _shown
    if text != _shown and sys.stderr.isatty():
        _shown = text
        sys.stderr.write(f"\r\x1b[K{text[: shutil.get_terminal_size().columns - 1]}")
        sys.stderr.flush()


def _python() -> str:
    """Return the word that starts this interpreter. Another environment's ``python`` may link to the same file."""
    found = shutil.which("python")
    is_beside = found and os.path.samefile(os.path.dirname(found) or os.curdir, os.path.dirname(sys.executable))
    return "python" if found and is_beside and os.path.samefile(found, sys.executable) else sys.executable


class UsageError(Exception):
    """The command cannot run as asked. The message names the cause."""


class Result(NamedTuple):
    outcome: str
    message: str

    @property
    def verdict(self) -> str:
        """The outcome, with a crash or a timeout counted as a failure."""
        return self.outcome if self.outcome in (PASSED, SKIPPED) else FAILED

    def __str__(self) -> str:
        return self.message if self.outcome == FAILED else f"{self.outcome}: {self.message}"


def result_of(trial: Trial, test: str, with_teardown: bool = True) -> Result | None:
    """Return a test's result, or None if the test did not run.

    A test fails if its module cannot be imported, or if the teardown after it fails.
    """
    ended = trial.results.get(test)
    if ended is None and trial.error:
        ended = Ended(test, FAILED, trial.error.strip().rpartition("\n")[2])
    if ended and with_teardown and test in trial.teardown_errors and ended.outcome in (PASSED, SKIPPED):
        return Result(FAILED, trial.teardown_errors[test])
    return Result(ended.outcome, ended.message) if ended else None


def results_of(trials: Iterable[Trial]) -> dict[str, Result]:
    return {test: found for trial in trials for test in trial.results if (found := result_of(trial, test))}


class Suite:
    def __init__(self, pool: Pool, invocation: Invocation) -> None:
        self.pool, self.invocation = pool, invocation
        #: By label, in the suite's own order. Known after the first run.
        self.tests: dict[str, Test] = {}

    def job(self, tests: Sequence[str] | None, mode: Mode = Mode.RUN, **options: Any) -> Job:
        chosen = None if tests is None else tuple(self.tests[label] for label in tests)
        return Job(self.invocation, mode, chosen, **options)

    def _learn(self, trial: Trial) -> None:
        if trial.loaded and trial.job.tests is None and not self.tests:
            self.invocation = trial.loaded.invocation
            self.tests = {test.label: test for test in trial.loaded.tests}

    def run_whole(self, job: Job, on_progress: Callable[[Trial], None] = lambda _: None) -> Trial:
        """Run a job with a progress line. The first job also discovers which tests there are."""

        def show(trial: Trial) -> None:
            self._learn(trial)
            on_progress(trial)
            total = len(trial.loaded.tests) if trial.loaded else 0
            show_progress(f"Running the suite: {len(trial.results)} of {total}" if total else "Loading the tests")

        (trial,) = self.pool.run([job], show)
        if job.tests is None and self.invocation.torch_last and not job.invocation.torch_last:
            self.pool.import_torch_last(self.invocation)
            of_imports = trial.events
            trial = self.run_whole(dataclasses.replace(job, invocation=self.invocation), on_progress)
            trial.events = of_imports + trial.events
        if trial.error and job.tests is not None and not job.imports_all:  # another module may extend sys.path
            return self.run_whole(dataclasses.replace(job, imports_all=True), on_progress)
        if trial.error and job.tests is None:
            raise UsageError(f"cannot load the tests: {trial.error.strip()}")
        if not self.tests:
            hint = "" if self.invocation.runner == "pytest" else " For pytest functions, add --pytest."
            raise UsageError(f"no tests were found in {' '.join(self.invocation.targets) or 'this folder'}.{hint}")
        return trial

    def run_through(self, job: Job, on_progress: Callable[[Trial], None] = lambda _: None) -> Iterator[Trial]:
        """Run all the tests, in as many processes as that takes.

        A crash, a hang or an early exit ends one process. The next process takes over after the fatal test.
        """
        while True:
            trial = self.run_whole(job, on_progress)
            yield trial
            if not (trial.stopped_by and trial.waiting()):
                return
            job = dataclasses.replace(job, invocation=self.invocation, tests=self.job(trial.waiting()).tests)

    def run_each(self, jobs: Iterable[Job]) -> Iterator[Trial]:
        """Run jobs one at a time, each for its ``until`` test. If another test crashes, the job is rerun without it."""
        for job in jobs:
            (trial,) = self.pool.run([job])
            while trial.stopped_by not in (None, job.until):
                rest = tuple(test for test in trial.job.tests or () if test.label != trial.stopped_by)
                (trial,) = self.pool.run([dataclasses.replace(job, tests=rest)])
            yield trial

    def run_alone(self, tests: Sequence[str], on_progress: Callable[[Trial], None]) -> Iterator[tuple[str, Trial]]:
        """Run each test by itself.

        Each module is loaded once, and forked for each of its tests. If forking is unsafe, each test loads it anew.
        """
        waiting = list(tests)
        while waiting and self.pool.fork:
            modules: dict[str, list[str]] = {}
            for test in waiting:
                modules.setdefault(self.tests[test].module, []).append(test)
            done = set()
            for trial in self.pool.run((self.job(group, Mode.EACH_ALONE) for group in modules.values()), on_progress):
                loaded = trial.loaded.tests if trial.loaded else ()
                self.tests |= {test.label: test for test in loaded if not test.has_name}  # its id has changed
                for test in [chosen.label for chosen in trial.job.tests or ()]:
                    if result_of(trial, test):
                        done.add(test)
                        yield test, trial
            waiting = [test for test in waiting if test not in done]
            if not done:
                break
        yield from zip(waiting, self.pool.run((self.job([t], until=t) for t in waiting), on_progress), strict=True)

    def command(self, tests: Sequence[str]) -> str | None:
        """Return a shell command that runs these tests, in this order, if there is one."""
        chosen = [self.tests[test] for test in tests]
        if not all(test.has_name for test in chosen):
            return None
        targets, patterns = selection(chosen)
        words = [_python(), "-m", self.invocation.runner, *self.invocation.options, *targets]
        words += [word for pattern in patterns for word in ("-k", pattern)]
        paths = os.pathsep.join(self.invocation.paths)
        if os.name == "nt":
            return (f'set "PYTHONPATH={paths};%PYTHONPATH%" && ' if paths else "") + subprocess.list2cmdline(words)
        inherited = ':"$PYTHONPATH"' if os.environ.get("PYTHONPATH") else ""
        return (f"PYTHONPATH={shlex.quote(paths)}{inherited} " if paths else "") + shlex.join(words)

    def fill(self, report: Report, trials: Collection[Trial], amend: Callable[[object], object] | None = None) -> None:
        """Fill a report from the trials so far, and settle its baselines."""
        report.add(Collected(tuple(self.tests)))
        for event, _ in (pair for trial in trials for pair in trial.events):
            report.add(amend(event) if amend else event)
        for test, result in results_of(trials).items():
            report.add(Ended(test, *result))
        for line in report.settle_baselines(current_runner().is_accepting):
            report.add(Notice(line))
