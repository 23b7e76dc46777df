"""The child's side of ``own_process`` under pytest: what it sends, and how a new interpreter finds its test."""

from __future__ import annotations

import dataclasses
import os
import pickle
import traceback
from typing import Any

import pytest

from ..own_process.child import Child
from . import internals
from .overrides import Overrides


@dataclasses.dataclass(frozen=True)
class Reported:
    data: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Marks:
    """What plugins have noted on the item about its phases, as pytest-rerunfailures does."""

    marks: dict[str, dict[str, bool]]

    @classmethod
    def of(cls, item: pytest.Item) -> Marks:
        tables = {name: value for name, value in vars(item).items() if type(value) is dict and "setup" in value}
        return cls({name: table for name, table in tables.items() if {*map(type, table.values())} == {bool}})


@dataclasses.dataclass(frozen=True)
class Stopped:
    error: str
    is_interrupt: bool = False
    #: The arguments of ``pytest.exit``.
    exit: tuple[str, int | None] | None = None

    @classmethod
    def by(cls, error: BaseException) -> Stopped:
        arguments = (error.msg, error.returncode) if isinstance(error, pytest.exit.Exception) else None
        return cls("".join(traceback.format_exception(error)), isinstance(error, KeyboardInterrupt), arguments)


def _plain(value: Any) -> Any:
    try:
        pickle.dumps(value)
    except Exception:
        return [_plain(item) for item in value] if isinstance(value, list | tuple) else repr(value)
    return value


def divert(config: pytest.Config, child: Child) -> None:
    def send(report: pytest.TestReport) -> None:
        data = config.hook.pytest_report_to_serializable(config=config, report=report)
        child.send(Reported({name: _plain(value) for name, value in data.items()}))

    internals.divert_reports(config, send)


def key_of(item: pytest.Item) -> tuple[str, Any]:
    """Return what identifies a test in a new interpreter. Unlike its id, this is the same in every run."""
    return item.nodeid.partition("[")[0], getattr(getattr(item, "callspec", None), "indices", None)


@dataclasses.dataclass(eq=False)
class Anew:
    """Runs pytest again for one test, and is a plugin of that run."""

    arguments: list[str]
    directory: str
    file: str
    key: tuple[str, Any]

    def __call__(self, child: Child) -> None:
        self._child, self._has_run = child, False
        os.chdir(self.directory)
        os.makedirs(folder := f"{child.stem}.pytest", exist_ok=True)
        overrides = Overrides(folder, [self.file], log_file=None)
        pytest.main([*self.arguments, "-W", "ignore::pytest.PytestAssertRewriteWarning"], plugins=[overrides, self])
        if not self._has_run:
            child.send(Stopped(f"A new interpreter could not find the test:\n{self._terminal.getvalue()}"))

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._terminal = internals.silence_terminal(session.config)
        divert(session.config, self._child)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        session.items[:] = [item for item in session.items if key_of(item) == self.key][:1]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool:
        """Run the test once. Only the parent runs a test again."""
        self._has_run = True
        try:
            internals.run_once(item)
        except BaseException as error:
            self._child.send(Stopped.by(error))
            raise
        self._child.send(Marks.of(item))
        return True

    def pytest_warning_recorded(self, warning_message: Any, when: str) -> None:
        if when == "runtest":
            found = warning_message
            self._child.relay.warn(found.message, found.category, found.filename, found.lineno)
