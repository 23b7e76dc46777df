"""Fixtures that are wider than a test: what they set and compile lasts for as long as they do."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

from ..._base.options import Options
from ...isolation.compiled.kept_code import KEEPING, KeptCode
from ...isolation.objects.models import models_in
from ...isolation.reporting import as_finding
from ...isolation.scope import FixtureScope
from ...report.findings import PROCESS, THREAD, Finding
from .fixture_users import FixtureUsers
from .function_fixtures import name_of

# The fixtures that pytest makes from set-up functions, by prefix, and the kind of owner they stand for.
_GENERATED = {"_unittest_setUpClass": "class", "_xunit_setup_class": "class", "_xunit_setup_module": "module"}


def is_set_up_class(fixturedef: Any) -> bool:
    return bool(fixturedef.argname.startswith("_unittest_setUpClass"))


def is_set_up_module(fixturedef: Any) -> bool:
    return bool(fixturedef.argname.startswith("_xunit_setup_module"))


def _scope_for(fixturedef: Any, request: Any, options: Options) -> FixtureScope:
    if request.scope == "session":  # these end with the process
        options = options.overridden(allowed_leaks=[THREAD, PROCESS])
    for prefix, kind in _GENERATED.items():
        if fixturedef.argname.startswith(prefix):
            listed_as = request.module.__name__ if kind == "module" else None  # as under unittest
            return FixtureScope(request.node.nodeid, options, kind, listed_as)
    name = f"{request.node.nodeid}::{fixturedef.argname}".lstrip(":")
    return FixtureScope(name, options, f"{request.scope} fixture", name_of(fixturedef))


def _settings_of(scope: FixtureScope) -> list[Finding]:
    return [as_finding(scope.name, scope.kind, leak) for leak in scope.settings]


class WiderFixtures:
    """The scopes and the compiled code of the wider fixtures that are alive."""

    def __init__(self, users: FixtureUsers) -> None:
        self._users = users
        self._scopes: dict[Any, FixtureScope] = {}  # in the order of their start
        self._code: dict[Any, KeptCode] = {}
        self._models: dict[Any, dict[str, Any]] = {}
        #: The session fixtures that a test has run without, and whether such a test has failed.
        self._not_used_by_all: dict[Any, bool] = {}

    def note_value(self, fixturedef: Any, value: Any, cls: type | None) -> None:
        """Note what a fixture gives its tests. ``setUpClass`` and its like return nothing, and fill the class."""
        self._models[fixturedef] = models_in({fixturedef.argname: value})
        if scope := self._scopes.get(fixturedef):
            scope.share(vars(cls).values if cls and fixturedef.scope == "class" and value is None else lambda: [value])

    def models(self) -> dict[str, Any]:
        """Give the models that the fixtures have returned, by name."""
        return {name: model for models in self._models.values() for name, model in models.items()}

    def _others(self, in_use: Collection[str] | None) -> dict[Any, FixtureScope]:
        """Give the fixtures that have made settings, and that a test has not asked for."""
        scopes = {} if in_use is None else self._scopes
        return {key: scope for key, scope in scopes.items() if scope.settings and key.argname not in (in_use or ())}

    def unasked(self, in_use: Collection[str] | None) -> list[Finding]:
        """List the settings that a test has only because of the order of the tests."""
        return [found for scope in self._others(in_use).values() for found in _settings_of(scope)]

    def note_users(self, in_use: Collection[str] | None, has_failed: bool) -> None:
        """Note the fixtures of a test that has run, which has had the settings of all other session fixtures too."""
        for fixturedef in self._others(in_use):
            if fixturedef.scope == "session":
                self._not_used_by_all[fixturedef] = has_failed or self._not_used_by_all.get(fixturedef, False)

    @contextlib.contextmanager
    def setting_up(
        self, fixturedef: Any, request: Any, options: Options | None, is_wanted: Callable[[], bool] | None
    ) -> Iterator[None]:
        """Surround a fixture's set-up.

        With no ``options`` its settings are left to it, and with no ``is_wanted`` its code.
        """
        self._abandon(fixturedef)
        code = KeptCode(is_wanted) if is_wanted and KEEPING.works else None
        fixturedef.addfinalizer(functools.partial(self._end, fixturedef))  # finalizers run last first
        scope = _scope_for(fixturedef, request, options) if options else None
        if scope:
            self._scopes[fixturedef] = scope
            scope.start()
        try:
            yield
            if code:
                self._code[fixturedef] = code
                code.keep()
        except BaseException:
            if scope:
                scope.note_failure()
            request.node.addfinalizer(functools.partial(self._abandon, fixturedef))
            raise
        finally:
            if scope:
                scope.pause()
                fixturedef.addfinalizer(scope.resume)

    def _end(self, fixturedef: Any, is_silent: bool = False) -> None:
        if fixturedef in self._code:
            self._code.pop(fixturedef).release()
        self._models.pop(fixturedef, None)
        if fixturedef not in self._scopes:
            return
        alive = list(self._scopes.values())
        scope = self._scopes.pop(fixturedef)
        for later in alive[alive.index(scope) + 1 :]:  # what such a one has seeded has to stay seeded
            scope.generators.hand_over(later.moved, later.generators)
        scope.resume()
        reporting = scope.reporting
        if reporting.baseline and scope.kind.endswith("fixture"):
            reporting = replace(reporting, runs_needed=self._users.runs_needed(fixturedef))
        if fixturedef.scope == "session":
            has_failed = self._not_used_by_all.pop(fixturedef, None)
            if has_failed is None:  # every test after it has asked for its settings
                reporting = replace(reporting, is_harmless=True)
                is_silent |= self._users.is_used_by_all(fixturedef)
            elif has_failed:  # its teardown has come too late, however tidy it is
                for leak in scope.settings:
                    scope.note(leak)
        scope.close(reporting=replace(reporting, on_leak="ignore") if is_silent else reporting)

    def _abandon(self, fixturedef: Any) -> None:
        """End a fixture in silence. pytest-rerunfailures drops the finalizers of one that failed."""
        self._end(fixturedef, is_silent=True)

    def close(self) -> None:
        for fixturedef in [*reversed(self._scopes), *self._code]:
            self._abandon(fixturedef)
