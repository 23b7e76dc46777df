"""``own_process`` under pytest.

The parent sets up the wider fixtures, and forks in the middle of the test's set-up. The child goes on as pytest would,
and sends its reports instead of logging them. The parent gives those out as its own, and tears the wider fixtures down.
"""

from __future__ import annotations

import functools
import unittest
from collections.abc import Callable, Generator
from typing import Any

import pytest

from ..._base.patching import OpenBlocks
from ..._base.processes.forking import why_no_fork
from ...report.runner import SEED_VARIABLE
from ..own_process.child import OwnProcess, prepare
from . import internals
from .options import has_own_process
from .other_plugins import OtherPlugins
from .own_process_child import Anew, Marks, Reported, divert, key_of, send_notes, stopped_by
from .runner import PytestRunner, carry_over

Phase = Callable[..., pytest.TestReport]

_SECONDS_TO_START = 120  # for a new interpreter, with its imports


def _merged(own: Any, wider: Any) -> Any:
    """Return the teardown of the test, and that of the fixtures that ended with it."""
    if wider.failed and own.failed:
        own.sections.append(("Error in the teardown of wider fixtures", wider.longreprtext))
    elif wider.failed:
        own.outcome, own.longrepr = wider.outcome, wider.longrepr
    own.sections += [section for section in wider.sections if section[0].endswith("teardown")]
    own.duration += wider.duration
    carry_over(wider, own)
    return own


class _Run:
    """One run of one test."""

    def __init__(self, item: Any, runner: PytestRunner, fixtures: set[Any], timeout: Any) -> None:
        """``timeout`` has the settings of pytest-timeout's timer, if one is running."""
        self.item, self._runner, self._fixtures, self.timeout = item, runner, fixtures, timeout
        self.process: OwnProcess | None = None
        self.reports: list[pytest.TestReport] = []
        self.ending: str | None = None  # what to blame if a report is missing
        self.marks: dict[str, Any] = {}
        self.output: list[tuple[str, str]] = []

    def split(self, set_up: Callable[[], None]) -> None:
        """Fork, in the place of the item's own set-up."""
        __tracebackhide__ = True
        del self.item.setup
        internals.skip_own_set_up(self.item)
        if not why_no_fork():
            internals.set_up_wider_fixtures(self.item)
        process = self.process = OwnProcess()
        try:
            process.run(
                self._anew, {SEED_VARIABLE: str(self._runner.run_seed())}, internals.real_stderr(self.item.config)
            )
        except (Exception, pytest.fail.Exception) as error:  # such as a timeout
            self.ending = f"{type(error).__name__}: {error}"
        internals.restart_faulthandler_timeout(self.item.config)
        if not process.is_inside:
            return self._take(process)
        divert(self.item.config, process)
        self._runner.pending.clear()  # the parent reports those
        self._parents_finalizers = internals.leave_wider_teardown_to_parent(self.item, self._fixtures)
        self.others = OtherPlugins(self.item)
        if process.relay.coverage and self.item.config.getoption("cov_context", None) == "test":
            process.relay.coverage.switch_context(f"{self.item.nodeid}|setup")
        return set_up()

    def _anew(self, obstacle: str) -> Anew:
        item, invocation = self.item, self.item.config.invocation_params
        if self.timeout:  # the child has a timer of its own, and this one is only for one that fails to stop it
            item.ihook.pytest_timeout_cancel_timer(item=item)
            longer = self.timeout._replace(timeout=self.timeout.timeout + _SECONDS_TO_START)
            item.ihook.pytest_timeout_set_timer(item=item, settings=longer)
        counts = {name: value for name, value in vars(item).items() if name == "execution_count"}
        return Anew(list(map(str, invocation.args)), str(invocation.dir), str(item.path), key_of(item), counts)

    def _take(self, process: OwnProcess) -> None:
        config = self.item.config
        for event in process.events(Reported, Marks):
            match event:
                case Reported(data):
                    self.reports.append(config.hook.pytest_report_from_serializable(config=config, data=data))
                case Marks(marks, stops):
                    self.marks = marks
                    for name, reason in stops.items():
                        setattr(self.item.session, name, reason)
        self.ending = self.ending or process.ending

    def report_of(self, when: str) -> pytest.TestReport | None:
        """Return the child's report of a phase. Those of subtests, which come first, are logged on the way."""
        while self.reports:
            report = self.reports.pop(0)
            report.nodeid = self.item.nodeid
            if type(report) is pytest.TestReport and report.when == when:
                return report
            if report.failed:
                internals.count_failed_subtest(self.item)
            self.item.ihook.pytest_runtest_logreport(report=report)
        stop = self.process and self.process.stop
        if stop and stop.exit:
            pytest.exit(*stop.exit)
        if stop and stop.is_interrupt:
            raise KeyboardInterrupt
        ending, self.ending = self.ending, None  # it fails only one phase
        if not ending:
            return None
        details: Any = ending
        item, outcome = self.item, "failed"
        if when == "call" and (reason := self._why_known(ending)):
            outcome, details = "skipped", (str(item.path), 0, f"Skipped: {reason}")
        keywords = dict.fromkeys(item.keywords, 1)
        has_crashed = self.process is not None and ending == self.process.ending and not stop
        report = pytest.TestReport(item.nodeid, item.location, keywords, outcome, details, when, self.output)  # type: ignore[arg-type]
        vars(report)["compiler_crashed"] = has_crashed
        return report

    def _why_known(self, ending: str) -> str | None:
        """Tell a test case that keeps a baseline of crashes, and give its reason if it knows of this one."""
        try:
            case = internals.instance_of(self.item)
            if hasattr(case, "_compiler_testing_on_crash"):
                case._compiler_testing_on_crash(RuntimeError(ending))
        except unittest.SkipTest as skip:
            return str(skip)
        except RuntimeError:
            pass
        return None


class OwnProcesses:
    def __init__(self, config: pytest.Config, runner: PytestRunner) -> None:
        prepare()
        self._config, self._runner = config, runner
        self._run: _Run | None = None
        self._fixtures: set[Any] = set()  # the wider ones that have been set up
        self._timeouts: dict[pytest.Item, Any] = {}
        self._patches: OpenBlocks[None] = OpenBlocks()
        self._patches.enter(None, lambda: internals.around_each_phase(self._phase))

    def close(self) -> None:
        self._patches.leave(None)

    def _child_inside(self) -> OwnProcess | None:
        process = self._run and self._run.process
        return process if process and process.is_inside else None

    def _phase(self, original: Phase, item: Any, when: str, log: bool = True, **options: Any) -> pytest.TestReport:
        __tracebackhide__ = True
        if when == "setup" and item.config is self._config:
            timeout = self._timeouts.get(item)
            self._run = _Run(item, self._runner, self._fixtures, timeout) if has_own_process(item) else None
        run = self._run
        if run is None or run.item is not item:
            return original(item, when, log, **options)
        own = None
        if when == "setup":
            item.setup = functools.partial(run.split, item.setup)
        elif not self._child_inside():
            vars(item).update(run.marks)
        if when != "call" or self._child_inside():
            own = original(item, when, False, **options)
            vars(item).pop("setup", None)
        if child := self._child_inside():
            return self._in_child(child, run, own)
        report: pytest.TestReport = self._in_parent(run, when, own)
        if log:
            item.ihook.pytest_runtest_logreport(report=report)
        return report

    def _in_child(self, child: OwnProcess, run: _Run, report: Any) -> pytest.TestReport:
        item = run.item
        item.ihook.pytest_runtest_logreport(report=report)
        if report.when == "teardown":
            send_notes(child, item, run.others)
            internals.tear_down_the_rest(item)  # wider fixtures that the test has asked for by name
            child.leave()
        return report  # type: ignore[no-any-return]

    def _in_parent(self, run: _Run, when: str, own: Any) -> Any:
        if run.process is None:  # it was skipped, or a wider fixture has failed
            return own
        if when == "setup":
            run.output = own.sections  # what a crash has left in the files that capture output
        report = run.report_of(when)
        if when == "teardown":
            report = _merged(report, own) if report else own
        return report

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> None:
        if not settings.func_only:
            self._timeouts = {item: self._timeouts.get(item, settings)}

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> None:
        if fixturedef.scope != "function":
            self._fixtures.add(fixturedef)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        """End a child here. A child that gets this far must not go on as a second pytest."""
        try:
            return (yield)
        except BaseException as error:
            if child := self._child_inside():
                child.send(stopped_by(error))
                internals.tear_down_the_rest(item)  # as pytest does when its session ends
            raise
        finally:
            if child := self._child_inside():
                child.leave()
