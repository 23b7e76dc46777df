"""Passing what a child prints, logs and finds on to its parent."""

from __future__ import annotations

import dataclasses
import io
import logging
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ...report.baseline import Observation
from ...report.findings import Finding
from ...report.operator_table import OperatorResult
from ...report.runner import Runner, current_runner, log

Send = Callable[[object], None]
_ONLY_OF_THE_PARENT = ("class", "module")  # kinds of owner


@dataclasses.dataclass(frozen=True)
class _Written:
    stream: str
    text: str

    def replay(self) -> None:
        getattr(sys, self.stream).write(self.text)


@dataclasses.dataclass(frozen=True)
class _Logged:
    level: int
    message: str

    def replay(self) -> None:
        current_runner().tell(self.level, self.message)


@dataclasses.dataclass(frozen=True)
class _Found:
    findings: list[Finding]
    is_late: bool

    def replay(self) -> None:
        current_runner().collect(self.findings, self.is_late)


@dataclasses.dataclass(frozen=True)
class _Observed:
    seen: Observation

    def replay(self) -> None:
        current_runner().observe(self.seen)


@dataclasses.dataclass(frozen=True)
class _Operated:
    result: OperatorResult

    def replay(self) -> None:
        current_runner().on_operator(self.result)


@dataclasses.dataclass(frozen=True)
class Notice:
    message: str

    def replay(self) -> None:
        current_runner().notify(self.message)


def streams_in_memory() -> list[str]:
    return [name for name in ("stdout", "stderr") if hasattr(getattr(sys, name), "getvalue")]


class _Stream(io.StringIO):
    def __init__(self, name: str, send: Send) -> None:
        super().__init__()
        self._name, self._send = name, send

    def write(self, text: str) -> int:
        self._send(_Written(self._name, text))
        return super().write(text)


class _ChildsRunner(Runner, logging.Handler):
    """Has leaks logged and collected in the parent, as they would be with no child."""

    def __init__(self, send: Send, attributes: dict[str, Any]) -> None:
        Runner.__init__(self)
        logging.Handler.__init__(self, logging.WARNING)
        vars(self).update(attributes)
        self._send = send

    def on_leaks(self, findings: Sequence[Finding], is_late: bool = False) -> None:
        super().on_leaks([found for found in findings if found.kind not in _ONLY_OF_THE_PARENT], is_late)

    def collect(self, findings: Sequence[Finding], is_late: bool) -> None:
        self._send(_Found(list(findings), is_late))

    def observe(self, seen: Observation) -> None:
        self._send(_Observed(seen))

    def on_operator(self, result: OperatorResult) -> None:
        self._send(_Operated(result))

    def notify(self, message: str) -> None:
        """Leave it to the parent, which has the class too."""

    def show(self, level: int, message: str) -> None:
        self._send(_Logged(level, message))

    def emit(self, record: logging.LogRecord) -> None:
        self.show(record.levelno, record.getMessage())


def divert_output(send: Send, streams: list[str], attributes: dict[str, Any]) -> None:
    """Send the given streams, and all that we log, to the parent for the rest of this process's life."""
    for name in streams:
        setattr(sys, name, _Stream(name, send))
    runner = _ChildsRunner(send, attributes)
    runner.take_over()
    log.handlers, log.propagate = [runner], False
