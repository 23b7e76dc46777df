"""The user's suite, as seen from the parent process."""

from __future__ import annotations

import os
import shlex
import subprocess
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from . import progress
from .pool import Job, Pool, Trial, UsageError

FAILURES = ("failed", "crashed", "timed out")


class Suite:
    def __init__(self, pool: Pool, runner: str, targets: list[str]) -> None:
        self.pool, self.runner, self.targets = pool, runner, targets
        self.tests: list[str] = []
        self._details: dict[str, Any] = {}
        self._torch_last = False

    def job(self, tests: list[str] | None, mode: str = "run", **options: Any) -> Job:
        job = {"runner": self.runner, "targets": self.targets, "mode": mode, **options}
        return job if tests is None else job | {"tests": tests, "suite": self._details}

    def run_whole(self, job: Job, on_progress: Callable[[Trial], None] = lambda _: None) -> Trial:
        """Run a job with a progress line. The first one also learns which tests there are."""

        def show(trial: Trial) -> None:
            on_progress(trial)
            total = len(trial.suite.get("tests", ()))
            progress.show(f"Running the suite: {len(trial.outcomes)} of {total}" if total else "Loading the tests")

        (trial,) = self.pool.run([job | {"torch_last": self._torch_last}], show)
        if trial.suite.get("torch_last"):  # the suite has to be imported before torch is
            self._torch_last, self.pool.fork = True, False
            imports, trial = trial.leaks, self.run_whole(job, on_progress)
            trial.leaks[:0] = imports
        if trial.error:
            raise UsageError(f"cannot load the tests: {trial.error.strip()}")
        if not self.tests:
            self._details = dict(trial.suite)
            self.tests = self._details.pop("tests")
            if not self.tests:
                hint = "" if self.runner == "pytest" else " For pytest functions, add --pytest."
                raise UsageError(f"no tests were found in {' '.join(self.targets) or 'this folder'}.{hint}")
        return trial

    def run_each(self, jobs: Iterable[Job]) -> Iterator[Trial]:
        """Run jobs that each ask about their ``until`` test. Another test that crashes is left out."""
        for trial in self.pool.run(jobs):
            while trial.casualty not in (None, trial.job["until"]):
                rest = [test for test in trial.job["tests"] if test != trial.casualty]
                (trial,) = self.pool.run([trial.job | {"tests": rest}])
            yield trial

    def command(self, tests: list[str]) -> str:
        """A shell command that runs these tests, in this order."""
        words = ["python", "-m", self.runner, *self._details.get("options", ()), *tests]
        paths = os.pathsep.join(self._details.get("paths", ()))
        if os.name == "nt":
            return (f'set "PYTHONPATH={paths};%PYTHONPATH%" && ' if paths else "") + subprocess.list2cmdline(words)
        inherited = ':"$PYTHONPATH"' if os.environ.get("PYTHONPATH") else ""
        return (f"PYTHONPATH={shlex.quote(paths)}{inherited} " if paths else "") + shlex.join(words)
