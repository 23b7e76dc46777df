"""The options of isolation, which classes, markers, ini files and ``isolated()`` spell alike. Imports no torch."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..state.row import Cache, Setting

ON_LEAK_CHOICES = ("warn", "fail", "ignore")
OWN_PROCESS_VARIABLE = "COMPILER_TESTING_OWN_PROCESS"


@dataclasses.dataclass(frozen=True)
class Options:
    on_leak: str | None = None
    extra_state: tuple[Setting | Cache, ...] = ()
    keep_state: tuple[str, ...] = ()
    allowed_leaks: tuple[str, ...] = ()
    reuse_compiled: bool = False
    isolate_subtests: bool = False
    watch_packages: tuple[str, ...] = ()
    own_process: bool = False

    def overridden(self, **given: Any) -> Options:
        """These options with more specific ones, which are checked. Lists add up, and None changes nothing."""
        changes = {}
        for name, value in given.items():
            if value is not None:
                checked = _CHECKS[name](name, value)
                changes[name] = getattr(self, name) + checked if isinstance(checked, tuple) else checked
        return dataclasses.replace(self, **changes) if changes else self

    @property
    def forks(self) -> bool:
        """``own_process``, unless that has been turned off, as for a debugger."""
        return self.own_process and os.environ.get(OWN_PROCESS_VARIABLE) not in ("off", "0")

    def check_names(self) -> Options:
        """A step of its own, as a name may be that of state which later options add."""
        if not (self.keep_state or self.allowed_leaks or self.watch_packages):
            return self
        from ..state.names import check_name
        from ..state.objects.packages import check_package, state_names

        for package in self.watch_packages:
            check_package(package)
        own = (*(row.name for row in self.extra_state), *state_names(self.watch_packages))
        for option in ("keep_state", "allowed_leaks"):
            for pattern in getattr(self, option):
                check_name(option, pattern, own)
        return self


def check_on_leak(source: str, value: Any) -> str:
    if value not in ON_LEAK_CHOICES:
        raise ValueError(f"{source} is {value!r}; set it to 'warn', 'fail' or 'ignore'.")
    return str(value)


def _check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; set it to True or False.")
    return value


def _check_names(name: str, value: Any) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(item, str) for item in names):
        wanted = "packages, such as ['mylib']" if name == "watch_packages" else "state, such as ['grad mode']"
        raise TypeError(f"{name} is {value!r}; set it to a list of names of {wanted}.")
    return names


def _check_rows(name: str, value: Any) -> tuple[Setting | Cache, ...]:
    if not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a list of Setting and Cache objects, got {value!r}.")
    rows = tuple(value)
    for row in rows:
        from ..state.row import Cache, Setting

        if not isinstance(row, Setting | Cache):
            raise TypeError(f"{name} holds {row!r}; wrap it as Setting(name, get, set) or Cache(name, clear).")
    return rows


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "on_leak": check_on_leak,
    "extra_state": _check_rows,
    "keep_state": _check_names,
    "allowed_leaks": _check_names,
    "reuse_compiled": _check_flag,
    "isolate_subtests": _check_flag,
    "watch_packages": _check_names,
    "own_process": _check_flag,
}
OPTION_NAMES = tuple(_CHECKS)


@functools.lru_cache(maxsize=4)
def _split_bases(order: tuple[type, ...]) -> tuple[list[Any], list[str]]:
    """The namespaces of the user's classes, and the options that ours have."""
    ours = [vars(base) for base in order if base.__module__.startswith("compiler_testing.")]
    users = [vars(base) for base in order if not base.__module__.startswith(("compiler_testing.", "unittest."))]
    needs_its_mixin = ("extra_state", "isolate_subtests", "watch_packages", "own_process")
    return users, [name for name in _CHECKS if name not in needs_its_mixin or any(name in own for own in ours)]


def attributes_of(owner: Any) -> dict[str, Any]:
    """The options that a test or a test class sets itself, as opposed to the defaults that it inherits from us."""
    cls = owner if isinstance(owner, type) else type(owner)
    users, declared = _split_bases(cls.__mro__)
    named = [name for name in declared for holder in (vars(owner), *users) if name in holder]
    values = {name: getattr(owner, name) for name in named}
    # A property has a value only on a test, and a method is a helper that happens to have the name.
    return {name: value for name, value in values.items() if not (isinstance(value, property) or _is_method(cls, name))}


def _is_method(cls: type, name: str) -> bool:
    return name not in ("on_leak", "extra_state") and inspect.isfunction(getattr(cls, name, None))
