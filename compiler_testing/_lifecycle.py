"""Runs each test and each class inside a scope, whether or not a subclass calls ``super()``.

The fixture methods are wrapped wherever they are defined. The outermost ``setUp`` opens the
scope, and it closes once both ``tearDown`` and the cleanups have run.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import unittest
from collections.abc import Callable
from typing import Any, NamedTuple

from .state.probes.config import CONFIG
from .state.watch import set_aside

__unittest = True  # keeps these frames out of unittest's tracebacks

_STOCK_CALLS = [fn.__code__ for fn in (unittest.TestSuite.run, unittest.TestCase.__call__, unittest.TestCase.run)]

Call = Callable[[], Any]
# Takes whether an error is already on its way up, in which case leaks are only logged.
Close = Callable[[bool], object]


class _Span:
    """The life of the scope of one test or class."""

    def __init__(self, owner: Any, close: Close, cleanups: list[Any]) -> None:
        self._key, self._close, self._cleanups = id(owner), close, cleanups
        self.in_fixture = False
        self.cleanups_follow = True
        self.resume: Callable[[], None] | None = None
        self.stock_suite: object = None  # for a class: what ran its previous test
        _spans[self._key] = self

    def close(self, failing: bool = False) -> None:
        if _spans.get(self._key) is self:
            del _spans[self._key]
            self._close(failing)

    def end(self, error: BaseException | None = None) -> None:
        """Close now, or as the last cleanup. There, a leak is a failure of its own beside ``error``."""
        if self.cleanups_follow and (isinstance(error, Exception) if error else self._cleanups):
            self._cleanups.insert(0, (self.close, (), {}))
        else:
            self.close(error is not None)

    def run_fixture(self, call: Call) -> None:
        self.in_fixture = True
        try:
            call()
        except BaseException as error:
            self.end(error)
            raise
        finally:
            self.in_fixture = False


class _Run(NamedTuple):
    # An async test's context was copied when it was loaded, and so lacks the config that its class set.
    config: Any
    # Nothing but unittest's own code has run since the previous test of the class.
    back_to_back: bool


_spans: dict[int, _Span] = {}  # by id, as test cases compare equal by name
_running: dict[int, _Run] = {}  # the tests that are inside run() or debug()
_class_fixtures: list[type[Scoped]] = []


def is_scoped(test: unittest.TestCase) -> bool:
    return id(test) in _spans


def teardown_is_postponed(test: unittest.TestCase) -> bool:
    """``pytest --pdb`` swaps ``tearDown`` for a no-op on the instance, and calls the real one later."""
    return "tearDown" in vars(test) and "_pytest" in getattr(test.tearDown, "__module__", "")


def pending_cleanups(test: unittest.TestCase) -> list[Any]:
    return test._cleanups  # type: ignore[attr-defined,no-any-return]


def _set_up(test: Scoped, call: Call) -> None:
    if id(test) in _spans:
        call()
        return
    run = _running.get(id(test))
    if run and run.config is not None:
        CONFIG.set(run.config)
    span = _Span(test, test._open_test(bool(run and run.back_to_back)), pending_cleanups(test))
    span.cleanups_follow = run is not None  # or else setUp was called by hand
    span.run_fixture(call)


def _tear_down(test: Scoped, call: Call) -> None:
    span = _spans.get(id(test))
    if span is None or span.in_fixture or (span.cleanups_follow and _is_inside_test_method(test)):
        call()
        return
    if span.resume:
        span.resume()
    span.run_fixture(call)
    span.end()


def _is_inside_test_method(test: Scoped) -> bool:
    """Some tests call their own ``tearDown`` and ``setUp`` half way through."""
    frame = sys._getframe().f_back
    while frame and frame.f_code is not unittest.TestCase.run.__code__:
        if frame.f_code.co_name == test._testMethodName:
            return True
        frame = frame.f_back
    return False


def _stock_suite(next_run: Any, result: Any) -> object:
    """The suite that called our ``run``, if it, the result and all the calls in between are unittest's own."""
    caller = sys._getframe(2)
    if type(result) not in (unittest.TestResult, unittest.TextTestResult) or caller.f_back is None:
        return None
    codes = caller.f_back.f_code, caller.f_code, getattr(next_run, "__code__", None)
    if not all(map(operator.is_, codes, _STOCK_CALLS)):
        return None
    return suite if type(suite := caller.f_back.f_locals["self"]) is unittest.TestSuite else None


async def _async_fixture(test: Scoped, call: Call) -> None:
    try:
        await call()
    except Exception as error:  # unittest now skips tearDown
        if span := _spans.get(id(test)):
            span.end(error)
        raise


def _open_class(cls: type[Scoped]) -> _Span:
    with contextlib.ExitStack() as stack:
        cls._open_class(stack)
        opened = stack.pop_all()
    return _Span(cls, lambda _: opened.close(), cls._class_cleanups)


def _class_fixture(cls: type[Scoped], call: Call, opens: bool) -> None:
    span = _spans.get(id(cls))
    if outer := next((other for other in _class_fixtures if issubclass(other, cls)), None):
        cls._exit_stack, span = outer._exit_stack, None  # a base may be called by name, with its own cls
    elif opens:
        if span:  # an earlier run was cut short
            span.close()
        span = _open_class(cls)
    if span is None:
        call()
        return
    _class_fixtures.append(cls)
    try:
        span.run_fixture(call)
    except Exception:
        if len(cls._class_cleanups) == 1:  # only ours, and a caller other than a suite would not run it
            span.close(failing=True)
        raise
    finally:
        _class_fixtures.pop()
    if not opens:
        span.end()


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


_FIXTURES: dict[str, Callable[..., Any]] = {
    "setUpClass": functools.partial(_class_fixture, opens=True),
    "tearDownClass": functools.partial(_class_fixture, opens=False),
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

    def _open_test(self, back_to_back: bool) -> Close:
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
        run = super().run
        return self._guarded(run, _stock_suite(run, result), result)

    def debug(self) -> None:
        self._guarded(super().debug, None)

    def _guarded(self, run: Callable[..., Any], suite: object, *result: Any) -> Any:
        cls, failing = type(self), True
        alone = id(cls) not in _spans and not getattr(cls, "__unittest_skip__", False)
        if alone:  # no suite has called setUpClass
            _open_class(cls)
        back_to_back = False
        if span := _spans.get(id(cls)):
            back_to_back, span.stock_suite = suite is not None and suite is span.stock_suite, suite
        _running[id(self)] = _Run(CONFIG.get() if hasattr(self, "asyncSetUp") else None, back_to_back)
        try:
            outcome = run(*result)
            failing = False
            return outcome
        finally:
            _running.pop(id(self), None)
            if span := _spans.get(id(self)):
                if failing or not teardown_is_postponed(self):
                    span.close(failing=True)
                else:  # pytest's fixtures are torn down in between, and what they do is not the test's doing
                    span.cleanups_follow, span.resume = False, set_aside()
            # unittest does not tear a class down after an interrupt.
            interrupted = failing and any(isinstance(given, unittest.TestResult) for given in result)
            if (alone or interrupted) and (span := _spans.get(id(cls))):
                span.close(failing)
