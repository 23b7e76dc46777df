"""The child's side of ``own_process`` under pytest: what it sends, and how a new interpreter finds its test."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pickle
from typing import Any

import pytest

from ..._base.patching import patched
from ...report.events import Notice
from ..own_process.child import OwnProcess, Stopped
from . import internals
from .other_plugins import OtherPlugins
from .overrides import Overrides


@dataclasses.dataclass(frozen=True)
class Reported:
    data: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Marks:
    """What plugins have noted on the item about its phases, as pytest-rerunfailures does."""

    marks: dict[str, dict[str, bool]]
    #: The reasons that the test has given the session to stop.
    stops: dict[str, Any]

    @classmethod
    def of(cls, item: pytest.Item) -> Marks:
        tables = {name: value for name, value in vars(item).items() if type(value) is dict and "setup" in value}
        marks = {name: table for name, table in tables.items() if {*map(type, table.values())} == {bool}}
        stops = {name: getattr(item.session, name) for name in ("shouldstop", "shouldfail")}
        return cls(marks, {name: reason for name, reason in stops.items() if reason})


def stopped_by(error: BaseException) -> Stopped:
    arguments = (error.msg, error.returncode) if isinstance(error, pytest.exit.Exception) else None
    return dataclasses.replace(Stopped.by(error), exit=arguments)


def send_notes(process: OwnProcess, item: pytest.Item, others: OtherPlugins) -> None:
    """Send what plugins have noted about a test that has ended, or else say that it is lost."""
    process.send(Marks.of(item))
    for notice in others.notices():
        process.send(Notice(notice))


def _plain(value: Any) -> Any:
    try:
        pickle.dumps(value)
    except Exception:
        return [_plain(item) for item in value] if isinstance(value, list | tuple) else repr(value)
    return value


def divert(config: pytest.Config, process: OwnProcess) -> None:
    def send(report: pytest.TestReport) -> None:
        data = config.hook.pytest_report_to_serializable(config=config, report=report)
        process.send(Reported({name: _plain(value) for name, value in data.items()}))

    internals.divert_reports(config, send)


def key_of(item: pytest.Item) -> tuple[str, Any]:
    """Return what identifies a test in a new interpreter. Unlike its id, this is the same in every run."""
    assert item.parent is not None
    name = getattr(item, "originalname", item.name)  # pytest-xdist may have added a group to the id
    return f"{item.parent.nodeid}::{name}", getattr(getattr(item, "callspec", None), "indices", None)


@dataclasses.dataclass(eq=False)
class Anew:
    """Runs pytest again for one test, and is a plugin of that run."""

    arguments: list[str]
    directory: str
    file: str
    key: tuple[str, Any]
    #: What the parent's plugins have set on the item for this run of it.
    attributes: dict[str, Any]

    def __call__(self, process: OwnProcess) -> None:
        self._process, self._has_run = process, False
        os.chdir(self.directory)
        os.makedirs(folder := f"{process.child.stem}.pytest", exist_ok=True)
        overrides = Overrides(folder, [self.file], log_file=None)
        pytest.main([*self.arguments, "-W", "ignore::pytest.PytestAssertRewriteWarning"], plugins=[overrides, self])
        if not self._has_run:
            process.send(Stopped(f"A new interpreter could not find the test:\n{self._terminal.getvalue()}"))

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._terminal = internals.silence_terminal(session.config)
        divert(session.config, self._process)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        session.items[:] = [item for item in session.items if key_of(item) == self.key][:1]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool:
        """Run the test once. Only the parent runs a test again."""
        vars(item).update(self.attributes)
        self._has_run, others = True, OtherPlugins(item)
        try:
            with patched(internals.around_each_phase(self._phase)):
                internals.run_once(item)
        except BaseException as error:
            self._process.send(stopped_by(error))
            raise
        send_notes(self._process, item, others)
        return True

    def _phase(self, original: Any, item: pytest.Item, when: str, *args: Any, **kwargs: Any) -> Any:
        """Do what pytest-cov would, which is off here, as it would write the parent's files."""
        measurement = self._process.relay.coverage
        if measurement and item.config.getoption("cov_context", None) == "test":
            measurement.switch_context(f"{item.nodeid}|{'run' if when == 'call' else when}")
        with contextlib.ExitStack() as stack:
            is_excluded = item.get_closest_marker("no_cover") or "no_cover" in getattr(item, "fixturenames", ())
            if measurement and is_excluded and when == "call":
                measurement.stop()
                stack.callback(measurement.start)
            return original(item, when, *args, **kwargs)

    def pytest_warning_recorded(self, warning_message: Any, when: str) -> None:
        if when == "runtest":
            found = warning_message
            self._process.relay.warn(found.message, found.category, found.filename, found.lineno)
