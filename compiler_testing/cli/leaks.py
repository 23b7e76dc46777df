"""The ``leaks`` command: what each test, class and module leaves behind, and the line that does it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from ..report.events import FAILED, Ended, Notice
from ..report.findings import Finding
from ..report.report import Report
from ..report.summary import counted, leaks_by_owner
from .protocol import Invocation, Mode
from .suite import Result, Suite, results_of
from .trial import Trial


def _key(finding: Finding) -> tuple[str, str, str]:
    return finding.owner, finding.kind, finding.state


class LeakSearch:
    def __init__(self, suite: Suite) -> None:
        self.suite, self.report = suite, Report()
        self._trials: list[Trial] = []
        self._located: dict[tuple[str, str, str], Finding] = {}
        self._without_isolation: dict[str, Result] = {}

    def _follow(self, trial: Trial) -> None:
        if trial not in self._trials:
            self._trials.append(trial)

    def _leaks(self) -> dict[Finding, str | None]:
        """List the leaks, each with the test that was running or had just run."""
        return {found: test for trial in self._trials for found, test in trial.leaks.items()}

    def run(self) -> None:
        list(self.suite.run_through(self.suite.job(None, Mode.LEAKS), self._follow))
        # No line of the test's process has made a rank's leak.
        leaks = {found: test for found, test in self._leaks().items() if not (found.where or found.ranks)}
        invocation = self.suite.invocation
        if invocation.torch_last:  # an import can be watched only with torch there already
            of_imports = {found: leaks.pop(found) for found in list(leaks) if found.kind == "import"}
            self._locate(of_imports, dataclasses.replace(invocation, torch_last=None))
        self._locate(leaks, invocation)
        self._run_without_isolation()

    def _locate(self, leaks: dict[Finding, str | None], invocation: Invocation) -> None:
        first_of_module = {test.module: test.label for test in reversed(self.suite.tests.values())}
        wanted = {first_of_module.get(found.owner) if found.kind == "import" else test for found, test in leaks.items()}
        fatal = {trial.stopped_by for trial in self._trials}
        if tests := [test for test in self.suite.tests if test in wanted - fatal]:
            names = tuple(dict.fromkeys(found.state for found in leaks))
            job = dataclasses.replace(self.suite.job(tests, Mode.LOCATE, names=names), invocation=invocation)
            for trial in self.suite.run_through(job):
                self._located |= {_key(found): found for found in trial.leaks if found.where}
                if trial.error:
                    self.report.add(Notice(f"Some lines are missing, as the tests did not load again: {trial.error}"))

    def _run_without_isolation(self) -> None:
        """Rerun the tests in order, up to the last failure. Tests that hung or crashed are left out."""
        results = results_of(self._trials)
        failed = [test for test, result in results.items() if result.outcome == FAILED]
        if failed:
            tests = [test for test, result in results.items() if result.outcome in (FAILED, result.verdict)]
            for trial in self.suite.run_through(self.suite.job(tests, until=failed[-1], imports_all=True)):
                self._without_isolation |= results_of([trial])

    def conclude(self) -> None:
        self.suite.fill(self.report, self._trials, self._with_its_line)

    def _with_its_line(self, event: object) -> object:
        if isinstance(event, Finding) and (located := self._located.get(_key(event))):
            return dataclasses.replace(event, where=located.where, called_from=located.called_from)
        return event

    def _not_passed(self) -> Iterator[tuple[Ended, bool | None]]:
        """Yield the tests that did not pass, each with whether isolation breaks it, or None if that is unknown."""
        for test in filter(self.report.has_failed, self.report.outcomes):
            other = self._without_isolation.get(test)
            yield self.report.outcomes[test], other and other.verdict != FAILED

    def not_run(self) -> list[str]:
        return self.report.not_run()

    def has_findings(self) -> bool:
        # What a test that crashed or hung leaves behind is unknown, so the suite cannot be called clean.
        is_unclean = any(broken or ended.outcome != FAILED for ended, broken in self._not_passed())
        return is_unclean or bool(self.report.findings)

    def document(self) -> dict[str, Any]:
        document = self.report.document(self.suite.invocation.runner)
        for entry, (_, broken) in zip(document["not_passed"], self._not_passed(), strict=True):
            entry["broken_by_isolation"] = broken
        return document

    def lines(self) -> Iterator[str]:
        yield from leaks_by_owner(self.report.findings)
        for ended, broken in self._not_passed():
            how = {True: "failed under isolation, and passes without it", False: "fails with and without isolation"}
            yield f"{ended.test} {ended.outcome if broken is None else how[broken]}: {ended.message}"
        yield from (notice.text for notice in self.report.notices if not notice.fails_run)
        count = len(self.report.findings)
        yield f"{counted(count, 'leak') if count else 'No leaks'} in {len(self.report.outcomes)} test(s)."
