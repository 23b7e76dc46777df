"""``OperatorTestCase``."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import functools
import inspect
import shlex
import unittest
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch

from ...report.baseline import ACCEPT_VARIABLE, Observation
from ...report.operator_table import FAILED, FELL_BACK, KNOWN, PASSED, SKIPPED, OperatorResult
from ...report.runner import current_runner
from ...runners.lifecycle.bracket import method_name
from ...test_case import CompilerTestCase
from ..assertions.eager_ops import EagerOpsError
from ..assertions.verdicts import InconclusiveWarning, ParityError
from ..comparison.copying import Call
from ..comparison.further import VALUES, CallMaker
from ..comparison.internals import eagerly
from ..comparison.watching import Watch, watched_by
from ..recording.events import CompileRecord
from ..recording.recorder import recording
from ..sites import site
from . import database
from .choosing import Choice, SampleChooser
from .of_model import ModelOperator
from .tested import OperatorModule, OperatorSample, TestedOperator, detached, for_export, moved

__unittest = True

SAMPLE_VARIABLE = "COMPILER_TESTING_SAMPLE"

_COVERING = "covering"
_MAX_LISTED = 10


@dataclasses.dataclass
class _Tally:
    """What the samples of one test have shown."""

    #: The baseline's entries for the test, or None if all are accepted.
    listed: set[str] | None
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
        """An entry with a kind and no sample stands for all samples."""
        kind = failure.partition(": ")[0]
        return kind if kind in (self.listed or ()) else failure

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

    def _new_tally(self) -> _Tally:
        (baseline, owner), runner = self._baseline_and_id(), current_runner()
        return _Tally(None if baseline and runner.is_accepting else runner.listed(baseline, owner))

    def _conclude(self, tally: _Tally, is_complete: bool) -> None:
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
            samples=tally.compared + len(tally.errors),
            worst_error=tally.worst_error,
            fell_back=tuple(sorted(tally.eager_kernels)),
            reason=reason if tally.status == SKIPPED else None,
            is_excused=tally.is_excused,
        )
        runner.emit(result)
        if tally.status == FAILED:
            first, *others = tally.new
            notes = [f"{len(others)} more sample(s) fail:", *others[:_MAX_LISTED]] if others else []
            if notes:
                runner.add_note(tally.errors[first], "\n    ".join(notes))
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
        with warnings.catch_warnings(), database.without_reseeding():
            warnings.simplefilter("ignore", InconclusiveWarning)  # the samples are not the user's to change
            for category in (UserWarning, FutureWarning):  # nor are torch's deprecations of its operators
                warnings.filterwarnings("ignore", category=category, module=r"torch\.|compiler_testing\.")
            chooser = SampleChooser(operator, dtype, self.requires_grad)
            # A known failure is run again even if another release of torch has changed the choice.
            known = sorted(entry.partition(": ")[2] for entry in runner.listed(*self._baseline_and_id()) if not only)
            choices = self._choices(chooser, only) + [[chooser.named[name]] for name in known if name in chooser.named]
            on_host = set() if torch.device(self.device).type == "cpu" else operator.paths_on_host(dtype)

            @functools.cache
            def shows_something(name: str) -> bool:
                return self._test_sample(tally, operator, chooser.named[name], name, on_host)

            for choice in choices:
                any(shows_something(chooser.name_of(sample)) for sample in choice)
            tally.reasons += [] if choices else chooser.why_none()
        return self._conclude(tally, is_complete=bool(tally.compared or tally.errors) and not only)

    def _without_subtests(self) -> contextlib.AbstractContextManager[object]:
        """Have a failure in a ``subTest`` of the check come to us, and not go straight to the runner."""
        return mock.patch.object(self, "subTest", lambda *args, **kwargs: contextlib.nullcontext())

    def _check_sample(self, fn: OperatorModule, call: Call, watch: Watch, record: CompileRecord) -> str | None:
        """Run the user's check, and return why it has shown nothing, if so."""
        __tracebackhide__ = True
        eager_calls, further = OperatorModule.eager_calls, functools.partial(_further_calls, moved(call, None), watch)
        with watched_by(watch), self._without_subtests():
            self.check(fn, call.args, call.kwargs)
            if record._attempts and not record.graphs:
                return "there is nothing to compile"
            if not (watch.has_compared or record.graphs or OperatorModule.eager_calls > eager_calls):
                return "check never runs the operator"
            for other in further(fn):
                self.check(fn, other.args, other.kwargs)
        return None

    def _on_device(self, sample: OperatorSample, on_host: set[str]) -> Call:
        device = torch.device(self.device)
        return moved(sample.call, None if device.type == "cpu" else device, on_host)

    def _fails_eagerly(self, operator: TestedOperator, sample: OperatorSample, on_host: set[str]) -> bool:
        """Whether the check cannot judge a sample of our making, as when it takes two NaNs for different."""
        call = self._on_device(sample, on_host)
        try:
            with eagerly(), self._without_subtests():
                self.check(operator.module(sample), call.args, call.kwargs)
        except Exception:
            return True
        return False

    def _test_sample(
        self, tally: _Tally, operator: TestedOperator, sample: OperatorSample, name: str, on_host: set[str]
    ) -> bool:
        """Check one sample, and return whether that has shown anything."""
        __tracebackhide__ = True
        torch.compiler.reset()  # or the samples would use up the recompile limit of a check's own torch.compile
        watch = Watch(operator.vary, has_our_inputs=bool(sample.how))
        is_known = tally.listed is None or any(entry.partition(": ")[2] in ("", name) for entry in tally.listed)
        errors: dict[str, Exception] = {}
        reason, record = None, CompileRecord()
        try:
            call = self._on_device(sample, on_host)
            if operator.is_custom and not (sample.how and tally.compared):
                errors |= _opcheck(operator, call)
            with site.paused() if is_known or tally.new else contextlib.nullcontext(), recording() as record:
                reason = self._check_sample(operator.module(sample), call, watch, record)
        except unittest.SkipTest as skip:
            reason, tally.is_excused = str(skip), True
        except Exception as error:
            is_own_verdict = type(error) is AssertionError and record.graphs and not watch.has_compared
            if isinstance(error, ParityError):
                reason = error._says_nothing
            elif is_own_verdict and sample.how and self._fails_eagerly(operator, sample, on_host):
                reason = "check fails with no compiler too"
            errors |= {} if reason else {_kind_of(error): error}
        for kind, failure in errors.items():
            tally.errors[f"{kind}: {name}"] = failure
            command = f"{SAMPLE_VARIABLE}={shlex.quote(name)} {current_runner().command_for(self.id())}"
            note = f"In the sample {operator.name_of(sample, with_all=True)}\nTo run it alone: {command}"
            if tally.new == [f"{kind}: {name}"]:
                current_runner().add_note(failure, note)
        if reason is not None:
            tally.reasons.append(reason)
            return bool(errors)
        tally.compared += not errors
        tally.eager_kernels.update(watch.eager_kernels.counts)
        if watch.worst_error is not None:
            tally.worst_error = max(tally.worst_error or 0.0, watch.worst_error)
        return True


def _opcheck(operator: TestedOperator, call: Call) -> dict[str, Exception]:
    try:
        database.opcheck(operator, call)
    except Exception as error:
        failure = AssertionError(f"{operator.name} fails torch.library.{error}")
        failure.__cause__ = error.__cause__
        return {"opcheck": failure}
    return {}


def _further_calls(call: Call, watch: Watch, fn: OperatorModule) -> Iterator[Call]:
    """Yield the calls that a comparison would have made, for a check that uses none."""
    if watch.has_compared or watch.vary is not None:
        return
    for further in CallMaker(None, [call], follows_model=False, is_dynamic=False).make([VALUES]):
        if further.with_gradients:  # the last one needs a write between two calls
            tried = moved(further, None)
            with contextlib.suppress(Exception):
                fn(*tried.args, **tried.kwargs)
                yield further
