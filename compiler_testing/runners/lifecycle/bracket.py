"""The bracket, which makes ``super()`` optional. unittest's private API is used here and in ``classes``.

In a class laid out as ``(Bracketed, *mixins)``, a runner gets this order::

    the mixins' setUp, the test's setUp, the test, its tearDown, its cleanups, the mixins' tearDown

The bracket hooks the instance, and rewrites no ``setUp``.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import unittest
from collections.abc import Callable, Iterator
from typing import Any

from ..._base.blocks import requiring_entry
from ...isolation import journal
from ...isolation.failures import about_earlier_state
from ...isolation.generators import SavedGenerators
from ...isolation.rows.config import CONFIG
from ...isolation.scope import note_failure, open_scopes
from ...isolation.table import Snapshot, Table
from ...report.runner import current_runner
from ..unittest.results import follow
from .classes import bound, close_class, open_class, open_classes, wrap_class_fixtures
from .modules import wrap_module_fixtures
from .ranks import prepare_class, wrap_test_method
from .torch_classes import fit_beside_torchs

__unittest = True  # keeps these frames out of unittest's tracebacks

Cleanup = tuple[Callable[..., object], tuple[Any, ...], dict[str, Any]]

_brackets: dict[int, _Bracket] = {}  # by id, as test cases compare equal by name
#: For each test of a lone mixin, by id, the settings and the generators from before its ``setUp``.
starts: dict[int, tuple[Snapshot, SavedGenerators]] = {}
_TABLE = "_compiler_testing_table"


def pending_cleanups(test: Any) -> list[Cleanup]:
    return test._cleanups  # type: ignore[no-any-return]


def is_bracketed(test: unittest.TestCase) -> bool:
    return id(test) in _brackets


def is_rank(test: unittest.TestCase) -> bool:
    return is_bracketed(test) and _brackets[id(test)].in_rank


def cleanups_will_run(test: Any) -> bool:
    return test._outcome is not None


def method_name(test: Any) -> str:
    return str(test._testMethodName)


def subtest_id(test: Any) -> str:
    return str((test._subtest or test).id())


def teardown_is_postponed(test: unittest.TestCase) -> bool:
    """Whether ``pytest --pdb`` has put a no-op in the place of ``tearDown``, to call the real one later."""
    return "_pytest" in str(getattr(vars(test).get("tearDown"), "__module__", ""))


class _Hook(functools.partial[Any]):
    """Stands in for a method on one instance. Unlike a closure, it can be pickled and copied with the test."""


def _unhook(test: Any, *names: str) -> None:
    for name in names:
        if isinstance(vars(test).get(name), _Hook):
            del vars(test)[name]


def _method(test: Any, name: str) -> Any:
    """Return the class's method bound to a test, ignoring any attribute of that name on the instance."""
    return bound(inspect.getattr_static(type(test), name), test, type(test))


def _at_the_mixins(test: Any) -> Any:
    """Return the ``super()`` that leads to the first mixin or, without the bracket, to the last run of mixins."""
    if isinstance(test, Bracketed):
        return super(Bracketed, test)
    order = type(test).__mro__
    before = next(base for base in order[order.index(Mixin) - 1 :: -1] if Mixin not in base.__bases__)
    return super(before, test)


class _Bracket:
    """The mixins' part in one run of one test."""

    def __init__(self, test: Any, by_runner: bool) -> None:
        self.test, self.by_runner = test, by_runner
        self.in_mixins = self.in_hook = self.in_rank = False
        self.cleanups = pending_cleanups(test)
        self.closers: list[Cleanup] = []  # the mixins' own cleanups, out of reach of a test's doCleanups()
        self.own_set_up = None if isinstance(vars(test).get("setUp"), _Hook) else vars(test).get("setUp")
        self.aside: journal.Turn | None = None
        # An async test's context was copied when it was loaded, and so lacks the config that its class set.
        self.config = CONFIG.read() if by_runner and hasattr(test, "asyncSetUp") and CONFIG.works else None

    def _call_mixins(self, name: str) -> None:
        self.in_mixins, self.test._cleanups = True, self.closers
        try:
            getattr(_at_the_mixins(self.test), name)()
        finally:
            self.in_mixins, self.test._cleanups = False, self.cleanups

    def open(self) -> None:
        if self.config is not None:
            CONFIG.write(self.config)
        self._call_mixins("setUp")
        self.closers.append((self._call_mixins, ("tearDown",), {}))

    def queue_close(self) -> None:
        self.cleanups.insert(0, (self.close, (), {}))

    def end_aside(self) -> None:
        if self.aside:
            self.aside.end()
            self.aside = None

    def close(self) -> None:
        """Run the mixins' ``tearDown`` and every cleanup of theirs, even if some of them raise."""
        self.test._cleanups = self.cleanups
        self.end_aside()
        errors = []
        while self.closers:
            function, args, kwargs = self.closers.pop()
            try:
                function(*args, **kwargs)
            except BaseException as error:
                errors.append(error)
        if not self.by_runner:
            _brackets.pop(id(self.test), None)
        if errors:
            raise errors[0]

    def abandon(self) -> None:
        """Close the bracket while an error propagates. Leaks are logged, and no other error is raised."""
        self.by_runner = False
        with contextlib.suppress(Exception):
            self.close()

    def hook(self) -> None:
        """Hook the methods that only a runner calls, on the test instance."""
        _unhook(self.test, "tearDown")
        vars(self.test).update({name: _Hook(hook, self.test) for name, hook in _RUNNERS_CALLS.items()})

    def unhook(self, *names: str) -> None:
        _unhook(self.test, *names)
        if self.own_set_up is not None:
            vars(self.test)["setUp"] = self.own_set_up

    def end_run(self) -> None:
        self.unhook(*_RUNNERS_CALLS)
        self.by_runner = False
        if self.closers and teardown_is_postponed(self.test):
            self.aside = journal.begin(journal.SURROUNDINGS)  # pytest tears its fixtures down first
        elif self.closers:
            self.close()
        else:
            _brackets.pop(id(self.test), None)


def _set_up_for_runner(test: Any) -> None:
    """Open the bracket and call ``setUp``. An async test runs this hook, unlike ``_callSetUp``, in its own context."""
    bracket = _brackets[id(test)]
    bracket.unhook("setUp")
    bracket.open()
    test.setUp()


@contextlib.contextmanager
def explaining_failure(test: unittest.TestCase) -> Iterator[None]:
    """Add notes to a test's error: the changes made before the test, and how to replay its random numbers."""
    try:
        yield
    except BaseException as error:
        note_failure()
        is_expected = getattr(vars(test).get("_outcome"), "expecting_failure", False)
        if isinstance(error, Exception) and not (is_expected or isinstance(error, unittest.SkipTest)):
            if note := about_earlier_state(error, test.id()):
                current_runner().add_note(error, note)
            if any(scope.has_reseeded for scope in open_scopes()):
                current_runner().add_note(error, current_runner().how_to_replay())
        raise


def _call_set_up(test: Any) -> None:
    try:
        with explaining_failure(test):
            type(test)._callSetUp(test)
    except BaseException:  # unittest goes straight to the cleanups
        _brackets[id(test)].queue_close()
        raise


def _call_test_method(test: Any, method: Callable[[], object]) -> None:
    with explaining_failure(test), requiring_entry(), test._compiler_testing_around_body():
        type(test)._callTestMethod(test, method)


def _call_tear_down(test: Any) -> None:
    try:
        type(test)._callTearDown(test)
    finally:
        if not teardown_is_postponed(test):
            _brackets[id(test)].queue_close()


_RUNNERS_CALLS: dict[str, Callable[..., None]] = {
    "setUp": _set_up_for_runner,
    "_callSetUp": _call_set_up,
    "_callTestMethod": _call_test_method,
    "_callTearDown": _call_tear_down,
}


def _open_around(test: Any, set_up: Callable[[], Any]) -> Any:
    if is_bracketed(test):
        return set_up()
    bracket = _Bracket(test, by_runner=False)
    try:
        _brackets[id(test)] = bracket
        bracket.open()
        return set_up()
    except BaseException:
        bracket.abandon()
        raise


def _close_after(test: Any, tear_down: Callable[[], Any]) -> Any:
    bracket = _brackets.get(id(test))
    if bracket is None or bracket.by_runner or bracket.in_hook:
        return tear_down()
    try:
        bracket.in_hook = True
        bracket.end_aside()
        result = tear_down()
        bracket.close()
        return result
    except BaseException:
        bracket.abandon()
        raise


def _set_up_by_hand(test: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _open_around(test, functools.partial(_method(test, "setUp"), *args, **kwargs))


def _tear_down_by_hand(test: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _close_after(test, functools.partial(_method(test, "tearDown"), *args, **kwargs))


def _close_class_of(test: Any, result: Any) -> None:
    """Close the class of a test that runs without a suite, and report the class's leaks as a suite would."""
    try:
        close_class(type(test))
    except AssertionError:
        if result is None:
            raise
        result.addError(test, sys.exc_info())


def _run(test: Any, run: Callable[[], Any], result: Any) -> Any:
    cls, bracket = type(test), _Bracket(test, by_runner=True)
    has_no_suite = cls not in open_classes and not getattr(cls, "__unittest_skip__", False)
    try:
        if has_no_suite:
            open_class(cls)
            bracket = _Bracket(test, by_runner=True)  # with the class's config
        _brackets[id(test)] = bracket
        bracket.hook()
        outcome = run()
        bracket.end_run()
        if has_no_suite:
            _close_class_of(test, outcome or result)
        return outcome
    except BaseException:
        bracket.unhook(*_RUNNERS_CALLS)
        bracket.abandon()
        if has_no_suite or isinstance(result, unittest.TestResult):  # unittest never comes back to the class
            close_class(cls)
        raise


@contextlib.contextmanager
def _mixins_in_rank(test: Any) -> Iterator[None]:
    bracket = _brackets[id(test)] = _Bracket(test, by_runner=False)
    bracket.in_rank = True
    try:
        bracket.open()
        with explaining_failure(test), requiring_entry():
            yield
    except BaseException:
        bracket.abandon()
        raise
    bracket.close()


class Mixin(unittest.TestCase):
    """The base of every mixin, and so the end of their stretch of the MRO."""

    _compiler_testing_has_mixins = True
    #: The table that a mixin saves.
    _compiler_testing_table: Table

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        fit_beside_torchs(cls, Mixin)

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        test = super().__new__(cls)
        for name in [*args, *kwargs.values()][:1]:  # torch's classes have two keywords for it
            wrap_test_method(test, name, _mixins_in_rank)
        return test

    @classmethod
    def setUpClass(cls) -> None:
        prepare_class(cls)
        super().setUpClass()

    def run(self, result: Any = None) -> Any:
        """Save the state before a lone mixin's test, whose ``setUp`` may change it before calling ``super()``."""
        follow(result)
        if is_bracketed(self):
            return super().run(result)
        tables = [vars(base)[_TABLE] for base in type(self).__mro__ if _TABLE in vars(base)]
        settings = {row: value for table in tables for row, value in table.read().items()}
        starts[id(self)] = settings, SavedGenerators(row for table in tables for row in table.generators)
        try:
            return super().run(result)
        finally:
            starts.pop(id(self), None)

    def setUp(self) -> None:
        if not (is_bracketed(self) and _brackets[id(self)].in_mixins):
            super().setUp()

    def tearDown(self) -> None:
        if not (is_bracketed(self) and _brackets[id(self)].in_mixins):
            super().tearDown()


class Bracketed(unittest.TestCase):
    """Runs the mixins that follow it in the MRO around each test, whatever a subclass does."""

    _compiler_testing_isolates_itself = True

    @classmethod
    def _compiler_testing_open_class(cls, stack: contextlib.ExitStack) -> None:
        """Prepare for ``setUpClass``. The stack is closed after ``tearDownClass`` and the class's cleanups."""

    def _compiler_testing_around_body(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        wrap_class_fixtures(cls)

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        wrap_class_fixtures(cls)  # decorators and torch's device tests assign the fixtures late
        wrap_module_fixtures(cls.__module__)
        test = super().__new__(cls, *args, **kwargs)
        vars(test).update(setUp=_Hook(_set_up_by_hand, test), tearDown=_Hook(_tear_down_by_hand, test))
        return test

    # The mixins have had their turn, so a subclass's super() passes over them.

    def setUp(self) -> None:
        _open_around(self, super(Mixin, self).setUp)  # type: ignore[misc]

    def tearDown(self) -> None:
        _close_after(self, super(Mixin, self).tearDown)  # type: ignore[misc]

    def run(self, result: Any = None) -> Any:
        return _run(self, functools.partial(super().run, result), result)

    def debug(self) -> None:
        _run(self, super().debug, None)
