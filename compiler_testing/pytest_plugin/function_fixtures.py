"""The owners that stand for a test's function fixtures in the journal.

Each change of owner costs a reading of every row, and most fixtures change nothing. So those that have been seen to
change nothing, and that are given nothing which varies from test to test, share an owner when they follow each other.
If the state changes all the same, the report names them all, and each has an owner of its own from then on.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from .._base.runner import current_runner
from ..state.journal import Entry, Owner
from ..state.scope import Scope

FUNCTION_FIXTURE = "function fixture"
_GENERATED = ("setup_method", "setup_function")

#: A fixture, and the class of owner that stands for its set-up or its teardown.
Step = tuple[Any, type[Owner]]


@functools.lru_cache(maxsize=1024)
def name_of(fixturedef: Any) -> str:
    """Say where a fixture is defined, and what it is called."""
    name = fixturedef.argname
    for generated in _GENERATED:
        if name.startswith("_") and f"_{generated}_" in name:
            name = generated
    place = fixturedef.baseid if ".py" in fixturedef.baseid else ""
    if not place and str(getattr(fixturedef.func, "__module__", "")).endswith("conftest"):
        place = f"{fixturedef.baseid}/conftest.py".removeprefix(".").lstrip("/")
    return f"{place}::{name}".lstrip(":")


@dataclasses.dataclass
class FixtureHistory:
    """What earlier tests have shown of the fixtures."""

    #: Each leak of a function fixture that has been reported, and the test that it was first seen with.
    blamed: dict[tuple[str, str, str], str] = dataclasses.field(default_factory=dict)
    #: For each step that has run, whether it has never changed anything.
    is_idle: dict[Step, bool] = dataclasses.field(default_factory=dict)
    #: The names of the fixtures that can tell one test from another: those that take ``request``, even through others.
    varying: set[str] = dataclasses.field(default_factory=lambda: {"request"})

    def note_set_up(self, fixturedef: Any) -> None:
        if not self.varying.isdisjoint(fixturedef.argnames):
            self.varying.add(fixturedef.argname)


class FixtureOwners:
    """The owners of one test's fixtures."""

    def __init__(self, scope: Scope, history: FixtureHistory) -> None:
        self._scope, self._history = scope, history
        self._steps: dict[Owner, list[Step]] = {}
        self._shared: Owner | None = None

    def make(self, fixturedef: Any, kind: type[Owner]) -> Owner:
        """Make an owner for one step alone."""
        owner = kind(name_of(fixturedef), FUNCTION_FIXTURE, self._scope)
        self._steps[owner] = [(fixturedef, kind)]
        return owner

    def _is_for_baseline(self, fixturedef: Any) -> bool:
        """Whether a baseline lists a fixture, or may be about to. It then needs its own name."""
        runner, baseline = current_runner(), self._scope.baseline
        return baseline is not None and (runner.is_accepting or runner.is_listed(baseline, name_of(fixturedef)))

    def choose(self, fixturedef: Any, kind: type[Owner]) -> Owner:
        """Give the owner for a step that directly follows the last one."""
        is_idle = self._history.is_idle.get((fixturedef, kind)) and fixturedef.argname not in self._history.varying
        if not is_idle or self._is_for_baseline(fixturedef):
            self._shared = None
            return self.make(fixturedef, kind)
        if self._shared is None or type(self._shared) is not kind:
            self._shared = self.make(fixturedef, kind)
        else:
            self._shared.name = name_of(fixturedef)  # for what it registers
            self._steps[self._shared].append((fixturedef, kind))
        return self._shared

    def finish(self, entries: Sequence[Entry]) -> None:
        """Learn from what the test's scope has booked, and give each shared owner the names of all its fixtures."""
        busy = {entry.owner for entry in entries if not entry.stays}
        for owner, steps in self._steps.items():
            if owner in busy:
                owner.name = " or ".join(name_of(fixturedef) for fixturedef, _ in steps)
            for fixturedef, kind in steps:
                if fixturedef.argname not in self._history.varying:
                    was_idle = self._history.is_idle.get((fixturedef, kind), True)
                    self._history.is_idle[fixturedef, kind] = was_idle and owner not in busy
