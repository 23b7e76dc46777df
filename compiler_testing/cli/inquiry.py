"""Finding out why one test has another result alone than in a run of the suite."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from ..report.events import FAILED, TIMED_OUT
from .dependence import DEPENDENT, FLAKY, POLLUTED, Dependence
from .minimise import minimise
from .protocol import Job, Mode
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
    """The inquiry into one test. ``finding`` is always current, in case of an interrupt; None means no dependence."""

    def __init__(self, suite: Suite, whole: SuiteRun, test: str, alone: Result) -> None:
        self._suite, self.whole, self.test = suite, whole, test
        self.in_suite, self.alone = whole.result(test), alone
        self.finding: Dependence | None = None
        self._has_failed: dict[Job, bool] = {}
        self._cure: list[str] = []  # the names of the state in the finding
        self._failure = self.in_suite if self.in_suite.verdict == FAILED else alone
        self._compare()

    def _compare(self) -> None:
        verdicts = self.alone.verdict, self.in_suite.verdict
        kind, failure = (POLLUTED, self.in_suite) if self.in_suite.verdict == FAILED else (DEPENDENT, self.alone)
        found = Dependence(self.test, kind, *verdicts, str(failure), shuffle=self.whole.shuffle)
        self.finding = found if verdicts.count(FAILED) == 1 else None

    def _with(self, others: Sequence[str]) -> list[str]:
        chosen = {*others, self.test}
        return [test for test in self.whole.order if test in chosen]

    def _job(self, others: Sequence[str], mode: Mode = Mode.RUN, **options: Any) -> Job:
        return self._suite.job(self._with(others), mode, until=self.test, **options)

    def _result(self, trial: Trial) -> Result:
        result = result_of(trial, self.test, self.whole.blames_teardown(self.test)) or _NOT_RUN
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

    def is_as_in_suite(self, trial: Trial) -> bool | None:
        """Whether the test has the same result in a trial as in the suite, or None if it did not run in the trial."""
        result = result_of(trial, self.test, self.whole.blames_teardown(self.test))
        return self._is_as_in_suite(result) if result else None

    def run(self, others: Iterable[Inquiry] = ()) -> None:
        """Find the cause. The causes that ``others`` have found are tried first."""
        self._has_failed.clear()
        try:
            self._explain([other for other in others if other is not self and other.finding and other.finding.culprits])
        except _Flaky:
            verdicts = self.alone.verdict, self.in_suite.verdict
            self.finding = Dependence(self.test, FLAKY, *verdicts, str(self._failure), shuffle=self.whole.shuffle)
            self.finding.command = self._suite.command([self.test])

    def _explain(self, solved: list[Inquiry]) -> None:
        show_progress(f"Checking that {self.test} is not flaky")
        # The first run alone ran beside other trials, so only these repeats count. A hang costs a timeout each time.
        if self.finding or self.in_suite.outcome != TIMED_OUT:
            self.alone = self._run(self._job([]), _REPEATS)
            self._compare()
        if self.finding is None:
            return
        if self._find_culprits(self.finding, [other.finding.culprits for other in solved if other.finding]):
            self._find_state(self.finding, [other._cure for other in solved])
        else:
            self._give_up(self.finding)

    def _find_culprits(self, finding: Dependence, known: list[list[str]]) -> bool:
        harmless: set[tuple[str, ...]] = set()

        def first(subsets: Iterable[list[str]]) -> list[str] | None:
            untried = (subset for subset in subsets if subset and tuple(subset) not in harmless)
            for trial in self._suite.run_each(map(self._job, untried)):
                others = [test.label for test in trial.job.tests or () if test.label != self.test]
                show_progress(f"Narrowing down {self.test}: trial {self._suite.pool.count}, with {len(others)} test(s)")
                if others and self._is_as_in_suite(self._result(trial)):
                    finding.culprits, finding.command = others, self._suite.command(self._with(others))
                    return others
                harmless.add(tuple(others))
            return None

        usable = [test for test in self.whole.order if test not in self.whole.casualties or test == self.test]
        earlier = usable[: usable.index(self.test)]
        suspects = [other for other in earlier if self.whole.points_at(other, self.test)]
        singles = [[suspect] for suspect in suspects[::-1][:_MAX_SINGLE_SUSPECTS]]
        # A later test can be the cause too: its module is imported before any test runs.
        everyone = [other for other in usable if other != self.test]
        known = [culprits for culprits in known if set(culprits) <= set(everyone)]
        start = first(known[::-1]) or first(singles) or first([suspects]) or first([earlier]) or first([everyone])
        if start is None:
            return False
        self._run(self._job(minimise(start, first)), _REPEATS - 1)
        return True

    def _give_up(self, finding: Dependence) -> None:
        """Record that no culprit was found.

        Only the suite itself, run again, can tell a rare failure from a cause that no choice of tests shows.
        """
        first = self.whole.turns[self.test].job
        self._has_failed[first] = self.in_suite.verdict == FAILED
        for _ in range(2):
            self._result(self._suite.run_whole(first))
        finding.note = "Cause not found: no choice of the other tests brings this about."
        if self._is_as_in_suite(self._run(self._job([], imports_all=True))):
            finding.note += " Importing all the targets does, so look at the modules that have no tests to run."

    def _find_state(self, finding: Dependence, known: list[list[str]]) -> None:
        show_progress(f"Looking for the state that reaches {self.test}")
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
            module = self.whole.importer_of(name, finding.culprits)
            return trial.left[name] + (f", on import of {module}" if module else "")

        likely = dict.fromkeys(tuple(names) for names in known if names and set(names) < set(trial.left))
        is_reached = trial.left and self._is_as_in_suite(self._result(trial))
        if is_reached and (start := cures([*map(list, likely), list(trial.left)])):
            self._cure = minimise(start, cures)
            finding.state = list(map(line, self._cure))
        else:
            finding.left = list(map(line, trial.left))
