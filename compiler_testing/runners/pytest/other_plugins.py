"""Noticing what other plugins note about a test in its own process, from which that cannot come back."""

from __future__ import annotations

import inspect
import types
from collections.abc import Iterator
from typing import Any

import pytest

from ..._base.origin import Origin, origin
from . import internals

# pytest, this package, and the plugins that are tested with own_process.
_KNOWN = (
    *("_pytest", "pytest", "pluggy", "compiler_testing", "xdist", "execnet"),
    *("pytest_cov", "coverage", "pytest_timeout", "pytest_rerunfailures", "pytest_randomly", "anyio"),
)
# The hooks that see a test in its child alone.
_HOOKS = ("pytest_runtest_call", "pytest_pyfunc_call", "pytest_runtest_makereport", "pytest_exception_interact")
_MAX_DEPTH, _MAX_ITEMS = 5, 200
_PLAIN = (str, bytes, int, float, bool, type(None))
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType)


def _package(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0]


def _outline(value: Any, packages: set[str], depth: int = 0) -> Any:
    """Give what is in some containers, and in the objects of some packages, in a form that can be compared."""
    if type(value) in _PLAIN:
        return value if value == value else None
    if isinstance(value, dict):
        items = list(dict.values(value))
    elif isinstance(value, list | tuple | set):
        items = list(value)
    elif _package(value) in packages and not isinstance(value, _CODE):
        items = list(getattr(value, "__dict__", {}).values())
    else:
        return id(value)
    inside = items[-_MAX_ITEMS:] if depth < _MAX_DEPTH else ()
    return len(items), [_outline(item, packages, depth + 1) for item in inside]


def _used_by_hooks(item: pytest.Item) -> Iterator[tuple[str, Any]]:
    """Yield the plugins that have a hook for the call, and the variables that those hooks use, each with a name."""
    for hook in (hook for name in _HOOKS for hook in getattr(item.ihook, name).get_hookimpls()):
        function = inspect.unwrap(getattr(hook.function, "__func__", hook.function))
        package = str(getattr(function, "__module__", "")).partition(".")[0]
        if package in _KNOWN or not isinstance(function, types.FunctionType):
            continue
        name = "conftest.py" if function.__code__.co_filename.endswith("conftest.py") else package
        yield name, hook.plugin
        for variable in function.__code__.co_names:
            yield name, function.__globals__.get(variable)


def _kept_on_nodes(item: pytest.Item) -> Iterator[tuple[str, Any]]:
    """Yield what plugins keep on the config and the collectors, each with the package of its class."""
    for holder in [item.config, *item.listchain()[:-1]]:
        attributes = [value for name, value in vars(holder).items() if not name.endswith("cache")]
        for value in [*attributes, *internals.stashed_by_others(holder)]:
            file = getattr(inspect.getmodule(type(value)), "__file__", None)
            is_foreign = file is not None and origin(file) is Origin.INSTALLED and _package(value) not in _KNOWN
            if is_foreign and not isinstance(value, pytest.Collector):
                yield _package(value), value
            elif type(value) in (dict, list, set) and holder in (item.config, item.session):
                yield "a plugin or conftest.py", value


def _read(item: pytest.Item) -> dict[str, list[Any]]:
    outlines: dict[str, list[Any]] = {}
    for name, value in [*_used_by_hooks(item), *_kept_on_nodes(item)]:
        outlines.setdefault(name, []).append(_outline(value, {_package(value)}.difference(_KNOWN)))
    return outlines


class OtherPlugins:
    """The state of other plugins when a child starts its test."""

    def __init__(self, item: pytest.Item) -> None:
        self._item, self._before = item, _read(item)

    def notices(self) -> Iterator[str]:
        for name, outline in _read(self._item).items():
            if outline != self._before.get(name):
                yield (
                    f"What {name} notes about a test stays in that test's process, so outcomes or files that depend on "
                    "it may be wrong. Turn own_process off for the tests that use it."
                )
