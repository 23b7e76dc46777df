"""The owners that stand for a test's function fixtures and hooks in the journal.

Each change of owner costs a reading of every row, and most fixtures change nothing. So one that has been seen to change
nothing, and that is given nothing which varies from test to test, runs in the test's own turn. A leak is then reported
as that of the test or a fixture, and those fixtures have turns of their own from then on.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import pytest

from ..._base.origin import Origin, author
from ...isolation.journal import Booking, Owner
from ...isolation.scope import OwnerScope
from ...report.runner import current_runner

FUNCTION_FIXTURE = "function fixture"
_RUNTEST_HOOKS = ("pytest_runtest_protocol", "pytest_runtest_setup", "pytest_runtest_call", "pytest_runtest_teardown")
_GENERATED = ("setup_method", "setup_function")

#: A fixture and the class of owner for its set-up or its teardown, or the hooks and the names of a test's markers.
Step = tuple[Any, Any]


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


def _is_pytests(fixturedef: Any) -> bool:
    """Whether a fixture is built in. Those that pytest makes from ``setup_method`` and its like have private names."""
    return str(fixturedef.func.__module__).startswith("_pytest.") and not fixturedef.argname.startswith("_")


def has_projects_hooks(item: pytest.Item) -> bool:
    """Whether a ``conftest.py`` or a plugin of the project's own has a hook around a test."""
    relay = item.ihook
    hooks = [hook.function for name in _RUNTEST_HOOKS for hook in getattr(relay, name).get_hookimpls()]
    return any(author(getattr(hook, "__globals__", {})) in (Origin.TESTS, Origin.USER) for hook in hooks)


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
    """The owners of one test's fixtures and hooks."""

    def __init__(self, scope: OwnerScope, history: FixtureHistory) -> None:
        self._scope, self._history = scope, history
        self._watched: dict[Owner, Step] = {}
        #: The steps of fixtures that have run in the test's own turn, and that could leak.
        self.unwatched: list[Step] = []

    def of_fixture(self, fixturedef: Any, kind: type[Owner]) -> Owner:
        step, runner, baseline = (fixturedef, kind), current_runner(), self._scope.reporting.baseline
        is_idle = self._history.is_idle.get(step) and fixturedef.argname not in self._history.varying
        needs_name = baseline is not None and (runner.is_accepting or runner.listed(baseline, name_of(fixturedef)))
        if is_idle and not (needs_name or runner.is_thorough):
            self.unwatched += [] if _is_pytests(fixturedef) else [step]
            return self._scope
        owner = kind(name_of(fixturedef), FUNCTION_FIXTURE, self._scope)
        self._watched[owner] = step
        return owner

    def of_hooks(self, item: pytest.Item) -> tuple[Owner, Owner]:
        """Give the owners of the hooks before a test and after it. An installed plugin goes by a test's markers."""
        step = "hooks", frozenset(marker.name for marker in item.iter_markers())
        if self._history.is_idle.get(step) and not (has_projects_hooks(item) or current_runner().is_thorough):
            return self._scope, self._scope
        before, after = Owner("hooks"), Owner("hooks")
        self._watched |= {before: step, after: step}
        return before, after

    def finish(self, entries: Sequence[Booking], has_leaked: bool) -> None:
        """Learn from what the test's scope has booked, and from whether the test's own turn has had a leak."""
        busy = {entry.owner for entry in entries if not entry.stays}
        for owner, step in self._watched.items():
            is_idle = not (owner in busy or owner.entries or owner.has_acted or (has_leaked and owner.parent))
            self._history.is_idle[step] = self._history.is_idle.get(step, True) and is_idle
        if has_leaked:
            self._history.is_idle |= dict.fromkeys(self.unwatched, False)
