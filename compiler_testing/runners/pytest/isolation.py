"""The hooks that isolate. They are registered only for a run that has a test to isolate."""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Callable, Generator
from typing import Any

import pytest

from ..._base.options import Options, is_ours, isolates_itself
from ...isolation import journal
from ...isolation.catalogue import DYNAMO_CODE, SHARED_CODE
from ...isolation.failures import about_earlier_state, about_fixtures
from ...isolation.names import check_names, named
from ...isolation.scope import OwnerScope, open_scopes
from ...isolation.table import clear
from . import internals
from .fixture_users import FixtureUsers
from .function_fixtures import FixtureHistory, has_projects_hooks
from .options import class_of, is_isolated, options_for_fixture, options_of_class_or_function, sharing_node
from .runner import PytestRunner
from .tests import IsolatedTest
from .wider_fixtures import WiderFixtures, is_set_up_class, is_set_up_module


def _clear_frames(error: BaseException | None) -> None:
    """Drop the variables of a failure that has been reported. pytest and its plugins keep the error itself."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        for frame, _ in traceback.walk_tb(error.__traceback__):
            _ = frame.f_locals  # before Python 3.13, a frame keeps a copy of its variables until this is read again
        error = error.__cause__ or error.__context__


def _undo_since(patches: Any) -> Callable[[], None]:
    """Give a function that undoes, once, what a ``monkeypatch`` does from now on."""
    earlier = dict(vars(patches))
    vars(patches).update(vars(pytest.MonkeyPatch()))

    @functools.cache
    def undo() -> None:
        patches.undo()
        vars(patches).update(earlier)

    return undo


_UNDONE_BY_PYTEST: dict[str, tuple[type, Callable[[Any], Callable[[], None]]]] = {
    "monkeypatch": (pytest.MonkeyPatch, _undo_since),
    "caplog": (pytest.LogCaptureFixture, internals.undo_levels_since),
}


class Isolation:
    def __init__(self, runner: PytestRunner, keeps_code: bool, collected: list[pytest.Item]) -> None:
        self._runner, self._keeps_code = runner, keeps_code
        self._test: IsolatedTest | None = None  # None while the current test is not isolated
        self._shared: tuple[Any, OwnerScope] | None = None
        self._history = FixtureHistory()
        self._users = FixtureUsers(collected, self._history)
        self._fixtures = WiderFixtures(self._users)
        self._has_reset = False
        self._errors: list[BaseException] = []  # those of the latest test

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self._fixtures.close)
            stack.callback(self._stop_sharing)
            self._end_test()

    def _end_test(self) -> None:
        test, self._test = self._test, None
        if test:
            test.end()

    def _stop_sharing(self) -> None:
        shared, self._shared = self._shared, None
        if shared:
            shared[1].close()

    def _options(self, item: pytest.Item) -> Options:
        if is_ours(class_of(item)):  # its mixins check the names, which an instance may add to
            return self._runner.options_for_item(item, class_of(item))
        return check_names(self._runner.options_for_item(item, None))

    def _begin_test(self, item: pytest.Item) -> None:
        options = self._options(item)
        node = sharing_node(item) if options.reuse_compiled else None
        if self._shared and self._shared[0] is not node:
            self._stop_sharing()
        if node is not None and self._shared is None:
            self._shared = node, OwnerScope(node.nodeid, options, "module")
            self._shared[1].clear(SHARED_CODE)
        self._keeps_code, self._has_reset = True, False
        self._test = IsolatedTest(item, options, self._history, self._users, self._fixtures.models)

    def _reset_for_wider_fixtures(self, test: IsolatedTest) -> None:
        """Let the wider fixtures that come before a test's scope compile from nothing too."""
        if not (self._has_reset or self._shared or test.has_opened):
            self._has_reset = True
            clear(row for row in DYNAMO_CODE.caches if row.name not in named(test.options.keep_state))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None, Any, Any]:
        result = yield  # after an interrupt, pytest has yet to tear the fixtures down, and ``close`` follows that
        self._end_test()
        if self._shared and not (nextitem and is_isolated(nextitem) and self._shared[0] in nextitem.listchain()):
            self._stop_sharing()
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        self._end_test()  # of a test that is run again
        while self._errors:
            _clear_frames(self._errors.pop())
        invalid = None
        try:
            if is_isolated(item):
                self._begin_test(item)
        except Exception as error:
            invalid = error.with_traceback(None)  # other plugins expect their set-up to have run
        with self._test.setting_up() if self._test else contextlib.nullcontext():
            yield
        if self._test:
            self._test.open()
            invalid = self._test.error
        if invalid:
            raise invalid

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item: Any) -> None:
        """Undo sooner what a test of ours does through pytest's own fixtures, as its scope ends before they do."""
        if not isolates_itself(class_of(item)):
            return
        for name, (kind, undo_since) in _UNDONE_BY_PYTEST.items():
            fixture = getattr(item, "funcargs", {}).get(name)
            if isinstance(fixture, kind):
                undo = undo_since(fixture)
                item.instance.addCleanup(undo)
                item.addfinalizer(undo)  # a test that is skipped runs no cleanup

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        """Say what a test that has failed lacks because of us, and what it has because of the fixtures of others."""
        report = yield
        if call.when == "teardown":
            return report
        if call.when == "call":
            self._fixtures.note_users(internals.fixtures_in_use(item), report.failed)
        if call.excinfo:
            for scope in open_scopes():
                if scope.is_test:
                    scope.note_failure()
        if call.excinfo and (self._test or is_ours(class_of(item))):
            self._errors.append(call.excinfo.value)
        if call.excinfo and self._test:  # whose scope may not have opened
            self._test.note_failure()
        if call.excinfo and report.failed and self._test and hasattr(report.longrepr, "addsection"):
            has_note = isolates_itself(class_of(item))
            notes = [None if has_note else about_earlier_state(call.excinfo.value, item.nodeid)]
            if unasked := self._fixtures.unasked(internals.fixtures_in_use(item)):
                notes.append(about_fixtures(unasked))
            for note in filter(None, notes):
                report.longrepr.addsection("compiler_testing", note)
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        __tracebackhide__ = True
        if self._test:
            self._test.start_teardown()
        yield

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Generator[None, object, object]:
        __tracebackhide__ = True
        test, item = self._test, self._runner.item
        self._history.note_set_up(fixturedef)
        if request.scope == "function":
            if test is None or internals.is_parameter(fixturedef):
                return (yield)
            with test.setting_up_fixture(fixturedef):
                value = yield
            if fixturedef.argname == "subtests":
                test.isolate_subtests_of(value)
            return value
        if item and is_set_up_class(fixturedef) and isolates_itself(class_of(item)):
            value = yield  # the class has a scope of its own
            if test or has_projects_hooks(item):  # what happens between its tests is then not the class's doing
                turn = journal.begin(journal.SURROUNDINGS)
                fixturedef.addfinalizer(turn.end)
            return value
        is_wanted = functools.partial(self._is_wanted, fixturedef.argname) if self._keeps_code else None
        if test:
            self._reset_for_wider_fixtures(test)
        options = options_for_fixture(request.node, test.options) if test else None
        if item and not test and is_set_up_module(fixturedef) and isolates_itself(class_of(item)):
            options = options_of_class_or_function(item)
        if options and request.scope == "module":  # its teardown may take them back, just before we would
            options = options.overridden(allowed_leaks=self._runner.top_level)
        with self._fixtures.setting_up(fixturedef, request, options, is_wanted):
            value = yield
        self._fixtures.note_value(fixturedef, value, class_of(item) if item else None)
        return value

    def _is_wanted(self, fixture: str) -> bool:
        """Whether the running test would have a fixture's code if it ran alone."""
        in_use = internals.fixtures_in_use(self._runner.item)
        return bool(self._shared) or in_use is None or fixture in in_use
