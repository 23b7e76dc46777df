"""The end of a run: its files, its exit status, and a summary that fits a screen."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
from pathlib import Path
from typing import Any

import pytest

from ...report.baseline import ACCEPT_VARIABLE, BaselineError
from ...report.findings import list_by_object, list_by_state
from ...report.operator_table import table
from ...report.runner import BASELINE_VARIABLE
from .results import Results
from .runner import PytestRunner

_MAX_LINES, _MAX_WIDTH, _MAX_MODULES, _MAX_FAILING = 30, 200, 5, 3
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
        costs = getattr(report, "compiler_costs", ())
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


def _report_file(config: pytest.Config) -> Path | None:
    if config.option.compiler_report is None:
        return None
    file: Path = config.invocation_params.dir / os.path.expanduser(config.option.compiler_report)
    folder = next(parent for parent in file.parents if parent.exists())
    if file.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise pytest.UsageError(
            f"--compiler-report cannot write to {file}. Give a file in a folder that can be written."
        )
    return file


class Summary:
    def __init__(self, config: pytest.Config, runner: PytestRunner) -> None:
        self._config, self._runner, self._results = config, runner, Results(runner)
        config.pluginmanager.register(self._results, "compiler-results")
        self._report = _report_file(config)
        #: What has become of the baselines, and what has gone wrong in writing a file.
        self.about_baselines: list[str] = []
        self._errors: list[str] = []
        self._modules: dict[str, _ModuleTimes] = collections.defaultdict(_ModuleTimes)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._modules[report.nodeid.partition("::")[0]].add(report)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        try:
            self.about_baselines = self._runner.settle_baselines() if self._results.has_isolated else []
        except BaselineError as error:
            self._errors.append(str(error))
        try:
            if self._report:
                self._results.write_report(self._report)
        except OSError as error:
            self._errors.append(f"--compiler-report could not write to {self._report}: {error}")
        if (self._results.failing or self._errors) and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _idle_switches(self) -> list[str]:
        """List what has been asked for, and has had no test to apply to."""
        if self._results.has_isolated or not self._modules:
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
        with contextlib.suppress(AttributeError, OSError):  # there may be no cache
            file = self._report or self._config.cache.mkdir("compiler_testing") / "leaks.json"
            if not self._report:
                self._results.write_report(file)
            return f"All {len(self._results.findings)} are in {file}"
        return f"To get all {len(self._results.findings)}, pass --compiler-report=FILE"

    def _show_leaks(self, terminal: Any) -> None:
        terminal.section("compiler state leaks", yellow=True)
        lines = list(list_by_state(self._results.findings))
        if len(lines) > _MAX_LINES:
            lines = [line[:_MAX_WIDTH] for line in list_by_object(self._results.findings, _MAX_LINES - 1)]
            lines.append(self._where_all_are())
        for line in lines:
            terminal.line(line)
        terminal.section('"python -m compiler_testing leaks --pytest" finds the lines', yellow=True)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        notices = list(self._results.notices)
        if switches := self._idle_switches():
            notices.append(f"{' and '.join(switches)} had no effect, as no test was isolated. Add --compiler-isolate.")
        for notice in notices:
            terminalreporter.line(notice, yellow=True)
        self._show_repeated_compiles(terminalreporter)
        if self._results.findings:
            self._show_leaks(terminalreporter)
        if self._results.operators:
            terminalreporter.section("operators")
            terminalreporter.line("\n".join(table(self._results.operators)))
        for line in self.about_baselines:
            terminalreporter.line(line, green=True)
        if failing := list(self._results.failing):
            more = f" and {len(failing) - _MAX_FAILING} more" if len(failing) > _MAX_FAILING else ""
            terminalreporter.line(
                f"The run fails for the leaks of {', '.join(failing[:_MAX_FAILING])}{more}.", red=True
            )
        for error in self._errors:
            terminalreporter.line(error, red=True)
        if self._results.needs_seed:
            terminalreporter.line(self._runner.how_to_replay())
