"""The one engine of comparison, behind parity, export and the audit."""

from __future__ import annotations

import copy
import dataclasses
import functools
import textwrap
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..._base.values import is_array
from ...isolation.door import started_devices
from ..recording.messages import own_error
from . import evidence
from .criteria import Criteria, Kind
from .floats import FloatJudge
from .internals import is_compiler_error, is_tracing_error
from .outcome import Entry, Outcome, gradient_path, is_identical, paired_outputs
from .pairs import VALUES_DIFFER, Doubt, Inexact, PairJudge
from .references import Key, References, RunEagerly
from .variations import ToldCompiling, Variation
from .walk import is_in_model


class Difference(NamedTuple):
    kind: Kind
    text: str
    #: What ``ignore`` would call it, if it can excuse it.
    path: str = ""
    #: For a difference in numbers, the label of eager's value.
    label: str = ""
    #: Whether those numbers are an output, a gradient, an input, a parameter or a buffer, which nobody should excuse.
    is_plain_fault: bool = False


@dataclasses.dataclass
class Verdict:
    """What one call showed."""

    differences: list[Difference] = dataclasses.field(default_factory=list)
    #: The parts that could not be compared.
    doubts: list[str] = dataclasses.field(default_factory=list)
    #: Whether a finite number was compared, or an error that is meant to happen.
    has_evidence: bool = False
    #: Set if both sides raised an error that is not meant to happen.
    unasked_error: str | None = None
    #: Set if the result has no finite number.
    not_finite: str | None = None
    #: For each output of floats, and for "gradients" as a whole: whether eager has a finite number there.
    is_finite: dict[str, bool] = dataclasses.field(default_factory=dict)


def _same_error(actual: Exception, expected: Exception) -> bool:
    # Dynamo and TorchScript report an error in the user's code as one of their own, and quote it.
    if is_compiler_error(actual) and not is_compiler_error(expected):
        return is_tracing_error(actual) and type(expected).__name__ in str(actual)
    if isinstance(actual, getattr(torch.jit, "Error", ())):
        return type(expected).__name__ in str(actual)
    return type(actual) is type(expected)


def ending(error: Exception | None) -> str:
    if error is None:
        return "returned"
    if hasattr(error, "inner_exception"):
        return f"raised {type(error).__name__}: {own_error(error)}"
    text = textwrap.shorten(str(error), 300) if is_compiler_error(error) else str(error).strip()
    return f"raised {type(error).__name__}: {text}"


def _difference(entry: Entry, subject: str, found: str, path: str, label: str) -> Difference:
    text, is_in_numbers = type(found)(f"{subject} {found}"), found.startswith(VALUES_DIFFER)
    is_result = entry.kind != "writes" or entry.is_data
    return Difference(entry.kind, text, path, label if is_in_numbers else "", is_in_numbers and is_result)


def _is_callables_own(entry: Entry) -> bool:
    """Whether this is state of the model, or of a method's object."""
    return entry.kind == "writes" and (is_in_model(entry.path) or entry.path.startswith("fn."))


def _is_only_cast(got: Entry, wanted: Entry) -> bool:
    """Whether eager has kept a model's own tensor in another dtype, where a graph casts it in each call."""
    old, new = got.value, wanted.value
    is_cast = isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor) and old.dtype != new.dtype
    return is_cast and _is_callables_own(wanted) and is_identical(old.to(new.dtype), new)


def _has_gradients(outcome: Outcome) -> bool:
    return outcome.loss_terms is not None and not outcome.backward_error


class _Eager:
    """An eager run, and the means to compare a value with one of its own."""

    def __init__(self, run: RunEagerly, criteria: Criteria, outcomes: list[Outcome] | None = None) -> None:
        started = started_devices()
        self.outcomes = outcomes or run(Variation())
        if started_devices() != started:  # that device drew from a seed that no later run gets
            self.outcomes = run(Variation())
        self.references = References(run, self.outcomes)
        self.pairs = self.pairs_by(criteria)

    def pairs_by(self, criteria: Criteria) -> PairJudge:
        return PairJudge(FloatJudge(self.references, self.outcomes, criteria), criteria)


class Judge:
    """Holds an eager run, and compares others with it."""

    def __init__(self, run: RunEagerly, criteria: Criteria, expected: list[Outcome] | None = None) -> None:
        self._run, self.criteria = run, criteria
        self._eager = _Eager(run, criteria, expected)
        self._pairs = self._eager.pairs
        self.expected = self._eager.outcomes
        self._meant_errors = evidence.meant_errors(self.expected, criteria.raises)

    def with_run(self, run: RunEagerly, count: int) -> Judge:
        """Return a judge of the first calls alone, which ``run`` makes again."""
        return self if count == len(self.expected) else Judge(run, self.criteria, self.expected[:count])

    def certain(self, index: int, actual: Outcome, differences: list[Difference]) -> list[Difference]:
        """Leave out the differences in numbers for which eager has no one answer, or no accurate one."""

        def is_ill_conditioned(found: Difference) -> bool:
            got = actual.entries.get(found.label) if isinstance(found.text, Inexact) else None
            return got is not None and self._pairs.floats.is_within_eagers_error((index, found.label), got.value)

        return [found for found in differences if not (self._is_unstable(index, found) or is_ill_conditioned(found))]

    def _is_unstable(self, index: int, found: Difference) -> bool:
        key = index, found.label
        if isinstance(found.text, Inexact):
            return not self._pairs.floats.is_repeatable(key)
        return bool(found.label) and self._eager.references.is_unstable(key)

    def is_erratic(self, index: int, found: Difference) -> bool:
        """Whether a value that differs does so between two eager runs too, as a time or a traceback does."""
        if isinstance(found.text, Inexact):
            return self._is_unstable(index, found)
        label = found.label or (found.path if found.kind == "values" else "")
        again = self._eager.references.repeat.values.get((index, label))
        if again is None or (isinstance(again, torch.Tensor) and not found.label):  # its shape or dtype differs
            return False
        return not self.is_repeatable(index, label)

    def is_repeatable(self, index: int, label: str) -> bool:
        """Whether a second eager run writes the same value, as it does for a count and not for a time."""
        key, wanted = (index, label), self.expected[index].entries[label]
        again = self._eager.references.repeat.values
        return key in again and is_identical(again[key], wanted.value)

    def allowing(self, computes_in: torch.dtype) -> Judge:
        """Return a judge of the same eager run, which allows for a lower precision."""
        other = copy.copy(self)
        other.criteria = dataclasses.replace(self.criteria, computes_in=computes_in)
        other._pairs = self._eager.pairs_by(other.criteria)
        return other

    def verdict(self, index: int, actual: Outcome) -> Verdict:
        expected, verdict = self.expected[index], Verdict()
        if actual.error or expected.error:
            self._judge_errors(verdict, "call", actual.error, expected.error)
            return verdict
        for found in (*self._outputs(index, actual), *self._state(index, actual), *self._aliasing(index, actual)):
            if isinstance(found.text, Doubt):
                verdict.doubts.append(str(found.text))
            else:
                verdict.differences.append(found)
        if actual.loss_terms != expected.loss_terms and any(found.kind == "writes" for found in verdict.differences):
            # A tensor that one side did not store is missing from its loss, so its gradients say nothing more.
            verdict.differences = [found for found in verdict.differences if found.kind != "gradients"]
        self._weigh_evidence(verdict, actual, expected)
        if actual.loss_terms is not None and (actual.backward_error or expected.backward_error):
            self._judge_errors(verdict, "backward pass", actual.backward_error, expected.backward_error)
        return verdict

    def _judge_errors(self, verdict: Verdict, step: str, actual: Exception | None, expected: Exception | None) -> None:
        side = "exported" if self.criteria.is_export else "compiled"
        if not (actual and expected and _same_error(actual, expected)):
            label = "exception" if step == "call" else f"exception in the {step}"
            text = f"{label}: {side} {ending(actual)}, but eager {ending(expected)}"
            verdict.differences.append(Difference("exception", text, "" if step == "call" else "gradients"))
        elif expected in self._meant_errors:
            verdict.has_evidence = True
        else:
            verdict.unasked_error = f"both sides raised in the {step}: eager {ending(expected)}"

    def _weigh_evidence(self, verdict: Verdict, actual: Outcome, expected: Outcome) -> None:
        compared = [
            entry
            for label, entry in expected.entries.items()
            if not self.criteria.ignored.covers(entry.kind, label)
            and (label in actual.entries or entry.kind == "values")
        ]
        results = evidence.results_of(compared, expected)
        verdict.not_finite = evidence.why_not_finite(results)
        verdict.has_evidence = bool(results) and not verdict.not_finite
        verdict.is_finite = evidence.finite_parts(compared, expected)
        if not verdict.not_finite:
            verdict.doubts += [f"{entry.path} is all NaN" for entry in compared if evidence.is_all_nan(entry)]

    def _outputs(self, index: int, actual: Outcome) -> Iterator[Difference]:
        for path, got, wanted in paired_outputs(actual, self.expected[index], self.criteria.promises_output):
            if got and wanted:
                found = self._pairs.difference((index, wanted.path), got, wanted)
            else:
                found = "is missing" if wanted else "is not there in eager"
            if found and (entry := wanted or got):
                yield _difference(entry, path, found, path, entry.path)
            if got and wanted:
                yield from self._properties(path, got, wanted)

    def _properties(self, path: str, got: Entry, wanted: Entry) -> Iterator[Difference]:
        """Yield how two values differ in other things than their numbers."""
        criteria = self.criteria
        if got.requires_grad != wanted.requires_grad and not (
            criteria.is_export or criteria.ignored.covers("gradients")
        ):
            yield Difference(
                "gradients",
                f"{path} requires_grad is {got.requires_grad}, expected {wanted.requires_grad}",
                "gradients",
            )
        if criteria.exact_stride and got.strides != wanted.strides and None not in (got.strides, wanted.strides):
            yield Difference("strides", f"{path} strides are {got.strides}, expected {wanted.strides}")
        is_ordered = isinstance(wanted.value, type) and issubclass(wanted.value, OrderedDict)
        if is_ordered and got.links.keys() == wanted.links.keys() and list(got.links) != list(wanted.links):
            yield Difference("values", f"{path} has its keys in another order", path)

    def _state(self, index: int, actual: Outcome) -> Iterator[Difference]:
        """Return the differences in writes and in gradients."""
        expected, seen = self.expected[index], set()
        visible = {id(entry.value) for label, entry in expected.entries.items() if label in actual.entries}
        has_gradients = _has_gradients(actual) and _has_gradients(expected)
        for label, entry in (actual.entries | expected.entries).items():
            got, wanted = actual.entries.get(label), expected.entries.get(label)
            if entry.kind == "values" or (entry.is_from_backward and not has_gradients):
                continue
            if self.criteria.ignored.covers(entry.kind, label) or not self._matters((index, label), got, wanted):
                continue
            if self.criteria.is_export and got and wanted and _is_only_cast(got, wanted):
                continue
            if got and wanted:
                pair = id(got.value), id(wanted.value), got.requires_grad, wanted.requires_grad
                is_repeat = pair in seen and isinstance(wanted.value, torch.Tensor)  # by another path, or unchanged
                found = None if is_repeat else self._pairs.difference((index, label), got, wanted)
                seen.add(pair)
                if not (is_repeat or found) and isinstance(got.value, torch.Tensor):
                    yield from self._properties(label, got, wanted)
            elif wanted and self.criteria.is_export and id(wanted.value) in visible:
                continue  # by another path, as an LSTM has its weights in a list too
            else:
                found = self._one_sided(entry, actual, is_eagers=wanted is not None)
            if found and (isinstance(found, Doubt) or not self._is_excused((index, label), entry, actual)):
                yield _difference(entry, label, found, entry.path, label)

    def _one_sided(self, entry: Entry, actual: Outcome, is_eagers: bool) -> str | None:
        if (entry.is_from_backward and not entry.is_written) or (entry.kind == "gradients" and entry.value is None):
            return None
        may_be_unseen = is_in_model(entry.path) or (entry.is_cache and _is_callables_own(entry))
        if not self.criteria.is_export or (entry.kind == "writes" and not may_be_unseen):
            return "is missing" if is_eagers else "is not there in eager"
        # An export has its own names for some tensors. The next output shows whether it needed a Python value.
        if not (is_eagers and isinstance(entry.value, torch.Tensor)):
            return None
        if any(entry.path == gradient_path(other.path) for other in actual.entries.values()):  # its tensor is there
            return "is missing"
        return Doubt("is written in eager, but cannot be seen after export")

    def _matters(self, key: Key, got: Entry | None, wanted: Entry | None) -> bool:
        """Whether a piece of state is the call's to answer for."""
        entries = [entry for entry in (got, wanted) if entry]
        if self.criteria.is_export and not any(entry.is_written for entry in entries):
            return False
        if any(isinstance(entry.value, torch.Tensor) or is_array(entry.value) for entry in entries):
            return True
        # A count or a flag that only the compiled run changes may be the backend's own, and a time never agrees.
        if not (wanted and wanted.is_written) or (got and is_identical(got.value, wanted.value)):
            return False
        return self.is_repeatable(*key)

    @functools.cached_property
    def _told(self) -> _Eager:
        """The eager run of code that believes that it is being compiled, and so may skip a cache or a log."""

        def run(variation: Variation) -> list[Outcome]:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return self._run(ToldCompiling(variation, self.criteria.is_export))

        return _Eager(run, self.criteria)

    def _is_excused(self, key: Key, entry: Entry, actual: Outcome) -> bool:
        """Whether this is a private cache, and eager does the same once it is told that it is being compiled."""
        index, label = key
        expected, got = self.expected[index], actual.entries.get(label)
        if entry.kind == "writes" and not entry.is_cache:
            return False
        # A gradient is held to true eager, unless what the call stored has given the two sides another loss.
        if entry.kind == "gradients" and got and label in expected.entries and actual.loss_terms == expected.loss_terms:
            return False
        if entry.kind == "gradients" and not actual.loss_terms and not got:  # no backward pass was possible
            return False
        told = self._told.outcomes[index]
        if told.error or (entry.is_from_backward and told.loss_terms != actual.loss_terms):
            return False
        wanted = told.entries.get(label)
        if got and wanted:
            return not self._told.pairs.difference(key, got, wanted)
        return got is wanted

    def _aliasing(self, index: int, actual: Outcome) -> Iterator[Difference]:
        expected, ignored = self.expected[index], self.criteria.ignored

        def is_promised(path: str) -> bool:
            if ignored.covers("aliasing", path):
                return False
            if path not in expected.stored and path not in actual.stored:
                return True
            was_skipped = (
                (path in actual.stored) == (path in self._told.outcomes[index].stored) != (path in expected.stored)
            )
            return not (was_skipped or ignored.covers("writes"))

        for path, wanted in expected.sharing.items():
            got = actual.sharing.get(path, wanted)
            if got.paths == wanted.paths or not is_promised(path):
                continue
            extra = list(filter(is_promised, got.paths - wanted.paths))
            lost = list(filter(is_promised, wanted.paths - got.paths))
            if self.criteria.is_export and wanted.paths:  # a model's state may have other names there
                extra = [other for other in extra if not is_in_model(other)]
            if extra:
                yield Difference("aliasing", f"{path} shares memory with {min(extra)}, but does not in eager", path)
            elif lost and not (self.criteria.is_export or wanted.is_same_object):  # torch may copy for a no-op
                yield Difference("aliasing", f"{path} is a copy, but in eager is a view of {min(lost)}", path)
