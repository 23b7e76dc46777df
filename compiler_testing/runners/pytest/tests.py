"""One run of one isolated test: a scope around it and its function fixtures, and whose turn it is at each moment.

::

    each function fixture's set-up      that fixture
    hooks, until the test is called     the hooks, which are never blamed; what they leave is undone in silence
    the test                            the test
    hooks, until the first teardown     the hooks; what they do stays, as it may undo what was done before the scope
    each function fixture's teardown    that fixture
    any other finalizer                 the test

The journal reads every row at each change of turn, so fixtures and hooks that have been idle get none.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import unittest
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from ..._base.options import Options, is_ours
from ...isolation import journal
from ...isolation.catalogue import ALL_TABLES, TORCH_STATE
from ...isolation.journal import SURROUNDINGS, Owner
from ...isolation.objects.models import models_of_class
from ...isolation.reporting import conclude
from ...isolation.restoring import Teardown, except_put_back, restore
from ...isolation.rows.config import CONFIG
from ...isolation.scope import OwnerScope, watched_tables
from ...isolation.table import Snapshot, apply, diff
from ...mixins import TorchStateMixin
from ...report.runner import current_runner
from ..lifecycle.bracket import subtest_id
from ..lifecycle.scopes import isolated_subtest
from ..lifecycle.torch_classes import RankKind, excusing_torchs_fixtures, kind_of_ranks
from . import internals
from .fixture_users import FixtureUsers
from .function_fixtures import FUNCTION_FIXTURE, FixtureHistory, FixtureOwners
from .options import class_of

_ABOUT_RANKS = "The ranks of {} are not isolated. Add CompilerTestCase to its bases."


@contextlib.contextmanager
def _around(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Have calls of one object's method go through a function, which is given the method first."""
    original, had_own = getattr(owner, name), name in vars(owner)
    setattr(owner, name, functools.partial(around, original))
    try:
        yield
    finally:
        if had_own:
            setattr(owner, name, original)
        else:
            vars(owner).pop(name, None)


@contextlib.contextmanager
def _carrying_config_out(item: Any) -> Iterator[None]:
    """Move what an async test does to the config from its task, which may outlive it, to where the journal sees it."""
    test, changes = item.obj, []

    @functools.wraps(test)
    async def run(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        before = CONFIG.read()
        try:
            return await test(*args, **kwargs)
        finally:
            changes.extend(diff({CONFIG: before}, {CONFIG: CONFIG.read()}))
            CONFIG.write(before)

    item.obj = run
    try:
        yield
    finally:
        item.obj = test
        CONFIG.write(apply({CONFIG: CONFIG.read()}, changes)[CONFIG])


class IsolatedTest:
    def __init__(
        self,
        item: pytest.Item,
        options: Options,
        history: FixtureHistory,
        users: FixtureUsers,
        models: Callable[[], dict[str, Any]],
    ) -> None:
        """``models`` gives those of the wider fixtures, by name."""
        self._item, self.options, self._history, self._users, self._models = item, options, history, users, models
        self._start: Snapshot = {}
        self._scope = OwnerScope(item.nodeid, options)
        self.has_opened = self._has_run = False
        #: The error of a getter or a clear function of the user's, which is for the set-up to raise.
        self.error: Exception | None = None
        self._is_between_fixtures = False
        self._owners = FixtureOwners(self._scope, history)
        self._hooks, self._later_hooks = self._owners.of_hooks(item)
        self._fixtures: dict[Any, int] = {}  # with the number of finalizers that each had before its set-up
        self._patches = contextlib.ExitStack()
        # ``item.teardown`` follows the test's fixtures, precedes wider ones, and holds a postponed tearDown.
        self._patches.enter_context(_around(item, "teardown", self._tear_down))
        self._patches.enter_context(_around(item, "runtest", self._run))

    def open(self, first: Owner | None = None) -> None:
        """Open the scope, as late as can be: the wider fixtures come before it."""
        if self.has_opened:
            return
        self.has_opened = True
        for table in ALL_TABLES:
            try:
                self._scope.save(table)
            except RuntimeError as error:  # raised inside a fixture's set-up, it would spoil that for later tests
                self.error = self.error or error
        cls = class_of(self._item)
        shared = self._models() | (models_of_class(cls) if cls and not is_ours(cls) else {})
        self._scope.watch_models(shared)
        assert self._scope.turn is not None
        self._start = self._scope.turn.tables.get(TORCH_STATE, {})
        self._scope.turn.owner = first or self._hooks

    def note_failure(self) -> None:
        self._scope.note_failure()

    def _hand_to(self, owner: Owner) -> None:
        if self._scope.turn:
            self._scope.turn.hand_to(owner)

    def setting_up(self) -> contextlib.AbstractContextManager[None]:
        """Surround the hooks that set the test up."""
        return _around(self._item, "setup", self._fill_fixtures)

    def _fill_fixtures(self, set_up: Callable[[], None]) -> None:
        __tracebackhide__ = True
        self._is_between_fixtures = True
        try:
            set_up()
        finally:
            self._is_between_fixtures = False
            self._hand_to(self._hooks)

    @contextlib.contextmanager
    def setting_up_fixture(self, fixturedef: Any) -> Iterator[None]:
        """Surround the set-up of a function fixture."""
        self._fixtures[fixturedef] = internals.count_finalizers(fixturedef)
        was_between, self._is_between_fixtures = self._is_between_fixtures, False
        try:
            if was_between:  # only pytest runs between two fixtures, so the turn can last until the next one
                owner = self._owners.of_fixture(fixturedef, Owner)
                self.open(owner)
                self._hand_to(owner)
                yield
            else:
                self.open()
                with journal.begin(self._owners.of_fixture(fixturedef, Owner)):
                    yield
        finally:
            self._is_between_fixtures = was_between

    def isolate_subtests_of(self, subtests: Any) -> None:
        """Isolate each block of pytest's ``subtests`` fixture, if the options ask for that."""
        if self.options.isolate_subtests and hasattr(subtests, "test"):
            self._patches.enter_context(_around(subtests, "test", self._pytests_subtest))

    def _pytests_subtest(self, test: Any, /, msg: str | None = None, **params: Any) -> Any:
        label = [] if msg is None else [f"[{msg}]"]
        label += [f"({key}={value!r})" for key, value in params.items()]
        return isolated_subtest(test(msg, **params), lambda: " ".join([self._item.nodeid, *label]), self.options)

    def _unittests_subtest(self, subtest: Any, /, *args: Any, **kwargs: Any) -> Any:
        name = functools.partial(subtest_id, subtest.__self__)
        return isolated_subtest(subtest(*args, **kwargs), name, self.options)

    def _run(self, runtest: Callable[[], None]) -> None:
        __tracebackhide__ = True
        item: Any = self._item
        case, self._has_run = getattr(item, "instance", None), True
        with contextlib.ExitStack() as stack:
            stack.callback(self._hand_to, self._later_hooks)
            self._hand_to(self._scope)
            if isinstance(case, unittest.TestCase):
                if not isinstance(case, TorchStateMixin):
                    stack.enter_context(excusing_torchs_fixtures(type(case), self._scope))
                if kind_of_ranks(type(case)) is RankKind.FOR_A_CLASS and not is_ours(type(case)):
                    current_runner().notify(_ABOUT_RANKS.format(type(case).__name__))
                if self.options.isolate_subtests and not isinstance(case, TorchStateMixin):
                    stack.enter_context(_around(case, "subTest", self._unittests_subtest))
            elif inspect.iscoroutinefunction(getattr(item, "obj", None)) and CONFIG.works:
                stack.enter_context(_carrying_config_out(item))
            runtest()

    def start_teardown(self) -> None:
        """Give each finalizer that is to come the right owner. The teardown hooks run before them."""
        self._hand_to(self._later_hooks)
        internals.before_own_finalizers(self._item, functools.partial(self._hand_to, self._scope))
        for fixturedef, earlier in self._fixtures.items():
            if internals.count_finalizers(fixturedef) > earlier:  # a factory may have added some during the test
                fixturedef.addfinalizer(functools.partial(self._begin_teardown_of, fixturedef))

    def _begin_teardown_of(self, fixturedef: Any) -> None:
        self._hand_to(self._owners.of_fixture(fixturedef, Teardown))

    def _tear_down(self, teardown: Callable[[], None]) -> None:
        __tracebackhide__ = True
        try:
            if type(self._item) is not pytest.Function:  # whose own teardown does nothing
                self._hand_to(self._scope)
            teardown()
        except BaseException:
            self.close(failing=True)
            raise
        self.close(failing=False)

    def close(self, failing: bool) -> None:
        """Restore and report. Each leak of a fixture is reported with the first test that shows it."""
        __tracebackhide__ = True
        if self._scope.has_ended:
            return
        if failing or not self._has_run:  # with own_process, only the child has seen the test
            self._scope.note_failure()
        reporting = self._scope.reporting
        entries, test = self._scope.entries, self._item.nodeid
        restored = self._scope.release()

        findings = []
        for found in self._scope.findings(restored):
            key = found.owner, found.state, reporting.on_leak
            if found.kind != FUNCTION_FIXTURE:
                findings.append(dataclasses.replace(found, or_fixture=bool(self._owners.unwatched)))
            elif self._history.blamed.setdefault(key, test) == test:
                findings.append(found)
        self._owners.finish(entries, has_leaked=any(found.kind == "test" for found in findings))
        if self._scope.has_shown_all:
            self._users.note_run(self._item, reporting)
        leaked = None
        if failure := reporting.announce(findings):
            leaked = pytest.fail.Exception(str(failure), pytrace=False)
            vars(leaked).update(vars(failure))
        conclude(test, restored.errors, leaked, failing)

    def end(self) -> None:
        """Finish after every hook, or after an interrupt. The hooks have now had every chance to tidy up."""
        with self._patches:
            self.close(failing=True)
            if self._hooks is not self._scope and self._hooks.entries:
                with journal.begin(SURROUNDINGS, watched_tables(self.options.watch_packages)) as turn:
                    restore(turn, self._hooks, except_put_back(turn.read(self._hooks), self._start), self._scope.kept)
