"""Passing on to the parent what a unittest child prints, logs and finds."""

from __future__ import annotations

import dataclasses
import io
import logging
import sys
from typing import Any

from ...report.events import Logged, Sink
from ...report.runner import Runner, log


@dataclasses.dataclass(frozen=True)
class _Written:
    stream: str
    text: str

    def replay(self) -> None:
        getattr(sys, self.stream).write(self.text)


def streams_in_memory() -> list[str]:
    return [name for name in ("stdout", "stderr") if hasattr(getattr(sys, name), "getvalue")]


class _Stream(io.StringIO):
    def __init__(self, name: str, send: Sink) -> None:
        super().__init__()
        self._name, self._send = name, send

    def write(self, text: str) -> int:
        self._send(_Written(self._name, text))
        return super().write(text)


class _LogSender(logging.Handler):
    def __init__(self, send: Sink) -> None:
        super().__init__(logging.WARNING)
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(Logged(record.levelno, record.getMessage()))


def divert_output(send: Sink, streams: list[str], attributes: dict[str, Any]) -> None:
    """Send the given streams, our log and our events to the parent, for the rest of this process's life."""
    for name in streams:
        setattr(sys, name, _Stream(name, send))
    Runner(send, kinds_of_parent=("class", "module"), **attributes).take_over()
    log.handlers, log.propagate = [_LogSender(send)], False
