"""Turning pytest's reports into the run's events, and giving the tests their JUnit properties."""

from __future__ import annotations

import pytest

from ...report.events import CRASHED, FAILED, PASSED, TIMED_OUT, Collected, CutShort, Ended, first_line
from ...report.findings import Finding
from ...report.operator_table import OperatorResult
from .runner import PytestRunner, events_of

_FROM_PYTEST_TIMEOUT = "Failed: Timeout"


def message_of(report: pytest.TestReport) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    return first_line(str(crash.message if crash else report.longreprtext))


def outcome_of_failure(report: pytest.TestReport) -> str:
    if getattr(report, "compiler_crashed", False):
        return CRASHED
    return TIMED_OUT if message_of(report).startswith(_FROM_PYTEST_TIMEOUT) else FAILED


class Results:
    """A plugin of the process that prints the summary, which fills that process's report."""

    def __init__(self, runner: PytestRunner) -> None:
        self._runner, self._report = runner, runner.report
        self.has_isolated = self.needs_seed = False

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._report.add(CutShort())

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._report.add(Collected(tuple(item.nodeid for item in session.items)))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        if not self._report.outcomes:  # a worker that replaces another collects again
            self._report.add(Collected(tuple(ids)))

    def pytest_keyboard_interrupt(self) -> None:
        if not self._report.outcomes:
            self._report.add(CutShort())

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str) -> None:
        self._report.add(Ended(crashitem, CRASHED, "Its worker crashed"))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        events = events_of(report)
        for event in events:
            self._report.add(event._replace(test=report.nodeid) if isinstance(event, OperatorResult) else event)
        if report.failed:
            self._report.add(Ended(report.nodeid, outcome_of_failure(report), message_of(report)))
        if report.when != "teardown":
            return
        self._report.add(Ended(report.nodeid, PASSED))
        findings = [event for event in events if isinstance(event, Finding)]
        properties = [("compiler_leak", f"{found.label}: {found.state}: {found.change}") for found in findings]
        if any(isinstance(event, OperatorResult) for event in events):
            results = [result for result in self._report.operators() if result.test == report.nodeid]
            properties += [pair for result in results for pair in result.properties()]
        self.has_isolated |= hasattr(report, "compiler_follows_seed")
        if getattr(report, "compiler_follows_seed", False) and self._report.has_failed(report.nodeid):
            self.needs_seed = True
            properties.append(("compiler_seed", str(self._runner.run_seed())))
        if properties:
            report.user_properties = [*report.user_properties, *properties]
