"""``assert_matches_eager``."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..comparison import wrappers
from ..comparison.calls import Calls, all_calls, check_call
from ..comparison.judge import Judge, Raises, ending
from ..comparison.outcome import Outcome
from ..comparison.pairs import Tolerances
from ..recording.events import CompileRecord
from ..recording.recorder import recording
from .counts import NOTHING_COMPILED, listing
from .verdicts import check_outcomes, name_of, warn_of

__unittest = True


def _check_raises(raises: Any) -> None:
    kinds = raises if isinstance(raises, tuple) else (raises,)
    if raises is not None and not (kinds and all(isinstance(k, type) and issubclass(k, Exception) for k in kinds)):
        raise TypeError(f"raises must be an exception type, such as ValueError, or a tuple of them; got {raises!r}.")


def _check_raised(raises: Raises, eager: list[Outcome]) -> None:
    errors = [outcome.error or outcome.backward_error for outcome in eager]
    if not any(isinstance(error, raises) for error in errors):
        error = next(filter(None, errors), None)
        wanted = " or ".join(kind.__name__ for kind in (raises if isinstance(raises, tuple) else (raises,)))
        raise AssertionError(f"Expected both sides to raise {wanted}, but eager {ending(error)}") from error


def _as_it_is(fn: Any) -> Any:
    return fn


def _check_compiled(
    subject: str, calls: Calls, judge: Judge, wrap: Callable[[Any], Any]
) -> tuple[list[str], CompileRecord]:
    with calls.copied() as copies, recording() as record:
        outcomes = calls.observe(wrap(copies.fn), copies, copies.state)
    doubts = check_outcomes(subject, judge, outcomes)
    # An error that ended a call on both sides may have come from the backend too.
    swallowed = [] if any(outcome.error for outcome in outcomes) and not record.fallbacks else record._rejections
    if fell_back := swallowed + [event for event in record.fallbacks if event.hit_recompile_limit]:
        raise AssertionError(listing(f"{subject} fell back to eager, so it was compared with itself:", fell_back))
    return doubts, record


def _check_evidence(record: CompileRecord, eager: list[Outcome]) -> None:
    # Code that raises may leave no graph, but Dynamo must at least have got to it.
    error = eager[0].error if all(outcome.error for outcome in eager) else None
    if not (record._attempts if error else record.graphs):
        raised = f"\nBoth sides raised {error!r}." if error else ""
        raise AssertionError(listing(NOTHING_COMPILED + raised, record.fallbacks)) from error


def assert_matches_eager(
    fn: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    also: Iterable[tuple[Any, ...]] = (),
    raises: Raises | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    grad_rtol: float | None = None,
    grad_atol: float | None = None,
    **compile_kwargs: Any,
) -> None:
    """Assert that ``torch.compile(fn, **compile_kwargs)`` does what ``fn`` does eagerly.

    Comparing outputs by hand misses wrong gradients, lost writes and aliasing, and needs tuned tolerances.
    ``also`` lists further ``args``, which are run in order on the same compiled callable. ``raises`` is an
    exception type that both sides must raise. With no tolerance, floats are judged against a run in float64.
    Your model and inputs are left as they were. Dynamo's caches are empty afterwards.

    >>> model = torch.nn.BatchNorm1d(3)
    >>> assert_matches_eager(model, (torch.randn(4, 3),), also=[(torch.randn(9, 3),)], backend="aot_eager")
    """
    check_call(fn, args, kwargs)
    _check_raises(raises)
    tolerances = Tolerances(rtol, atol, grad_rtol, grad_atol)
    subject = f"Compiled {name_of(wrappers.uncompiled(fn))}"
    is_replaced = "backend" in compile_kwargs or (bool(compile_kwargs) and wrappers.is_compiled(fn))
    keeps_regions = not is_replaced and wrappers.reaches_compiled(fn)
    if keeps_regions and not compile_kwargs and (wrappers.is_compiled(fn) or wrappers.has_compiled_regions(fn)):
        wraps: list[Callable[[Any], Any]] = [_as_it_is]
    else:
        wraps = [functools.partial(wrappers.compile_anew, options=wrappers.with_own_options(fn, compile_kwargs))]
        if keeps_regions:  # compiling a caller traces through the compiled functions in it, past their backends
            wraps.insert(0, _as_it_is)
        fn = wrappers.uncompiled(fn)

    calls = Calls(fn, all_calls(args, also), dict(kwargs or {}), keeps_regions)
    judge = Judge(calls.run_eagerly, tolerances, raises or ())
    if raises:
        _check_raised(raises, judge.expected)
    for wrap in wraps:
        doubts, record = _check_compiled(subject, calls, judge, wrap)
    _check_evidence(record, judge.expected)
    has_raised = any("both sides raised" in doubt for doubt in doubts)
    warn_of(subject, doubts, "\nIf the error is meant to happen, pass its type as raises=." if has_raised else "")
