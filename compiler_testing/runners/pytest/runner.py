"""pytest as the runner: it gives the base classes their options, and puts leaks on the running test's report."""

from __future__ import annotations

import base64
import dataclasses
import os
import pickle
import shlex
import traceback
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any

import pytest

from ..._base.options import Options, attributes_of, beside, check_on_leak, is_ours, may_fork
from ..._base.origin import Origin, author
from ...report.baseline import Observation
from ...report.events import BackendUsed, CompileCost, FailingOwner, Notice
from ...report.runner import ORDER, WARNING_FILTERS, Runner
from ...report.survey import Surveyed, SurveyScope
from ..default_backend import look_for_backend
from . import internals
from .options import class_of, is_isolated, options_at, options_of_class_or_function

_CARRIED, _ANNOUNCED = "compiler_events", "compiler_operator"


def _packed(events: Iterable[object]) -> list[str]:
    """Turn events into text, which every plugin can send or store."""
    return [base64.b64encode(pickle.dumps(event)).decode() for event in events]


def _unpacked(texts: Iterable[str]) -> list[object]:
    return [pickle.loads(base64.b64decode(text)) for text in texts]


def events_of(report: pytest.TestReport) -> list[object]:
    """List the events that a report carries. Nearly all are on that of the teardown."""
    return _unpacked([*getattr(report, _ANNOUNCED, ()), *getattr(report, _CARRIED, ())])


def carry_over(source: pytest.TestReport, target: pytest.TestReport) -> None:
    setattr(target, _CARRIED, [*getattr(target, _CARRIED, ()), *getattr(source, _CARRIED, ())])


def _is_about_leaks(error: BaseException) -> bool:
    return hasattr(error, "compiler_leaks") or any(map(_is_about_leaks, getattr(error, "exceptions", None) or ()))


def _is_leak_with_no_line(error: BaseException) -> bool:
    authors = [author(frame.f_globals) for frame, _ in traceback.walk_tb(error.__traceback__)]
    return hasattr(error, "compiler_leaks") and Origin.TESTS not in authors


class PytestRunner(Runner):
    def __init__(self, config: pytest.Config) -> None:
        #: The events that no report has yet taken to the summary.
        self.pending: list[object] = []
        super().__init__(self.pending.append)
        self.on_leak, self.seed = config.option.compiler_on_leak, config.option.compiler_seed
        self._config = config
        self.item: pytest.Item | None = None
        self.is_sharing = False
        #: The names of what the running test's module has set at its top level.
        self.top_level: list[str] = []
        if config.pluginmanager.has_plugin("warnings"):
            self.own_state = (WARNING_FILTERS,)
        self._is_calling = False
        self._from_conftests: dict[Path, Options] = {}
        try:
            self._read_settings()
        except ValueError as error:
            raise pytest.UsageError(str(error)) from None

    def _read_settings(self) -> None:
        """Take the ini file's defaults, and refuse a bad setting before any test has run."""
        self.default_on_leak = check_on_leak("compiler_on_leak", self._config.getini("compiler_on_leak"))
        ini_file = self._config.inipath or self._config.rootpath / "pytest.ini"
        self.default_baseline = beside(ini_file, self._config.getini("compiler_baseline")) or None
        _ = self.is_accepting, may_fork()
        if self.baseline:
            self.report.comparison(self.baseline)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        """Take the seed of pytest-xdist's controller, or that of pytest-randomly."""
        self.seed = getattr(self._config, "workerinput", {}).get("compiler_seed", self.seed)
        if self.seed is None:
            self.seed = self._config.getoption("randomly_seed", None)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["compiler_seed"] = self.run_seed()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        """Hand over the events that no report has taken. What they say of an owner is incomplete, and is dropped."""
        self.finish_survey()
        events = [event for event in self.pending if isinstance(event, Notice | BackendUsed | Surveyed | SurveyScope)]
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput[_CARRIED] = _packed(events)
        for event in events:
            self.report.add(event)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        for event in _unpacked(getattr(node, "workeroutput", {}).get(_CARRIED, ())):
            self.report.add(event)

    def pytest_collection_finish(self) -> None:
        look_for_backend()  # pytest-xdist's controller imports no tests, which may be what registers it

    def seed_for(self, owner: str, kind: str) -> str:
        attempt = getattr(self.item, "execution_count", 1) if kind == "test" else 1  # a fork cannot count by itself
        return f"{super().seed_for(owner, kind)} {attempt}"

    def how_to_replay(self) -> str:
        randomly = self._config.getoption("randomly_seed", self.run_seed())
        other = f" --randomly-seed={randomly}" if randomly != self.run_seed() else ""
        return f"To draw the same random numbers again, pass --compiler-seed={self.run_seed()}{other}"

    def _name_of_running_test(self) -> str | None:
        """Give the name under which pytest finds the test from the folder in which it was started."""
        if self.item is None or self.item.parent is None:
            return None
        file = os.path.relpath(self.item.path, self._config.invocation_params.dir)
        return "::".join([file, *self.id_of(self.item.nodeid).split("::", 1)[1:]])

    def command_for(self, test: str) -> str:
        name = self._name_of_running_test()
        return shlex.join(["python", "-m", "pytest", name]) if name else super().command_for(test)

    def order_command(self, test: str) -> str:
        if not (name := self._name_of_running_test()):
            return super().order_command(test)
        folder = str(self._config.invocation_params.dir)
        targets = [word for word in self._config.args if word != folder]
        switches = {"--pyargs": self._config.option.pyargs, "--compiler-isolate": self._config.option.compiler_isolate}
        options = [switch for switch, is_given in switches.items() if is_given]
        return shlex.join([*ORDER, "--pytest", "--test", name, *targets, *(["--", *options] if options else [])])

    def id_of(self, owner: str, baseline: str | None = None) -> str:
        if self.item and self.item.parent and owner == self.item.nodeid:
            return f"{self.item.parent.nodeid}::{self.item.name}"  # pytest-xdist may have added a group
        return owner if "/" in owner or owner.endswith(".py") else super().id_of(owner, baseline)

    def emit(self, event: object) -> None:
        if isinstance(event, Observation) and self._config.getoption("setuponly", False):  # no test's body runs
            event = event._replace(run=None)
        if not (isinstance(event, CompileCost) and self.is_sharing):  # or there is nothing left to advise
            super().emit(event)

    def show(self, level: int, message: str) -> None:
        if self.item is None or self.item.config.getoption("no_summary", True):  # or the summary has it
            super().show(level, message)

    def _with_conftests(self, item: pytest.Item, options: Options) -> Options:
        if item.path not in self._from_conftests:
            given = Options()
            for rows in item.ihook.pytest_compiler_extra_state(config=item.config):
                given = given.overridden(extra_state=rows)
            self._from_conftests[item.path] = given
        return options.overridden(extra_state=self._from_conftests[item.path].extra_state or None)

    def options_for_item(self, item: pytest.Item, test_or_class: Any) -> Options:
        options = self._with_conftests(item, options_at(item, test_or_class))
        self.is_sharing = options.reuse_compiled
        return options

    def options_for(self, test: Any) -> Options:
        if self.item is None or type(test) is not getattr(self.item, "cls", None):  # a test that this one runs
            return super().options_for(test)
        options = dataclasses.replace(self.options_for_item(self.item, test), survey=())  # the plugin does that
        if is_isolated(self.item):  # the plugin's own scope has the rest, and clears it ahead of the fixtures
            own = Options().overridden(extra_state=attributes_of(test).get("extra_state"))
            options = dataclasses.replace(options, extra_state=own.extra_state)
        return options

    def options_for_class(self, cls: type) -> Options:
        node = self.item.getparent(pytest.Class) if self.item else None
        if self.item is None or node is None or node.obj is not cls:
            return super().options_for_class(cls)
        own = self._with_conftests(self.item, super().options_for_class(cls))  # a marker's rows are for tests only
        return dataclasses.replace(options_at(node, cls), extra_state=own.extra_state)

    def packages_of(self, test: pytest.Item) -> tuple[str, ...]:
        return options_of_class_or_function(test).watch_packages

    def name_of(self, owner: str, kind: str) -> str:
        if kind != "test" or not self.item or owner.startswith(self.item.nodeid):
            return owner
        _, is_subtest, subtest = owner.partition(f".{self.item.name} ")
        return self.item.nodeid + (f" {subtest}" if is_subtest else "")

    def should_fork(self, test: Any) -> bool:
        is_pytests = self.item is not None and type(test) is getattr(self.item, "cls", None)
        return not is_pytests and super().should_fork(test)  # the plugin starts the processes of pytest's own tests

    def real_stderr(self) -> int | None:
        return internals.real_stderr(self._config)

    def objects_of_test(self) -> list[Any]:
        return internals.own_objects(self.item) if self.item else []

    def fail_run(self, error: Exception) -> Exception | None:
        """Leave it to the summary, as pytest would pin an error on the owner's last test."""
        if self._is_calling:  # the owner is of a run within this test
            return error
        for found in vars(error)["compiler_leaks"]:
            self.emit(FailingOwner(found.label))
        return None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self.item = item
        try:
            return (yield)
        finally:
            self.item = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, object, object]:
        __tracebackhide__ = True
        self._is_calling = True
        try:
            return (yield)
        finally:
            self._is_calling = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        """Put the events on the report, which pytest-xdist can send to the summary."""
        report = yield
        if hasattr(report, "wasxfail") and call.excinfo and _is_about_leaks(call.excinfo.value):
            report.outcome = "failed"  # a leak is not the failure that was expected
            del report.wasxfail
        if report.failed and call.excinfo and _is_leak_with_no_line(call.excinfo.value):
            report.longrepr = call.excinfo.getrepr(style="value")  # pytest shows all frames if all are hidden
        if call.when == "setup" and (unrun := getattr(class_of(item), "_compiler_testing_unrun", None)):
            setattr(report, _ANNOUNCED, _packed(filter(None, [unrun(item.name)])))  # its process may never end
        if call.when == "teardown":
            if self.pending:
                setattr(report, _CARRIED, _packed(self.pending))
            cls = class_of(item)
            if is_isolated(item) or is_ours(cls):
                report.compiler_follows_seed = not is_ours(cls) or getattr(cls, "seed", None) is None
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Drop events once a report that has them is logged. The report of a test that is run again may never be."""
        del self.pending[: len(getattr(report, _CARRIED, ()))]
