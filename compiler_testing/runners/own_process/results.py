"""Replaying a child's ``TestResult`` calls in the parent. unittest's private class for subtests is used here."""

from __future__ import annotations

import dataclasses
import traceback
import unittest
from typing import Any

from ...report.events import Sink
from .output import divert_output


class RemoteTraceback(Exception):
    """The text of a traceback from the test's own process. It is the cause of the error that the parent reports."""


@dataclasses.dataclass(frozen=True)
class CarriedError:
    """An exception as text, as its class may not exist in the other process."""

    name: str
    message: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException, with_locals: bool = False) -> CarriedError:
        try:
            shown = traceback.TracebackException.from_exception(error, capture_locals=with_locals)
        except Exception:  # a variable's repr has raised
            shown = traceback.TracebackException.from_exception(error)
        frames = zip(traceback.walk_tb(error.__traceback__), list(shown.stack), strict=False)
        shown.stack[:] = [summary for (frame, _), summary in frames if "__unittest" not in frame.f_globals]
        return cls(type(error).__name__, str(shown), "".join(shown.format()))

    def exc_info(self, base: type[BaseException]) -> tuple[Any, BaseException, None]:
        """Make an error of a class with the same name. unittest tells a failure from an error by ``base``."""
        kind = type(self.name, (base,), {"__module__": "builtins"})
        error = kind(self.message)
        error.__cause__ = RemoteTraceback(f"\n{self.traceback}".rstrip())
        return kind, error, None


class _Shown(str):
    def __repr__(self) -> str:
        return str(self)


@dataclasses.dataclass(frozen=True)
class ResultCall:
    """One call of a method of the result."""

    method: str
    values: tuple[Any, ...] = ()
    error: CarriedError | None = None
    is_failure: bool = False
    #: For a subtest: a list that holds its message, if it has one, and its parameters.
    subtest: tuple[list[str], dict[str, str]] | None = None

    def tell(self, result: Any, test: Any) -> None:
        case: Any = unittest.case
        error = self.error and self.error.exc_info(test.failureException if self.is_failure else Exception)
        subject = test
        if self.subtest:
            message = next(iter(self.subtest[0]), case._subtest_msg_sentinel)
            subject = case._SubTest(test, message, {name: _Shown(text) for name, text in self.subtest[1].items()})
        arguments = (test, subject, error) if self.method == "addSubTest" else (subject, *filter(None, [error]))
        if hasattr(result, self.method):
            getattr(result, self.method)(*arguments, *self.values)


@dataclasses.dataclass(frozen=True)
class RunnerSettings:
    """What a child has to know of its parent's runner."""

    failfast: bool
    shows_locals: bool
    #: The names of the streams in ``sys`` that the runner buffers.
    streams: list[str]
    #: The attributes for the child's runner.
    attributes: dict[str, Any]


class ChildResult(unittest.TestResult):
    def __init__(self, send: Sink, settings: RunnerSettings) -> None:
        super().__init__()
        self._send, self.failfast, self.tb_locals = send, settings.failfast, settings.shows_locals
        divert_output(send, settings.streams, settings.attributes)

    def _tell(self, method: str, test: Any, *values: Any, err: Any = None) -> None:
        subtest = None
        if isinstance(test, unittest.case._SubTest):  # type: ignore[attr-defined]
            has_message = test._message is not unittest.case._subtest_msg_sentinel  # type: ignore[attr-defined]
            subtest = [str(test._message)] if has_message else [], {k: repr(v) for k, v in test.params.items()}
        is_failure = bool(err) and issubclass(err[0], getattr(test, "failureException", None) or ())
        self._send(ResultCall(method, values, err and CarriedError.of(err[1], self.tb_locals), is_failure, subtest))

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
