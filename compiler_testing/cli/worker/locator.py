"""Finding the line of the user's code that changed some state, by reading the state after each line."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import linecache
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from ..._base.gate import unseen_by_dynamo
from ..._base.options import OWN_PROCESS_VARIABLE
from ..._base.origin import Origin, author, origin
from ..._base.values import same
from ...isolation.names import named
from ...isolation.reporting import as_finding
from ...isolation.row import Leak, Row
from ...isolation.scope import open_scopes, watched_tables
from ...isolation.table import Table
from ...report.findings import Finding, Line, object_of
from ..protocol import Job
from .observers import ImportObserver


class _Write(NamedTuple):
    change: Leak
    line: Line
    called_from: Line | None


def _can_show(row: Row, names: tuple[str, ...]) -> bool:
    patterns = named((row.name, row.entry_names or ("*" if row.keyed else row.name)))
    return any(name in patterns for name in names)


def _name_of(frame: FrameType) -> str:
    name = getattr(frame.f_code, "co_qualname", frame.f_code.co_name)
    if name == "__init__":  # before Python 3.11, code does not know its class
        name = type(frame.f_locals.get("self")).__qualname__
    return f"{frame.f_globals.get('__name__')}.{name.removesuffix('.__init__')}"


@functools.cache
def _is_users(file: str) -> bool:
    return not file.startswith("<") and origin(file) is Origin.USER


class Locator(ImportObserver):
    def __init__(self, job: Job, send: Callable[[object], None]) -> None:
        super().__init__(job, send)
        os.environ[OWN_PROCESS_VARIABLE] = "off"  # what is seen in a child would be lost
        self._directory = os.getcwd()
        self._of_body = 0, 0
        self._rows: dict[Row, Any] = {}
        self._readers: dict[Row, Callable[[], Any]] = {}
        self._writes: list[_Write] = []
        self._line: tuple[str, int] | None = None  # the user's line that is running
        self._frame: FrameType | None = None  # and its frame
        self._add_rows(watched_tables())
        sys.settrace(self._on_call)

    def loaded(self) -> None:
        self._add_rows(watched_tables(self.job.invocation.watch_packages))

    def _add_rows(self, tables: Iterable[Table]) -> None:
        for table in tables:
            for row in table.settings:
                if row not in self._rows and _can_show(row, self.job.names):
                    self._readers[row] = row.reader_of(self.job.names)
                    self._rows[row] = row.read()

    def _look(self, call: str | None = None) -> None:
        for row, before in self._rows.items():
            with contextlib.suppress(Exception):  # the scope reports a getter that fails
                self._rows[row] = now = self._readers[row]()
                for leak in row.leaks(before, now) if self._line and now is not before else ():
                    if leak.name in self.job.names or object_of(leak.name) in self.job.names:
                        self._note(leak, call)

    def _note(self, change: Leak, call: str | None) -> None:
        assert self._line is not None
        file, number = self._line
        if change.name not in self.job.names:  # one of an object's many entries, which are reported together
            change = Leak(object_of(change.name), None, change.name)
            if self._writes and self._writes[-1].change.name == change.name:
                self._writes.pop()
        line = self._shown(file, number, call)
        earlier = [index for index, write in enumerate(self._writes) if write.change.name == change.name]
        last = self._writes[earlier[-1]] if earlier else None
        # A with statement has ended, or a value that an earlier line had written has been saved and put back.
        is_paired = last and (
            last.line[:2] == line[:2] or not same(self._writes[earlier[0]].change.before, change.after)
        )
        if last and is_paired and same(last.change.before, change.after):
            del self._writes[earlier[-1]]
        else:
            self._writes.append(_Write(change, line, self._tests_line()))

    def _shown(self, file: str, number: int, call: str | None = None) -> Line:
        return Line(file.removeprefix(self._directory + os.sep), number, linecache.getline(file, number).strip(), call)

    def _tests_line(self) -> Line | None:
        """Return the line of the test or the fixture that called the running line, unless the two are the same."""
        stack = [frame for frame, _ in traceback.walk_stack(self._frame)]
        stack = list(itertools.takewhile(lambda frame: frame.f_globals.get("__package__") != __package__, stack))
        frames = [frame for frame in stack if _is_users(frame.f_code.co_filename)]
        named_like_one = [frame for frame in frames if frame.f_code.co_name.startswith(("test", "setUp", "tearDown"))]
        of_tests = [frame for frame in frames if author(frame.f_globals) is Origin.TESTS]
        outermost = (named_like_one or of_tests or frames)[-1]  # a decorator of the project's may be around it
        return None if outermost is self._frame else self._shown(outermost.f_code.co_filename, outermost.f_lineno)

    def _users_caller(self, frame: FrameType) -> FrameType | None:
        caller = frame.f_back
        while caller and not _is_users(caller.f_code.co_filename):
            caller = caller.f_back
        return caller

    @unseen_by_dynamo
    def _on_call(self, frame: FrameType, event: str, _: object) -> Any:
        if _is_users(frame.f_code.co_filename):
            if self._line is None:
                for scope in open_scopes():
                    self._add_rows(scope.turn.tables if scope.turn else ())
            self._look()
            return self._on_line
        if frame.f_back and _is_users(frame.f_back.f_code.co_filename):
            self._look()
            frame.f_trace_lines = False
            return self._on_return_from_library
        return None

    @unseen_by_dynamo
    def _on_line(self, frame: FrameType, event: str, _: object) -> Any:
        self._look()
        running = self._frame = self._users_caller(frame) if event == "return" else frame
        self._line = running and (running.f_code.co_filename, running.f_lineno)
        return self._on_line

    @unseen_by_dynamo
    def _on_return_from_library(self, frame: FrameType, event: str, _: object) -> Any:
        if event == "return":
            self._look(None if origin(frame.f_code.co_filename) is Origin.OURS else _name_of(frame))
        return self._on_return_from_library

    @contextlib.contextmanager
    def running_body(self) -> Iterator[None]:
        """Mark a test's own writes, so that ``ended`` drops them and they are not blamed for its class's leaks."""
        start = len(self._writes)
        try:
            yield
        finally:
            self._of_body = start, len(self._writes)

    def ended(self, test: str) -> None:
        del self._writes[slice(*self._of_body)]
        self._of_body = 0, 0

    def located(self, finding: Finding) -> Finding:
        writes = [write for write in self._writes if write.change.name == finding.state]
        exact = [write for write in writes if as_finding("", "", write.change).after == finding.after]
        if not writes:
            return finding
        _, line, called_from = (exact or writes)[-1]
        return dataclasses.replace(finding, where=line, called_from=called_from)
