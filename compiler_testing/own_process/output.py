"""Passing what a child prints, logs and finds on to its parent."""

from __future__ import annotations

import dataclasses
import io
import logging
import sys
from collections.abc import Callable, Sequence

from .._base.findings import Finding
from .._base.runner import Runner, current_runner
from ..state.report import log, tell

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
    advice: str | None

    def replay(self) -> None:
        tell(self.level, "%s", self.message, advice=self.advice)


@dataclasses.dataclass(frozen=True)
class _Heard:
    findings: list[Finding]

    def replay(self) -> None:
        name_of = current_runner().name_of
        current_runner().on_leaks([dataclasses.replace(f, owner=name_of(f.owner, f.kind)) for f in self.findings])


def streams_in_memory() -> list[str]:
    return [name for name in ("stdout", "stderr") if hasattr(getattr(sys, name), "getvalue")]


class _Stream(io.StringIO):
    def __init__(self, name: str, send: Send) -> None:
        super().__init__()
        self._name, self._send = name, send

    def write(self, text: str) -> int:
        self._send(_Written(self._name, text))
        return super().write(text)


class _Messenger(Runner, logging.Handler):
    """Leaks are logged and heard in the parent, as they would be with no child."""

    shows_leaks = True

    def __init__(self, send: Send, on_leak: str | None) -> None:
        Runner.__init__(self)
        logging.Handler.__init__(self, logging.WARNING)
        self._send, self.on_leak = send, on_leak

    def on_leaks(self, findings: Sequence[Finding]) -> None:
        self._send(_Heard([found for found in findings if found.kind not in _ONLY_OF_THE_PARENT]))

    def handle(self, record: logging.LogRecord) -> bool:
        if not record.getMessage().startswith(tuple(f"Running {kind} " for kind in _ONLY_OF_THE_PARENT)):
            self._send(_Logged(record.levelno, record.getMessage(), record.stack_info))
        return True


def divert_output(send: Send, streams: list[str], on_leak: str | None) -> None:
    """For good, as this is the child."""
    for name in streams:
        setattr(sys, name, _Stream(name, send))
    messenger = _Messenger(send, on_leak)
    messenger.take_over()
    log.handlers, log.propagate = [messenger], False
    log.isEnabledFor = lambda level: level >= logging.WARNING  # type: ignore[method-assign]
