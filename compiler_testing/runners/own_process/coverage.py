"""Measuring a child's coverage with its parent's settings, and merging it into the parent's data."""

from __future__ import annotations

import dataclasses
import importlib
import os
import sys
from typing import Any

# The options that a command line can set. The others come from the configuration file.
_OPTIONS = (
    *("branch", "source", "source_pkgs", "include", "omit", "relative_files"),
    *("concurrency", "context", "cover_pylib", "timid"),
)
_QUIET = ["module-not-imported", "module-not-measured", "no-data-collected", "already-imported"]


def _running() -> Any:
    measurer = getattr(sys.modules.get("coverage"), "Coverage", None)
    return measurer and measurer.current()


@dataclasses.dataclass(frozen=True)
class Covered:
    data: bytes

    def replay(self) -> None:
        data = sys.modules["coverage"].CoverageData(no_disk=True)
        data.loads(self.data)
        _running().get_data().update(data)
        if hasattr(data, "close"):  # older releases of coverage have no such method
            data.close(force=True)  # without force, a database in memory stays open


@dataclasses.dataclass(frozen=True)
class CoverageSettings:
    #: The folder that the paths among the options are relative to.
    directory: str
    file: str | None
    options: dict[str, Any]

    @classmethod
    def of_this_process(cls, directory: str) -> CoverageSettings | None:
        """Return the settings of the running measurement, or None if coverage is not being measured."""
        if running := _running():
            options = {name: running.get_option(f"run:{name}") for name in _OPTIONS}
            return cls(directory, running.config.config_file, options)
        return None

    def start(self) -> Any:
        """Start and return a measurement in memory, which replaces any measurement that a fork has inherited."""
        inherited, directory = _running(), os.getcwd()
        if inherited:
            inherited.stop()
        os.chdir(self.directory)
        try:
            own = importlib.import_module("coverage").Coverage(data_file=None, config_file=self.file or False)
            for name, value in (self.options | {"disable_warnings": _QUIET}).items():
                own.set_option(f"run:{name}", value)
            own.start()
        finally:
            os.chdir(directory)
        if inherited:  # pytest-cov goes on calling the inherited object
            inherited.start, inherited.stop, inherited.switch_context = own.start, own.stop, own.switch_context
        return own
