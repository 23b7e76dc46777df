"""Handing an operator's samples to the user's check, and adding up what they show."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import shlex
import unittest
from collections.abc import Callable

import torch

from ...report.operator_table import FAILED, FELL_BACK, KNOWN, PASSED, SKIPPED
from ...report.runner import current_runner
from ..assertions.eager_ops import EagerOpsError
from ..assertions.verdicts import ParityError
from ..comparison.copying import Call
from ..comparison.further import VALUES, CallMaker
from ..comparison.internals import eagerly
from ..comparison.watching import Watch, watched_by
from ..recording.recorder import recording
from ..sites import site
from . import database
from .tested import OperatorModule, OperatorSample, TestedOperator, moved

__unittest = True

SAMPLE_VARIABLE = "COMPILER_TESTING_SAMPLE"
_FURTHER = ", in a further call"


def sample_in(entry: str) -> str:
    """Return the name of the sample that an entry of the baseline is about. It is empty for one that is about all."""
    return entry.partition(": ")[2].removesuffix(_FURTHER)


@dataclasses.dataclass
class SampleTally:
    """What the samples of one test have shown."""

    #: The baseline's entries for the test, or None if all are accepted.
    listed: set[str] | None
    #: How many samples have passed or failed.
    compared: int = 0
    worst_error: float | None = None
    eager_kernels: set[str] = dataclasses.field(default_factory=set)
    #: By an entry such as "values: sin(float32[20])", the error.
    errors: dict[str, Exception] = dataclasses.field(default_factory=dict)
    #: Why samples have shown nothing.
    reasons: list[str] = dataclasses.field(default_factory=list)
    #: Whether it is as expected that nothing was compared.
    is_excused: bool = False

    def entry_for(self, failure: str) -> str:
        """An entry with a kind and no sample stands for all samples, and a sample's for its further calls."""
        wider = failure.partition(": ")[0], failure.removesuffix(_FURTHER)
        return next((entry for entry in wider if entry in (self.listed or ())), failure)

    @property
    def new(self) -> list[str]:
        return [name for name in self.errors if self.listed is not None and self.entry_for(name) not in self.listed]

    @property
    def status(self) -> str:
        if self.errors:
            return FAILED if self.new else KNOWN
        if self.compared:
            return FELL_BACK if self.eager_kernels else PASSED
        return SKIPPED


def _kind_of(error: Exception) -> str:
    if isinstance(error, ParityError):
        return error.kind
    if isinstance(error, EagerOpsError):
        return "eager ops"
    return "assertion" if isinstance(error, AssertionError) else "exception"


@dataclasses.dataclass
class SampleChecker:
    """Checks the samples of one test, which is given by its id."""

    test: str
    check: Callable[..., object]
    operator: TestedOperator
    dtype: torch.dtype
    device: torch.device
    tally: SampleTally
    _shown: dict[str, bool] = dataclasses.field(default_factory=dict)
    _has_passed_first_call: bool = False

    def shows_something(self, name: str, sample: OperatorSample) -> bool:
        """Check a sample, unless that has been done."""
        __tracebackhide__ = True
        if name not in self._shown:
            self._shown[name] = self._try(name, sample)
        return self._shown[name]

    @functools.cached_property
    def _on_host(self) -> set[str]:
        return self.operator.paths_on_host(self.dtype)

    def _call(self, sample: OperatorSample) -> Call:
        return moved(sample.call, None) if self.device.type == "cpu" else moved(sample.call, self.device, self._on_host)

    def _run(self, sample: OperatorSample, call: Call) -> None:
        __tracebackhide__ = True
        with self.operator.grad_mode():
            self.check(self.operator.module(sample), call.args, call.kwargs)

    def _fails_eagerly(self, sample: OperatorSample) -> bool:
        """Whether the check cannot judge a sample, as when it takes two NaNs for different."""
        try:
            with eagerly():
                self._run(sample, self._call(sample))
        except Exception:
            return True
        return False

    def _make_further_calls(self, sample: OperatorSample) -> None:
        """Make the calls that a comparison would have made."""
        __tracebackhide__ = True
        for call in CallMaker(None, [self._call(sample)], follows_model=False, is_dynamic=False).make([VALUES]):
            try:
                self.operator.run_eagerly(sample._replace(call=call))
            except Exception:
                continue
            if call.with_gradients:  # or it needs a write between two calls, which only a comparison can make
                self._run(sample, moved(call, None))

    def _why_nothing_shows(self, sample: OperatorSample, watch: Watch) -> str | None:
        """Run the check, which raises if the sample fails."""
        __tracebackhide__ = True
        eager_calls = OperatorModule.eager_calls
        try:
            with recording() as record, watched_by(watch):
                self._run(sample, self._call(sample))
                if record._attempts and not record.graphs:
                    return "there is nothing to compile"
                if not (watch.has_compared or record.graphs or OperatorModule.eager_calls > eager_calls):
                    return "check never runs the operator"
                if not watch.has_compared and watch.vary is None:
                    self._has_passed_first_call = True
                    self._make_further_calls(sample)
        except unittest.SkipTest as skip:
            self.tally.is_excused = True
            return str(skip)
        except ParityError as error:
            if error._says_nothing:
                return error._says_nothing
            raise
        except AssertionError as error:
            is_own_verdict = type(error) is AssertionError and record.graphs and not watch.has_compared
            if is_own_verdict and sample.how and self._fails_eagerly(sample):
                return "check fails with no compiler too"
            raise
        return None

    def _note_failure(self, kind: str, name: str, sample: OperatorSample, error: Exception) -> None:
        is_further = self._has_passed_first_call or (isinstance(error, ParityError) and error.call is not None)
        runner, entry = current_runner(), f"{kind}: {name}{_FURTHER * is_further}"
        self.tally.errors[entry] = error
        if self.tally.new == [entry]:  # the one that the test raises
            command = f"{SAMPLE_VARIABLE}={shlex.quote(name)} {runner.command_for(self.test)}"
            described = self.operator.name_of(sample, with_all=True)
            runner.add_note(error, f"In the sample {described}\nTo run it alone: {command}")

    def _try(self, name: str, sample: OperatorSample) -> bool:
        __tracebackhide__ = True
        torch.compiler.reset()  # or the samples would use up the recompile limit of a check's own torch.compile
        tally, watch = self.tally, Watch(self.operator.vary, has_our_inputs=bool(sample.how))
        self._has_passed_first_call = False
        if self.operator.is_custom and not sample.is_in_place:
            try:
                database.opcheck(self.operator, self._call(sample))
            except Exception as error:
                self._note_failure("opcheck", name, sample, error)
        is_known = tally.listed is None or any(sample_in(entry) in ("", name) for entry in tally.listed)
        try:
            with site.paused() if is_known or tally.new else contextlib.nullcontext():
                reason = self._why_nothing_shows(sample, watch)
        except Exception as error:
            self._note_failure(_kind_of(error), name, sample, error)
            reason = None
        if reason is not None:
            tally.reasons.append(reason)
            return False
        tally.compared += 1
        tally.eager_kernels.update(watch.eager_kernels.counts)
        if watch.worst_error is not None:
            tally.worst_error = max(tally.worst_error or 0.0, watch.worst_error)
        return True
