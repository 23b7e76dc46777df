"""``assert_export_matches_eager``."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram

from ..._base.gate import Feature, resolve
from ..comparison.calls import CallRunner, all_calls, check_call
from ..comparison.checkpoint import Checkpoint
from ..comparison.copying import Call, Copier
from ..comparison.criteria import Criteria, Ignored, Tolerances, usable_device
from ..comparison.internals import COMPARING, additional_inputs
from ..comparison.judge import Judge, ending
from ..comparison.outcome import Outcome
from ..comparison.walk import MODEL, parts
from ..comparison.wrappers import uncompiled
from ..recording import kernels
from .locating import ExportSearch, locating
from .verdicts import Verdicts, mismatch, name_of

__unittest = True

Through = Callable[[ExportedProgram], Any]

_IF_FOR_INFERENCE = "The model is in training mode. If the export is only for inference, call model.eval() first."


_AOTI = Feature(
    'through="aoti" cannot work', ["torch._inductor.aoti_compile_and_package", "torch._inductor.aoti_load_package"]
)


def _save_load(program: ExportedProgram) -> ExportedProgram:
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


def _aoti(program: ExportedProgram) -> Any:
    _AOTI.require()
    inductor = resolve("torch._inductor")
    with tempfile.TemporaryDirectory() as folder:
        path = inductor.aoti_compile_and_package(program, package_path=os.path.join(folder, "model.pt2"))
        runner = inductor.aoti_load_package(path)
    # Unchecked, an input of another shape is read out of bounds.
    return mock.patch.dict(os.environ, AOTI_RUNTIME_CHECK_INPUTS="1")(functools.partial(runner))


_THROUGH: dict[str | None, Through] = {
    None: lambda program: program,
    "save_load": _save_load,
    "decompose": lambda program: program.run_decompositions(),
    "aoti": _aoti,
}


def _lowering(through: Any) -> Through:
    if callable(through):
        return through  # type: ignore[no-any-return]
    if not isinstance(through, str | None) or through not in _THROUGH:
        names = ", ".join(map(repr, _THROUGH))
        raise ValueError(f"through must be one of {names}, or a function of the ExportedProgram; got {through!r}.")
    return _THROUGH[through]


@contextlib.contextmanager
def _failing_as(step: str, eager_error: Exception | None = None, is_export: bool = False) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        also = f"\nThe inputs may be wrong, as eager {ending(eager_error)}" if eager_error else ""
        own = getattr(error, "inner_exception", error)
        failure = mismatch(f"{step} raised {type(own).__name__}: {own}{also}", "not compiled")
        failure._says_nothing = "torch.export cannot export it" if is_export else None
        raise failure from error


def _state_of(target: Any) -> dict[str, Any]:
    """Return an exported module's tensors, under the paths that they have in the model."""
    module = uncompiled(target)
    modules = module.named_modules(prefix=MODEL, remove_duplicate=False) if isinstance(module, torch.nn.Module) else ()
    found = {prefix + step: part for prefix, inner in modules for step, part in parts(inner) or ()}
    return {path: part for path, part in found.items() if isinstance(part, torch.Tensor)}


def _tied_names(model: torch.nn.Module) -> list[list[str]]:
    """Return all the names of each parameter that is trained."""
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.requires_grad:
            names.setdefault(id(parameter), []).append(name)
    return list(names.values())


def _parameters_of(target: Any, model: torch.nn.Module) -> dict[str, Any]:
    """Return the model's parameters as the target has them, under each of their paths.

    A strict export keeps one name of a tied parameter. Loading makes several parameters on one storage, of which one
    gets the whole gradient, so those are tied again.
    """
    module = uncompiled(target)
    own = dict(module.named_parameters(remove_duplicate=False)) if isinstance(module, torch.nn.Module) else {}
    found: dict[str, Any] = {}
    for names in _tied_names(model):
        if own.keys().isdisjoint(names):
            continue
        first, *others = [name for name in names if name in own]
        for name in others:
            if own[name] is not own[first] and own[name].is_set_to(own[first]):
                owner, _, attribute = name.rpartition(".")
                setattr(module.get_submodule(owner), attribute, own[first])
                own[name] = own[first]
        found |= {f"{MODEL}.{name}": own.get(name, own[first]) for name in names}
    return found


def _check_next_output(subject: str, judge: Judge, outcome: Outcome) -> None:
    """Judge the call that follows the user's own, which shows state that the export has frozen."""
    if judge.expected[-1].error:  # the model has no next output
        return
    verdict = judge.verdict(len(judge.expected) - 1, outcome)
    for found in verdict.differences:
        if found.kind == "values" or outcome.error:
            raise mismatch(
                f"{subject} differs from eager when the first call is made again: {found.text}\n"
                "It has frozen state that decides the next output, such as a Python counter or random number. "
                "Keep that state in a buffer, and update it in place.",
                found.kind,
            ) from outcome.error


def _run(target: Any, runner: CallRunner, pristine: Checkpoint) -> list[Outcome]:
    parameters = _parameters_of(target, runner.fn)
    can_train = isinstance(uncompiled(target), torch.nn.Module) and bool(parameters or not _tied_names(runner.fn))
    copies = runner.copier.copy(with_fn=False)
    copies.twins |= pristine.twins
    try:
        with runner.undone():
            state = _state_of(target) | parameters
            return runner.observe(target, copies, state, kernels.around_compared_call(), can_train)
    finally:
        pristine.restore()


def _check(subject: str, outcomes: list[Outcome], runner: CallRunner, judge: Judge) -> Verdicts:
    findings = Verdicts(subject, judge, runner.calls[:-1], outcomes)
    findings.check_differences(_IF_FOR_INFERENCE)
    _check_next_output(subject, judge, outcomes[-1])
    return findings


class _ExportedRun:
    """The exported side of a comparison. ``program`` is that of the latest ``check``, if it got so far."""

    def __init__(self, runner: CallRunner, judge: Judge, options: dict[str, Any]) -> None:
        self._runner, self._judge, self._options = runner, judge, options
        self.program: ExportedProgram | None = None

    @property
    def calls(self) -> Sequence[Call]:
        return self._runner.calls[:-1]

    def check(self, through: Any) -> list[Verdicts]:
        """Export, lower, run and judge."""
        runner, judge, name = self._runner, self._judge, name_of(self._runner.fn)
        copies = runner.copier.copy()
        with runner.undone(), _failing_as(f"Exporting {name}", judge.expected[0].error, is_export=True):
            first = copies.calls[0]
            program = self.program = torch.export.export(copies.fn, first.args, first.kwargs, **self._options)
        held = {"state": program.state_dict, "constants": program.constants, "inputs": program.example_inputs}
        pristine = Checkpoint.of_all_in(held, copies.twins)
        try:
            with runner.undone(), _failing_as(f"through={getattr(through, '__name__', through)!r}"):
                target = _lowering(through)(program)
                is_lowered_program = isinstance(target, ExportedProgram) and target is not program
                target = target.module() if isinstance(target, ExportedProgram) else target
            if not callable(target):
                raise TypeError(f"through must return a callable or an ExportedProgram, got {target!r}.")
            runs = [_run(target, runner, pristine)]
        finally:
            pristine.restore()
        # What has been lowered for inference has no backward pass, so the program itself answers for the gradients.
        if through is not None and any(outcome.loss_terms for outcome in judge.expected):
            for outcome in runs[0]:
                if outcome.backward_error and is_lowered_program:
                    outcome.backward_error = outcome.loss_terms = None
            if any(outcome.loss_terms is None for outcome in runs[0][:-1]):
                runs.append(_run(program.module(), runner, pristine))
        return [_check(f"Exported {name}", outcomes, runner, judge) for outcomes in runs]


def assert_export_matches_eager(
    model: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    also: Iterable[tuple[Any, ...] | Mapping[str, Any]] = (),
    dynamic_shapes: Any = None,
    strict: bool = False,
    through: str | Through | None = None,
    ignore: str | Iterable[str] = (),
    reference_device: str | torch.device | None = None,
    computes_in: torch.dtype | None = None,
    exact_stride: bool = False,
    locate: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    grad_rtol: float | None = None,
    grad_atol: float | None = None,
) -> ExportedProgram:
    """Assert that the model's export agrees with eager, and return the program.

    An export can succeed and still have fixed a value or a shape that should vary. Outputs and writes are compared,
    and in training mode gradients too. ``also`` lists further ``args`` or ``kwargs``, which are run in order on the
    program. ``through`` turns the program into the callable to compare: ``"save_load"``, ``"decompose"``, ``"aoti"``
    or a function. The other keywords are those of :func:`assert_matches_eager`.
    Your model and inputs are left as they were.

    >>> program = assert_export_matches_eager(torch.nn.Linear(3, 3), (torch.randn(4, 3),), through="save_load")
    """
    COMPARING.require()
    started = time.monotonic()
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {model!r}. Call a function from a module's forward.")
    check_call(model, args, kwargs)
    model, lower = uncompiled(model), _lowering(through)
    criteria = Criteria(
        Tolerances(rtol, atol, grad_rtol, grad_atol),
        Ignored(ignore),
        is_export=True,
        reference_device=usable_device(reference_device),
        computes_in=computes_in,
        exact_stride=exact_stride,
    )
    calls = all_calls(args, kwargs, also)
    for index, (more_args, more_kwargs) in enumerate(additional_inputs(dynamic_shapes)):
        calls.append(Call(more_args, more_kwargs or {}, f"additional input {index}"))
    is_training = any(module.training for module in model.modules())
    calls = [call._replace(with_gradients=is_training) for call in calls]
    (again,) = Copier(None, calls[:1]).copy().calls  # with arguments that no earlier call has written to
    calls.append(again._replace(with_gradients=False))
    if isinstance(dynamic_shapes, torch.export.ShapesCollection):  # it knows the caller's tensors, not our copies
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, args, calls[0].kwargs)
    runner = CallRunner(model, calls, criteria)
    judge = Judge(runner.run_eagerly, criteria)

    run = _ExportedRun(runner, judge, {"dynamic_shapes": dynamic_shapes, "strict": strict})
    search = ExportSearch(criteria, None if through is None else lower, run)
    with locating(locate, search.find, started):
        findings = run.check(through)
    for found in findings:
        found.check_evidence(f"Fix the call. {_IF_FOR_INFERENCE if is_training else ''}".strip())
    assert run.program is not None
    return run.program
