"""Running a trial's tests with unittest, whose private API for class and module fixtures is used here."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import unittest
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from ..._base.options import Options, attributes_of, is_ours
from ..._base.patching import passing_through
from ...report.events import FAILED, PASSED, SKIPPED, first_line
from ...report.runner import Runner, current_runner
from ...runners.default_backend import heed_variable
from .. import protocol
from ..protocol import Mode, Test
from .load_unittest import TargetLoader, Tests, keep_only
from .session import Session
from .shared_imports import SharedImports


def _options_of(test: Any) -> Options:
    return Options().overridden(**attributes_of(type(test))) if is_ours(type(test)) else Options()


@contextlib.contextmanager
def _scope(session: Session, owner: str, kind: str, test: Any = None) -> Iterator[None]:
    if not session.isolates:
        yield
        return
    from ...isolation.scope import OwnerScope
    from ...runners.lifecycle.torch_classes import excusing_torchs_fixtures

    # The scopes around a class of ours must leave alone whatever that class keeps or shares.
    own, packages = _options_of(test), session.job.invocation.watch_packages
    options = Options("warn", keep_state=own.keep_state, reuse_compiled=own.reuse_compiled, watch_packages=packages)
    with OwnerScope(owner, options.overridden(baseline=own.baseline), kind) as scope:
        is_plain_test = kind == "test" and not is_ours(type(test))
        with excusing_torchs_fixtures(type(test), scope) if is_plain_test else contextlib.nullcontext():
            yield


class _Result(unittest.TestResult):
    """Gives every test one outcome, even a test that a failed class or module fixture kept from running."""

    def __init__(self, session: Session, tests: Tests) -> None:
        super().__init__()
        self.session, self.stack = session, contextlib.ExitStack()
        self.current: Test | None = None
        self.has_started = False
        self.verdict = self.of_fixture = PASSED, ""
        # By id, as unittest frees a test that has passed. One object may be in a suite twice.
        self._waiting: dict[int, list[Test]] = {}
        for test, case in tests.items():
            self._waiting.setdefault(id(case), []).append(test)
        self._failed: list[Any] = []

    def approach(self, case: Any) -> None:
        """Note which test comes next, before its class is set up. ``current`` is None for a test we did not load."""
        if self.current and not self.has_started:
            self.session.ended(self.current.label, *self.of_fixture)
        waiting = self._waiting.get(id(case))
        self.current, self.has_started = waiting.pop(0) if waiting else None, False

    def _decide(self, test: Any, outcome: str, message: str) -> None:
        if not isinstance(test, unittest.TestCase):
            if str(test).startswith("setUp"):
                self.of_fixture = outcome, message
            elif outcome == FAILED and self.session.last_test:
                self.session.send(protocol.TeardownFailed(self.session.last_test, first_line(f"{test}: {message}")))
        elif self.verdict[0] != FAILED:
            self.verdict = outcome, message
            self._failed.append(test)
        if self.session.isolates:
            from ...isolation.scope import note_failure

            note_failure()

    def startTest(self, test: unittest.TestCase) -> None:
        if self.current is None or self.has_started:  # the user's own suite runs it, with no class fixtures
            self.approach(test)
            if self.current:
                self.session.hooks.approaching(self.current.label)
        if self.current:
            self.session.started(self.current.label)
            self.stack.enter_context(self.session.hooks.running_body())
            self.stack.enter_context(_scope(self.session, self.current.label, "test", test))
            for surveyor in current_runner().surveyors.values():
                self.stack.enter_context(surveyor.noting(current_runner().id_of(test.id()), current_runner().baseline))

    def stopTest(self, test: unittest.TestCase) -> None:  # some versions of Python do not start a skipped test
        self.stack.close()
        if self.current and not isinstance(sys.exc_info()[1], KeyboardInterrupt):
            self.session.ended(self.current.label, *self.verdict)
        self.has_started, self.verdict = True, (PASSED, "")
        for surveyor in current_runner().surveyors.values():
            surveyor.check_noted()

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


class _Fixtures:
    """Gives each module and class a scope, from before its set-up to after its teardown, whichever suite runs it."""

    def __init__(self, session: Session, result: _Result, last: Test | None) -> None:
        self._session, self._result, self._last = session, result, last
        self._of_module, self._of_class = contextlib.ExitStack(), contextlib.ExitStack()

    def patch_suites(self) -> None:
        """Patch ``unittest.TestSuite`` for the rest of this process, as the user's own suites derive from it."""
        steps = {
            "_tearDownPreviousClass": self._tear_down_class,
            "_handleModuleFixture": self._change_module,
            "_handleClassSetUp": self._set_up_class,
        }
        for name, step in steps.items():
            observer = functools.partial(self._unless_nested, step)
            setattr(unittest.TestSuite, name, passing_through(observer)(getattr(unittest.TestSuite, name)))

    def _unless_nested(self, step: Any, original: Any, suite: Any, test: Any, result: Any) -> None:
        """Run a step of ours around unittest's, except in a suite that a test runs by itself."""
        call = functools.partial(original, suite, test, result)
        return step(call, suite, test, result) if result is self._result else call()  # type: ignore[no-any-return]

    def _for_last_test(self, is_shared: bool) -> contextlib.AbstractContextManager[object]:
        return self._session.hooks.setting_up_for_last_test() if is_shared else contextlib.nullcontext()

    def _tear_down_class(self, call: Callable[[], None], suite: Any, test: Any, result: Any) -> None:
        result.approach(test)
        call()
        if type(test) is not result._previousTestClass:
            self._of_class.close()

    def _change_module(self, call: Callable[[], None], suite: Any, test: Any, result: Any) -> None:
        module = type(test).__module__
        is_new = module != suite._get_previous_module(result)
        if is_new:
            suite._handleModuleTearDown(result)
            result._previousTestClass = None
            self._of_module.close()
        if result.current:
            self._session.hooks.approaching(result.current.label)
        if is_new:
            self._of_module.enter_context(_scope(self._session, module, "module"))
        with self._for_last_test(is_new and self._last is not None and self._last.module == module):
            call()

    def _set_up_class(self, call: Callable[[], None], suite: Any, test: Any, result: Any) -> None:
        cls, is_new = type(test), type(test) is not result._previousTestClass
        if is_new:
            self._of_class.enter_context(_scope(self._session, f"{cls.__module__}.{cls.__qualname__}", "class", test))
        is_lasts = self._last is not None and (self._last.module, self._last.cls) == (cls.__module__, cls.__qualname__)
        with self._for_last_test(is_new and is_lasts):
            call()

    def close(self) -> None:
        with self._of_module:
            self._of_class.close()


def _run(session: Session, suite: unittest.TestSuite, tests: Tests) -> None:
    """Run some tests of a suite in the order of ``tests``, which is emptied so that unittest can free them."""
    result = _Result(session, tests)
    fixtures = _Fixtures(session, result, next((test for test in tests if test.label == session.job.until), None))
    keep_only(suite, tests.values())
    tests.clear()
    fixtures.patch_suites()
    with contextlib.closing(fixtures):
        suite(result)
    current_runner().finish_survey()


def run(session: Session) -> None:
    sys.argv = ["python -m unittest"]
    loader = TargetLoader(session)
    if session.job.mode is Mode.SERVE:
        shared = SharedImports(loader.files(session.job.invocation.targets or ["."]), with_conftests=False)
        if not session.serve(shared, may_extend_path=False):
            return None
    job = session.job
    if job.tests is not None:
        loader.use_known_paths()
    if job.waits and job.tests:
        session.wait_for_turn(SharedImports(loader.files([job.tests[0].module]), with_conftests=False), False)
    if session.isolates:
        Runner(session.emit, on_leak="warn", enforces_baseline=False).take_over()
    elif job.mode is Mode.SURVEY:
        Runner(session.emit).take_over()
        heed_variable()
    tests = loader.load()
    if loader.errors:
        return session.send(protocol.CannotLoad("\n".join(map(str, loader.errors))))
    if job.mode is Mode.SURVEY:
        from ...runners.surveying import surveyor_of

        try:
            surveyor_of(job.invocation.survey)
        except ValueError as error:
            return session.send(protocol.CannotLoad(str(error)))
    with session.hooks.setting_up_for_last_test():
        if not sys.warnoptions:
            warnings.simplefilter("default")  # as unittest's runner does
    packages = {package for test in tests.values() for package in _options_of(test).watch_packages}
    paths = tuple(loader.paths) if job.tests is None else job.invocation.paths
    session.loaded(tests, dataclasses.replace(job.invocation, paths=paths, packages_of_tests=tuple(sorted(packages))))
    if job.mode is Mode.EACH_ALONE:
        return session.run_each_alone(tests, lambda test, case: _run(session, loader.suite, {test: case}))
    tests = session.up_to_last(tests)
    return _run(session, loader.suite, tests)
