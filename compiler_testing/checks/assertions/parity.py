"""``assert_matches_eager``."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from ...isolation.door import saved_generators
from ..comparison import wrappers
from ..comparison.calls import CallRunner, all_calls, check_call
from ..comparison.checkpoint import Checkpoint
from ..comparison.copying import Copies
from ..comparison.criteria import Criteria, Ignored, Raises, Tolerances, exception_types, usable_device
from ..comparison.internals import COMPARING
from ..comparison.judge import Judge, ending
from ..comparison.outcome import Outcome
from ..comparison.walk import MODEL, Converted, edges
from ..recording import kernels
from ..recording.events import CompileRecord
from ..recording.recorder import recording
from ..sites.capturing import module_names
from .counts import NOTHING_COMPILED, listing
from .locating import CompiledSearch, locating
from .verdicts import ParityError, Verdicts, inconclusive, mismatch, name_of

__unittest = True

#: Gives what is to be called in place of a run's own copy, and what leads to its state.
Compiler = Callable[[Copies], tuple[Any, Mapping[str, Any]]]

_IF_BOTH_RAISE = "Fix the call. If the error is meant to happen, pass its type as raises=."
_IF_ANOTHER_ERROR = (
    "That is not the error that raises= stands for, which is the first of its type that the code itself raises. "
    "Fix the call, or give this error an assertion of its own."
)


def _check_raised(raises: tuple[type[BaseException], ...], eager: list[Outcome]) -> None:
    errors = [outcome.any_error for outcome in eager]
    if not any(isinstance(error, raises) for error in errors):
        error = next(filter(None, errors), None)
        wanted = " or ".join(kind.__name__ for kind in raises)
        raise ParityError(f"Expected both sides to raise {wanted}, but eager {ending(error)}", "exception") from error


def _as_it_is(copies: Copies) -> tuple[Any, Mapping[str, Any]]:
    return copies.fn, copies.state


def _with_torch_compile(options: dict[str, Any], copies: Copies) -> tuple[Any, Mapping[str, Any]]:
    return wrappers.compile_anew(copies.fn, options), copies.state


def _with_function(
    compile_with: Callable[[Any], Any], eager: list[Outcome], copies: Copies
) -> tuple[Any, Mapping[str, Any]]:
    # A tracer runs the code, which draws random numbers and updates buffers.
    written = {entry.path for outcome in eager for entry in outcome.entries.values() if entry.is_written}
    buffers = {path: part for path, part in edges(copies.state) if path in written and isinstance(part, torch.Tensor)}
    checkpoint, generators = Checkpoint(buffers.values()), saved_generators()
    try:
        target = compile_with(copies.fn)
    except Exception as error:
        raise ParityError(f"compile_with {ending(error)}", "not compiled") from error
    checkpoint.restore()
    generators.restore()
    if not callable(target):
        raise TypeError(f"compile_with must return the compiled function or module, got {target!r}.")
    if target is copies.fn and not wrappers.reaches_compiled(target):
        raise ParityError(
            "Nothing was compiled: compile_with returned what it was given. Check that compiling is not disabled, "
            "as by PYTORCH_JIT=0, and that you pass the code before it is compiled.",
            "not compiled",
        )
    if isinstance(copies.fn, torch.nn.Module) and not wrappers.is_compiled(target):
        return target, {MODEL: Converted(copies.fn, target)}
    return target, copies.state


def _dynamos_compilers(fn: Any, options: dict[str, Any]) -> tuple[Any, list[Compiler], bool]:
    """Return what to run eagerly, the ways to compile it, and whether its compiled parts have to stay so."""
    is_replaced = "backend" in options or (bool(options) and wrappers.is_compiled(fn))
    keeps_regions = not is_replaced and wrappers.reaches_compiled(fn)
    if keeps_regions and not options and (wrappers.is_compiled(fn) or wrappers.has_compiled_regions(fn)):
        return fn, [_as_it_is], True
    compilers: list[Compiler] = [functools.partial(_with_torch_compile, wrappers.with_own_options(fn, options))]
    if keeps_regions:  # compiling a caller traces through the compiled functions in it, past their backends
        compilers.insert(0, _as_it_is)
    return wrappers.uncompiled(fn), compilers, keeps_regions


def _check_fallbacks(subject: str, record: CompileRecord, outcomes: list[Outcome]) -> None:
    # An error that ended a call on both sides may have come from the backend too.
    swallowed = [] if any(outcome.error for outcome in outcomes) and not record.fallbacks else record._rejections
    if fell_back := swallowed + [event for event in record.fallbacks if event.hit_recompile_limit]:
        title = f"{subject} fell back to eager, so it was compared with itself:"
        if all(event._is_untraceable for event in fell_back):
            raise inconclusive(listing(title, fell_back), "torch cannot trace it for a backend", "not compiled")
        raise mismatch(listing(title, fell_back), "not compiled")


def _check_was_compiled(record: CompileRecord, eager: list[Outcome]) -> None:
    # Code that raises may leave no graph, but Dynamo must at least have got to it.
    error = eager[0].error if all(outcome.error for outcome in eager) else None
    if not (record._attempts if error else record.graphs):
        raised = f"\nBoth sides raised {error!r}. Fix the call." if error else ""
        message = listing(NOTHING_COMPILED + raised, record.fallbacks)
        raise inconclusive(message, "there is nothing to compile", "not compiled") from error


class _CompiledRun:
    """The compiled side of a comparison. Its attributes are those of the latest ``check``."""

    def __init__(self, subject: str, runner: CallRunner, judge: Judge, compiler: Compiler) -> None:
        self._subject, self._runner, self._judge, self._compiler = subject, runner, judge, compiler

    def check(self, names: dict[torch.nn.Module, str] | None = None, stance: str | None = None) -> None:
        """Compile, run and judge. ``names`` is given those of the run's own modules."""
        runner, copies = self._runner, self._runner.copier.copy()
        with runner.undone(), recording() as self.record:
            target, state = self._compiler(copies)
            with torch.compiler.set_stance(stance) if stance else contextlib.nullcontext():
                outcomes = runner.observe(target, copies, state, kernels.around_compared_call())
        self.is_dynamos = bool(self.record._attempts) or wrappers.is_compiled(target)
        if names is not None:
            names |= module_names(copies.roots)
        del copies, target, state  # judging may run eager again, which needs the memory
        self.findings = Verdicts(self._subject, self._judge, runner.calls, outcomes)
        self.findings.check_differences()
        _check_fallbacks(self._subject, self.record, outcomes)


def assert_matches_eager(
    fn: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    also: Iterable[tuple[Any, ...] | Mapping[str, Any]] = (),
    raises: Raises | None = None,
    ignore: str | Iterable[str] = (),
    compile_with: Callable[..., Any] | None = None,
    reference_device: str | torch.device | None = None,
    computes_in: torch.dtype | None = None,
    exact_stride: bool = False,
    locate: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    grad_rtol: float | None = None,
    grad_atol: float | None = None,
    **compile_kwargs: Any,
) -> None:
    """Assert that ``torch.compile(fn, **compile_kwargs)`` does what ``fn`` does eagerly.

    Comparing outputs by hand misses wrong gradients, lost writes and aliasing, and needs tuned tolerances.
    ``also`` lists further ``args`` or ``kwargs``, which are run in order on the same compiled callable. ``raises``
    is an exception type that both sides must raise. ``ignore`` lists what is not promised. ``compile_with`` takes
    the place of ``torch.compile``. Eager runs on ``reference_device``, if that is given. ``computes_in`` is a
    lower precision in which the backend may work. With no tolerance, floats are judged against a run in float64.
    A failure looks for its :class:`Site`, unless ``locate`` is false.
    Your model and inputs are left as they were. Dynamo's caches are empty afterwards.

    >>> model = torch.nn.BatchNorm1d(3)
    >>> assert_matches_eager(model, (torch.randn(4, 3),), also=[(torch.randn(9, 3),)], backend="aot_eager")
    """
    COMPARING.require()
    started = time.monotonic()
    check_call(fn, args, kwargs)
    if not (compile_with is None or callable(compile_with)):
        raise TypeError(f"compile_with must be a function, such as torch.jit.script; got {compile_with!r}.")
    criteria = Criteria(
        Tolerances(rtol, atol, grad_rtol, grad_atol),
        Ignored(ignore),
        exception_types(raises),
        reference_device=usable_device(reference_device),
        computes_in=computes_in,
        exact_stride=exact_stride,
    )
    calls = all_calls(args, kwargs, also)
    subject = f"Compiled {name_of(wrappers.uncompiled(fn))}"

    if compile_with is None:
        fn, compilers, keeps_regions = _dynamos_compilers(fn, compile_kwargs)
        runner = CallRunner(fn, calls, criteria, keeps_regions)
        judge = Judge(runner.run_eagerly, criteria)
    else:
        runner = CallRunner(wrappers.uncompiled(fn), calls, criteria)
        judge = Judge(runner.run_eagerly, criteria)
        compilers = [
            functools.partial(_with_function, functools.partial(compile_with, **compile_kwargs), judge.expected)
        ]
    if criteria.raises:
        _check_raised(criteria.raises, judge.expected)

    for compiler in compilers:
        run = _CompiledRun(subject, runner, judge, compiler)
        again = CompiledSearch(criteria, run)
        with locating(locate, again.find, started):
            run.check()
    if compile_with is None or run.is_dynamos:
        _check_was_compiled(run.record, judge.expected)
    run.findings.check_evidence(_IF_ANOTHER_ERROR if criteria.raises else _IF_BOTH_RAISE)
