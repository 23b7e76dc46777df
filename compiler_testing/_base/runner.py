"""Who hears what a scope finds: a plain script, or a runner that has put its own object in place. Imports no torch."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .findings import Finding
from .options import Options, attributes_of, check_on_leak

ON_LEAK_VARIABLE = "COMPILER_TESTING_ON_LEAK"


class CompileCost(NamedTuple):
    frame: str  # the same for two compiles of the same code on the same shapes
    seconds: float


class Runner:
    """What holds with no runner's help. Test cases are made by the runner, so this cannot be passed to them."""

    #: For code that chooses none, ahead of the environment.
    on_leak: str | None = None
    #: Whether people see what ``on_leaks`` gets, even if logging is off.
    shows_leaks = False

    def __init__(self) -> None:
        self.variable_at_start = os.environ.get(ON_LEAK_VARIABLE)  # a suite may clear the environment

    def options_for(self, test: Any) -> Options:
        return Options().overridden(**attributes_of(test)).check_names()

    def options_for_class(self, cls: type) -> Options:
        return Options().overridden(**attributes_of(cls))

    def packages_of(self, test: Any) -> tuple[str, ...]:
        """The ``watch_packages`` of one of the runner's own tests, before it runs."""
        return ()

    def forks_for(self, test: Any) -> bool:
        """Whether the runner sees to this test's ``own_process`` itself."""
        return False

    def name_of(self, owner: str, kind: str) -> str:
        """What the runner calls the owner of a scope that is open."""
        return owner

    def on_leaks(self, findings: Sequence[Finding]) -> None:
        pass

    def on_compiles(self, costs: Sequence[CompileCost]) -> None:
        pass

    def take_over(self) -> Callable[[], None]:
        """Be the runner until the returned function is called. A run within a run has its own."""
        _runners.append(self)
        return lambda: _runners.remove(self)


_runners = [Runner()]


def current_runner() -> Runner:
    return _runners[-1]


def choose_on_leak(choice: str | None) -> str:
    variable = os.environ.get(ON_LEAK_VARIABLE, current_runner().variable_at_start)
    return choice or current_runner().on_leak or check_on_leak(f"${ON_LEAK_VARIABLE}", variable or "warn")
