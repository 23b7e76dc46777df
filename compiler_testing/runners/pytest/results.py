"""What the reports of a run add up to, and the files for machines: the JSON report and the JUnit properties."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import pytest

from ...report.baseline import UNLESS_CUT_SHORT, Observation
from ...report.findings import REPORT_VERSION, Finding
from ...report.operator_table import OperatorResult
from .runner import FAILING, LEAKS, NOTICES, OBSERVATIONS, OPERATORS, PytestRunner

_MAX_MESSAGE = 300


def message_of(report: pytest.TestReport) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    return str(crash.message if crash else report.longreprtext)


class Results:
    """A plugin of the process that prints the summary. Dicts serve as sets that keep their order."""

    def __init__(self, runner: PytestRunner) -> None:
        self._runner = runner
        self.findings: dict[Finding, None] = {}
        self.notices: dict[str, None] = {}
        self.operators: list[OperatorResult] = []
        #: The classes, modules and fixtures whose leaks fail the run.
        self.failing: dict[str, None] = {}
        self.has_isolated = self.needs_seed = False
        self._waiting: dict[str, None] = {}
        self._failures: dict[str, str] = {}
        self._count = 0
        self._has_loaded_all = True
        self._crashed: set[str] = set()
        self._unless_cut_short: list[Observation] = []

    @property
    def _is_complete(self) -> bool:
        return self._has_loaded_all and not (self._waiting or self._crashed)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._has_loaded_all &= not report.failed

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._waiting = dict.fromkeys(item.nodeid for item in session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        if not self._count:  # a worker that replaces another collects again
            self._waiting = dict.fromkeys(ids)

    def pytest_keyboard_interrupt(self) -> None:
        self._has_loaded_all &= bool(self._count)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        findings = [Finding.from_plain(fields) for fields in getattr(report, LEAKS, ())]
        self.findings |= dict.fromkeys(findings)
        self.notices |= dict.fromkeys(getattr(report, NOTICES, ()))
        self.operators += map(OperatorResult._make, getattr(report, OPERATORS, ()))
        self.failing |= dict.fromkeys(getattr(report, FAILING, ()))
        for seen in map(Observation._make, getattr(report, OBSERVATIONS, ())):
            if seen.runs_needed == UNLESS_CUT_SHORT:
                self._unless_cut_short.append(seen)
                seen = seen._replace(run=None)
            self._runner.comparison(seen.baseline).add(seen)
        if report.failed:
            self._failures.setdefault(report.nodeid, message_of(report).strip().partition("\n")[0][:_MAX_MESSAGE])
        if report.when == "teardown" or report.nodeid in self._crashed:
            self._end_test(report, findings)

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str) -> None:
        self._crashed.add(crashitem)
        self._failures[crashitem] = "Its worker crashed"

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        if self._is_complete:
            for seen in self._unless_cut_short:
                self._runner.comparison(seen.baseline).add(seen)

    def _end_test(self, report: pytest.TestReport, findings: list[Finding]) -> None:
        """Count a test, and give it the properties that ``--junitxml`` writes."""
        if report.nodeid in self._waiting:
            del self._waiting[report.nodeid]
            self._count += 1
        properties = [("compiler_leak", f"{found.label}: {found.state}: {found.change}") for found in findings]
        self.has_isolated |= hasattr(report, "compiler_follows_seed")
        if getattr(report, "compiler_follows_seed", False) and report.nodeid in self._failures:
            self.needs_seed = True
            properties.append(("compiler_seed", str(self._runner.run_seed())))
        if properties:
            report.user_properties = [*report.user_properties, *properties]

    def write_report(self, file: Path) -> None:
        """Write the report of ``leaks``. A normal run does not know lines, files, or what isolation has broken."""
        outcomes = dict.fromkeys(self._crashed, "crashed")
        not_passed = [
            {"test": test, "outcome": outcomes.get(test, "failed"), "message": message, "broken_by_isolation": None}
            for test, message in self._failures.items()
        ]
        document: dict[str, Any] = {
            "version": REPORT_VERSION,
            "command": "leaks",
            "runner": "pytest",
            "complete": self._is_complete,
            "not_run": list(self._waiting),
            "files": [],
            "tests": self._count,
            "leaks": [found.plain() for found in self.findings],
            "not_passed": not_passed,
        }
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(document, indent=2) + "\n")
