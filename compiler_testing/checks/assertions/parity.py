"""``assert_matches_eager``."""

from __future__ import annotations

import contextlib
import copy
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ..._base.blocks import Manager
from ..._base.gate import patched_config
from ..._base.origin import is_library_file
from ...isolation.door import saved_generators
from ..comparison import wrappers
from ..comparison.calls import all_calls, check_call
from ..comparison.checkpoint import Checkpoint
from ..comparison.copying import Call, Copies
from ..comparison.criteria import Criteria, Ignored, Raises, Tolerances, exception_types, usable_device
from ..comparison.eager_side import EagerSide
from ..comparison.further import VALUES, CallMaker, Frugal, Unrolling, chosen_names, mark_resized
from ..comparison.internals import COMPARING
from ..comparison.judge import ending
from ..comparison.originals import PythonCalls, entry_point
from ..comparison.outcome import Outcome
from ..comparison.variations import NO_MODE, Modes
from ..comparison.walk import MODEL, Converted, edges
from ..comparison.watching import around_compared_call
from ..recording.events import Compile, CompileRecord
from ..recording.recorder import recording
from ..sites.capturing import module_names
from .counts import NOTHING_COMPILED, listing
from .locating import CompiledSearch, locating
from .verdicts import (
    ParityError,
    Verdicts,
    check_is_not_the_original,
    check_runs_as_shipped,
    inconclusive,
    mismatch,
    name_of,
)

__unittest = True

#: Gives what is to be called in place of a run's own copy, and what leads to its state.
Compiler = Callable[[Copies], tuple[Any, Mapping[str, Any]]]

Names = dict[torch.nn.Module, str]

_NO_LIMIT = {f"torch._dynamo.config.{name}recompile_limit": 2**16 for name in ("", "accumulated_")}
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
    compile_with: Callable[[Any], Any], eager: EagerSide, copies: Copies
) -> tuple[Any, Mapping[str, Any]]:
    # A tracer runs the code, which draws random numbers and updates buffers.
    entries = [entry for outcome in eager.judge.expected for entry in outcome.entries.values()]
    written = {entry.path for entry in entries if entry.is_written}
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


def _check_not_skipped(subject: str, fn: Any, record: CompileRecord) -> None:
    """Fail if Dynamo has given up on the very function that was passed, whatever it has compiled inside that."""
    code = getattr(entry_point(fn), "__code__", None)
    skipped: Sequence[Compile]
    if code is None or is_library_file(code.co_filename):
        # Dynamo traces torch's own code from a wrapper. After a break, it leaves that code to Python.
        skipped = [*record.graph_breaks, *record.fallbacks] * (record._attempts[0] not in record._with_graphs)
    else:
        place = code.co_name, code.co_filename, code.co_firstlineno
        skipped = [event for event in record.fallbacks if (event.function, event.filename, event.lineno) == place]
    if skipped:
        title = f"{subject} was not checked, as Dynamo skipped the whole of it, and its own operators ran eagerly:"
        advice = "To check only the functions that it calls, pass ignore=['fallbacks']."
        raise inconclusive(f"{listing(title, skipped[:1])}\n{advice}", "Dynamo skips it", "not compiled")


def _check_was_compiled(record: CompileRecord, eager: list[Outcome]) -> None:
    # Code that raises may leave no graph, but Dynamo must at least have got to it.
    error = eager[0].error if all(outcome.error for outcome in eager) else None
    if not (record._attempts if error else record.graphs):
        raised = f"\nBoth sides raised {error!r}. Fix the call." if error else ""
        message = listing(NOTHING_COMPILED + raised, record.fallbacks)
        raise inconclusive(message, "there is nothing to compile", "not compiled") from error


@contextlib.contextmanager
def _further_call(may_compile: bool) -> Iterator[None]:
    """Keep a further call from compiling, or else from using up the recompile limit."""
    with patched_config(_NO_LIMIT) if may_compile else torch.compiler.set_stance("eager_on_recompile"):
        yield


class _CompiledRun:
    """The compiled side of a comparison. Its attributes are those of the latest ``check``."""

    def __init__(self, subject: str, eager: EagerSide, compiler: Compiler, is_frugal: bool) -> None:
        self._subject, self.eager, self._compiler, self._is_frugal = subject, eager, compiler, is_frugal
        #: The index of the call that is running.
        self.index = 0

    def _observe(self, count: int | None, mode: Manager, names: Names | None, as_shipped: bool) -> list[Outcome]:
        runner, given = self.eager.runner, len(self.eager.given)
        copies = runner.copier.copy()
        copies.calls = copies.calls[:count]
        again = given if any(call.further and call.further.name == VALUES for call in copies.calls) else 0
        self.index, self._python = -1, PythonCalls(runner.fn)
        with runner.undone(as_shipped=as_shipped), recording() as record:
            self.record = record
            target, state = self._compiler(copies)
            unrolling = Unrolling(record.graphs, self._is_frugal)

            def modes(call: Call) -> Manager:
                self.index += 1
                if self.index == given:  # what Dynamo makes of the further calls is no evidence
                    self.record = CompileRecord(**{name: copy.copy(events) for name, events in vars(record).items()})
                may_compile = not call.further or unrolling.may_compile(call.further)
                own = _further_call(may_compile) if call.further else NO_MODE
                # The first call is profiled when it is made again, as a profile of its compile takes long to read.
                profile = around_compared_call() if self.index == again or (self.index and may_compile) else NO_MODE
                is_watched = call is copies.calls[-1] and not (record._attempts or wrappers.is_compiled(target))
                return Modes(
                    lambda: own, lambda: profile, lambda: mode, lambda: self._python if is_watched else NO_MODE
                )

            outcomes = runner.observe(target, copies, state, modes)
        self.is_dynamos = bool(record._attempts) or wrappers.is_compiled(target)
        if names is not None:
            names |= module_names(copies.roots)
        return outcomes

    def check(self, count: int | None = None, mode: Manager = NO_MODE, names: Names | None = None) -> None:
        """Compile, make the first ``count`` calls under a mode, and judge. ``names`` is given the run's modules."""
        outcomes = self._observe(count, mode, names, as_shipped=False)
        pairs = enumerate(zip(self.eager.runner.calls, outcomes, strict=False))
        refused = [
            index for index, (call, seen) in pairs if seen.error and call.further and call.further.may_be_refused
        ]
        if refused and not self.is_dynamos:
            self.eager.drop(refused)
            return self.check(count, mode, names)
        self.verdicts = Verdicts(self._subject, self.eager, outcomes)
        self.verdicts.check_differences()
        if not self.eager.criteria.ignored.covers("fallbacks"):
            _check_fallbacks(self._subject, self.record, outcomes[: len(self.eager.given)])
        return None

    def check_was_compiled(self, is_torch_compile: bool) -> None:
        eager = self.eager.judge_of_given.expected
        if not (is_torch_compile or self.is_dynamos):
            return check_is_not_the_original(self._subject, self.eager, self._python)
        _check_was_compiled(self.record, eager)
        if not (self.eager.criteria.ignored.covers("fallbacks") or any(outcome.any_error for outcome in eager)):
            _check_not_skipped(self._subject, self.eager.runner.fn, self.record)
        return None

    def check_as_shipped(self) -> None:
        """Compile random code again without ``fallback_random``. It draws other numbers, but it has to run."""
        eager = self.eager.judge_of_given.expected
        if self.record.generated_code and any(outcome.has_drawn for outcome in eager):
            outcomes = self._observe(len(eager), NO_MODE, None, as_shipped=True)
            check_runs_as_shipped(self._subject, outcomes, eager)
            _check_fallbacks(self._subject, self.record, outcomes)


def assert_matches_eager(
    fn: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    also: Iterable[tuple[Any, ...] | Mapping[str, Any]] = (),
    vary: str | Iterable[str] | None = None,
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
    min_snr: float | None = None,
    **compile_kwargs: Any,
) -> None:
    """Assert that ``torch.compile(fn, **compile_kwargs)`` does what ``fn`` does eagerly.

    Comparing outputs by hand misses wrong gradients, lost writes and aliasing, and needs tuned tolerances.
    ``also`` lists more ``args`` or ``kwargs``, which are run in order on the same compiled callable.
    ``vary`` names the further calls that are made from those: by default ``"values"``, which needs no compile, or
    ``"layouts"``, ``"sizes"``, ``"special values"``, ``"modes"``, a list of them, ``"all"``, or ``()`` for none.
    ``raises`` is an exception type that both sides must raise. ``ignore`` lists what is not promised.
    ``compile_with`` takes the place of ``torch.compile``. Eager runs on ``reference_device``, if that is given.
    ``computes_in`` is a lower precision in which the backend may work. With no tolerance, floats are judged against a
    run in float64. ``min_snr``, in decibels, takes the place of the tolerances for a quantized backend.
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
        Tolerances(rtol, atol, grad_rtol, grad_atol, min_snr),
        Ignored(ignore),
        exception_types(raises),
        reference_device=usable_device(reference_device),
        computes_in=computes_in,
        exact_stride=exact_stride,
    )
    calls = all_calls(args, kwargs, also)
    subject = f"Compiled {name_of(wrappers.uncompiled(fn))}"

    names, required = chosen_names(vary)
    options = wrappers.with_own_options(fn, compile_kwargs)
    if compile_with is None:
        fn, compilers, keeps_regions = _dynamos_compilers(fn, compile_kwargs)
    else:
        fn, compilers, keeps_regions = wrappers.uncompiled(fn), [], False
    follows_model = compile_with is None and not wrappers.freezes(options)
    maker = CallMaker(fn, calls, follows_model, bool(options.get("dynamic")), is_frugal=isinstance(vary, Frugal))
    eager = EagerSide(fn, calls, [] if criteria.raises else maker.make(names), criteria, keeps_regions)
    if compile_with is not None:
        compilers = [functools.partial(_with_function, functools.partial(compile_with, **compile_kwargs), eager)]
    elif options.get("dynamic") is None:
        mark_resized(eager.further)
    if criteria.raises:
        _check_raised(criteria.raises, eager.judge.expected)

    for compiler in compilers:
        run = _CompiledRun(subject, eager, compiler, maker.is_frugal)
        with locating(locate, CompiledSearch(criteria, run).find, started):
            run.check()
    run.check_was_compiled(compile_with is None)
    run.verdicts.check_evidence(_IF_ANOTHER_ERROR if criteria.raises else _IF_BOTH_RAISE)
    eager.check_has_calls(required)
    run.check_as_shipped()
