"""The options of isolation, which classes, markers, ini files and ``isolated()`` spell alike."""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

ON_LEAK_CHOICES = ("warn", "fail", "ignore")
OWN_PROCESS_VARIABLE = "COMPILER_TESTING_OWN_PROCESS"
_SPELLINGS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


def _check_state(state: Setting | Cache) -> None:
    kind = type(state).__name__
    if not isinstance(state.name, str):
        raise TypeError(f"{kind} takes a name first, such as {kind}('mylib.mode', ...); got {state.name!r}.")
    for field in dataclasses.fields(state)[1:]:
        if not callable(value := getattr(state, field.name)):
            raise TypeError(
                f"{kind} {state.name!r}: {field.name} must be callable, got {value!r}. "
                "Pass the function itself, without calling it."
            )


@dataclasses.dataclass(frozen=True)
class Setting:
    """A value of your own, for ``extra_state``, so that it is restored and reported like torch's.

    ``get`` returns the value, and ``set`` takes one. Changes in place to lists, sets, dicts and tensors count.

    >>> options = {"mode": "fast"}
    >>> mode = Setting("mylib.mode", lambda: options["mode"], lambda value: options.update(mode=value))
    >>> with isolated(on_leak="ignore", extra_state=[mode]):
    ...     options["mode"] = "exact"
    >>> options
    {'mode': 'fast'}
    """

    name: str
    get: Callable[[], Any]
    set: Callable[[Any], object]

    def __post_init__(self) -> None:
        _check_state(self)


@dataclasses.dataclass(frozen=True)
class Cache:
    """A cache of your own, for ``extra_state``. Filling a cache is no fault, so it is emptied in silence at both ends.

    >>> plans = {}
    >>> with isolated(extra_state=[Cache("mylib.plans", plans.clear)]):
    ...     plans["conv"] = "winograd"
    >>> plans
    {}
    """

    name: str
    clear: Callable[[], object]

    def __post_init__(self) -> None:
        _check_state(self)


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
    baseline: str | None = None
    survey: tuple[str, ...] = ()

    def overridden(self, **given: Any) -> Options:
        """Return these options with more specific ones checked and applied. Lists add up, and None changes nothing."""
        changes = {}
        for name, value in given.items():
            if value is not None:
                checked = _CHECKS[name](name, value)
                changes[name] = getattr(self, name) + checked if isinstance(checked, tuple) else checked
        return dataclasses.replace(self, **changes) if changes else self


def getenv(name: str, default: str = "") -> str:
    """Read an environment variable, in a way that a mock of ``os.environ.get`` does not answer."""
    return os.environ[name] if name in os.environ else default  # noqa: SIM401


def parse_switch(variable: str, text: str | None) -> bool | None:
    """Read the value of an environment variable as on or off, or as None if it is unset or empty."""
    word = (text or "").strip().lower()
    if word and word not in _SPELLINGS:
        raise ValueError(f"${variable} is {text!r}; set it to one of {', '.join(_SPELLINGS)}.")
    return _SPELLINGS.get(word)


def may_fork() -> bool:
    """Whether ``own_process`` is in effect. An environment variable turns it off, as for a debugger."""
    text = getenv(OWN_PROCESS_VARIABLE)
    is_on = parse_switch(OWN_PROCESS_VARIABLE, text)
    if is_on:
        raise ValueError(
            f"${OWN_PROCESS_VARIABLE} is {text!r}, but it can only be 'off'. Unset it, "
            "and set own_process = True on a class or pass --compiler-own-process to pytest."
        )
    return is_on is None


def check_on_leak(source: str, value: Any) -> str:
    if value not in ON_LEAK_CHOICES:
        raise ValueError(f"{source} is {value!r}; set it to 'warn', 'fail' or 'ignore'.")
    return str(value)


def _check_path(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not value:
        raise TypeError(f"{name} is {value!r}; set it to the path of a JSON file, or to None.")
    return os.fspath(value)


def beside(file: str | os.PathLike[str], path: Any) -> Any:
    """Resolve a path relative to a file's folder. Any other value is returned as it is, for the options to refuse."""
    if not isinstance(path, str | os.PathLike) or not path:
        return path
    return os.path.abspath(os.path.join(os.path.dirname(file), os.path.expanduser(path)))


def _check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; set it to True or False.")
    return value


def _check_names(name: str, value: Any) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(item, str) for item in names):
        wanted = (
            "packages, such as ['mylib']" if name in ("watch_packages", "survey") else "state, such as ['grad mode']"
        )
        raise TypeError(f"{name} is {value!r}; set it to a list of names of {wanted}.")
    return names


def _check_rows(name: str, value: Any) -> tuple[Setting | Cache, ...]:
    if not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a list of Setting and Cache objects, got {value!r}.")
    rows = tuple(value)
    for row in rows:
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
    "baseline": _check_path,
    "survey": _check_names,
}
OPTION_NAMES = tuple(_CHECKS)


@functools.lru_cache(maxsize=4)
def _users_namespaces(order: tuple[type, ...]) -> list[Any]:
    return [vars(base) for base in order if not base.__module__.startswith(("compiler_testing.", "unittest."))]


def attributes_of(owner: Any) -> dict[str, Any]:
    """Return the options that a test or a test class sets itself, without the defaults that it inherits from us."""
    cls = owner if isinstance(owner, type) else type(owner)
    namespaces = vars(owner), *_users_namespaces(cls.__mro__)
    values = {name: getattr(owner, name) for name in OPTION_NAMES if any(name in own for own in namespaces)}
    if "baseline" in values:
        giver = next((base for base in cls.__mro__ if vars(base).get("baseline") is not None), cls)
        file = getattr(sys.modules.get(giver.__module__), "__file__", None)
        values["baseline"] = beside(file or "", values["baseline"])
    return {name: value for name, value in values.items() if not isinstance(value, property)}  # unreadable on a class


def with_classes_of(module: Any, options: Options) -> Options:
    """Add the options of a module's test classes to ``options``, as a module has no options of its own."""
    for value in list(vars(module).values()):
        if issubclass(type(value), type) and isolates_itself(value) and value.__module__ == module.__name__:
            options = options.overridden(**attributes_of(value))
    return options


def is_ours(cls: Any) -> bool:
    """Whether a test class has one of our mixins, and so takes the options as attributes."""
    return getattr(cls, "_compiler_testing_has_mixins", False) is True


def isolates_itself(cls: Any) -> bool:
    """Whether a test class has a scope of its own and one for each test, as a ``CompilerTestCase`` does."""
    return getattr(cls, "_compiler_testing_isolates_itself", False) is True
