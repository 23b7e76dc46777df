"""Fixtures that are wider than a test: what they set and compile lasts for as long as they do."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from .._base.interrupts import to_the_end
from .._base.options import Options
from .._base.runner import choose_on_leak
from ..state.catalogue import catalogue
from ..state.compiled.kept_code import KeptCode, can_keep_code
from ..state.names import named
from ..state.objects.packages import settings_with
from ..state.report import report
from ..state.row import Change
from ..state.rows.saved_generators import Generator, SavedGenerators
from ..state.watch import Aside, Reading, put_back

# The fixtures that pytest makes from set-up functions, by prefix, and the kind of owner they stand for.
_GENERATED = {"_unittest_setUpClass": "class", "_xunit_setup_class": "class", "_xunit_setup_module": "module"}


def is_set_up_class(fixturedef: Any) -> bool:
    return bool(fixturedef.argname.startswith("_unittest_setUpClass"))


class _Ledger:
    """Undoes, when a fixture ends, what it set and did not undo itself.

    Fixtures do not always end in the reverse order of their start, so this cannot be a scope.
    """

    def __init__(self, fixturedef: Any, request: Any, options: Options) -> None:
        kind = next((kind for prefix, kind in _GENERATED.items() if fixturedef.argname.startswith(prefix)), None)
        self._kind = kind or f"{request.scope} fixture"
        self._owner = request.node.nodeid if kind else f"{request.node.nodeid}::{fixturedef.argname}".lstrip(":")
        # Nothing runs after the session, and a failure here would be pinned on an innocent test.
        self.is_quiet = request.scope == "session" or choose_on_leak(options.on_leak) == "ignore"
        self._kept, self._allowed = named(options.keep_state), named(options.allowed_leaks)
        self._table = settings_with(options.watch_packages)
        self.generators = SavedGenerators(row for row in catalogue().generators if row.name not in self._kept)
        self.moved: list[Generator] = []
        self._set_up: list[Change] = []
        self._aside: Aside | None = None

    def watch(self) -> None:
        """Start on the fixture's set-up, or its teardown. A test that asks for it late is not blamed for either."""
        self._aside = self._aside or Aside(self._table)

    def _read(self) -> Reading:
        self.watch()
        assert self._aside is not None
        return self._aside.read()

    def _stop(self) -> None:
        if self._aside:
            self._aside.finish()
            self._aside = None

    def note_set_up(self) -> None:
        self._set_up = self._table.diff(*self._read())
        self._stop()
        self.moved = self.generators.moved()

    def settle(self) -> None:
        before_teardown, now = self._read()
        try:
            restored = put_back(self._table, self._table.revert(before_teardown, self._set_up), now, self._kept)
        finally:
            self._stop()
        restored.add(self.generators.restore(rewind=False))
        report(self._owner, self._kind, self._allowed.without(restored), "ignore" if self.is_quiet else "warn")


class WiderFixtures:
    def __init__(self) -> None:
        self._ledgers: dict[Any, _Ledger] = {}  # in the order of their start
        self._code: dict[Any, KeptCode] = {}

    @contextlib.contextmanager
    def setting_up(
        self, fixturedef: Any, request: Any, options: Options | None, is_wanted: Callable[[], bool] | None
    ) -> Iterator[None]:
        """With no ``options`` the fixture's settings are left to it, and with no ``is_wanted`` its code."""
        self._abandon(fixturedef)
        ledger = _Ledger(fixturedef, request, options) if options else None
        code = KeptCode(is_wanted) if is_wanted and can_keep_code() else None
        fixturedef.addfinalizer(functools.partial(self._end, fixturedef))  # finalizers run last first
        if ledger:
            self._ledgers[fixturedef] = ledger
            ledger.watch()
        try:
            yield
            if code:
                self._code[fixturedef] = code
                code.keep()
        except BaseException:
            request.node.addfinalizer(functools.partial(self._abandon, fixturedef))
            raise
        finally:
            if ledger:
                ledger.note_set_up()
                fixturedef.addfinalizer(functools.partial(self._begin_teardown, fixturedef))

    def _begin_teardown(self, fixturedef: Any) -> None:
        if fixturedef in self._ledgers:
            self._ledgers[fixturedef].watch()

    def _end(self, fixturedef: Any) -> None:
        to_the_end(functools.partial(self._settle, fixturedef))

    def _settle(self, fixturedef: Any) -> None:
        if fixturedef in self._code:
            self._code[fixturedef].release()
            del self._code[fixturedef]
        if ledger := self._ledgers.get(fixturedef):
            alive = list(self._ledgers.values())
            for later in alive[alive.index(ledger) + 1 :]:  # what such a one has seeded has to stay seeded
                ledger.generators.hand_over(later.moved, later.generators)
            try:
                ledger.settle()
            finally:
                del self._ledgers[fixturedef]

    def _abandon(self, fixturedef: Any) -> None:
        """pytest-rerunfailures drops the finalizers of a fixture that failed, so it had no chance to tidy up."""
        if ledger := self._ledgers.get(fixturedef):
            ledger.is_quiet = True
        self._end(fixturedef)

    def close(self) -> None:
        for fixturedef in [*reversed(self._ledgers), *self._code]:
            self._abandon(fixturedef)
