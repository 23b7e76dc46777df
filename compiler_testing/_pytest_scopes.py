"""The working half of the pytest plugin: a scope around each test, and a ledger for each wider fixture."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Sequence
from typing import Any

import pytest

from .state import report
from .state.model import Leak
from .state.probes import catalogue
from .state.scope import Scope
from .state.watch import Watch, put_back, set_aside
from .test_case import CompilerTestCase

# The fixtures that pytest makes from set-up functions, by prefix, and the kind of owner they stand for.
_GENERATED = {"_unittest_setUpClass": "class", "_xunit_setup_class": "class", "_xunit_setup_module": "module"}


class _FixtureLedger:
    """Undoes, when a class, module or session fixture ends, what it set and did not undo itself.

    Fixtures do not always end in the reverse order of their start, so this cannot be a scope.
    """

    def __init__(self, owner: str, kind: str, on_leak: str) -> None:
        self.owner, self.kind, self.on_leak = owner, kind, on_leak
        self.generators = catalogue().save_generators()
        self.begin()

    def begin(self) -> None:
        """Start watching the fixture's set-up, or its teardown."""
        self.resume = set_aside()  # a test that asks for the fixture late is not blamed for it
        self.watch = Watch()

    def set_up(self) -> None:
        self.before, self.after = self.watch.stop()
        self.resume()

    def torn_down(self) -> None:
        table, errors = self.watch.table, list[Exception]()
        start, now = self.watch.stop()
        target = table.blend(now, start, start, now)  # what only the teardown changed
        set_up = table.blend(target, self.before, self.before, self.after)
        target = table.blend(set_up, target, self.after, start)  # what another fixture has set since is its own
        leaks = put_back(target, now, errors)
        catalogue().restore_generators(self.generators, errors)
        self.resume()
        report.announce(self.owner, self.kind, leaks, self.on_leak)
        if errors:
            raise errors[0]


class Isolation:
    def __init__(self, config: pytest.Config, options_for: Callable[[pytest.Item], dict[str, Any] | None]) -> None:
        self.options_for = options_for
        self.item: pytest.Item | None = None
        self.options: dict[str, Any] | None = None  # None while the current test is not isolated
        self.scope: Scope | None = None
        self.findings: list[dict[str, Any]] = []
        report.listeners.append(self._note)
        config.add_cleanup(functools.partial(report.listeners.remove, self._note))
        if config.option.compiler_on_leak:
            report.default_on_leak.append(config.option.compiler_on_leak)
            config.add_cleanup(report.default_on_leak.pop)  # type: ignore[arg-type]

    def _note(self, owner: str, kind: str, leaks: Sequence[Leak]) -> None:
        self.findings += report.as_findings(self.item.nodeid if kind == "test" and self.item else owner, kind, leaks)

    def _open(self) -> None:
        if self.item and self.options is not None and self.scope is None:
            options, self.options = self.options, None  # so that a bad option is raised only once
            self.scope = Scope(self.item.nodeid, **options)
            self.options = options

    def _close_after(self, item: pytest.Item) -> None:
        """``item.teardown`` follows the test's fixtures, precedes wider ones, and holds a postponed tearDown."""
        teardown = item.teardown

        def close() -> None:
            del item.teardown
            try:
                teardown()
            except BaseException:
                self._close(failing=True)
                raise
            self._close(failing=False)

        item.teardown = close  # type: ignore[method-assign]

    def _close(self, failing: bool) -> None:
        scope, self.scope, self.options = self.scope, None, None
        try:
            if scope:
                scope.close(failing)
        except AssertionError as leaked:
            raise pytest.fail.Exception(str(leaked), pytrace=False) from None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        self.item, self.options, invalid = item, None, None
        try:
            self.options = self.options_for(item)
        except pytest.fail.Exception as error:
            invalid = error  # other plugins expect their set-up to have run
        if self.options is not None:
            self._close_after(item)
            self._hand_down(item, self.options)
        yield
        if invalid:
            raise invalid
        self._open()

    @staticmethod
    def _hand_down(item: pytest.Item, options: dict[str, Any]) -> None:
        """A ``CompilerTestCase`` reports its own leaks, so it has to hear of a marker's ``on_leak``."""
        if issubclass(getattr(item, "cls", None) or object, CompilerTestCase) and options["on_leak"]:
            item.instance.on_leak = options["on_leak"]  # type: ignore[attr-defined]

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Generator[None, object, object]:
        if request.scope == "function":
            self._open()
        if request.scope == "function" or self.options is None:
            return (yield)
        kind = next((kind for prefix, kind in _GENERATED.items() if fixturedef.argname.startswith(prefix)), None)
        owner = request.node.nodeid if kind else f"{request.node.nodeid}::{fixturedef.argname}".lstrip(":")
        # Nothing runs after the session, and a failure here would be pinned on an innocent test.
        quiet = request.scope == "session" or report.choose_on_leak(self.options["on_leak"]) == "ignore"
        ledger = _FixtureLedger(owner, kind or f"{request.scope} fixture", "ignore" if quiet else "warn")
        fixturedef.addfinalizer(ledger.torn_down)  # finalizers run last first
        try:
            return (yield)
        finally:
            ledger.set_up()
            fixturedef.addfinalizer(ledger.begin)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        test_report = yield
        if self.findings:
            test_report.compiler_leaks, self.findings = self.findings, []
        return test_report
