"""The set-up of ``logging``: every logger's level, the root's handlers, and all of a watched package's loggers."""

from __future__ import annotations

import itertools
import logging
import operator
from collections.abc import Callable, Iterable
from typing import Any

from ...report.runner import log
from ..row import Row, differing

_DEFAULTS: dict[str, Any] = {
    "level": logging.NOTSET,
    "disabled": False,
    "propagate": True,
    "handlers": [],
    "filters": [],
}
_known = logging.root.manager.loggerDict
_set_level = logging.Logger.setLevel

#: The values that differ from the default, by logger name and field. Creating a logger is thus no change.
Values = dict[tuple[str, str], Any]


def _is_pytests(handler: Any) -> bool:
    return type(handler).__module__.startswith("_pytest.")  # pytest adds its handlers for each phase of a test


def _plain(value: Any) -> Any:
    return [item for item in value if not _is_pytests(item)] if isinstance(value, list) else value


def _is_basic(handler: Any) -> bool:
    """Whether this is the handler that ``logging.warning()`` and the like add to a root that has none."""
    return getattr(getattr(handler, "formatter", None), "_fmt", None) == logging.BASIC_FORMAT


class _Loggers:
    """Some fields of some loggers. ``choose`` picks from the names of all loggers, whenever there is a new one."""

    def __init__(self, fields: Iterable[str], choose: Callable[[list[str]], Iterable[str]]) -> None:
        self._fields, self._choose = [(field, operator.attrgetter(field)) for field in fields], choose
        self._version: object = None
        self._loggers: list[logging.Logger] = []
        self._placeholders: list[str] = []
        self._latest: tuple[object, Values] = None, {}

    def version(self) -> object:
        """Return a value that changes with each new logger, even a logger that replaces a placeholder."""
        return len(_known), list(map(_known.get, self._placeholders))

    def _all(self) -> list[logging.Logger]:
        if self.version() != self._version:
            known = _known | {"root": logging.root}
            chosen = {name: known.get(name) for name in self._choose(list(known))}
            self._loggers = [logger for logger in chosen.values() if isinstance(logger, logging.Logger)]
            self._placeholders = [name for name, entry in chosen.items() if isinstance(entry, logging.PlaceHolder)]
            self._version = self.version()
        return self._loggers

    def get(self) -> Values:
        loggers = self._all()
        columns = [list(map(read, loggers)) for _, read in self._fields]
        seen, values = self._latest
        if (loggers, columns) != seen:
            values = {}
            for (field, _), column in zip(self._fields, columns, strict=True):
                for logger, value in zip(loggers, map(_plain, column), strict=True):
                    if value != _DEFAULTS[field]:
                        values[logger.name, field] = value
            values.pop((log.name, "level"), None)  # users set this level to turn our reports off
            has_lists = any(isinstance(_DEFAULTS[field], list) for field, _ in self._fields)  # lists change in place
            self._latest = None if has_lists else (loggers, columns), values
        return values

    def set(self, wanted: Values) -> None:
        for name, field in differing(self.get(), wanted):
            logger, value = logging.getLogger(name), wanted.get((name, field), _DEFAULTS[field])
            if field == "level":
                _set_level(logger, value)
            elif isinstance(value, list):
                getattr(logger, field)[:] = [*value, *filter(_is_pytests, getattr(logger, field))]
            else:
                setattr(logger, field, value)

    def view(self, values: Values) -> dict[str, Any]:
        places = itertools.product([logger.name for logger in self._all()], [field for field, _ in self._fields])
        named = {}
        for (name, field), value in ({place: _DEFAULTS[place[1]] for place in places} | values).items():
            if (name, field) == ("root", "handlers"):
                value = [handler for handler in value if not _is_basic(handler)]
            named[f"logging.getLogger({name!r}).{field}"] = value
        return named

    def row(self, name: str, **options: Any) -> Row:
        return Row(name, self.get, self.set, view=self.view, keyed=True, **options)


class PackageLoggers(_Loggers):
    """The propagation, handlers and filters of the loggers that a package holds or that are named after it."""

    def __init__(self, package: str, held: set[str]) -> None:
        super().__init__(("propagate", "handlers", "filters"), self._of_package)
        self._package, self._held = package, held

    def version(self) -> object:
        return super().version(), len(self._held)

    def _of_package(self, names: list[str]) -> list[str]:
        return [name for name in names if name in self._held or f"{name}.".startswith(f"{self._package}.")]


LEVELS = _Loggers(("level", "disabled"), list).row(
    "levels of loggers", entry_names="logging.getLogger('*').*", api="logging.Logger.setLevel"
)
ROOT_HANDLERS = _Loggers(("handlers",), lambda names: ["root"]).row(
    "handlers of the root logger", entry_names="logging.getLogger('root').handlers", api="logging.basicConfig"
)
DISABLED_LEVEL = Row("logging.disable", lambda: logging.root.manager.disable, logging.disable)
SETTINGS = [LEVELS, ROOT_HANDLERS, DISABLED_LEVEL]
