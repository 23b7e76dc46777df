"""The scope of ``setUpModule`` and ``tearDownModule`` under unittest, which has no hook around them."""

from __future__ import annotations

import functools
import sys
import unittest
from collections.abc import Callable
from typing import Any

from ..._base.options import Options, with_classes_of
from ...isolation.scope import FixtureScope

__unittest = True

_scopes: dict[str, FixtureScope] = {}


def _set_up(module: str, fixture: Callable[[], object]) -> None:
    scope = _scopes[module] = FixtureScope(module, with_classes_of(sys.modules[module], Options()), "module")
    unittest.addModuleCleanup(lambda: _scopes.pop(module).close())  # cleanups run last first
    scope.start()
    try:
        fixture()
    except BaseException:
        scope.note_failure()
        raise
    finally:
        scope.pause()
        unittest.addModuleCleanup(scope.resume)


def _tear_down(module: str, fixture: Callable[[], object]) -> None:
    if module in _scopes:
        _scopes[module].resume()
    fixture()


def _wrapped(module: str, fixture: Any, around: Callable[[str, Any], None]) -> Any:
    @functools.wraps(fixture)
    def wrapper(*args: Any) -> Any:
        if sys._getframe(1).f_globals is not vars(unittest.suite):  # other runners run no module cleanups
            return fixture(*args)
        return around(module, fixture)

    wrapper._compiler_testing_module = module  # type: ignore[attr-defined]
    return wrapper


def _nothing() -> None:
    pass


def wrap_module_fixtures(module: str) -> None:
    """Wrap a module's ``setUpModule`` and ``tearDownModule`` in a scope, if the module has either."""
    members = getattr(sys.modules.get(module), "__dict__", {})
    fixtures = {"setUpModule": _set_up, "tearDownModule": _tear_down}
    if any(map(members.get, fixtures)):
        for name, around in fixtures.items():
            if getattr(members.get(name), "_compiler_testing_module", None) != module:
                members[name] = _wrapped(module, members.get(name) or _nothing, around)
