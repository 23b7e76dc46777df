"""Which tests use a fixture. It may leak with only one of them, so it is known to be fixed only when all have run."""

from __future__ import annotations

import collections
import dataclasses
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from ...isolation.reporting import Reporting
from ...report.baseline import UNLESS_CUT_SHORT
from ...report.runner import current_runner
from . import internals
from .function_fixtures import FixtureHistory, name_of


def _test_files(config: pytest.Config, folder: Path) -> Iterator[Path]:
    passed_over, wanted = config.getini("norecursedirs"), config.getini("python_files")
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not any(map(Path(parent, name).match, passed_over))]
        yield from (Path(parent, name) for name in files if any(map(Path(parent, name).match, wanted)))


@functools.lru_cache(maxsize=1024)
def _collects_all_under(config: pytest.Config, place: str) -> bool:
    """Whether a run has collected every test in a folder or a file, which is relative to the root."""
    if any(config.getoption(name, None) for name in ("ignore", "ignore_glob", "lf")):
        return False
    targets = [config.invocation_params.dir / argument for argument in config.args]
    whole, usual = config.rootpath / place, [config.rootpath / path for path in config.getini("testpaths")]

    def is_collected(path: Path) -> bool:
        return any(map(path.is_relative_to, targets))

    if is_collected(whole) or (usual and all(map(is_collected, usual))):
        return True
    return whole.is_dir() and all(map(is_collected, _test_files(config, whole)))


def _count_users(items: list[pytest.Item]) -> collections.Counter[Any]:
    return collections.Counter(found for item in items for found in internals.definitions_of(item))


class FixtureUsers:
    def __init__(self, collected: list[pytest.Item], history: FixtureHistory) -> None:
        """``collected`` includes the tests that have been deselected since."""
        self._collected, self._history = collected, history

    @functools.cached_property
    def _counts(self) -> collections.Counter[Any]:
        return _count_users(self._collected)

    @functools.cached_property
    def _selected(self) -> collections.Counter[Any]:
        return _count_users(self._collected[0].session.items)

    def is_used_by_all(self, fixturedef: Any) -> bool:
        return self._counts[fixturedef] >= len(self._collected)

    def runs_needed(self, fixturedef: Any) -> int:
        """Count the runs that show all that a fixture does. Each test is one, and so is the end of a wider fixture.

        A fixture that takes ``request`` needs all its tests to pass.
        """
        config = self._collected[0].config if self._collected else None
        if not config or not _collects_all_under(config, fixturedef.baseid.partition("::")[0]):
            return sys.maxsize
        if fixturedef.argname not in self._history.varying:
            return UNLESS_CUT_SHORT if self._selected[fixturedef] >= self._counts[fixturedef] else sys.maxsize
        return self._counts[fixturedef] + int(fixturedef.scope != "function")

    def note_run(self, item: pytest.Item, reporting: Reporting) -> None:
        """Count a test that has run to its end as a run of its fixtures."""
        for fixturedef in internals.definitions_in_use(item) if reporting.baseline else ():
            is_own_run = fixturedef.scope == "function" or fixturedef.argname in self._history.varying
            if is_own_run and current_runner().listed(reporting.baseline, name_of(fixturedef)):
                own = dataclasses.replace(
                    reporting, owner=name_of(fixturedef), runs_needed=self.runs_needed(fixturedef)
                )
                own.to_report([], run=item.nodeid)
