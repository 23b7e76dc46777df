"""``OperatorTestCase``."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import inspect
import unittest
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any
from unittest import mock

import torch

from ...report.baseline import ACCEPT_VARIABLE, Observation
from ...report.operator_table import FAILED, KNOWN, SKIPPED, OperatorResult
from ...report.runner import current_runner
from ...report.summary import first_of
from ...runners.lifecycle.bracket import method_name
from ...test_case import CompilerTestCase
from ..assertions.verdicts import InconclusiveWarning
from ..comparison.copying import Call
from . import database
from .checking import SAMPLE_VARIABLE, SampleChecker, SampleTally, sample_in
from .choosing import Choice, SampleChooser
from .of_model import ModelOperator
from .tested import TestedOperator, detached, for_export

__unittest = True

_COVERING = "covering"
_MAX_LISTED = 10


def _make_test(operator: TestedOperator, dtype: torch.dtype) -> Callable[[OperatorTestCase], None]:
    def test(self: OperatorTestCase) -> None:
        __tracebackhide__ = True
        self._test_operator(operator, dtype)

    test._compiler_testing_operator = operator, dtype  # type: ignore[attr-defined]
    return test


def _flat(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | set | frozenset):
        return [item for part in value for item in _flat(part)]
    return [value]


def _operators(cls: type[OperatorTestCase]) -> Collection[TestedOperator]:
    found: dict[str, TestedOperator] = {}
    for item in _flat(cls.operators) or [None]:
        if isinstance(item, str):
            found |= {operator.name: operator for operator in database.matching(item, cls.__name__)}
        elif isinstance(item, ModelOperator):
            earlier = found.get(item.name)
            found[item.name] = earlier.joined(item) if isinstance(earlier, ModelOperator) else item
        elif database.is_op_info(item):
            operator = database.DatabaseOperator(item)
            found[operator.name] = operator
        else:
            raise TypeError(
                f"{cls.__name__}.operators is {cls.operators!r:.200}; set it to a list of names such as "
                "['add', 'nn.functional.*'], of OpInfo objects, or of what operators_of returns."
            )
    return found.values()


class OperatorTestCase(CompilerTestCase):
    """A ``CompilerTestCase`` with a test for each operator and dtype, of torch's operator database or of a model.

    Use it to learn which operators a backend gets right. Each test, such as ``test_erf_float32``, hands its samples to
    :meth:`check`. The ``baseline`` holds the failures that you know of.

    >>> class ErfOperators(OperatorTestCase):
    ...     operators = ["erf*"]
    ...
    ...     def check(self, fn, args, kwargs):
    ...         self.assertMatchesEager(fn, args, kwargs, backend="aot_eager")
    >>> [name for name in dir(ErfOperators) if name.startswith("test")]
    ['test_erf_float32', 'test_erfc_float32', 'test_erfinv_float32']
    """

    #: The device of the samples.
    device: str | torch.device = "cpu"
    #: There is a test for each of these. A model's operators keep the dtypes that they had.
    dtypes: Sequence[torch.dtype] = (torch.float32,)
    #: Names of torch's ``OpInfo`` objects, with ``*`` for any text; your own such objects; results of ``operators_of``.
    operators: str | Sequence[Any] = ("*",)
    #: Whether samples require gradients, where the operator has them.
    requires_grad: bool = True
    #: ``"covering"`` takes a few samples that cover each kind of input, a number at most so many, and None all.
    max_samples: int | str | None = _COVERING

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        dtypes = _flat(cls.dtypes)
        if not dtypes or not all(isinstance(dtype, torch.dtype) for dtype in dtypes):
            raise TypeError(f"{cls.__name__}.dtypes is {cls.dtypes!r}; set it to a list such as [torch.float32].")
        if not (cls.max_samples in (None, _COVERING) or (isinstance(cls.max_samples, int) and cls.max_samples > 0)):
            raise TypeError(
                f"{cls.__name__}.max_samples is {cls.max_samples!r}; set it to 1 or more, to 'covering', or to None."
            )
        if inspect.iscoroutinefunction(cls.check):
            raise TypeError(f"{cls.__name__}.check is async, and nothing would await it. Make it a plain method.")
        for name in dir(cls):  # a base's own choice
            if name not in vars(cls) and cls._operator_of(name):
                setattr(cls, name, None)
        for operator in _operators(cls):
            for dtype in operator.dtypes or dtypes:
                name = f"test_{operator.name}_{dtype}".replace("torch.", "").replace("::", "_").replace(".", "_")
                if getattr(cls, name, None) is None:  # or the user has written it
                    test = _make_test(operator, dtype)
                    test.__name__, test.__qualname__ = name, f"{cls.__qualname__}.{name}"
                    setattr(cls, name, test)

    def check(self, fn: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Check one sample. ``fn`` is a module that calls the operator. By default, torch's default backend is used."""
        self.assertMatchesEager(fn, args, kwargs)

    def assertExportMatchesEager(
        self, model: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None, **options: Any
    ) -> torch.export.ExportedProgram:
        """Call :func:`assert_export_matches_eager`, with no gradients unless the model is in training mode."""
        model, kwargs = for_export(model, kwargs or {})
        call = Call(args, kwargs) if model.training else detached(Call(args, kwargs))
        return super().assertExportMatchesEager(model, call.args, call.kwargs, **options)

    @classmethod
    def _operator_of(cls, name: str) -> tuple[TestedOperator, torch.dtype] | None:
        return getattr(getattr(cls, name, None), "_compiler_testing_operator", None)

    @classmethod
    def _compiler_testing_unrun(cls, name: str) -> OperatorResult | None:
        """Return the result that stands for a test until it has another, so that the table counts every test."""
        if not (found := cls._operator_of(name)):
            return None
        owner = f"{cls.__module__}.{cls.__qualname__}"
        return OperatorResult(f"{owner}.{name}", owner, found[0].name, str(found[1]).removeprefix("torch."))

    def run(self, result: Any = None) -> Any:
        if unrun := self._compiler_testing_unrun(method_name(self)):
            current_runner().emit(unrun)
        return super().run(result)

    def _baseline_and_id(self) -> tuple[str | None, str]:
        runner = current_runner()
        baseline = runner.options_for(self).baseline or runner.baseline
        return baseline, runner.id_of(self.id(), baseline)

    def _new_tally(self) -> SampleTally:
        (baseline, owner), runner = self._baseline_and_id(), current_runner()
        return SampleTally(None if baseline and runner.is_accepting else runner.listed(baseline, owner))

    def _conclude(self, tally: SampleTally, is_complete: bool) -> None:
        """Tell the baseline and the table of the result, and raise it unless the test has passed."""
        __tracebackhide__ = True
        (baseline, owner), runner = self._baseline_and_id(), current_runner()
        if baseline:
            unseen = () if is_complete else runner.listed(baseline, owner)  # so that none is taken for fixed
            runner.emit(Observation(baseline, owner, [*map(tally.entry_for, tally.errors), *unseen]))
        reason = "; ".join(dict.fromkeys(tally.reasons)) or "the database has no sample"
        unrun = self._compiler_testing_unrun(method_name(self))
        assert unrun is not None
        result = unrun._replace(
            status=tally.status,
            failures=tuple(tally.errors),
            samples=tally.compared,
            worst_error=tally.worst_error,
            fell_back=tuple(sorted(tally.eager_kernels)),
            reason=reason if tally.status == SKIPPED else None,
            is_excused=tally.is_excused,
        )
        runner.emit(result)
        if tally.status == FAILED:
            first, *others = tally.new
            if others:
                notes = [f"{len(others)} more sample(s) fail:", *first_of(others, _MAX_LISTED)]
                runner.add_note(tally.errors[first], "\n".join(notes))
            if baseline:
                advice = f"To add this to the baseline {baseline}, run with {ACCEPT_VARIABLE}=1."
                runner.add_note(tally.errors[first], advice)
            raise tally.errors[first]
        if tally.status in (KNOWN, SKIPPED):
            raise unittest.SkipTest(f"known failure: {result.kinds}" if tally.errors else reason)

    def _compiler_testing_on_crash(self, error: Exception) -> None:
        """Conclude a test whose own process has ended early."""
        if not self._operator_of(method_name(self)):
            raise error
        self._conclude(dataclasses.replace(self._new_tally(), errors={"crash": error}), is_complete=False)

    def _choices(self, chooser: SampleChooser, only: str) -> list[Choice]:
        if only and only not in chooser.named:
            close = difflib.get_close_matches(only, chooser.named, n=1, cutoff=0)
            raise ValueError(f"${SAMPLE_VARIABLE} is {only!r}, which this test lacks. Its nearest sample is {close}.")
        if only:
            return [[chooser.named[only]]]
        choices = chooser.covering
        if self.max_samples is None or (isinstance(self.max_samples, int) and self.max_samples > len(choices)):
            choices = choices + chooser.others()
        return choices[: self.max_samples] if isinstance(self.max_samples, int) else choices

    def _test_operator(self, operator: TestedOperator, dtype: torch.dtype) -> None:
        __tracebackhide__ = True
        tally, runner = self._new_tally(), current_runner()
        only = runner.variable(SAMPLE_VARIABLE)
        if reason := operator.why_untestable(dtype):
            tests = filter(None, map(self._operator_of, dir(type(self))))
            tally.reasons, tally.is_excused = [reason], not all(other.why_untestable(own) for other, own in tests)
            return self._conclude(tally, is_complete=False)
        with warnings.catch_warnings(), database.without_reseeding(), self._without_subtests():
            warnings.simplefilter("ignore", InconclusiveWarning)  # the samples are not the user's to change
            for category in (UserWarning, FutureWarning):  # nor are torch's deprecations of its operators
                warnings.filterwarnings("ignore", category=category, module=r"torch\.|compiler_testing\.")
            chooser = SampleChooser(operator, dtype, self.requires_grad)
            # A known failure is run again even if another release of torch has changed the choice.
            known = sorted(sample_in(entry) for entry in runner.listed(*self._baseline_and_id()) if not only)
            choices = self._choices(chooser, only) + [[chooser.named[name]] for name in known if name in chooser.named]
            checker = SampleChecker(self.id(), self.check, operator, dtype, torch.device(self.device), tally)
            for choice in choices:
                any(checker.shows_something(chooser.name_of(sample), sample) for sample in choice)
            tally.reasons += [] if choices else chooser.why_none()
        return self._conclude(tally, is_complete=bool(tally.compared or tally.errors) and not only)

    def _without_subtests(self) -> contextlib.AbstractContextManager[object]:
        """Have a failure in a ``subTest`` of the check come to us, and not go straight to the runner."""
        return mock.patch.object(self, "subTest", lambda *args, **kwargs: contextlib.nullcontext())
