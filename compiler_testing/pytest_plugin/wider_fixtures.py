"""Fixtures that are wider than a test: what they set and compile lasts for as long as they do."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from .._base.options import Options
from ..state.compiled.kept_code import KEEPING, KeptCode
from ..state.scope import FixtureScope

# The fixtures that pytest makes from set-up functions, by prefix, and the kind of owner they stand for.
_GENERATED = {"_unittest_setUpClass": "class", "_xunit_setup_class": "class", "_xunit_setup_module": "module"}


def is_set_up_class(fixturedef: Any) -> bool:
    return bool(fixturedef.argname.startswith("_unittest_setUpClass"))


def _scope_for(fixturedef: Any, request: Any, options: Options) -> FixtureScope:
    if request.scope == "session":  # nothing runs after it, so what it leaves harms no test
        options = options.overridden(on_leak="ignore")
    for prefix, kind in _GENERATED.items():
        if fixturedef.argname.startswith(prefix):
            return FixtureScope(request.node.nodeid, options, kind)
    name = f"{request.node.nodeid}::{fixturedef.argname}".lstrip(":")
    return FixtureScope(name, options, f"{request.scope} fixture")


class WiderFixtures:
    """The scopes and the compiled code of the wider fixtures that are alive."""

    def __init__(self) -> None:
        self._scopes: dict[Any, FixtureScope] = {}  # in the order of their start
        self._code: dict[Any, KeptCode] = {}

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
            scope.resume()
        try:
            yield
            if code:
                self._code[fixturedef] = code
                code.keep()
        except BaseException:
            request.node.addfinalizer(functools.partial(self._abandon, fixturedef))
            raise
        finally:
            if scope:
                scope.pause()
                fixturedef.addfinalizer(scope.resume)

    def _end(self, fixturedef: Any) -> None:
        if fixturedef in self._code:
            self._code.pop(fixturedef).release()
        if fixturedef not in self._scopes:
            return
        alive = list(self._scopes.values())
        scope = self._scopes.pop(fixturedef)
        for later in alive[alive.index(scope) + 1 :]:  # what such a one has seeded has to stay seeded
            scope.generators.hand_over(later.moved, later.generators)
        scope.resume()
        scope.close()

    def _abandon(self, fixturedef: Any) -> None:
        """End a fixture in silence.

        pytest-rerunfailures drops the finalizers of one that failed, so it cannot tidy up.
        """
        if fixturedef in self._scopes:
            self._scopes[fixturedef].on_leak = "ignore"
        self._end(fixturedef)

    def close(self) -> None:
        for fixturedef in [*reversed(self._scopes), *self._code]:
            self._abandon(fixturedef)
