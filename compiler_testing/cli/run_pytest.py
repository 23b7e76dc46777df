"""Collecting and running a trial's tests with pytest."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Generator
from typing import Any

import pytest

from .worker import Session

_PLUGIN = "compiler_testing.pytest_plugin"
_MAX_IDS_AS_ARGUMENTS = 20  # pytest matches each against the whole module, which gets slow


def _id(item: pytest.Item) -> str:
    """The node id, relative to the working directory as the command line needs it."""
    return "::".join([os.path.relpath(item.path), *item.nodeid.split("::", 1)[1:]])


def _in_file_order() -> list[str]:
    """Options that keep other plugins from shuffling or spreading the tests."""
    options = {"pytest_randomly": ["-p", "no:randomly"], "xdist": ["-n0"]}
    return [word for plugin, words in options.items() if importlib.util.find_spec(plugin) for word in words]


class _Reporter:
    def __init__(self, session: Session, arguments: list[str]) -> None:
        self.session, self.arguments = session, arguments
        self.problems: list[str] = []
        self.is_loaded = False
        self.verdict = ("passed", "")
        self.ids: dict[str, str] = {}

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        config.option.maxfail = 0
        config.option.usepdb = False

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        if not isinstance(collector, pytest.Module):
            return (yield)
        with self.session.importing(collector.path.stem, os.path.relpath(collector.path)):
            return (yield)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.problems.append(f"{report.nodeid}:\n{report.longreprtext}")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        yield
        job = self.session.job
        if "tests" in job and not job.get("fresh"):  # a fresh trial is the printed command, to the letter
            by_id = {_id(item): item for item in items}
            items[:] = [by_id[test] for test in job["tests"] if test in by_id]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        if not self.problems:
            self.is_loaded = True
            self.ids = {item.nodeid: _id(item) for item in session.items}
            options = [word for word in self.arguments if word not in session.config.args]
            self.session.loaded(list(self.ids.values()), options=options)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self.verdict = ("passed", "")
        self.session.send(started=self.ids[item.nodeid])
        result = yield
        if self.session.finished(self.ids[item.nodeid], *self.verdict):
            item.session.shouldstop = "the trial is over"
        return result

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if leaks := getattr(report, "compiler_leaks", None):
            self.session.send(leaks=[leak | {"owner": self.ids.get(leak["owner"], leak["owner"])} for leak in leaks])
        if self.verdict[0] != "failed" and not report.passed and not hasattr(report, "wasxfail"):
            crash = getattr(report.longrepr, "reprcrash", None)
            self.verdict = report.outcome, crash.message if crash else report.longreprtext


def run(session: Session) -> None:
    job = session.job
    if (tests := job.get("tests")) is None:
        arguments = [*_in_file_order(), *job["targets"]]
    elif job.get("fresh") or len(tests) <= _MAX_IDS_AS_ARGUMENTS:
        arguments = [*job["suite"]["options"], *tests]
    else:
        arguments = [*job["suite"]["options"], *dict.fromkeys(test.partition("::")[0] for test in tests)]
    own = ["-q", "--tb=short", "-o", f"cache_dir={os.path.join(session.folder, 'pytest')}"]
    own += ["-W", "ignore::pytest.PytestAssertRewriteWarning"]  # a fork has the plugins imported already
    if session.mode == "leaks":
        own += ["-p", _PLUGIN, "--compiler-isolate", "--compiler-on-leak=warn"]
    reporter = _Reporter(session, arguments)
    status = pytest.main([*own, *arguments], plugins=[reporter])
    if not reporter.is_loaded:
        session.send(
            error="\n".join(reporter.problems) or f"pytest exited with status {int(status)}:\n{session.output()}"
        )
