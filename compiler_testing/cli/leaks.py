"""The ``leaks`` command: what each test, class and module leaves behind, and the line that does it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from ..report.findings import Finding, list_by_owner
from .protocol import FAILED, Invocation, Leaked, Mode
from .suite import Result, Suite, result_of
from .trial import Trial


def _key(finding: Finding) -> tuple[str, str, str]:
    return finding.owner, finding.kind, finding.state


class LeakSearch:
    def __init__(self, suite: Suite) -> None:
        self.suite = suite
        self._trials: list[Trial] = []
        self._located: dict[tuple[str, str, str], Finding] = {}
        self._without_isolation: dict[str, Result] = {}

    def _follow(self, trial: Trial) -> None:
        if trial not in self._trials:
            self._trials.append(trial)

    def _results(self) -> dict[str, Result]:
        return {test: found for trial in self._trials for test in trial.results if (found := result_of(trial, test))}

    def _leaks(self) -> list[Leaked]:
        return list({leak.finding: leak for trial in self._trials for leak in trial.leaks}.values())

    def run(self) -> None:
        list(self.suite.run_through(self.suite.job(None, Mode.LEAKS), self._follow))
        leaks, invocation = [leak for leak in self._leaks() if not leak.finding.where], self.suite.invocation
        if invocation.torch_last:  # an import can be watched only with torch there already
            of_imports = [leak for leak in leaks if leak.finding.kind == "import"]
            self._locate(of_imports, dataclasses.replace(invocation, torch_last=None))
            leaks = [leak for leak in leaks if leak not in of_imports]
        self._locate(leaks, invocation)
        self._run_without_isolation()

    def _locate(self, leaks: list[Leaked], invocation: Invocation) -> None:
        leaks = [leak for leak in leaks if not leak.finding.ranks]  # no line of this process has made those
        first_of_module = {test.module: test.label for test in reversed(self.suite.tests.values())}
        wanted = {leak.test or first_of_module.get(leak.finding.owner) for leak in leaks}
        fatal = {trial.stopped_by for trial in self._trials}
        if tests := [test for test in self.suite.tests if test in wanted - fatal]:
            names = tuple(dict.fromkeys(leak.finding.state for leak in leaks))
            job = dataclasses.replace(self.suite.job(tests, Mode.LOCATE, names=names), invocation=invocation)
            for trial in self.suite.run_through(job):
                self._located |= {_key(leak.finding): leak.finding for leak in trial.leaks if leak.finding.where}

    def _run_without_isolation(self) -> None:
        """Run the same tests in the same order, as far as the last that failed. One that hung would cost a timeout."""
        results = self._results()
        failed = [test for test, result in results.items() if result.outcome == FAILED]
        if failed:
            tests = [test for test, result in results.items() if result.outcome in (FAILED, result.verdict)]
            for trial in self.suite.run_through(self.suite.job(tests, until=failed[-1], imports_all=True)):
                self._without_isolation |= {test: found for test in trial.results if (found := result_of(trial, test))}

    def _findings(self) -> list[Finding]:
        findings = []
        for leak in self._leaks():
            located = self._located.get(_key(leak.finding), leak.finding)
            findings.append(dataclasses.replace(leak.finding, where=located.where, called_from=located.called_from))
        return findings

    def _not_passed(self) -> Iterator[tuple[str, Result, bool | None]]:
        """List the tests that did not pass, each with whether isolation is what breaks it, if that is known."""
        for test, result in self._results().items():
            if result.verdict == FAILED:
                other = self._without_isolation.get(test)
                yield test, result, other and other.verdict != FAILED

    def not_run(self) -> list[str]:
        results = self._results()
        return [test for test in self.suite.tests if test not in results]

    def has_findings(self) -> bool:
        # What a test that crashed or hung leaves behind is unknown, so the suite cannot be called clean.
        return bool(self._leaks()) or any(
            broken or result.outcome != FAILED for _, result, broken in self._not_passed()
        )

    def report(self) -> dict[str, Any]:
        return {
            "tests": len(self._results()),
            "leaks": [finding.plain() for finding in self._findings()],
            "not_passed": [
                {"test": test, "outcome": result.outcome, "message": result.message, "broken_by_isolation": broken}
                for test, result, broken in self._not_passed()
            ],
        }

    def lines(self) -> Iterator[str]:
        yield from list_by_owner(self._findings())
        for test, result, broken in self._not_passed():
            how = {True: "failed under isolation, and passes without it", False: "fails with and without isolation"}
            yield f"{test} {result.outcome if broken is None else how[broken]}: {result.message}"
        yield from dict.fromkeys(notice for trial in self._trials for notice in trial.notices)
        count = len(self._leaks())
        yield f"{count or 'No'} leak{'' if count == 1 else 's'} in {len(self._results())} test(s)."
