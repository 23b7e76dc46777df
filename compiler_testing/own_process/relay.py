"""What a test does that its runner has to know of, besides its result: warnings, snapshot edits and coverage."""

from __future__ import annotations

import dataclasses
import importlib
import sys
import warnings
from collections.abc import Callable
from typing import Any

import expecttest

_COVERAGE_OPTIONS = ("branch", "source", "source_pkgs", "include", "omit", "relative_files", "concurrency")
_QUIET = ["module-not-imported", "module-not-measured", "no-data-collected", "already-imported"]


@dataclasses.dataclass(frozen=True)
class Warned:
    text: str
    module: str
    category: str
    file: str
    line: int

    def replay(self) -> None:
        known = vars(sys.modules[self.module]).get(self.category) if self.module in sys.modules else None
        category: Any = known or type(self.category, (UserWarning,), {"__module__": self.module})
        message = category.__new__(category, self.text)
        warnings.showwarning(message, category, self.file, self.line)


@dataclasses.dataclass(frozen=True)
class Edited:
    """expecttest finds a literal by its old line number, and the edits that it has made since."""

    history: dict[str, Any]

    def replay(self) -> None:
        vars(expecttest.EDIT_HISTORY).update(self.history)


@dataclasses.dataclass(frozen=True)
class Covered:
    data: bytes

    def replay(self) -> None:
        data = sys.modules["coverage"].CoverageData(no_disk=True)
        data.loads(self.data)
        _coverage().get_data().update(data)


def _coverage() -> Any:
    measurer = getattr(sys.modules.get("coverage"), "Coverage", None)
    return measurer and measurer.current()


def coverage_options() -> dict[str, Any] | None:
    """Return the options of the running coverage measurement, or None if nothing is being measured."""
    current = _coverage()
    return current and {name: current.get_option(f"run:{name}") for name in _COVERAGE_OPTIONS}


class Relay:
    """The child's end."""

    def __init__(self, send: Callable[[object], None], coverage: dict[str, Any] | None, is_fork: bool) -> None:
        self._send, self._is_fork = send, is_fork
        self._coverage: Any = None
        if coverage is not None:
            self._coverage = importlib.import_module("coverage").Coverage(data_file=None, config_file=False)
            for name, value in coverage.items():
                self._coverage.set_option(f"run:{name}", value)
            self._coverage.set_option("run:disable_warnings", _QUIET)
            self._coverage.start()
        warnings.showwarning = self.warn  # type: ignore[assignment]

    def warn(self, message: Any, category: type[Warning], filename: str, lineno: int, *_: Any) -> None:
        self._send(Warned(str(message), category.__module__, category.__qualname__, filename, lineno))

    def finish(self) -> None:
        if self._is_fork and expecttest.EDIT_HISTORY.state:  # a new interpreter has read the file as it is now
            self._send(Edited(vars(expecttest.EDIT_HISTORY)))
        if self._coverage:
            self._coverage.stop()
            self._send(Covered(self._coverage.get_data().dumps()))
