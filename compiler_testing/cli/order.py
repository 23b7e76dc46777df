"""The ``order`` command: which tests depend on which others."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator
from typing import Any

from .._findings import Finding
from . import progress
from .minimise import minimise
from .pool import Job, Trial, UsageError
from .suite import FAILURES, Suite

# Forked runs that have to agree, both alone and after the culprits, before a test is not called flaky.
# With the other runs, a test that fails half the time is mistaken about once in 2,000 times.
_REPEATS = 4
_MAX_SINGLE_SUSPECTS = 6

_HEADLINES = {
    "polluted": "passes alone and fails in the suite",
    "dependent": "fails alone and passes in the suite",
    "flaky": "is flaky: the same tests in the same order gave different results",
}


class _Flaky(Exception):
    pass


def _verdict(trial: Trial, test: str) -> str:
    outcome = trial.outcomes.get(test, "failed")  # missing if its module cannot even be imported alone
    return "failed" if outcome in FAILURES else outcome


def _message(trial: Trial, test: str) -> str:
    text = trial.messages.get(test) or (trial.error or "").strip().rpartition("\n")[2]
    return f"{trial.outcomes[test]}: {text}" if trial.outcomes.get(test) in FAILURES[1:] else text


class OrderSearch:
    def __init__(self, suite: Suite, only: str | None) -> None:
        self.suite, self.only = suite, only
        self._findings: dict[str, dict[str, Any]] = {}
        self._always_fail: list[dict[str, str]] = []
        self._in_suite: dict[str, Trial] = {}  # the run of the suite in which each test had its turn
        self._casualties: set[str] = set()
        self._checked = 0
        self._compiles = True

    def run(self) -> None:
        self._survey()
        self._compiles = any(self._effects(test)["compiled"] for test in self._in_suite)
        if self._compiles:
            self.suite.pool.preload([], optional=["torch._inductor.compile_fx"])
        tests = [test for test in self.suite.tests if test in self._in_suite and self.only in (None, test)]
        for test, alone in zip(tests, self.suite.run_each(self._job([], test) for test in tests), strict=True):
            self._checked += 1
            progress.show(f"Running each test alone: {self._checked} of {len(tests)}")
            if "failed" in (verdicts := {_verdict(alone, test), self._suite_verdict(test)}) or self.only:
                self._note(test, alone, differs=len(verdicts) > 1 and "failed" in verdicts)
        for test, finding in list(self._findings.items()):
            try:
                self._explain(test, finding)
            except _Flaky:
                finding.update(kind="flaky", culprits=[], state=[], confirmed=False)
                finding["command"] = self.suite.command([test])

    def _survey(self) -> None:
        tests: list[str] | None = None

        def check_only(trial: Trial) -> None:
            if self.only and tests is None and (known := trial.suite.get("tests")) and self.only not in known:
                close = difflib.get_close_matches(self.only, known, n=1) or known[:1]
                raise UsageError(f"--test {self.only} is not among the tests. Ids look like {close[0]}")

        while True:
            trial = self.suite.run_whole(self.suite.job(tests, "survey", until=self.only), check_only)
            self._in_suite = dict.fromkeys(trial.outcomes, trial) | self._in_suite
            if trial.casualty in (None, self.only):
                return
            # Start over without it, so that later tests still follow all the earlier ones.
            self._casualties.add(trial.casualty or "")
            if not (tests := [test for test in self.suite.tests if test not in self._casualties]):
                return

    def _suite_verdict(self, test: str) -> str:
        return _verdict(self._in_suite[test], test)

    def _with(self, others: list[str], test: str) -> list[str]:
        chosen = {*others, test}
        return [candidate for candidate in self.suite.tests if candidate in chosen] if others else [test]

    def _job(self, others: list[str], test: str, **options: Any) -> Job:
        return self.suite.job(self._with(others, test), until=test, compiles=self._compiles, **options)

    def _note(self, test: str, alone: Trial, differs: bool) -> None:
        fails_in_suite = self._suite_verdict(test) == "failed"
        self._findings[test] = {
            "test": test,
            "kind": ("polluted" if fails_in_suite else "dependent") if differs else None,
            "alone": _verdict(alone, test),
            "in_suite": self._suite_verdict(test),
            "message": _message(self._in_suite[test] if fails_in_suite else alone, test),
            "culprits": [],
            "state": [],
            "command": None,
            "confirmed": False,
        }

    def _require_steady(self, others: list[str], test: str, verdict: str) -> None:
        for trial in self.suite.run_each([self._job(others, test)] * _REPEATS):
            if _verdict(trial, test) != verdict:
                raise _Flaky

    def _explain(self, test: str, finding: dict[str, Any]) -> None:
        progress.show(f"Checking that {test} is not flaky")
        # A second look at a test that always hangs would cost a timeout each time.
        if finding["kind"] or self._in_suite[test].outcomes[test] != "timed out":
            self._require_steady([], test, finding["alone"])
        if finding["kind"] is None:
            if finding["alone"] == "failed":
                self._always_fail.append({"test": test, "message": finding["message"]})
            del self._findings[test]
            return
        self._find_culprits(test, finding)
        if not self._confirm(test, finding) and self.suite.pool.fork:
            # Something about this suite is different in a fork, so stop using them.
            self.suite.pool.fork = False
            self._require_steady([], test, finding["alone"])
            self._find_culprits(test, finding)
            self._confirm(test, finding)

    def _find_culprits(self, test: str, finding: dict[str, Any]) -> None:
        harmless: set[tuple[str, ...]] = set()

        def first(subsets: Iterable[list[str]]) -> list[str] | None:
            fresh = (subset for subset in subsets if subset and tuple(subset) not in harmless)
            for trial in self.suite.run_each(self._job(subset, test) for subset in fresh):
                others = [other for other in trial.job["tests"] if other != test]
                progress.show(f"Narrowing down {test}: trial {self.suite.pool.count}, with {len(others)} test(s)")
                if others and _verdict(trial, test) == finding["in_suite"]:
                    finding.update(culprits=others, command=self.suite.command(trial.job["tests"]))  # for Ctrl-C
                    return others
                harmless.add(tuple(others))
            return None

        usable = [other for other in self.suite.tests if other not in self._casualties or other == test]
        earlier = usable[: usable.index(test)]
        suspects = [other for other in earlier if self._state(other, test)]
        singles = [[suspect] for suspect in suspects[::-1][:_MAX_SINGLE_SUSPECTS]]
        # A later test can be the cause too: its module is imported before any test runs.
        later = [other for other in usable if other != test]
        start = first(singles) or first([suspects]) or first([earlier]) or first([later])
        if start is None:
            raise _Flaky
        culprits = minimise(start, first)
        self._require_steady(culprits, test, finding["in_suite"])
        state = dict.fromkeys(
            line for culprit in culprits for line in self._state(culprit, test) + self._imports(culprit)
        )
        finding.update(culprits=culprits, state=list(state), command=self.suite.command(self._with(culprits, test)))

    def _effects(self, test: str) -> dict[str, Any]:
        effects = self._in_suite[test].effects.get(test) if test in self._in_suite else None
        return effects or {"changes": [], "compiled": []}

    def _state(self, other: str, test: str) -> list[str]:
        """What ``other`` left behind that could reach ``test``."""
        effects, needed = self._effects(other), self._effects(test)["compiled"]
        # A test that compiled nothing may have been served from the cache.
        shared = [frame for frame in effects["compiled"] if frame in needed or not needed]
        changes = [f"{change['state']}: {Finding(**change).change}" for change in effects["changes"]]
        return changes + [f"Dynamo's cache for {frame}" for frame in shared]

    def _imports(self, other: str) -> list[str]:
        survey = next(iter(self._in_suite.values()))
        return [
            f"{leak['state']}: {Finding(**leak).change}, on import of {leak['owner']}"
            for leak in survey.leaks
            if other.startswith((f"{leak['owner']}.", f"{leak['owner']}::"))
        ]

    def _confirm(self, test: str, finding: dict[str, Any]) -> bool:
        """Run the printed command, and the test alone, in new interpreters."""
        progress.show(f"Confirming {test} in a fresh interpreter")
        jobs = [self._job(finding["culprits"], test, fresh=True), self._job([], test, fresh=True)]
        after, alone = self.suite.run_each(jobs)
        agrees = (_verdict(after, test), _verdict(alone, test)) == (finding["in_suite"], finding["alone"])
        finding["confirmed"] = agrees and after.suite.get("by_name", True)
        return bool(agrees)

    def report(self) -> dict[str, Any]:
        findings = [finding for finding in self._findings.values() if finding["kind"]]
        return {"tests": self._checked, "findings": findings, "always_fail": self._always_fail}

    @staticmethod
    def has_findings(report: dict[str, Any]) -> bool:
        return bool(report["findings"])

    @staticmethod
    def lines(report: dict[str, Any]) -> Iterator[str]:
        for finding in report["findings"]:
            yield f"{finding['test']} {_HEADLINES[finding['kind']]}"
            if finding["message"]:
                yield f"  Failure: {finding['message']}"
            if finding["culprits"]:
                yield "  Fails after:" if finding["kind"] == "polluted" else "  Passes after:"
                yield from (f"    {culprit}" for culprit in finding["culprits"])
                yield "  State involved:" + ("" if finding["state"] else " not known; it may not be torch's")
                yield from (f"    {line}" for line in finding["state"])
            if finding["command"] and finding["kind"] != "flaky":
                status = "confirmed in a fresh interpreter" if finding["confirmed"] else "not confirmed"
                yield f"  Reproduce ({status}):"
                yield f"    {finding['command']}"
            yield ""
        for entry in report["always_fail"]:
            yield f"{entry['test']} fails both alone and in the suite: {entry['message']}"
        flaky = sum(finding["kind"] == "flaky" for finding in report["findings"])
        dependent = len(report["findings"]) - flaky
        yield f"Checked {report['tests']} test(s): {dependent} depend on order" + (
            f", {flaky} flaky." if flaky else "."
        )
