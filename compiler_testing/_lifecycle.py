"""Runs each test and each class inside a scope, whether or not a subclass calls ``super()``.

The fixture methods are wrapped wherever they are defined. The outermost ``setUp`` opens the
scope, and it closes once both ``tearDown`` and the cleanups have run.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import unittest
from collections.abc import Callable, Iterator
from typing import Any

from .state.probes.config import CONFIG
from .state.watch import set_aside

__unittest = True  # keeps these frames out of unittest's tracebacks

Opener = Callable[[contextlib.ExitStack], None]


class _Span:
    """The life of one scope, for a test or for a class."""

    def __init__(self, open_scope: Opener) -> None:
        with contextlib.ExitStack() as stack:
            open_scope(stack)
            self._stack = stack.pop_all()
        self.resume: Callable[[], None] | None = None

    def close(self, error: BaseException | None = None) -> None:
        """With an ``error`` on its way up, leaks are logged and nothing is raised."""
        self._stack.__exit__(type(error) if error else None, error, None)

    def close_last(self, cleanups: list[Any], error: BaseException | None = None) -> None:
        """Close now, or else after the cleanups. After an error, a leak is then a failure of its own."""
        if isinstance(error, Exception) or (cleanups and error is None):
            cleanups.insert(0, (self.close, (), {}))
        else:
            self.close(error)


_tests: dict[int, _Span] = {}  # by id, as test cases compare equal by name
_classes: dict[type, _Span] = {}
_running: set[int] = set()
_in_fixture: list[Any] = []  # the tests and classes that are inside one of their fixture methods


def is_scoped(test: unittest.TestCase) -> bool:
    return id(test) in _tests


def teardown_is_postponed(test: unittest.TestCase) -> bool:
    """``pytest --pdb`` swaps ``tearDown`` for a no-op on the instance, and calls the real one later."""
    return "tearDown" in vars(test) and "_pytest" in getattr(test.tearDown, "__module__", "")


def pending_cleanups(test: unittest.TestCase) -> list[Any]:
    return test._cleanups  # type: ignore[attr-defined,no-any-return]


@contextlib.contextmanager
def _fixture(owner: Any, end: Callable[[Any, BaseException], None]) -> Iterator[None]:
    _in_fixture.append(owner)
    try:
        yield
    except BaseException as error:
        end(owner, error)
        raise
    finally:
        _in_fixture.pop()


def _end_test(test: Scoped, error: BaseException | None = None) -> None:
    if (span := _tests.get(id(test))) is None:
        return
    if id(test) in _running:
        span.close_last(pending_cleanups(test), error)
    else:  # called by hand or postponed: no cleanups will follow
        span.close(error)


def _set_up(test: Scoped, call: Callable[[], None]) -> None:
    if id(test) in _tests:
        return call()

    def open_scope(stack: contextlib.ExitStack) -> None:
        stack.callback(_tests.pop, id(test), None)
        if (config := vars(test).pop("_class_config", None)) is not None:
            CONFIG.set(config)
        test._open_test(stack)

    _tests[id(test)] = _Span(open_scope)
    with _fixture(test, _end_test):
        call()


def _tear_down(test: Scoped, call: Callable[[], None]) -> None:
    span = _tests.get(id(test))
    # A test that calls its own tearDown and setUp half way is still running.
    if span is None or any(test is other for other in _in_fixture) or _called_by(test):
        return call()
    if span.resume:
        span.resume()
    with _fixture(test, _end_test):
        call()
    _end_test(test)


def _called_by(test: Scoped) -> bool:
    frame = sys._getframe().f_back
    while frame and frame.f_code is not unittest.TestCase.run.__code__:
        if frame.f_code.co_name == test._testMethodName:
            return id(test) in _running
        frame = frame.f_back
    return False


def _open_class(cls: type[Scoped]) -> None:
    def open_scope(stack: contextlib.ExitStack) -> None:
        stack.callback(_classes.pop, cls, None)
        cls._open_class(stack)

    _classes[cls] = _Span(open_scope)


def _enclosing_class(cls: type) -> Any:
    return next((other for other in _in_fixture if isinstance(other, type) and issubclass(other, cls)), None)


def _set_up_class(cls: type[Scoped], call: Callable[[], None]) -> None:
    if outer := _enclosing_class(cls):
        cls._exit_stack = outer._exit_stack  # for a base that is called by name
        return call()
    if cls in _classes:  # an earlier run was cut short
        _classes[cls].close()
    _open_class(cls)
    with _fixture(cls, _end_class):
        call()


def _tear_down_class(cls: type[Scoped], call: Callable[[], None]) -> None:
    if cls not in _classes or _enclosing_class(cls):
        return call()
    with _fixture(cls, _end_class):
        call()
    _end_class(cls)


def _end_class(cls: type[Scoped], error: BaseException | None = None) -> None:
    if cls._class_cleanups:
        _classes[cls].close_last(cls._class_cleanups, error)
    else:
        _classes[cls].close(error)


def _wrap(cls: type, name: str, around: Callable[[Any, Callable[[], Any]], Any]) -> None:
    if getattr(getattr(cls, name), "_scoped", None) is getattr(getattr(cls, name), "__code__", False):
        return
    own, for_class = vars(cls).get(name), name.endswith("Class")

    def wrapper(target: Any) -> Any:
        if own is None:
            inner = getattr(super(cls, target), name)
        elif hasattr(own, "__get__"):
            inner = own.__get__(None, target) if for_class else own.__get__(target)
        else:
            inner = own
        return around(target, inner)

    async def async_wrapper(target: Any) -> None:
        await wrapper(target)

    outer: Any = async_wrapper if name.startswith("async") else wrapper
    functools.update_wrapper(outer, getattr(cls, name))
    outer._scoped = outer.__code__  # a decorator that copies attributes does not pass for ours
    setattr(cls, name, classmethod(outer) if for_class else outer)


async def _async_fixture(test: Scoped, call: Callable[[], Any]) -> None:
    try:
        await call()
    except Exception as error:  # unittest now skips tearDown
        _end_test(test, error)
        raise


_FIXTURES: dict[str, Callable[..., Any]] = {
    "setUpClass": _set_up_class,
    "tearDownClass": _tear_down_class,
    "setUp": _set_up,
    "tearDown": _tear_down,
    "asyncSetUp": _async_fixture,
    "asyncTearDown": _async_fixture,
}


class Scoped(unittest.TestCase):
    """A test case whose ``_open_class`` and ``_open_test`` always run, and are always undone."""

    _exit_stack: contextlib.ExitStack
    _class_cleanups: list[Any]

    @classmethod
    def _open_class(cls, stack: contextlib.ExitStack) -> None:
        raise NotImplementedError

    def _open_test(self, stack: contextlib.ExitStack) -> None:
        raise NotImplementedError

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in ("setUpClass", "tearDownClass"):
            _wrap(cls, name, _FIXTURES[name])

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Only now is the class final: decorators and torch's device tests assign methods late.
        for name, around in _FIXTURES.items():
            if hasattr(cls, name):
                _wrap(cls, name, around)
        return super().__new__(cls)

    def run(self, result: Any = None) -> Any:
        with self._while_running(stops_suite=isinstance(result, unittest.TestResult)):
            return super().run(result)

    def debug(self) -> None:
        with self._while_running(stops_suite=False):
            super().debug()

    @contextlib.contextmanager
    def _while_running(self, stops_suite: bool) -> Iterator[None]:
        cls, error = type(self), None
        alone = cls not in _classes and not getattr(cls, "__unittest_skip__", False)
        if alone:  # no suite has called setUpClass
            _open_class(cls)
        if hasattr(self, "asyncSetUp"):
            # Its context was copied when it was loaded, and so lacks the config that the class set.
            self._class_config = CONFIG.get()
        _running.add(id(self))
        try:
            yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            _running.discard(id(self))
            span = _tests.get(id(self))
            if span and error is None and teardown_is_postponed(self):
                span.resume = set_aside()  # pytest's fixtures are torn down in between
            elif span:
                span.close(error or RuntimeError("tearDown never ran"))
            # unittest does not tear a class down after an interrupt.
            if cls in _classes and (alone or (error and stops_suite)):
                _classes[cls].close(error)
