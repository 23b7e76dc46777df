"""The eager side of a comparison: the given calls, the further ones that eager accepts, and their judges."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

from .calls import CallRunner
from .copying import Call
from .criteria import Criteria
from .devices import CPU
from .further import SPECIAL_VALUES
from .judge import Judge
from .variations import Variation


def _may_hit_an_assertion(call: Call) -> bool:
    return bool(call.further and (call.further.sizes or call.further.name == SPECIAL_VALUES))


class EagerSide:
    """Runs ``fn`` eagerly. With ``keeps_regions``, the parts of it that are compiled already stay so."""

    def __init__(
        self, fn: Any, given: Sequence[Call], further: Sequence[Call], criteria: Criteria, keeps_regions: bool = False
    ) -> None:
        self.given, self.criteria = given, criteria
        self._runner_of = functools.partial(CallRunner, fn, criteria=criteria, keeps_regions=keeps_regions)
        self._start(self._tried_on_the_cpu(further))

    @property
    def further(self) -> Sequence[Call]:
        return self.runner.calls[len(self.given) :]

    def _tried_on_the_cpu(self, further: Sequence[Call]) -> Sequence[Call]:
        """Leave out what eager refuses on the CPU, as an accelerator's failed assertion would end the process."""
        if not any(map(_may_hit_an_assertion, further)):
            return further
        runner = self._runner_of([*self.given, *further])
        if runner.copier.devices <= {"cpu"}:
            return further
        runner.run_eagerly(Variation(), len(self.given))
        outcomes = runner.run_eagerly(Variation(CPU))[len(self.given) :]
        pairs = zip(further, outcomes, strict=True)
        return [call for call, outcome in pairs if not (outcome.any_error and _may_hit_an_assertion(call))]

    def _start(self, further: Sequence[Call]) -> None:
        count = len(self.given)
        self.runner = self._runner_of([*self.given, *further])
        #: The judge of all calls, and one whose reruns make only those that were given.
        self.judge = Judge(self.runner.run_eagerly, self.criteria)
        self.judge_of_given = self.judge.with_run(functools.partial(self.runner.run_eagerly, count=count), count)
        errors = [outcome.any_error for outcome in self.judge.expected]
        # After an error, the two sides need not have the same state.
        self.drop([index for index in range(count, len(errors)) if errors[index] or any(errors[:count])])

    def drop(self, indices: Collection[int]) -> None:
        """Start again without some further calls."""
        if indices:
            calls = enumerate(self.runner.calls)
            self._start([call for index, call in calls if call.further and index not in indices])

    def check_has_calls(self, names: Sequence[str]) -> None:
        """Refuse a name in ``vary`` that has yielded no call."""
        for name in names:
            if not any(call.further and call.further.name == name for call in self.further):
                raise ValueError(
                    f"vary={name!r} gave no call that both eager and the other side accept, so it checked nothing. "
                    "It needs a call that does not raise, with a dense tensor that can be varied in that way, and for "
                    "an export's sizes also dynamic_shapes. Leave the name out, or give such calls in also=."
                )
