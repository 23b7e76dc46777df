"""Running a trial's tests with unittest. Its private API for class and module fixtures is used here."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import sys
import unittest
from collections.abc import Iterator, Sequence
from typing import Any

from ..._base.findings import Finding
from ..._base.options import Options, attributes_of, is_ours
from ..._base.runner import Runner
from .. import protocol
from ..protocol import FAILED, PASSED, SKIPPED, Mode, Test
from .load_unittest import Loader, Tests
from .session import Session, first_line


class _CommandRunner(Runner):
    on_leak, enforces_baseline = "warn", False

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session

    def show(self, level: int, message: str) -> None:
        """Print nothing, as the command prints the leaks."""

    def notify(self, message: str) -> None:
        self._session.send(protocol.Notice(message))

    def collect(self, findings: Sequence[Finding], is_late: bool) -> None:
        self._session.leaked(findings)


def _options_of(test: Any) -> Options:
    return Options().overridden(**attributes_of(type(test))) if is_ours(type(test)) else Options()


@contextlib.contextmanager
def _scope(session: Session, owner: str, kind: str, test: Any = None) -> Iterator[None]:
    if not session.isolates:
        yield
        return
    from ...state.scope import Scope

    # What a class of ours keeps or shares, the scopes around its own have to leave alone too.
    own, packages = _options_of(test), session.job.invocation.watch_packages
    options = Options("warn", keep_state=own.keep_state, reuse_compiled=own.reuse_compiled, watch_packages=packages)
    with Scope(owner, options.overridden(baseline=own.baseline), kind):
        yield


class _Result(unittest.TestResult):
    """Gives every test one outcome, also those that a failed class or module fixture kept from running."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session, self.stack = session, contextlib.ExitStack()
        self.current: Test | None = None
        self.has_started = False
        self.verdict = self.of_fixture = PASSED, ""

    def approach(self, test: Test | None) -> None:
        """Note that a test comes next, before its class is set up."""
        if self.current and not self.has_started:
            self.session.ended(self.current.label, *self.of_fixture)
        self.current, self.has_started = test, False

    def _decide(self, test: Any, outcome: str, message: str) -> None:
        if not isinstance(test, unittest.TestCase):
            if str(test).startswith("setUp"):
                self.of_fixture = outcome, message
            elif outcome == FAILED and self.session.last_test:
                self.session.send(protocol.TeardownFailed(self.session.last_test, first_line(f"{test}: {message}")))
        elif self.verdict[0] != FAILED:
            self.verdict = outcome, message
        if self.session.isolates:
            from ...state.scope import note_failure

            note_failure()

    def startTest(self, test: unittest.TestCase) -> None:
        assert self.current is not None
        self.session.started(self.current.label)
        self.stack.enter_context(self.session.hooks.running_body())
        self.stack.enter_context(_scope(self.session, self.current.label, "test", test))

    def stopTest(self, test: unittest.TestCase) -> None:  # some versions of Python do not start a skipped test
        assert self.current is not None
        self.stack.close()
        if not isinstance(sys.exc_info()[1], KeyboardInterrupt):
            self.session.ended(self.current.label, *self.verdict)
        self.has_started, self.verdict = True, (PASSED, "")

    def addError(self, test: Any, err: Any) -> None:
        self._decide(test, FAILED, f"{err[0].__name__}: {err[1]}")

    addFailure = addError

    def addSubTest(self, test: Any, subtest: Any, err: Any) -> None:
        if err:
            self.addError(test, err)

    def addSkip(self, test: Any, reason: str) -> None:
        self._decide(test, SKIPPED, reason)

    def addUnexpectedSuccess(self, test: Any) -> None:
        self._decide(test, FAILED, "unexpected success")


class _ModuleSuite(unittest.TestSuite):
    """The tests of one module, with a scope from before each ``setUpClass`` to after its teardown."""

    def __init__(self, session: Session, tests: Tests) -> None:
        super().__init__(tests.values())
        self.session, self.stack, self.waiting = session, contextlib.ExitStack(), iter(tests)
        self.last = next((test for test in tests if test.label == session.job.until), None)

    def _for_last_test(self, is_shared: bool) -> contextlib.AbstractContextManager[object]:
        return self.session.hooks.setting_up_for_last_test() if is_shared else contextlib.nullcontext()

    def _tearDownPreviousClass(self, test: Any, result: Any) -> None:
        result.approach(next(self.waiting, None) if test else None)
        super()._tearDownPreviousClass(test, result)  # type: ignore[misc]
        if type(test) is not result._previousTestClass:
            self.stack.close()
        if result.current:
            self.session.hooks.approaching(result.current.label)

    def _handleModuleFixture(self, test: Any, result: Any) -> None:
        with self._for_last_test(self.last is not None and result._previousTestClass is None):
            super()._handleModuleFixture(test, result)  # type: ignore[misc]

    def _handleClassSetUp(self, test: Any, result: Any) -> None:
        cls, is_new = type(test), type(test) is not result._previousTestClass
        if is_new:
            self.stack.enter_context(_scope(self.session, f"{cls.__module__}.{cls.__qualname__}", "class", test))
        with self._for_last_test(is_new and self.last is not None and self.last.cls == result.current.cls):
            super()._handleClassSetUp(test, result)  # type: ignore[misc]


def _run(session: Session, tests: Tests) -> None:
    result: Any = _Result(session)
    for module, members in itertools.groupby(tests.items(), lambda pair: pair[0].module):
        with _scope(session, module, "module"):
            result._previousTestClass = None
            _ModuleSuite(session, dict(members)).run(result)
        if result.shouldStop:
            return


def run(session: Session) -> None:
    sys.argv = ["python -m unittest"]
    job, loader = session.job, Loader(session)
    if session.isolates:
        _CommandRunner(session).take_over()
    tests = loader.load()
    if loader.errors:
        return session.send(protocol.CannotLoad("\n".join(map(str, loader.errors))))
    packages = {package for test in tests.values() for package in _options_of(test).watch_packages}
    paths = tuple(loader.paths) if job.tests is None else job.invocation.paths
    session.loaded(tests, dataclasses.replace(job.invocation, paths=paths, packages_of_tests=tuple(sorted(packages))))
    if job.mode is Mode.EACH_ALONE:
        return session.run_each_alone(tests, lambda test, case: _run(session, {test: case}))
    return _run(session, session.up_to_last(tests))
