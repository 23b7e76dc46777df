"""The ``order`` command: which tests depend on which others."""

from __future__ import annotations

import dataclasses
import difflib
import random
from collections.abc import Iterator
from typing import Any

from ..report.events import FAILED, Collected
from ..report.report import Report
from .confirming import confirm
from .dependence import FLAKY, Dependence, lines_by_cause
from .inquiry import Inquiry
from .suite import Suite, UsageError, result_of, show_progress
from .suite_run import SuiteRun, shuffled
from .trial import Trial


class OrderSearch:
    def __init__(self, suite: Suite, only: str | None = None, shuffles: int = 0, seed: int = 0) -> None:
        self.suite, self._only, self._shuffles, self._seed = suite, only, shuffles, seed
        self.report = Report()
        self._alone: dict[str, Trial] = {}
        self._inquiries: dict[str, Inquiry] = {}

    def _check_only(self, _: Trial) -> None:
        known = list(self.suite.tests)
        if self._only and known and self._only not in known:
            close = difflib.get_close_matches(self._only, known, n=1) or known[:1]
            raise UsageError(f"--test {self._only} is not among the tests. Ids look like {close[0]}")

    def _wanted(self) -> list[str]:
        return [test for test in self.suite.tests if self._only in (None, test)]

    def run(self) -> None:
        show_progress("Importing the project")
        self.suite.pool.start_server(self.suite.invocation)
        whole = SuiteRun(self.suite)
        whole.run(self._only, self._check_only)
        effects = list(map(whole.effects, whole.turns))
        if any(found.compiled for found in effects):
            self.suite.pool.warm_up(any(found.has_inductor for found in effects))
        self._run_alone(whole)
        for inquiry in self._inquiries.values():
            inquiry.run(self._inquiries.values())
        rng = random.Random(self._seed)
        for number in range(1, self._shuffles + 1):
            usable = [test for label, test in self.suite.tests.items() if label not in whole.casualties]
            self._look_at(SuiteRun(self.suite, shuffled(usable, rng), number))
        self.suite.pool.stop_server()  # or two processes would have the suite loaded
        confirm(self.suite, list(self._inquiries.values()))

    def _run_alone(self, whole: SuiteRun) -> None:
        tests = [test for test in self._wanted() if test in whole.turns]
        ended: dict[Trial, int] = {}

        def note(test: str, trial: Trial) -> None:
            alone = result_of(trial, test, whole.blames_teardown(test))
            if alone and test not in self._alone:
                self._alone[test] = trial
                if self._only or FAILED in (alone.verdict, whole.result(test).verdict):
                    self._inquiries[test] = Inquiry(self.suite, whole, test, alone)

        def follow(trial: Trial) -> None:
            """Note the results so far, in case of an interrupt.

            The last result has to wait, as its class may yet fail in its teardown.
            """
            settled = len(trial.results) if trial.running else len(trial.results) - 1
            if settled > ended.get(trial, 0):
                for test in list(trial.results)[ended.get(trial, 0) : settled]:
                    note(test, trial)
                ended[trial] = settled
            show_progress(f"Running each test alone: {len(self._alone)} of {len(tests)}")

        for test, trial in self.suite.run_alone(tests, follow):
            note(test, trial)
        self._inquiries = {test: self._inquiries[test] for test in tests if test in self._inquiries}

    def _look_at(self, whole: SuiteRun) -> None:
        """Run the suite in another order, and inquire into the tests that have no finding yet."""
        whole.run(self._only)
        for test in whole.turns:
            known = self._inquiries.get(test)
            if test not in self._alone or (known and known.finding):
                continue
            alone = result_of(self._alone[test], test, whole.blames_teardown(test))
            assert alone is not None
            inquiry = Inquiry(self.suite, whole, test, alone)
            if inquiry.finding:
                self._inquiries[test] = inquiry
                inquiry.run(self._inquiries.values())

    def _findings(self) -> list[Dependence]:
        return [inquiry.finding for inquiry in self._inquiries.values() if inquiry.finding]

    def _always_fail(self) -> dict[str, str]:
        steady = {test: inquiry for test, inquiry in self._inquiries.items() if not inquiry.finding}
        return {test: str(inquiry.in_suite) for test, inquiry in steady.items() if inquiry.in_suite.verdict == FAILED}

    def not_run(self) -> list[str]:
        return [test for test in self._wanted() if test not in self._alone]

    def has_findings(self) -> bool:
        return bool(self._findings())

    def conclude(self) -> None:
        self.report.add(Collected(tuple(self.not_run())))

    def document(self) -> dict[str, Any]:
        shared = self.report.document(self.suite.invocation.runner)
        return {
            **{key: value for key, value in shared.items() if key not in ("leaks", "not_passed")},
            "command": "order",
            "tests": len(self._alone),
            "findings": list(map(dataclasses.asdict, self._findings())),
            "always_fail": [{"test": test, "message": message} for test, message in self._always_fail().items()],
            "seed": self._seed if self._shuffles else None,
        }

    def lines(self) -> Iterator[str]:
        findings = self._findings()
        yield from lines_by_cause(findings)
        for test, message in self._always_fail().items():
            yield f"{test} fails both alone and in the suite: {message}"
        if self._shuffles:
            yield f"Also tried {self._shuffles} shuffled order(s), with --seed {self._seed}."
        flaky = sum(finding.kind == FLAKY for finding in findings)
        yield f"Checked {len(self._alone)} test(s): {len(findings) - flaky} depend on order" + (
            f", {flaky} flaky." if flaky else "."
        )
