"""The end of a run: its files, its exit status, and a summary that fits a screen."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import pytest

from ...report.baseline import ACCEPT_VARIABLE
from ...report.events import CompileCost
from ...report.files import replace_file
from ...report.operator_table import table
from ...report.report import REPORT_VARIABLE, why_unwritable
from ...report.runner import BASELINE_VARIABLE
from ...report.summary import leaks_by_state
from ..default_backend import about_backend
from .results import Results
from .runner import PytestRunner, events_of

_MAX_MODULES, _MAX_FAILING = 5, 3
_NEED_ISOLATION = ("--compiler-report", "--compiler-seed", "--compiler-on-leak")
# Advice is worth reading from this many seconds and tests, and this share of the module's time and of the run's.
_WORTH_SECONDS, _WORTH_TESTS, _SHARE_OF_MODULE, _SHARE_OF_RUN = 1.0, 3, 0.25, 0.05


@dataclasses.dataclass
class _ModuleTimes:
    seconds: float = 0  # of its tests, less each frame's first compile, which no option saves
    repeated_seconds: float = 0
    repeaters: set[str] = dataclasses.field(default_factory=set)
    frames: set[str] = dataclasses.field(default_factory=set)

    def add(self, report: pytest.TestReport) -> None:
        self.seconds += report.duration
        costs = [event for event in events_of(report) if isinstance(event, CompileCost)]
        for frame, seconds in costs:
            if frame in self.frames:
                self.repeated_seconds += seconds
                self.repeaters.add(report.nodeid)
            else:
                self.seconds -= seconds
        self.frames.update(frame for frame, _ in costs)

    def would_gain(self, whole_run: float) -> bool:
        worth = max(_WORTH_SECONDS, _SHARE_OF_MODULE * self.seconds, _SHARE_OF_RUN * whole_run)
        return self.repeated_seconds >= worth and len(self.repeaters) >= _WORTH_TESTS


def _report_file(config: pytest.Config, runner: PytestRunner) -> Path | None:
    name = config.option.compiler_report or runner.variable(REPORT_VARIABLE)
    file = config.invocation_params.dir / os.path.expanduser(name)
    if name and (problem := why_unwritable(file)):
        raise pytest.UsageError(
            f"{'--compiler-report' if config.option.compiler_report else REPORT_VARIABLE} {problem}"
        )
    return file if name else None


class Summary:
    def __init__(self, config: pytest.Config, runner: PytestRunner) -> None:
        self._config, self._runner, self._report, self._results = config, runner, runner.report, Results(runner)
        config.pluginmanager.register(self._results, "compiler-results")
        self._file = _report_file(config, runner)
        self._about_baselines: list[str] = []
        self._modules: dict[str, _ModuleTimes] = collections.defaultdict(_ModuleTimes)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._modules[report.nodeid.partition("::")[0]].add(report)

    @property
    def _has_had_effect(self) -> bool:
        return self._results.has_isolated or bool(self._report.survey_scopes)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._modules and (notice := about_backend(self._report)):
            self._report.add(notice)
        if self._has_had_effect:
            self._about_baselines = self._report.settle_baselines(self._runner.is_accepting)
        if self._file:
            self._report.write(self._file, self._report.document("pytest"))
        fails = self._report.failing or self._report.why_it_fails()
        if fails and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _idle_switches(self) -> list[str]:
        """List what has been asked for, and has had no test to apply to."""
        if self._has_had_effect or not self._modules:
            return []
        given = self._config.invocation_params.args
        switches = [switch for switch in _NEED_ISOLATION if any(str(word).startswith(switch) for word in given)]
        others = {
            "compiler_on_leak": self._runner.default_on_leak != "warn",
            "compiler_baseline": self._runner.default_baseline,
            f"${BASELINE_VARIABLE}": self._runner.variable(BASELINE_VARIABLE),
            f"${ACCEPT_VARIABLE}": self._runner.is_accepting,
        }
        return switches + [name for name, is_given in others.items() if is_given]

    def _show_repeated_compiles(self, terminal: Any) -> None:
        whole_run = sum(times.seconds for times in self._modules.values())
        slow = [(module, times) for module, times in self._modules.items() if times.would_gain(whole_run)]
        if slow:
            terminal.section("repeated compiles")
            for module, times in sorted(slow, key=lambda pair: -pair[1].repeated_seconds)[:_MAX_MODULES]:
                terminal.line(
                    f"{module}: {len(times.repeaters)} tests spent {times.repeated_seconds:.1f} s "
                    "compiling frames that an earlier test had compiled"
                )
            terminal.line("To share it, set reuse_compiled=True on the compiler_isolate marker or on the class.")

    def _where_all_are(self) -> str:
        """Say where the whole list is, which is in pytest's cache unless a file has been asked for."""
        count = len(self._report.findings)
        with contextlib.suppress(AttributeError, OSError):  # there may be no cache
            file = self._file or self._config.cache.mkdir("compiler_testing") / "leaks.json"
            if not self._file:
                replace_file(file, json.dumps(self._report.document("pytest"), indent=2))
            return f"All {count} are in {file}"
        return f"To get all {count}, pass --compiler-report=FILE"

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminal, report = terminalreporter, self._report
        notices = [notice.text for notice in report.notices if not notice.fails_run]
        if switches := self._idle_switches():
            notices.append(f"{' and '.join(switches)} had no effect, as no test was isolated. Add --compiler-isolate.")
        for notice in notices:
            terminal.line(notice, yellow=True)
        self._show_repeated_compiles(terminal)
        if report.findings:
            terminal.section("compiler state leaks", yellow=True)
            terminal.line("\n".join(leaks_by_state(report.findings, self._where_all_are)))
            terminal.section('"python -m compiler_testing leaks --pytest" finds the lines', yellow=True)
        if operators := report.operators():
            terminal.section("operators")
            terminal.line("\n".join(table(operators)))
        if summary := report.survey_summary():
            terminal.section("compiler survey")
            terminal.line("\n".join(summary))
        for line in self._about_baselines:
            terminal.line(line, green=True)
        if failing := list(report.failing):
            more = f" and {len(failing) - _MAX_FAILING} more" if len(failing) > _MAX_FAILING else ""
            terminal.line(f"The run fails for the leaks of {', '.join(failing[:_MAX_FAILING])}{more}.", red=True)
        for error in report.why_it_fails():
            terminal.line(error, red=True)
        if self._results.needs_seed:
            terminal.line(self._runner.how_to_replay())
