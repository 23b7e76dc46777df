"""One run of one isolated test: a scope around it and its function fixtures."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import unittest
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from .._base.findings import Finding
from .._base.interrupts import to_the_end
from .._base.options import Options
from ..lifecycle.scopes import isolated_subtest
from ..mixins import TorchStateMixin
from ..state import registrations
from ..state.report import announce, as_finding, conclude
from ..state.row import Restored
from ..state.scope import Scope
from ..state.shared_code import SharedCode
from .timeline import HOOKS, SET_UP, TEARDOWN, TEARDOWN_HOOKS, TEST, WIDER_FIXTURE, Actor, Timeline

_FUNCTION_FIXTURE = "function fixture"
_GENERATED = ("setup_method", "setup_function")


def _fixture_name(fixturedef: Any) -> str:
    """Where the fixture is defined, and what it is called."""
    generated = [
        name for name in _GENERATED if fixturedef.argname.startswith("_") and f"_{name}_" in fixturedef.argname
    ]
    place = fixturedef.baseid if ".py" in fixturedef.baseid else ""
    if not place and inspect.getmodule(fixturedef.func).__name__.endswith("conftest"):  # type: ignore[union-attr]
        place = f"{fixturedef.baseid}/conftest.py".removeprefix(".").lstrip("/")
    return f"{place}::{generated[0] if generated else fixturedef.argname}".lstrip(":")


class IsolatedTest:
    """``blamed`` has each fixture's leak that has been reported, and the test that it was first seen with."""

    def __init__(
        self, item: pytest.Item, options: Options, shared: SharedCode | None, blamed: dict[tuple[str, str], str]
    ) -> None:
        self._item, self.options, self._shared, self._blamed = item, options, shared, blamed
        self._scope = Scope(item.nodeid, options, shared=shared)
        self._timeline: Timeline | None = None
        self._is_open = self._has_opened = False
        self._undo = contextlib.ExitStack()
        # ``item.teardown`` follows the test's fixtures, precedes wider ones, and holds a postponed tearDown.
        self._wrap(item, "teardown", self._tear_down)
        self._wrap(item, "runtest", self._run)

    def _wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        original, had_own = getattr(owner, name), name in vars(owner)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            return around(original, *args, **kwargs)

        self._undo.callback(lambda: setattr(owner, name, original) if had_own else vars(owner).pop(name, None))
        setattr(owner, name, wrapper)

    def open(self) -> None:
        if not self._has_opened:  # which also raises a broken getter's error only once
            self._has_opened = True
            self._scope.open()
            self._timeline, self._is_open = Timeline(self._scope), True
            self._timeline.start()

    def _turn_of(self, actor: Actor) -> contextlib.AbstractContextManager[None]:
        return self._timeline.turn_of(actor) if self._timeline and self._is_open else contextlib.nullcontext()

    def _hand_to(self, actor: Actor) -> None:
        if self._timeline and self._is_open:
            self._timeline.hand_to(actor)

    def setting_up_wider_fixture(self) -> contextlib.AbstractContextManager[None]:
        return self._turn_of(WIDER_FIXTURE)

    @contextlib.contextmanager
    def setting_up_fixture(self, fixturedef: Any) -> Iterator[None]:
        self.open()
        name = _fixture_name(fixturedef)
        fixturedef.addfinalizer(lambda: self._hand_to(TEST))  # finalizers run last first
        test = self._scope.registrant
        registrant = dataclasses.replace(test, name=name, kind=_FUNCTION_FIXTURE, test=test)
        try:
            registrations.begin(registrant)
            with self._turn_of(Actor(SET_UP, name)):
                yield
        finally:
            registrations.end(registrant)
            fixturedef.addfinalizer(lambda: self._hand_to(Actor(TEARDOWN, name)))

    def isolate_subtests_of(self, subtests: Any) -> None:
        """For pytest's ``subtests`` fixture."""
        if self.options.isolate_subtests and hasattr(subtests, "test"):
            self._wrap(subtests, "test", self._subtest)

    @contextlib.contextmanager
    def _subtest(self, test: Any, msg: str | None = None, **params: Any) -> Iterator[None]:
        __tracebackhide__ = True
        label = [] if msg is None else [f"[{msg}]"]
        label += [f"({key}={value!r})" for key, value in params.items()]
        with test(msg, **params), Scope(" ".join([self._item.nodeid, *label]), self.options, shared=self._shared):
            yield

    def _run(self, runtest: Callable[[], None]) -> None:
        __tracebackhide__ = True
        case = getattr(self._item, "instance", None)
        if (
            self.options.isolate_subtests
            and isinstance(case, unittest.TestCase)
            and not isinstance(case, TorchStateMixin)
        ):
            options, shared = self.options, self._shared
            self._wrap(case, "subTest", lambda sub, /, *a, **k: isolated_subtest(case, sub(*a, **k), options, shared))
        with self._turn_of(TEST):
            runtest()

    def start_teardown(self) -> None:
        """Other plugins' teardown hooks run from here until pytest comes to the test's first finalizer."""
        if self._is_open:
            self._hand_to(TEARDOWN_HOOKS)
            self._item.addfinalizer(lambda: self._hand_to(TEST))

    def _tear_down(self, teardown: Callable[[], None]) -> None:
        __tracebackhide__ = True
        try:
            teardown()
        except BaseException:
            self.close(failing=True)
            raise
        self.close(failing=False)

    def _release(self) -> Restored:
        if self._timeline and self._is_open:
            self._hand_to(HOOKS)
            self._timeline.finish()
            self._is_open = False
        return self._scope.release()

    def close(self, failing: bool) -> None:
        __tracebackhide__ = True
        restored = to_the_end(self._release)
        failure = announce(list(self._findings(restored)), self._scope.on_leak)
        leaked = None
        if failure:
            leaked = pytest.fail.Exception(str(failure), pytrace=False)
            vars(leaked).update(vars(failure))
        conclude(self._item.nodeid, restored.errors, leaked, failing)

    def _findings(self, restored: Restored) -> Iterator[Finding]:
        test = self._item.nodeid
        for leak in restored.leaks:
            fixture = self._timeline and self._timeline.fixture_behind(leak)
            if not fixture:
                yield as_finding(test, "test", leak)
            elif self._blamed.setdefault((f"{fixture} {self._scope.on_leak}", leak.name), test) == test:
                yield as_finding(fixture, _FUNCTION_FIXTURE, leak)

    def end(self) -> None:
        """After every hook, or an interrupt."""
        with self._undo:
            self.close(failing=True)
            if self._timeline:
                self._timeline.undo_hooks()
