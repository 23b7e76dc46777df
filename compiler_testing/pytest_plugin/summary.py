"""The closing summary: leaks by state, and modules that would gain from ``reuse_compiled``."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any

import pytest

from .._base.findings import Finding, list_by_state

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


class Summary:
    def __init__(self) -> None:
        self._findings: list[Finding] = []
        self._notice: str | None = None
        self._fails_run = False
        self._modules: dict[str, _ModuleTimes] = collections.defaultdict(_ModuleTimes)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._findings += [Finding.from_plain(fields) for fields in getattr(report, "compiler_leaks", ())]
        self._notice = self._notice or getattr(report, "compiler_notice", None)
        self._modules[report.nodeid.partition("::")[0]].add(report)
        self._fails_run |= getattr(report, "compiler_fails_run", False)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._fails_run and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._notice:
            terminalreporter.line(self._notice, yellow=True)
        whole_run = sum(times.seconds for times in self._modules.values())
        slow = {module: times for module, times in self._modules.items() if times.would_gain(whole_run)}
        if slow:
            terminalreporter.section("repeated compiles")
            for module, times in slow.items():
                terminalreporter.line(
                    f"{module}: {len(times.repeaters)} tests spent {times.repeated_seconds:.1f} s "
                    "compiling frames that an earlier test had compiled"
                )
            terminalreporter.line(
                "To share it, set reuse_compiled=True on the compiler_isolate marker or on the class."
            )
        if self._findings:
            terminalreporter.section("compiler state leaks", yellow=True)
            for line in list_by_state(self._findings):
                terminalreporter.line(line)
            terminalreporter.section('"python -m compiler_testing leaks --pytest" finds the lines', yellow=True)
        if self._fails_run:
            terminalreporter.line(
                'The run fails, as on_leak is "fail" for a class, a module or a fixture that is listed above.', red=True
            )
