"""The ``leaks`` command: what each test, class and module leaves behind."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .._findings import Finding, list_by_owner
from .pool import Trial
from .suite import Suite


class LeakSearch:
    def __init__(self, suite: Suite) -> None:
        self.suite = suite
        self._trials: list[Trial] = []

    def _follow(self, trial: Trial) -> None:
        if not self._trials or self._trials[-1] is not trial:
            self._trials.append(trial)

    def run(self) -> None:
        remaining: list[str] | None = None
        while remaining != []:
            trial = self.suite.run_whole(self.suite.job(remaining, "leaks"), self._follow)
            # A crash or a hang ends one process; the next takes over after that test.
            remaining = [t for t in trial.suite["tests"] if t not in trial.outcomes] if trial.casualty else []

    def report(self) -> dict[str, Any]:
        leaks = {tuple(leak.items()): leak for trial in self._trials for leak in trial.leaks}
        outcomes = [(test, outcome, trial) for trial in self._trials for test, outcome in trial.outcomes.items()]
        return {
            "tests": len(outcomes),
            "leaks": list(leaks.values()),
            "not_passed": [
                {"test": test, "outcome": outcome, "message": trial.messages[test]}
                for test, outcome, trial in outcomes
                if outcome not in ("passed", "skipped")
            ],
        }

    @staticmethod
    def has_findings(report: dict[str, Any]) -> bool:
        # What a test that crashed or hung leaves behind is unknown, so the suite cannot be called clean.
        return bool(report["leaks"]) or any(entry["outcome"] != "failed" for entry in report["not_passed"])

    @staticmethod
    def lines(report: dict[str, Any]) -> Iterator[str]:
        yield from list_by_owner(Finding(**leak) for leak in report["leaks"])
        for entry in report["not_passed"]:
            yield f"{entry['test']} {entry['outcome']} under isolation: {entry['message']}"
        count = len(report["leaks"])
        yield f"{count or 'No'} leak{'' if count == 1 else 's'} in {report['tests']} test(s)."
