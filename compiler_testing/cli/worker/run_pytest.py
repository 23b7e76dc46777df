"""Collecting and running a trial's tests with pytest."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from ..._base.processes.system import leave
from ...report.events import PASSED, SKIPPED
from ...report.findings import Finding
from ...report.runner import current_runner
from ...runners.pytest.internals import noting_teardown_errors, tear_down_the_rest
from ...runners.pytest.overrides import Overrides, options_for_a_command, point_at
from ...runners.pytest.results import message_of, outcome_of_failure
from ...runners.pytest.runner import PytestRunner, events_of
from .. import files, protocol
from ..protocol import Job, Mode, Test, chosen, labelled
from .session import Session
from .shared_imports import SharedImports

_PLUGIN = "compiler_testing.pytest_plugin"


class _Reporter:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.problems: list[str] = []
        self.is_loaded, self.stop_reason = False, ""
        self.verdict = PASSED, ""
        self.tests: dict[pytest.Item, Test] = {}
        self.owners: dict[str, str] = {}
        self.last: Any = None
        self.failed_teardowns: list[Any] = []

    @property
    def job(self) -> Job:
        return self.session.job

    def _path(self, node: pytest.Item | pytest.Collector) -> str:
        """Return a node's path relative to where the command was started, as a command line needs it."""
        return os.path.relpath(node.path, self.session.directory)

    def _described(self, item: pytest.Item) -> tuple[pytest.Item, str, str, str]:
        name = "::".join([self._path(item), *item.nodeid.split("::", 1)[1:]])
        return item, name, self._path(item), getattr(getattr(item, "cls", None), "__qualname__", "")

    def pytest_configure(self, config: pytest.Config) -> None:
        if self.session.isolates:
            config.getini("compiler_watch_packages").extend(self.job.invocation.watch_packages)

    def pytest_sessionstart(self) -> None:
        if isinstance(runner := current_runner(), PytestRunner):
            runner.enforces_baseline, runner.is_thorough = not self.session.isolates, True
            if self.job.mode is Mode.SURVEY:  # at once, as a later test may crash
                runner.sink = self.session.emit

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        config, may_extend_path = session.config, session.config.getoption("importmode") == "prepend"
        targets = [Path(os.path.abspath(word.partition("::")[0])) for word in config.args]
        if self.job.waits:
            self.session.wait_for_turn(SharedImports(targets[:1], with_conftests=True), may_extend_path)
        if self.job.mode is not Mode.SERVE:
            return
        shared = SharedImports(files.find(targets, config.getini("python_files")), with_conftests=True)
        if not self.session.serve(shared, may_extend_path):
            pytest.exit("The command has ended.")
        point_at(config, self.session.folder, _targets(self.job))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> Generator[None, Any, Any]:
        if self.session.is_served:
            with contextlib.suppress(Exception):
                tear_down_the_rest(session)
            self.session.send(protocol.Finished(self.conclude(exitstatus)))
            leave()
        return (yield)

    def conclude(self, status: int) -> str:
        """Tell the parent if the tests could not be loaded. Return why the run ended early, or an empty string."""
        if not self.is_loaded:
            unknown = f"pytest exited with status {int(status)}:\n{self.session.output()}"
            self.session.send(protocol.CannotLoad("\n".join(self.problems) or unknown))
        return self.stop_reason

    def _pass_on_imports(self, config: pytest.Config) -> None:
        """Send the findings of collection right away, as the first test may crash and lose its report."""
        if isinstance(runner := current_runner(), PytestRunner):
            for module in {event.owner for event in runner.pending if isinstance(event, Finding)}:
                self.owners[module] = os.path.relpath(config.rootpath / module, self.session.directory)
            self._pass_on(runner.pending)
            runner.pending.clear()

    def _pass_on(self, events: list[object]) -> None:
        """Send events to the command, with the tests and modules named as its command line names them."""
        for event in events if self.session.isolates else ():
            if isinstance(event, Finding):
                event = dataclasses.replace(event, owner=self.owners.get(event.owner, event.owner))
            self.session.emit(event)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        if not isinstance(collector, pytest.Module) or self.session.isolates:  # the plugin then watches modules
            return (yield)
        with self.session.importing(collector.path.stem, self._path(collector)):
            return (yield)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.problems.append(f"{report.nodeid}:\n{report.longreprtext}")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        if self.problems:
            return True
        tests = labelled(map(self._described, session.items))
        if self.job.tests is not None:
            found = chosen(tests, self.job.tests)
            # A printed command is run to the letter, in whatever order pytest gives it.
            order = {item: index for index, item in enumerate(session.items)}
            tests = dict(sorted(found.items(), key=lambda pair: order[pair[1]])) if self.job.by_name else found
        self.is_loaded, self.tests = True, {item: test for test, item in tests.items()}
        self.owners = {item.nodeid: test.name for test, item in tests.items()}
        self._pass_on_imports(session.config)
        self.last = next((item for test, item in tests.items() if test.label == self.job.until), None)
        packages = {name for item in self.tests for name in current_runner().packages_of(item)}
        invocation = dataclasses.replace(self.job.invocation, packages_of_tests=tuple(sorted(packages)))
        if self.job.tests is None:
            options = options_for_a_command(session.config, invocation.targets)
            invocation = dataclasses.replace(invocation, options=options)
        self.session.loaded(tests, invocation)
        session.config.option.tbstyle = "native"  # only the message is used, and pytest's own styles parse each file
        session.items[:] = self.session.up_to_last(tests).values()
        if self.job.mode is Mode.EACH_ALONE:
            self.session.run_each_alone(tests, self._run_alone)
            return True
        return None

    def _run_alone(self, test: Test, item: pytest.Item) -> None:
        item.session.items[:] = [item]
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=None)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        label, self.verdict = self.tests[item].label, (PASSED, "")
        self.session.hooks.approaching(label)
        self.session.started(label)
        result = yield
        self.session.ended(label, *self.verdict)
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Generator[None, object, object]:
        is_shared = self.last and fixturedef.argname in self.last.fixturenames and request.node in self.last.listchain()
        if not is_shared or request.scope == "function":
            return (yield)
        with self.session.hooks.setting_up_for_last_test():
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        with self.session.hooks.running_body():
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        with noting_teardown_errors(item) as self.failed_teardowns:
            return (yield)

    def pytest_keyboard_interrupt(self, excinfo: Any) -> None:
        self.stop_reason = excinfo.exconly()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._pass_on(events_of(report))
        is_wider = self.failed_teardowns and not any(isinstance(node, pytest.Item) for node in self.failed_teardowns)
        if report.outcome == "rerun":  # type: ignore[comparison-overlap]
            self.verdict = PASSED, ""
        elif report.failed and report.when == "teardown" and is_wider:
            self.session.send(protocol.TeardownFailed(self.session.last_test or "", message_of(report)))
        elif (
            self.verdict[0] in (PASSED, SKIPPED)
            and not report.passed
            and not (report.skipped and hasattr(report, "wasxfail"))
        ):
            self.verdict = outcome_of_failure(report) if report.failed else SKIPPED, message_of(report)


def _targets(job: Job) -> list[str] | None:
    """Return the files to collect, or None to collect what the arguments name."""
    if job.tests is None or job.by_name or job.imports_all:
        return None
    return list(dict.fromkeys(test.module for test in job.tests))


def run(session: Session) -> str:
    job = session.job
    arguments = list(job.invocation.targets)
    if job.tests is not None and job.by_name:
        arguments = [*job.invocation.options, *(test.name for test in job.tests)]
    end = arguments.index("--") if "--" in arguments else len(arguments)
    arguments[end:end] = ["-W", "ignore::pytest.PytestAssertRewriteWarning"]  # a fork has the plugins imported already
    if session.isolates:
        arguments[end:end] = ["-p", _PLUGIN, "--compiler-isolate", "--compiler-on-leak=warn"]
    if job.mode is Mode.SURVEY:
        arguments[end:end] = ["-p", _PLUGIN, *(f"--compiler-survey={package}" for package in job.invocation.survey)]
    reporter = _Reporter(session)
    overrides = Overrides(session.folder, _targets(job), tbstyle="short", verbose=-1, randomly_reset_seed=False)
    return reporter.conclude(pytest.main(arguments, plugins=[overrides, reporter]))
