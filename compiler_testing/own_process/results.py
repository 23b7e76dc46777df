"""Telling the parent's ``TestResult`` what the child's was told. unittest's private class for subtests is used here."""

from __future__ import annotations

import dataclasses
import io
import logging
import sys
import unittest
from collections.abc import Callable, Sequence
from typing import Any

from .._audience import Audience, audience
from .._findings import Finding
from ..state.report import log, tell
from .errors import CarriedError

Send = Callable[[object], None]
_ONLY_OF_THE_PARENT = ("class", "module")  # kinds of owner


class _Shown(str):
    def __repr__(self) -> str:
        return str(self)


@dataclasses.dataclass(frozen=True)
class Told:
    """One call of a method of the result."""

    method: str
    values: tuple[Any, ...] = ()
    error: CarriedError | None = None
    is_failure: bool = False
    #: The message, if there is one, and the parameters.
    subtest: tuple[list[str], dict[str, str]] | None = None

    def tell(self, result: Any, test: Any) -> None:
        case: Any = unittest.case
        subject, error = test, self.error and self.error.exc_info(test.failureException if self.is_failure else None)
        if self.subtest:
            message = next(iter(self.subtest[0]), case._subtest_msg_sentinel)
            subject = case._SubTest(test, message, {name: _Shown(text) for name, text in self.subtest[1].items()})
        arguments = (test, subject, error) if self.method == "addSubTest" else (subject, *filter(None, [error]))
        if hasattr(result, self.method):
            getattr(result, self.method)(*arguments, *self.values)


@dataclasses.dataclass(frozen=True)
class Stopped:
    """The test has ended, by an interrupt or else as usual."""

    is_interrupt: bool = False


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
        name_of = audience().name_of
        audience().hear_leaks([dataclasses.replace(f, owner=name_of(f.owner, f.kind)) for f in self.findings])


def streams_in_memory() -> list[str]:
    return [name for name in ("stdout", "stderr") if hasattr(getattr(sys, name), "getvalue")]


class _Stream(io.StringIO):
    def __init__(self, name: str, send: Send) -> None:
        super().__init__()
        self._name, self._send = name, send

    def write(self, text: str) -> int:
        self._send(_Written(self._name, text))
        return super().write(text)


class _Messenger(Audience, logging.Handler):
    """Leaks are logged and heard in the parent, as they would be with no child."""

    shows_leaks = True

    def __init__(self, send: Send, on_leak: str | None) -> None:
        Audience.__init__(self)
        logging.Handler.__init__(self, logging.WARNING)
        self._send, self.on_leak = send, on_leak

    def hear_leaks(self, findings: Sequence[Finding]) -> None:
        self._send(_Heard([found for found in findings if found.kind not in _ONLY_OF_THE_PARENT]))

    def handle(self, record: logging.LogRecord) -> bool:
        if not record.getMessage().startswith(tuple(f"Running {kind} " for kind in _ONLY_OF_THE_PARENT)):
            self._send(_Logged(record.levelno, record.getMessage(), record.stack_info))
        return True


class ChildResult(unittest.TestResult):
    def __init__(self, send: Send, failfast: bool, streams: list[str], on_leak: str | None) -> None:
        super().__init__()
        self._send, self.failfast = send, failfast
        for name in streams:
            setattr(sys, name, _Stream(name, send))
        messenger = _Messenger(send, on_leak)
        messenger.take_over()
        log.handlers, log.propagate = [messenger], False
        log.isEnabledFor = lambda level: level >= logging.WARNING  # type: ignore[method-assign]

    def _tell(self, method: str, test: Any, *values: Any, err: Any = None) -> None:
        subtest = None
        if isinstance(test, unittest.case._SubTest):  # type: ignore[attr-defined]
            has_message = test._message is not unittest.case._subtest_msg_sentinel  # type: ignore[attr-defined]
            subtest = [str(test._message)] if has_message else [], {k: repr(v) for k, v in test.params.items()}
        is_failure = bool(err) and issubclass(err[0], getattr(test, "failureException", None) or ())
        self._send(Told(method, values, err and CarriedError.of(err[1]), is_failure, subtest))

    def addSuccess(self, test: Any) -> None:
        self._tell("addSuccess", test)

    def addError(self, test: Any, err: Any) -> None:
        self._tell("addError", test, err=err)

    def addFailure(self, test: Any, err: Any) -> None:
        self._tell("addFailure", test, err=err)

    def addSubTest(self, test: Any, subtest: Any, err: Any) -> None:
        self._tell("addSubTest", subtest, err=err)

    def addSkip(self, test: Any, reason: str) -> None:
        self._tell("addSkip", test, str(reason))

    def addExpectedFailure(self, test: Any, err: Any) -> None:
        self._tell("addExpectedFailure", test, err=err)

    def addUnexpectedSuccess(self, test: Any) -> None:
        self._tell("addUnexpectedSuccess", test)

    def addDuration(self, test: Any, elapsed: float) -> None:
        self._tell("addDuration", test, elapsed)
