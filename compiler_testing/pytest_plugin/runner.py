"""pytest as the runner: it gives the base classes their options, and puts leaks on the running test's report."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import pytest

from .._base.findings import Finding
from .._base.options import Options, attributes_of
from .._base.runner import WARNING_FILTERS, CompileCost, Runner
from . import internals
from .options import is_isolated, options_at, options_of_class_or_function


def _is_about_leaks(error: BaseException) -> bool:
    return hasattr(error, "compiler_leaks") or any(map(_is_about_leaks, getattr(error, "exceptions", None) or ()))


class PytestRunner(Runner):
    def __init__(self, config: pytest.Config) -> None:
        super().__init__()
        self.on_leak = config.option.compiler_on_leak
        self.item: pytest.Item | None = None
        self.is_sharing = False
        if config.pluginmanager.has_plugin("warnings"):
            self.own_state = (WARNING_FILTERS,)
        self._is_calling = self._fails_run = False
        self._findings: list[Finding] = []
        self._costs: list[CompileCost] = []
        self._from_conftests: dict[Path, Options] = {}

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
        options = self.options_for_item(self.item, test)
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

    def collect(self, findings: Sequence[Finding], is_late: bool) -> None:
        for found in findings:
            owner = found.owner if is_late else self.name_of(found.owner, found.kind)
            self._findings.append(dataclasses.replace(found, owner=owner))

    def forget_findings(self) -> None:
        """Drop what a fork has inherited, as its parent reports that."""
        self._findings, self._costs = [], []

    def should_fork(self, test: Any) -> bool:
        is_pytests = self.item is not None and type(test) is getattr(self.item, "cls", None)
        return not is_pytests and super().should_fork(test)  # the plugin starts the processes of pytest's own tests

    def objects_of_test(self) -> list[Any]:
        return internals.own_objects(self.item) if self.item else []

    def fail_run(self, error: Exception) -> Exception | None:
        """Leave it to the summary, as pytest would pin an error on the owner's last test."""
        if self._is_calling:  # the owner is of a run within this test
            return error
        self._fails_run = True
        return None

    def on_compiles(self, costs: Sequence[CompileCost]) -> None:
        if not self.is_sharing:  # or there is nothing left to advise
            self._costs += costs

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
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        """Put the findings on the report as plain data, which pytest-xdist can send to the summary."""
        report = yield
        if hasattr(report, "wasxfail") and call.excinfo and _is_about_leaks(call.excinfo.value):
            report.outcome = "failed"  # a leak is not the failure that was expected
            del report.wasxfail
        if call.when == "teardown":
            if self._findings:
                report.compiler_leaks = [found.plain() for found in self._findings]
                report.compiler_fails_run = self._fails_run
            if self._costs:
                report.compiler_costs, self._costs = list(map(list, self._costs)), []
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Drop findings once a report that has them is logged. That of a test which is run again may never be."""
        del self._findings[: len(getattr(report, "compiler_leaks", ()))]
