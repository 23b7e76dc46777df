"""``assert_export_matches_eager``."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram

from .._compat import resolve
from ..comparison.calls import Calls, all_calls, check_call
from ..comparison.checkpoint import Checkpoint
from ..comparison.judge import Judge, ending
from ..comparison.pairs import Tolerances
from ..comparison.walk import parts
from ..comparison.wrappers import uncompiled
from .verdicts import check_outcomes, name_of, warn_of

__unittest = True

Through = Callable[[ExportedProgram], Any]


def _save_load(program: ExportedProgram) -> ExportedProgram:
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


def _aoti(program: ExportedProgram) -> Any:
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
def _failing_as(step: str, eager_error: Exception | None = None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        also = f"\nThe inputs may be wrong, as eager {ending(eager_error)}" if eager_error else ""
        own = getattr(error, "inner_exception", error)
        raise AssertionError(f"{step} raised {type(own).__name__}: {own}{also}") from error


def _state_of(target: Any) -> dict[str, Any]:
    """An exported module's tensors, under the paths that they have in the model."""
    module = uncompiled(target)
    modules = (
        module.named_modules(prefix="model", remove_duplicate=False) if isinstance(module, torch.nn.Module) else ()
    )
    found = {prefix + step: part for prefix, inner in modules for step, part in parts(inner) or ()}
    return {path: part for path, part in found.items() if isinstance(part, torch.Tensor)}


def assert_export_matches_eager(
    model: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    also: Iterable[tuple[Any, ...]] = (),
    dynamic_shapes: Any = None,
    strict: bool = False,
    through: str | Through | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> ExportedProgram:
    """Assert that the model's export agrees with eager on outputs and writes, and return the program.

    An export can succeed and still have fixed a value or a shape that should vary. ``also`` lists further ``args``,
    which are run in order on the program. ``through`` turns the program into the callable to compare:
    ``"save_load"``, ``"decompose"``, ``"aoti"`` or a function. Your model and inputs are left as they were.

    >>> program = assert_export_matches_eager(torch.nn.Linear(3, 3), (torch.randn(4, 3),), through="save_load")
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {model!r}. Call a function from a module's forward.")
    check_call(model, args, kwargs)
    model, lower = uncompiled(model), _lowering(through)
    calls = Calls(model, all_calls(args, also), dict(kwargs or {}), with_gradients=False)
    if hasattr(dynamic_shapes, "dynamic_shapes"):  # a ShapesCollection knows the caller's tensors, not our copies
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, args, calls.kwargs)
    judge = Judge(calls.run_eagerly, Tolerances(rtol, atol), is_export=True)

    with calls.copied() as copies, _failing_as(f"Exporting {name_of(model)}", judge.expected[0].error):
        program = torch.export.export(
            copies.fn, copies.calls[0], copies.kwargs, dynamic_shapes=dynamic_shapes, strict=strict
        )
    pristine = Checkpoint(
        {"state": program.state_dict, "constants": program.constants, "inputs": program.example_inputs}
    )
    try:
        with calls.copied(), _failing_as(f"through={getattr(through, '__name__', through)!r}"):
            target = lower(program)
            target = target.module() if isinstance(target, ExportedProgram) else target
        if not callable(target):
            raise TypeError(f"through must return a callable or an ExportedProgram, got {target!r}.")
        with calls.copied() as copies:
            outcomes = calls.observe(target, copies, _state_of(target))
    finally:
        pristine.restore()
    subject = f"Exported {name_of(model)}"
    warn_of(subject, check_outcomes(subject, judge, outcomes))
    return program
