"""Which tests use a fixture. One that can tell its tests apart is known to be fixed only when all of them have run."""

from __future__ import annotations

import collections
import functools
import sys
from typing import Any

import pytest

from .._base.runner import current_runner
from ..state.report import unlisted
from . import internals
from .function_fixtures import FixtureHistory, name_of


def _collects_all_under(config: pytest.Config, place: str) -> bool:
    """Whether a run has collected every test in a folder or a file, which is relative to the root."""
    if any(config.getoption(name, None) for name in ("ignore", "ignore_glob", "lf")):
        return False
    targets = [config.invocation_params.dir / argument for argument in config.args]
    usual = [config.rootpath / path for path in config.getini("testpaths")]
    wanted = [[config.rootpath / place], usual]
    return any(paths and all(any(map(path.is_relative_to, targets)) for path in paths) for paths in wanted)


class FixtureUsers:
    def __init__(self, collected: list[pytest.Item], history: FixtureHistory) -> None:
        """``collected`` includes the tests that have been deselected since."""
        self._collected, self._history = collected, history

    @functools.cached_property
    def _counts(self) -> collections.Counter[Any]:
        return collections.Counter(found for item in self._collected for found in internals.definitions_of(item))

    def is_used_by_all(self, fixturedef: Any) -> bool:
        return self._counts[fixturedef] >= len(self._collected)

    def runs_needed(self, fixturedef: Any) -> int:
        """Count the runs that show all that a fixture does. Each test is one, and so is the end of a wider fixture."""
        if fixturedef.argname not in self._history.varying:
            return 1
        config = self._collected[0].config if self._collected else None
        if not config or not _collects_all_under(config, fixturedef.baseid.partition("::")[0]):
            return sys.maxsize
        return self._counts[fixturedef] + int(fixturedef.scope != "function")

    def note_run(self, item: pytest.Item, baseline: str) -> None:
        """Count a test that has run to its end as a run of its fixtures."""
        for fixturedef in internals.definitions_in_use(item):
            is_own_run = fixturedef.scope == "function" or fixturedef.argname in self._history.varying
            if is_own_run and current_runner().is_listed(baseline, name_of(fixturedef)):
                unlisted([], baseline, name_of(fixturedef), item.nodeid, self.runs_needed(fixturedef))
