"""``watch_packages``: the tables of the state that a project keeps in its own modules and loggers."""

from __future__ import annotations

import functools
import importlib.util
import logging
import sys
from typing import Any

from ..row import Row, differing
from ..table import Table
from .contents import Package
from .introspection import namespace

_DEFAULTS = {"level": logging.NOTSET, "propagate": True, "disabled": False, "handlers": [], "filters": []}


def _is_pytests(handler: Any) -> bool:
    return type(handler).__module__.startswith("_pytest.")  # it adds them for each phase of a test


def _value(logger: logging.Logger, field: str) -> Any:
    value = getattr(logger, field)
    return [item for item in value if not _is_pytests(item)] if isinstance(value, list) else value


def _write(logger: logging.Logger, field: str, value: Any) -> None:
    if field == "level":
        logger.setLevel(value)
    elif isinstance(value, list):
        getattr(logger, field)[:] = [*value, *filter(_is_pytests, getattr(logger, field))]
    else:
        setattr(logger, field, value)


class _Loggers:
    """The loggers that a package holds, which may become more, or that are named after it.

    The value has only what is not the default, so that making a logger is no change.
    """

    def __init__(self, package: str, held: set[str]) -> None:
        self._package, self._held, self._counts = package, held, (-1, -1)
        self._names: list[str] = []

    def _all(self) -> dict[str, logging.Logger]:
        known = logging.root.manager.loggerDict
        if (len(known), len(self._held)) != self._counts:
            self._counts = len(known), len(self._held)
            named_after = {name for name in list(known) if f"{name}.".startswith(f"{self._package}.")}
            self._names = sorted(named_after | self._held)
        return {name: logger for name in self._names if isinstance(logger := known.get(name), logging.Logger)}

    def get(self) -> dict[tuple[str, str], Any]:
        return {
            (name, field): value
            for name, logger in self._all().items()
            for field, default in _DEFAULTS.items()
            if getattr(logger, field) != default and (value := _value(logger, field)) != default
        }

    def set(self, wanted: dict[tuple[str, str], Any]) -> None:
        for name, field in differing(self.get(), wanted):
            _write(logging.getLogger(name), field, wanted.get((name, field), _DEFAULTS[field]))

    def view(self, values: dict[tuple[str, str], Any]) -> dict[str, Any]:
        every = {(name, field): default for name in self._all() for field, default in _DEFAULTS.items()} | values
        return {f"logging.getLogger({name!r}).{field}": value for (name, field), value in every.items()}


@functools.cache
def _table(package: str) -> Table:
    contents = Package(package)
    loggers = _Loggers(package, contents.loggers)
    loggers_row = Row(f"loggers of {package}", loggers.get, loggers.set, view=loggers.view, keyed=True)
    return Table([contents.row(f"package {package}"), loggers_row])


def _outermost(packages: tuple[str, ...]) -> list[str]:
    return sorted({name for name in packages if not any(name.startswith(f"{other}.") for other in packages)})


def package_tables(packages: tuple[str, ...]) -> list[Table]:
    """Give a table for each package that is not inside another."""
    return [_table(package) for package in _outermost(packages)]


def state_names(packages: tuple[str, ...]) -> tuple[str, ...]:
    forms = ("package {}", "loggers of {}", "{}.*", "logging.getLogger('*")
    return tuple(form.format(package) for package in packages for form in forms)


def _can_be_found(package: str) -> bool:
    """Whether a package can be imported, as far as that can be told without importing it."""
    name = ""
    for part in package.split("."):
        parent, name = name, f"{name}.{part}".lstrip(".")
        if name not in sys.modules:
            is_in_package = not parent or "__path__" in namespace(sys.modules[parent])
            return is_in_package and part.isidentifier() and importlib.util.find_spec(name) is not None
    return True


@functools.lru_cache(maxsize=256)
def check_package(package: str) -> None:
    top = package.partition(".")[0]
    if package == "torch" or top == "compiler_testing" or top in ("builtins", "sys", "importlib"):
        raise ValueError(
            f"watch_packages names {package!r}, which does not survive having all its variables put back. "
            "torch's state is watched already. Name your own package."
        )
    if not package or not _can_be_found(package):
        raise ValueError(
            f"watch_packages names {package!r}, which cannot be imported. Give the name that you import, "
            "such as 'mylib' or 'mylib.registry', and have it on sys.path before the tests start."
        )
