"""Telling the parent's ``TestResult`` what the child's was told. unittest's private class for subtests is used here."""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import traceback
import types
import unittest
from typing import Any, NamedTuple

from .output import Send, divert_output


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
class RunnerSettings:
    """What a child has to know of its parent's runner."""

    failfast: bool
    #: The names of the streams in ``sys`` that it buffers.
    streams: list[str]
    on_leak: str | None


class ChildResult(unittest.TestResult):
    def __init__(self, send: Send, settings: RunnerSettings) -> None:
        super().__init__()
        self._send, self.failfast = send, settings.failfast
        divert_output(send, settings.streams, settings.on_leak)

    def _tell(self, method: str, test: Any, *values: Any, err: Any = None) -> None:
        subtest = None
        if isinstance(test, unittest.case._SubTest):  # type: ignore[attr-defined]
            has_message = test._message is not unittest.case._subtest_msg_sentinel  # type: ignore[attr-defined]
            subtest = [str(test._message)] if has_message else [], {k: repr(v) for k, v in test.params.items()}
        is_failure = bool(err) and issubclass(err[0], getattr(test, "failureException", None) or ())
        self._send(ResultCall(method, values, err and CarriedError.of(err[1]), is_failure, subtest))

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


_MAX_CHAIN = 20
_GROUP = getattr(builtins, "BaseExceptionGroup", ())


class _Frame(NamedTuple):
    file: str
    line: int
    function: str
    is_hidden: bool


def _real_frame(frame: _Frame) -> types.FrameType:
    code = compile("import sys; made = sys._getframe()", frame.file, "exec").replace(co_name=frame.function)
    namespace: dict[str, Any] = {"__unittest": True} if frame.is_hidden else {}
    exec(code, namespace)
    return namespace["made"]  # type: ignore[no-any-return]


def _text(error: BaseException) -> str:
    text = "<exception str() failed>"
    with contextlib.suppress(Exception):
        text = str(error)
    members = error.exceptions if isinstance(error, _GROUP) else ()
    return "\n".join([text, *("".join(traceback.format_exception(member)) for member in members)])


@dataclasses.dataclass(frozen=True)
class CarriedError:
    module: str
    name: str
    #: The nearest class that every process has.
    built_in: str
    text: str
    notes: list[str]
    frames: list[_Frame]
    cause: CarriedError | None
    is_direct_cause: bool

    @classmethod
    def of(cls, error: BaseException, depth: int = 0) -> CarriedError:
        kind = type(error)
        built_in = next(base for base in kind.__mro__ if base.__module__ == "builtins" and "Group" not in base.__name__)
        frames = [
            _Frame(frame.f_code.co_filename, line or 0, frame.f_code.co_name, "__unittest" in frame.f_globals)
            for frame, line in traceback.walk_tb(error.__traceback__)
        ]
        earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        cause = cls.of(earlier, depth + 1) if earlier and depth < _MAX_CHAIN else None
        notes = list(map(str, getattr(error, "__notes__", ())))
        names = str(kind.__module__), kind.__qualname__, built_in.__name__
        return cls(*names, _text(error), notes, frames, cause, error.__cause__ is not None)

    def _kind(self, base: Any) -> Any:
        """The class itself if its text is just its argument, as unittest knows a failure by its exact class."""
        if (base.__module__, base.__qualname__) == (self.module, self.name) and base.__str__ is BaseException.__str__:
            return base
        base = Exception if issubclass(base, SyntaxError) else base  # which would be printed from its attributes
        members = {"__module__": self.module, "__qualname__": self.name, "__str__": lambda _: self.text}
        return type(self.name.rpartition(".")[2], (base,), members)

    def exc_info(self, base: type[BaseException] | None = None) -> tuple[Any, BaseException, Any]:
        kind = self._kind(base or getattr(builtins, self.built_in))
        error: BaseException = kind.__new__(kind, self.text)
        for frame in reversed(self.frames):
            error.__traceback__ = types.TracebackType(error.__traceback__, _real_frame(frame), -1, frame.line)
        if self.notes:
            error.__notes__ = self.notes
        if self.cause:
            setattr(error, "__cause__" if self.is_direct_cause else "__context__", self.cause.exc_info()[1])
        return kind, error, error.__traceback__
