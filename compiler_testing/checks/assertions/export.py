"""``assert_export_matches_eager``."""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram

from ..._base.blocks import Manager
from ..._base.gate import Feature, resolve
from ..._base.secrets import masked
from ..comparison.calls import all_calls, check_call
from ..comparison.checkpoint import Checkpoint
from ..comparison.copying import Call, Further, name_of_root
from ..comparison.criteria import Criteria, Ignored, Tolerances, usable_device
from ..comparison.eager_side import EagerSide
from ..comparison.further import LAYOUTS, SIZES, CallMaker, chosen_names, with_inputs
from ..comparison.internals import COMPARING, additional_inputs, with_state_of
from ..comparison.judge import ending
from ..comparison.originals import PythonCalls
from ..comparison.outcome import Outcome
from ..comparison.variations import NO_MODE, Modes
from ..comparison.walk import MODEL, is_in_model, outermost_modules, parts, tensors
from ..comparison.watching import around_compared_call
from ..comparison.wrappers import uncompiled
from ..sites.site import users_lines
from .locating import ExportSearch, locating
from .verdicts import Verdicts, check_is_not_the_original, check_runs_as_shipped, mismatch, name_of

__unittest = True

Through = Callable[[ExportedProgram], Any]

#: The types of option that an export refuses among its inputs.
NO_INPUTS = (torch.dtype, torch.device, torch.layout, torch.memory_format)

_AGAIN = Further("")  # the first call once more, which is made whatever ``vary`` is
_REFUSAL = re.compile("Guard failed|Expected input at|Runtime assertion failed|Invalid value range")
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
        lines = "".join(f"\nIt was raised on {file}:{line}" for file, line in users_lines(error)) if is_export else ""
        failure = mismatch(f"{step} raised {type(own).__name__}: {masked(str(own))}{lines}{also}", "not compiled")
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


def _frozen_state(eager: EagerSide) -> list[str]:
    """List the Python counters of the model that eager advances, and the other generators that it draws from."""
    first, ignored = eager.judge.expected[0], eager.criteria.ignored
    frozen = sorted(first.other_draws)
    index = len(eager.given)
    if eager.further and eager.further[0].further == _AGAIN:
        for label, entry in eager.judge.expected[index].entries.items():
            is_counter = type(entry.value) in (int, float) and is_in_model(entry.path) and entry.is_written
            earlier = first.entries.get(label)
            if is_counter and earlier and earlier.is_written and earlier.value != entry.value:
                frozen += [entry.path] * eager.judge.is_repeatable(index, label)
    return [path for path in frozen if not ignored.covers("writes", path)]


class _Function(torch.nn.Module):
    """A function or a method as the module that ``torch.export`` needs."""

    def __init__(self, fn: Any) -> None:
        super().__init__()

        def forward(*args: Any, **kwargs: Any) -> Any:
            return fn(*args, **kwargs)

        with contextlib.suppress(ValueError):  # a builtin has none
            vars(forward)["__signature__"] = inspect.signature(fn)  # dynamic_shapes goes by the names
        self.forward = forward


def _as_module(fn: Any) -> torch.nn.Module:
    if isinstance(fn, torch.nn.Module):
        return fn
    owner = getattr(fn, "__self__", None)
    if isinstance(owner, torch.nn.Module):
        return with_state_of(_Function(fn), owner)
    module = _Function(fn).eval()
    for index, held in enumerate(outermost_modules({"fn": fn})):  # so that their tensors are the program's state
        module.add_module(f"held_{index}", held)
    return module


class _ExportedRun:
    """The exported side of a comparison. ``program`` is that of the latest ``export``, if it got so far."""

    def __init__(self, eager: EagerSide, options: dict[str, Any]) -> None:
        self.eager, self._options, self._subject = eager, options, f"Exported {name_of(eager.runner.fn)}"
        self.program: ExportedProgram | None = None

    def export(self) -> ExportedProgram:
        runner, copies = self.eager.runner, self.eager.runner.copier.copy()
        with runner.undone(), _failing_as(f"Exporting {name_of(runner.fn)}", self.eager.judge.expected[0].error, True):
            first = copies.calls[0]
            self.program = torch.export.export(_as_module(copies.fn), first.args, first.kwargs, **self._options)
        program = self.program
        held = {"state": program.state_dict, "constants": program.constants, "inputs": program.example_inputs}
        self._pristine = Checkpoint.of_all_in(held, copies.twins)
        return program

    def _run(self, target: Any, python: Manager = NO_MODE) -> list[Outcome]:
        runner, model = self.eager.runner, _as_module(self.eager.runner.fn)
        parameters = _parameters_of(target, model)
        can_train = isinstance(uncompiled(target), torch.nn.Module) and bool(parameters or not _tied_names(model))
        copies = runner.copier.copy(with_fn=False)
        copies.twins |= self._pristine.twins
        state = _state_of(target) | parameters
        if not isinstance(getattr(runner.fn, "__self__", runner.fn), torch.nn.Module):
            state = {name_of_root(runner.fn): runner.fn}  # what a function holds, its export holds too
        try:
            with runner.undone():
                return runner.observe(
                    target, copies, state, lambda _: Modes(around_compared_call, lambda: python), can_train
                )
        finally:
            self._pristine.restore()

    def _run_what_is_served(
        self, target: Any, is_refused: Callable[[Further, Exception], bool], python: Manager = NO_MODE
    ) -> list[Outcome]:
        """Run the calls, less the further ones that the target does not claim to serve."""
        outcomes = self._run(target, python)
        pairs = enumerate(zip(self.eager.runner.calls, outcomes, strict=True))
        if refused := [
            i for i, (call, seen) in pairs if call.further and seen.error and is_refused(call.further, seen.error)
        ]:
            self.eager.drop(refused)
            return self._run_what_is_served(target, is_refused, python)
        return outcomes

    def _lower(self, through: Any, as_shipped: bool = False) -> tuple[Any, bool]:
        """Return the callable that ``through`` makes, and whether it has come from another program."""
        assert self.program is not None
        step = f"through={getattr(through, '__name__', through)!r}" + " without fallback_random" * as_shipped
        with self.eager.runner.undone(as_shipped=as_shipped), _failing_as(step):
            target = _lowering(through)(self.program)
            is_lowered_program = isinstance(target, ExportedProgram) and target is not self.program
            target = target.module() if isinstance(target, ExportedProgram) else target
        if not callable(target):
            raise TypeError(f"through must return a callable or an ExportedProgram, got {target!r}.")
        return target, is_lowered_program

    def check(self, through: Any) -> list[Verdicts]:
        """Export, lower, run and judge."""
        program, self.python = self.export(), PythonCalls(self.eager.runner.fn)
        if through is not None and any(call.further and call.further.name for call in self.eager.further):
            self._run_what_is_served(program.module(), _program_refuses)  # a runtime need not check its inputs
        try:
            target, is_lowered_program = self._lower(through)
            if through is None:
                runs = [self._run_what_is_served(target, _program_refuses)]
            else:
                runs = [self._run_what_is_served(target, _runtime_refuses, self.python)]
        finally:
            self._pristine.restore()
        # What has been lowered for inference has no backward pass, so the program itself answers for the gradients.
        if through is not None and any(outcome.loss_terms for outcome in self.eager.judge.expected):
            for outcome in runs[0]:
                if outcome.backward_error and is_lowered_program:
                    outcome.backward_error = outcome.loss_terms = None
            if any(outcome.loss_terms is None for outcome in runs[0][: len(self.eager.given)]):
                runs.append(self._run(program.module()))
        verdicts = [Verdicts(self._subject, self.eager, outcomes) for outcomes in runs]
        for found in verdicts:
            found.check_differences(_IF_FOR_INFERENCE)
        if frozen := _frozen_state(self.eager):
            raise mismatch(
                f"{self._subject} has frozen {' and '.join(frozen)}, which each eager call advances. Keep a counter "
                f"in a buffer, and draw with torch. If no result ever depends on it, pass ignore={frozen!r}.",
                "writes",
            )
        return verdicts

    def check_lowering(self, through: Any) -> None:
        """Check that ``through`` has made something of its own, which also runs with Inductor's own random numbers."""
        check_is_not_the_original(self._subject, self.eager, self.python)
        eager = self.eager.judge.expected
        if (through == "aoti" or callable(through)) and any(outcome.has_drawn for outcome in eager):
            self.export()  # a lowering may have edited the program
            check_runs_as_shipped(self._subject, self._run(self._lower(through, as_shipped=True)[0]), eager)


def _program_refuses(further: Further, error: Exception) -> bool:
    """Whether a program's own checks have turned a call away. No strides are among those, and it promises none."""
    return bool(further.name) and (further.name == LAYOUTS or bool(_REFUSAL.search(str(error))))


def _runtime_refuses(further: Further, error: Exception) -> bool:
    return further.may_be_refused and not (further.sizes and min(further.sizes.values()) > 1)


def assert_export_matches_eager(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    also: Iterable[tuple[Any, ...] | Mapping[str, Any]] = (),
    vary: str | Iterable[str] | None = None,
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
    min_snr: float | None = None,
) -> ExportedProgram:
    """Assert that the export of a module, a function or a method agrees with eager, and return the program.

    An export can succeed and still have fixed a value or a shape that should vary. Outputs and writes are compared,
    and in training mode gradients too. ``also`` lists more ``args`` or ``kwargs``, which are run in order on the
    program. ``through`` turns the program into the callable to compare: ``"save_load"``, ``"decompose"``, ``"aoti"``
    or a function. The other keywords are those of :func:`assert_matches_eager`.
    Your model and inputs are left as they were.

    >>> program = assert_export_matches_eager(torch.nn.Linear(3, 3), (torch.randn(4, 3),), through="save_load")
    """
    COMPARING.require()
    started = time.monotonic()
    check_call(model, args, kwargs)
    model, lower = uncompiled(model), _lowering(through)
    criteria = Criteria(
        Tolerances(rtol, atol, grad_rtol, grad_atol, min_snr),
        Ignored(ignore),
        is_export=True,
        reference_device=usable_device(reference_device),
        computes_in=computes_in,
        exact_stride=exact_stride,
    )
    calls = all_calls(args, kwargs, also)
    for index, (more_args, more_kwargs) in enumerate(additional_inputs(dynamic_shapes)):
        calls.append(Call(more_args, more_kwargs or {}, f"additional input {index}"))
    module = _as_module(model)
    is_training = any(inner.training for inner in module.modules())
    # A function has no mode, and its export takes the tensors that it holds outside any module for constants.
    is_function = not isinstance(getattr(model, "__self__", model), torch.nn.Module)
    has_gradients = is_training or (is_function and not any(t.requires_grad for t in tensors({"fn": model})))
    calls = [call._replace(with_gradients=has_gradients) for call in calls]
    if isinstance(dynamic_shapes, torch.export.ShapesCollection):  # it knows the caller's tensors, not our copies
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, calls[0].kwargs)
    names, required = chosen_names(vary)
    names = [name for name in names if name != SIZES or dynamic_shapes is not None]
    again = with_inputs(calls[0], {})  # with tensors that no earlier call has written to
    further = CallMaker(model, calls, follows_model=False, is_dynamic=dynamic_shapes is not None).make(names)
    again = again._replace(label="the first call, made again", with_gradients=False, further=_AGAIN)
    eager = EagerSide(model, calls, [again, *further], criteria)

    run = _ExportedRun(eager, {"dynamic_shapes": dynamic_shapes, "strict": strict})
    search = ExportSearch(criteria, None if through is None else lower, run)
    with locating(locate, search.find, started):
        verdicts = run.check(through)
    for found in verdicts:
        found.check_evidence(f"Fix the call. {_IF_FOR_INFERENCE if is_training else ''}".strip())
    eager.check_has_calls(required)
    program = run.program
    run.check_lowering(through)
    assert program is not None
    return program
