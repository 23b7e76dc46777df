"""Finding out why one test has another result alone than in a run of the suite."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from .dependence import DEPENDENT, FLAKY, POLLUTED, Dependence
from .minimise import minimise
from .protocol import FAILED, TIMED_OUT, Job, Mode
from .suite import Result, Suite, result_of, show_progress
from .suite_run import SuiteRun
from .trial import Trial

# Runs that have to agree, both alone and after the culprits, before a test is not called flaky.
# With the other runs, a test that fails half the time is mistaken about once in 2,000 times.
_REPEATS = 5
_MAX_SINGLE_SUSPECTS = 6
_NOT_RUN = Result("skipped", "it did not run")


class _Flaky(Exception):
    """Two identical runs have disagreed."""


class Inquiry:
    """``finding`` is kept up to date, for an interrupt. It is None if the test's result does not depend on others."""

    def __init__(self, suite: Suite, whole: SuiteRun, test: str, alone: Result) -> None:
        self._suite, self._whole, self._test = suite, whole, test
        self.in_suite, self.alone = whole.result(test), alone
        self.finding: Dependence | None = None
        self._has_failed: dict[Job, bool] = {}
        self._failure = self.in_suite if self.in_suite.verdict == FAILED else alone
        self._compare()

    def _compare(self) -> None:
        verdicts = self.alone.verdict, self.in_suite.verdict
        kind, failure = (POLLUTED, self.in_suite) if self.in_suite.verdict == FAILED else (DEPENDENT, self.alone)
        found = Dependence(self._test, kind, *verdicts, str(failure), shuffle=self._whole.shuffle)
        self.finding = found if verdicts.count(FAILED) == 1 else None

    def _with(self, others: Sequence[str]) -> list[str]:
        chosen = {*others, self._test}
        return [test for test in self._whole.order if test in chosen]

    def _job(self, others: Sequence[str], mode: Mode = Mode.RUN, **options: Any) -> Job:
        return self._suite.job(self._with(others), mode, until=self._test, **options)

    def _result(self, trial: Trial) -> Result:
        result = result_of(trial, self._test, self._whole.blames_teardown(self._test)) or _NOT_RUN
        has_failed = result.verdict == FAILED
        if has_failed:
            self._failure = result
        if result is not _NOT_RUN and self._has_failed.setdefault(trial.job, has_failed) != has_failed:
            raise _Flaky
        return result

    def _run(self, job: Job, times: int = 1) -> Result:
        results = [self._result(trial) for trial in self._suite.run_each([job] * times)]
        return results[0]

    def _is_as_in_suite(self, result: Result) -> bool:
        return result is not _NOT_RUN and (result.verdict == FAILED) == (self.in_suite.verdict == FAILED)

    def run(self) -> None:
        try:
            if not self._explain() and self._suite.pool.fork:
                # Something about this suite is different in a fork, so stop using them.
                self._suite.pool.fork = False
                self._has_failed.clear()
                self._explain()
        except _Flaky:
            verdicts = self.alone.verdict, self.in_suite.verdict
            self.finding = Dependence(self._test, FLAKY, *verdicts, str(self._failure), shuffle=self._whole.shuffle)
            self.finding.command = self._suite.command([self._test])

    def _explain(self) -> bool:
        """Find the cause. Return False if a new interpreter contradicts what was found."""
        show_progress(f"Checking that {self._test} is not flaky")
        # The first run alone was beside others, so these are the ones that count. A hang costs a timeout each time.
        if self.finding or self.in_suite.outcome != TIMED_OUT:
            self.alone = self._run(self._job([]), _REPEATS)
            self._compare()
        if self.finding is None:
            return True
        if not self._find_culprits(self.finding):
            self._give_up(self.finding)
            return True
        self._find_state(self.finding)
        return self._confirm(self.finding)

    def _find_culprits(self, finding: Dependence) -> bool:
        harmless: set[tuple[str, ...]] = set()

        def first(subsets: Iterable[list[str]]) -> list[str] | None:
            untried = (subset for subset in subsets if subset and tuple(subset) not in harmless)
            for trial in self._suite.run_each(map(self._job, untried)):
                others = [test.label for test in trial.job.tests or () if test.label != self._test]
                show_progress(
                    f"Narrowing down {self._test}: trial {self._suite.pool.count}, with {len(others)} test(s)"
                )
                if others and self._is_as_in_suite(self._result(trial)):
                    finding.culprits, finding.command = others, self._suite.command(self._with(others))
                    return others
                harmless.add(tuple(others))
            return None

        usable = [test for test in self._whole.order if test not in self._whole.casualties or test == self._test]
        earlier = usable[: usable.index(self._test)]
        suspects = [other for other in earlier if self._whole.points_at(other, self._test)]
        singles = [[suspect] for suspect in suspects[::-1][:_MAX_SINGLE_SUSPECTS]]
        # A later test can be the cause too: its module is imported before any test runs.
        everyone = [other for other in usable if other != self._test]
        start = first(singles) or first([suspects]) or first([earlier]) or first([everyone])
        if start is None:
            return False
        self._run(self._job(minimise(start, first)), _REPEATS - 1)
        return True

    def _give_up(self, finding: Dependence) -> None:
        """Record that no culprit was found.

        Only the suite itself, run again, can tell a rare failure from a cause that no choice of tests shows.
        """
        first = self._whole.turns[self._test].job
        self._has_failed[first] = self.in_suite.verdict == FAILED
        for _ in range(2):
            self._result(self._suite.run_whole(first))
        finding.note = "Cause not found: no choice of the other tests brings this about."
        if self._is_as_in_suite(self._run(self._job([], imports_all=True))):
            finding.note += " Importing all the targets does, so look at the modules that have no tests to run."

    def _find_state(self, finding: Dependence) -> None:
        show_progress(f"Looking for the state that reaches {self._test}")
        invocation = self._suite.invocation
        packages = tuple(dict.fromkeys(invocation.watch_packages + invocation.packages_of_tests))
        job = self._job(finding.culprits, Mode.INSPECT)
        job = dataclasses.replace(job, invocation=dataclasses.replace(invocation, watch_packages=packages))
        (trial,) = self._suite.run_each([job])

        def cures(choices: Iterable[list[str]]) -> list[str] | None:
            for names in choices:
                result = self._run(dataclasses.replace(job, names=tuple(names)))
                if result is not _NOT_RUN and not self._is_as_in_suite(result):
                    return names
            return None

        def line(name: str) -> str:
            module = self._whole.importer_of(name, finding.culprits)
            return trial.left[name] + (f", on import of {module}" if module else "")

        if trial.left and self._is_as_in_suite(self._result(trial)) and cures([list(trial.left)]):
            finding.state = list(map(line, minimise(list(trial.left), cures)))
        else:
            finding.left = list(map(line, trial.left))

    def _confirm(self, finding: Dependence) -> bool:
        """Run the printed command, and the test alone, in new interpreters."""
        show_progress(f"Confirming {self._test} in a fresh interpreter")
        by_name = not any(self._suite.tests[test].is_shared for test in self._with(finding.culprits))
        (after,) = self._suite.run_each([self._job(finding.culprits, is_fresh=True, by_name=by_name)])
        if by_name and self._test not in after.results:  # an id changes from run to run, or cannot be typed
            by_name = False
            (after,) = self._suite.run_each([self._job(finding.culprits, is_fresh=True)])
        alone = self._run(self._job([], is_fresh=True, by_name=by_name))
        agrees = self._is_as_in_suite(self._result(after)) and not self._is_as_in_suite(alone)
        finding.confirmed = agrees and by_name
        return agrees
