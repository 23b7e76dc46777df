"""The further eager runs that show how much of a result is rounding, and whether each can be trusted."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..._base.values import same
from .devices import CPU
from .nudging import Nudged, Nudges
from .outcome import Outcome, is_identical
from .precision import Widened
from .variations import Variation

RunEagerly = Callable[[Variation], list[Outcome]]
Key = tuple[int, str]  # the call, and the label in its outcome


@dataclasses.dataclass
class Rerun:
    """What a further run wrote and returned, for as many calls as it did what eager had done."""

    values: dict[Key, Any] = dataclasses.field(default_factory=dict)
    #: Why it stops short, if it does.
    problem: str | None = None


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


class References:
    """Runs eager again, as it ran to give ``expected``."""

    def __init__(self, run_eagerly: RunEagerly, expected: list[Outcome]) -> None:
        self._run_eagerly, self._expected = run_eagerly, expected
        self._devices = {device for outcome in expected for device in outcome.devices}
        #: The mode of the float64 run, which knows what precision the code would have used.
        self.widened = Widened(self._devices)

    def _run(self, variation: Variation) -> Rerun:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the first run has given them
                outcomes = self._run_eagerly(variation)
        except Exception as error:
            return Rerun(problem=_described(error))
        rerun = Rerun()
        for index, (outcome, expected) in enumerate(zip(outcomes, self._expected, strict=True)):
            if outcome.error and not expected.error:
                return Rerun(rerun.values, _described(outcome.error))
            if not same(outcome.random_state, expected.random_state):
                return Rerun(rerun.values, "it drew other random numbers")
            if outcome.backward_error and not expected.backward_error:
                rerun.problem = _described(outcome.backward_error)
            for label, entry in expected.entries.items():
                if entry.is_written and label in outcome.entries:
                    rerun.values[index, label] = outcome.entries[label].value
        return rerun

    @functools.cached_property
    def repeat(self) -> Rerun:
        return self._run(Variation())

    @functools.cached_property
    def precise(self) -> Rerun:
        """The run in float64, on the CPU if the device cannot do all of it."""
        found = self._run(self.widened)
        if found.problem and self._devices - {"cpu"}:
            self._run(Variation(CPU))  # or a cache that we cannot restore would be filled in float64
            on_cpu = Widened(self._devices, CPU)
            other = self._run(on_cpu)
            if len(other.values) >= len(found.values):
                found, self.widened = other, on_cpu
        return found

    @functools.cached_property
    def precise_repeat(self) -> Rerun:
        return self._run(Widened(self._devices, self.widened.device))

    def is_unstable(self, key: Key) -> bool:
        """Whether rounding alone changes a value that has no tolerance, as it does the index of a near tie."""
        expected = self._expected[key[0]].entries[key[1]].value
        runs = (values for nudges in (Nudges.usual(), Nudges.rare()) for values in self.nudged(nudges, None))
        return any(key in values and not is_identical(values[key], expected) for values in runs)

    def nudged(self, nudges: Nudges, computes_in: torch.dtype | None) -> Iterator[dict[Key, Any]]:
        for seed in nudges.seeds:
            yield self._run(Nudged(seed, nudges, self._devices, computes_in)).values
