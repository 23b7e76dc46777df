"""One run of the whole suite in one order, with what each test changed and compiled."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .protocol import Effects, Mode, Test
from .suite import Result, Suite, result_of
from .trial import Trial


def shuffled(tests: Sequence[Test], rng: random.Random, levels: Sequence[str] = ("module", "cls")) -> list[str]:
    """Shuffle the modules, each module's classes and each class's tests, so that no fixture is set up more often."""
    groups: dict[Any, list[Test]] = {}
    for test in tests:
        groups.setdefault(getattr(test, levels[0] if levels else "label"), []).append(test)
    order = rng.sample(list(groups.values()), len(groups))
    return [label for group in order for label in (shuffled(group, rng, levels[1:]) if levels else [group[0].label])]


class SuiteRun:
    """A run of the whole suite in ``order``, or by default in the suite's own order."""

    def __init__(self, suite: Suite, order: list[str] | None = None, shuffle: int | None = None) -> None:
        self._suite, self._order, self.shuffle = suite, order, shuffle
        #: The trial in which each test had its turn.
        self.turns: dict[str, Trial] = {}
        self.casualties: set[str] = set()

    @property
    def order(self) -> list[str]:
        return self._order or list(self._suite.tests)

    def run(self, until: str | None, on_progress: Callable[[Trial], None] = lambda _: None) -> None:
        tests = self._order
        while tests != []:
            job = self._suite.job(tests, Mode.OBSERVE, until=until, imports_all=self._order is None)
            trial = self._suite.run_whole(job, on_progress)
            self.turns = dict.fromkeys(trial.results, trial) | self.turns
            if trial.stopped_by is None or not trial.waiting():
                self.casualties.update(filter(None, [trial.stopped_by]))
                return
            # Start over without the fatal test, so that later tests still follow all the earlier ones.
            self.casualties.add(trial.stopped_by)
            tests = [test for test in self.order if test not in self.casualties]

    def blames_teardown(self, test: str) -> bool:
        """Whether the teardown of a class failed right after this test in the suite.

        Only that test is blamed for the teardown, although every test of the class precedes it when run alone.
        """
        return test in self.turns[test].teardown_errors

    def result(self, test: str) -> Result:
        found = result_of(self.turns[test], test)
        assert found is not None
        return found

    def effects(self, test: str) -> Effects:
        return (self.turns[test].effects.get(test) if test in self.turns else None) or Effects(test)

    def points_at(self, other: str, test: str) -> bool:
        """Whether ``other`` left something behind that could reach ``test``."""
        effects, needed = self.effects(other), self.effects(test).compiled
        # A test that compiled nothing may have been served from the cache.
        return bool(effects.changes) or any(frame in needed or not needed for frame in effects.compiled)

    def importer_of(self, state: str, tests: Iterable[str]) -> str | None:
        """Return the module of one of these tests whose import changed some state."""
        modules = {self._suite.tests[test].module for test in tests}
        leaks = (leak for trial in set(self.turns.values()) for leak in trial.leaks)
        return next((leak.owner for leak in leaks if leak.state == state and leak.owner in modules), None)
