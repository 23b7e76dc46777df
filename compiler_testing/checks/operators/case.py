"""``OperatorTestCase``."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import itertools
import unittest
import warnings
from collections.abc import Callable, Mapping, Sequence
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
from ..recording import kernels
from ..recording.recorder import recording
from ..sites import site
from . import database
from .database import DatabaseOperator

__unittest = True


@dataclasses.dataclass
class _Tally:
    """What the samples of one test have shown."""

    #: The kinds of mismatch that the baseline lists, or None if all are accepted.
    listed: set[str] | None
    compared: int = 0
    has_fallen_back: bool = False
    #: By the kind of mismatch, the first error.
    errors: dict[str, Exception] = dataclasses.field(default_factory=dict)
    #: Why samples have shown nothing.
    reasons: list[str] = dataclasses.field(default_factory=list)

    @property
    def new(self) -> list[Exception]:
        return [error for kind, error in self.errors.items() if self.listed is not None and kind not in self.listed]


def _kind_of(error: Exception) -> str:
    if isinstance(error, ParityError):
        return error.kind
    if isinstance(error, EagerOpsError):
        return "eager ops"
    return "assertion" if isinstance(error, AssertionError) else "exception"


def _described(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return f"[{', '.join(map(_described, value))}]" if isinstance(value, list | tuple) else f"{value!r:.60}"


def _signature(call: Call) -> str:
    return ", ".join([*map(_described, call.args), *(f"{key}={_described(item)}" for key, item in call.kwargs.items())])


def _detached(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_detached, value))
    return value.detach() if isinstance(value, torch.Tensor) else value


def _why_incomparable(fn: torch.nn.Module, call: Call) -> str | None:
    """Run a sample on the CPU, to see whether torch itself has one answer for it."""
    own = database.moved(call, torch.device("cpu"))
    before = torch.get_rng_state()
    try:
        fn(*own.args, **own.kwargs)
    except Exception as error:
        return f"eager raises {type(error).__name__}"
    return None if torch.equal(before, torch.get_rng_state()) else "it draws random numbers"


def _spread(count: int, at_most: int | None) -> list[int]:
    """Choose indices at even distances, as an operator's first samples are often empty or scalars."""
    chosen = min(count, at_most or count)
    return [(2 * number + 1) * count // (2 * chosen) for number in range(chosen)]


def _make_test(operator: DatabaseOperator, dtype: torch.dtype) -> Callable[[OperatorTestCase], None]:
    def test(self: OperatorTestCase) -> None:
        __tracebackhide__ = True
        self._test_operator(operator, dtype)

    test._compiler_testing_operator = operator, dtype  # type: ignore[attr-defined]
    return test


def _as_list(owner: str, name: str, value: Any, kind: type, example: str) -> list[Any]:
    items = list(value) if isinstance(value, list | tuple | set | frozenset) else [value]
    if not items or not all(isinstance(item, kind) for item in items):
        raise TypeError(f"{owner}.{name} is {value!r}; set it to a list such as {example}.")
    return items


class OperatorTestCase(CompilerTestCase):
    """A ``CompilerTestCase`` with a test for each operator and dtype in torch's operator database.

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
    #: There is a test for each of these.
    dtypes: Sequence[torch.dtype] = (torch.float32,)
    #: The names of torch's ``OpInfo`` objects, with ``*`` for any text.
    operators: str | Sequence[str] = ("*",)
    #: Whether samples require gradients, where the operator has them.
    requires_grad: bool = True
    #: How many samples a test takes at most, at even distances, or None for all.
    max_samples: int | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        patterns = _as_list(cls.__name__, "operators", cls.operators, str, "['add', 'nn.functional.*']")
        dtypes = _as_list(cls.__name__, "dtypes", cls.dtypes, torch.dtype, "[torch.float32]")
        if not (cls.max_samples is None or (isinstance(cls.max_samples, int) and cls.max_samples > 0)):
            raise TypeError(f"{cls.__name__}.max_samples is {cls.max_samples!r}; set it to 1 or more, or to None.")
        if inspect.iscoroutinefunction(cls.check):
            raise TypeError(f"{cls.__name__}.check is async, and nothing would await it. Make it a plain method.")
        for name in dir(cls):  # a base's own choice
            if name not in vars(cls) and hasattr(getattr(cls, name, None), "_compiler_testing_operator"):
                setattr(cls, name, None)
        for operator, dtype in itertools.product(database.chosen(patterns, cls.__name__), dtypes):
            name = f"test_{operator.name}_{dtype}".replace("torch.", "").replace(".", "_")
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
        model, kwargs = database.for_export(model, kwargs or {})
        if not model.training:
            args, kwargs = _detached(args), {key: _detached(value) for key, value in kwargs.items()}
        return super().assertExportMatchesEager(model, args, kwargs, **options)

    def _baseline_and_id(self) -> tuple[str | None, str]:
        runner = current_runner()
        baseline = runner.options_for(self).baseline or runner.baseline
        return baseline, runner.id_of(self.id(), baseline)

    def _new_tally(self) -> _Tally:
        (baseline, owner), runner = self._baseline_and_id(), current_runner()
        if baseline is None:
            return _Tally(set())
        return _Tally(None if runner.is_accepting else runner.listed(baseline, owner))

    def _conclude(self, tally: _Tally, is_complete: bool) -> None:
        """Tell the baseline and the table of the result, and raise it unless the test has passed."""
        __tracebackhide__ = True
        (baseline, owner), runner = self._baseline_and_id(), current_runner()
        if baseline:
            runner.unlisted(Observation(baseline, owner, list(tally.errors), "" if is_complete else None))
        if tally.errors:
            status = FAILED if tally.new else KNOWN
        elif tally.compared:
            status = FELL_BACK if tally.has_fallen_back else PASSED
        else:
            status = SKIPPED
        operator, dtype = getattr(type(self), method_name(self))._compiler_testing_operator
        kinds, name = ", ".join(sorted(tally.errors)), f"{type(self).__module__}.{type(self).__qualname__}"
        runner.emit(OperatorResult(name, operator.name, str(dtype).removeprefix("torch."), status, kinds))
        if status == FAILED:
            if baseline:
                runner.add_note(tally.new[0], f"To add this to the baseline {baseline}, run with {ACCEPT_VARIABLE}=1.")
            raise tally.new[0]
        if status == KNOWN:
            raise unittest.SkipTest(f"known failure: {kinds}")
        if status == SKIPPED:
            raise unittest.SkipTest("; ".join(dict.fromkeys(tally.reasons)) or "the database has no sample")

    def _compiler_testing_on_crash(self, error: Exception) -> None:
        """Conclude a test whose own process has ended early."""
        if not hasattr(getattr(type(self), method_name(self)), "_compiler_testing_operator"):
            raise error
        self._conclude(dataclasses.replace(self._new_tally(), errors={"crash": error}), is_complete=False)

    def _test_operator(self, operator: DatabaseOperator, dtype: torch.dtype) -> None:
        __tracebackhide__ = True
        tally = self._new_tally()
        if reason := operator.why_untestable(dtype):
            tally.reasons.append(reason)
        else:
            with warnings.catch_warnings(), database.without_reseeding():
                warnings.simplefilter("ignore", InconclusiveWarning)  # the samples are not the user's to change
                for category in (UserWarning, FutureWarning):  # nor are torch's deprecations of its operators
                    warnings.filterwarnings("ignore", category=category, module=r"torch\.|compiler_testing\.")
                samples = []
                for index, call in enumerate(operator.samples(dtype, self.requires_grad)):
                    if reason := _why_incomparable(operator.module(), call):
                        tally.reasons.append(reason)
                    else:
                        samples.append((index, call))
                for number in _spread(len(samples), self.max_samples):
                    self._test_sample(tally, operator, *samples[number])
        self._conclude(tally, is_complete=bool(tally.compared or tally.errors))

    def _without_subtests(self) -> contextlib.AbstractContextManager[object]:
        """Have a failure in a ``subTest`` of the check come to us, and not go straight to the runner."""
        return mock.patch.object(self, "subTest", lambda *args, **kwargs: contextlib.nullcontext())

    def _test_sample(self, tally: _Tally, operator: DatabaseOperator, index: int, call: Call) -> None:
        __tracebackhide__ = True
        torch.compiler.reset()  # or the samples would use up the recompile limit of a check's own torch.compile
        device = torch.device(self.device)
        needs_site = tally.listed == set() and not tally.errors
        searching = contextlib.nullcontext() if needs_site else site.paused()
        try:
            own = call if device.type == "cpu" else database.moved(call, device)
            with searching, recording() as record, kernels.in_comparisons() as eager, self._without_subtests():
                self.check(operator.module(), own.args, own.kwargs)
        except unittest.SkipTest as skip:
            tally.reasons.append(str(skip))
        except Exception as error:
            if isinstance(error, ParityError) and error._says_nothing:
                tally.reasons.append(error._says_nothing)
            elif tally.errors.setdefault(_kind_of(error), error) is error:
                current_runner().add_note(error, f"In sample {index}: {operator.name}({_signature(call)})")
        else:
            if record._attempts and not record.graphs:
                tally.reasons.append("there is nothing to compile")
            else:
                tally.compared += 1
                tally.has_fallen_back |= bool(eager.counts)
