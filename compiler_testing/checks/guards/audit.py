"""``audit_guard_filter``: does a filter change any result, and what does it save?"""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from ...isolation.door import BackendLeaks
from ..comparison import walk
from ..comparison.checkpoint import Checkpoint, repeatable
from ..comparison.criteria import Criteria, Ignored, Tolerances
from ..comparison.evidence import NO_NUMBERS
from ..comparison.internals import COMPARING, eagerly
from ..comparison.judge import Judge, ending
from ..comparison.outcome import Outcome
from ..comparison.running import CallObserver
from ..comparison.variations import NO_MODE, ToldCompiling, Variation
from ..comparison.walk import MODEL
from ..comparison.wrappers import compile_anew, uncompiled, with_own_options
from ..recording.cached import CachedCalls
from ..recording.events import CompileRecord, Fallback
from ..recording.recorder import recording
from .filters import FilterFn, apply_filter, check_filter
from .findings import Audit, Mismatch, Unchecked
from .policy import DroppedGuard, NpuGuardPolicy

Call = Callable[[Any], Any]

_EXAMPLE = "such as [lambda f: f(x), lambda f: f(y)]"


@dataclasses.dataclass
class _Pass:
    outcomes: list[Outcome] = dataclasses.field(default_factory=list)
    records: list[CompileRecord] = dataclasses.field(default_factory=list)
    #: For each call, why it did not run compiled code, if it did not.
    escapes: list[str | None] = dataclasses.field(default_factory=list)
    dropped: list[DroppedGuard] = dataclasses.field(default_factory=list)

    @property
    def attempts(self) -> list[int]:
        """For each call, how many frames found no cached code."""
        return [len(record._attempts) + len(record.fallbacks) for record in self.records]

    @property
    def compiles(self) -> int:
        return sum(len(record.compiles) for record in self.records)


def _escape(record: CompileRecord, cached_calls: CachedCalls) -> str | None:
    if cached_calls.why_off and not cached_calls.calls:
        return f"compiling was off: {cached_calls.why_off}"
    fallbacks = [event for event in [*record.fallbacks, *cached_calls.hidden()] if isinstance(event, Fallback)]
    events = record._rejections + [event for event in fallbacks if event.hit_recompile_limit]
    return f"it ran eagerly: {events[0]}" if events else None


class _Auditor:
    def __init__(
        self, fn: Any, calls: Sequence[Call], filter_fn: FilterFn, options: dict[str, Any], criteria: Criteria
    ) -> None:
        self.fn, self.calls, self.filter_fn, self.options = fn, calls, filter_fn, options
        self.checkpoint = Checkpoint.of_all_in({"fn": fn, "calls": calls})
        self.filter_error: Exception | None = None
        self.misuses: dict[int, str | None] = {}
        self.with_guards = functools.cache(self._with_guards)
        self.criteria, self.leaks = criteria, BackendLeaks()
        self.expected: list[Outcome] = []
        self.by_eager = Judge(self._eager, criteria)
        self.expected = self.by_eager.expected
        self.by_guarded = Judge(self._guarded, criteria)

    def _observer(self) -> CallObserver:
        return CallObserver(self.criteria, self.expected, self.checkpoint.twins)

    def _observe(self, index: int, spy: Spy, observer: CallObserver, mode: Any = NO_MODE) -> Outcome:
        name = MODEL if isinstance(self.fn, torch.nn.Module) else "fn"
        spy.begin_call({name: self.fn, "call": self.calls[index]}, observer.note_new_roots)
        return observer.observe(functools.partial(spy.run, self.calls[index]), spy.roots, mode)

    def _eager(self, variation: Variation) -> list[Outcome]:
        if variation.device:
            raise NotImplementedError("the calls of an audit cannot be moved to another device")
        outcomes = []
        with (
            repeatable(self.checkpoint, keeps_graphs=True, on_leaks=self.leaks.excuse),
            eagerly(),
        ):
            mode = variation.applied({"fn": self.fn, "calls": self.calls})
            spy, observer = Spy(compile_anew(self.fn, {"backend": "eager"})), self._observer()
            with spy.watching(self.fn):
                for index in range(len(self.calls)):
                    outcomes.append(self._observe(index, spy, observer, mode))
                    self.misuses.setdefault(index, spy.complaint())
        return outcomes

    def _guarded(self, variation: Variation) -> list[Outcome]:
        if type(variation) not in (Variation, ToldCompiling):
            raise NotImplementedError("compiled code is run in its own precision only")
        return self.with_guards(None).outcomes

    def _with_guards(self, put_back: frozenset[DroppedGuard] | None, is_judged: bool = True) -> _Pass:
        """Compile with the filter but keep the guards in ``put_back``; with None, keep them all.

        A pass that is not judged is spared the backend, as its guards are Dynamo's.
        """
        options = {key: value for key, value in self.options.items() if is_judged or key not in ("mode", "options")}
        options |= {} if is_judged else {"backend": "eager"}

        def keep(entries: Sequence[Any]) -> list[bool]:
            if put_back is None:
                return [True] * len(entries)
            try:
                decisions = apply_filter(self.filter_fn, entries)
            except Exception as error:
                self.filter_error = error
                raise
            return [kept or DroppedGuard.of(e) in put_back for e, kept in zip(entries, decisions, strict=True)]

        found = _Pass()
        with (
            repeatable(self.checkpoint, keeps_graphs=True, on_leaks=self.leaks.report),
            NpuGuardPolicy(filter_fn=keep) as policy,
        ):
            spy, observer = Spy(compile_anew(self.fn, options)), self._observer()
            for index in range(len(self.calls)):
                cached_calls = CachedCalls()
                with recording(cached_calls) as record:
                    found.outcomes.append(self._observe(index, spy, observer))
                found.records.append(record)
                found.escapes.append(_escape(record, cached_calls))
                if self.filter_error:  # a broken filter is not a wrong result
                    raise self.filter_error
        found.dropped = list(dict.fromkeys(policy.dropped))
        return found

    def filters_fault(self, index: int, outcome: Outcome) -> list[str]:
        """Say how a call differs from eager, unless it does just that with all guards too."""
        found = [difference.text for difference in self.by_eager.verdict(index, outcome).differences]
        return found if found and self.by_guarded.verdict(index, outcome).differences else []

    def culprit(self, index: int, dropped: list[DroppedGuard]) -> DroppedGuard:
        """Put the dropped guards back one after another, by bisection, until the call is right."""

        def is_right_with(count: int) -> bool:
            return not self.filters_fault(index, self.with_guards(frozenset(dropped[:count])).outcomes[index])

        count = bisect.bisect_left(range(len(dropped) + 1), True, lo=1, key=is_right_with)
        if count <= len(dropped):
            return dropped[count - 1]
        # Putting guards back led to compiles that dropped further ones.
        if more := [g for g in self.with_guards(frozenset(dropped)).dropped if g not in dropped]:
            return self.culprit(index, dropped + more)
        raise ValueError(
            f"Call {index} gives different results from run to run with every guard kept, so it cannot be "
            "audited. Make each call set up the inputs and state that it needs."
        )

    def violated(self, kept: frozenset[DroppedGuard] = frozenset()) -> list[DroppedGuard]:
        """Find the dropped guards that a call fails: keeping one of those makes Dynamo compile again."""
        if not kept and self.with_guards(None).attempts == self.with_guards(kept).attempts:
            return []
        usual = self._with_guards(kept, is_judged=False)

        def among(guards: Sequence[DroppedGuard]) -> list[DroppedGuard]:
            if not guards or self._with_guards(kept.union(guards), is_judged=False).attempts == usual.attempts:
                return []
            middle = len(guards) // 2
            return among(guards[:middle]) + among(guards[middle:]) if middle else list(guards)

        found = among(usual.dropped)
        return found and found + self.violated(kept.union(found))  # the compiles that those bring about have guards too

    def why_unchecked(self, index: int, filtered: _Pass) -> str | None:
        outcome = filtered.outcomes[index]
        if error := outcome.any_error:
            return f"{'it' if outcome.error else 'its backward pass'} {ending(error)}"
        if reason := self.misuses[index] or filtered.escapes[index]:
            return reason
        if found := self.by_eager.verdict(index, self.with_guards(None).outcomes[index]).differences:
            return f"it differs from eager with every guard kept, which hides what the filter does: {found[0].text}"
        verdict = self.by_eager.verdict(index, outcome)
        return verdict.not_finite or "; ".join(verdict.doubts) or (None if verdict.has_evidence else NO_NUMBERS)

    def findings(self) -> Iterator[Mismatch | Unchecked]:
        unfiltered, filtered = self.with_guards(None), self.with_guards(frozenset())
        for index, outcome in enumerate(filtered.outcomes):
            if found := self.filters_fault(index, outcome):
                reasons = [reason for recompile in unfiltered.records[index].recompiles for reason in recompile.reasons]
                yield Mismatch(index, found, self.culprit(index, filtered.dropped), reasons)
            elif reason := self.why_unchecked(index, filtered):
                yield Unchecked(index, reason)


def audit_guard_filter(
    fn: Any,
    calls: Sequence[Call],
    filter_fn: FilterFn,
    *,
    backend: Any = None,
    ignore: str | Iterable[str] = (),
    rtol: float | None = None,
    atol: float | None = None,
    grad_rtol: float | None = None,
    grad_atol: float | None = None,
    **compile_kwargs: Any,
) -> Audit:
    """Find out what a filter saves on some calls, and whether it makes any of them wrong, before you rely on it.

    It runs ``calls`` eagerly, compiled with all guards and compiled with ``filter_fn``. Each call takes the function,
    as in ``lambda f: f(x)``. What it returns and writes is compared, with the gradients, as by
    :func:`assert_matches_eager`. The backend is by default the one that ``fn`` was compiled with, or else
    ``"aot_eager"``. Dynamo's caches are empty afterwards.

    >>> calls = [lambda f: f(torch.ones(2)), lambda f: f(torch.zeros(2))]
    >>> audit_guard_filter(lambda x: x * 2, calls, make_npu_guard_filter(disable_hasattr=True)).safe
    True
    """
    COMPARING.require()
    if not callable(fn):
        raise TypeError(f"fn must be a function or a module, got {fn!r}.")
    check_filter(filter_fn)
    if callable(calls) or not all(map(callable, calls := list(calls))):
        raise TypeError(f"calls must be a sequence of one-argument callables, {_EXAMPLE}.")
    if not calls:
        raise ValueError(f"calls is empty, so there is nothing to audit. Pass the calls that matter, {_EXAMPLE}.")
    if "guard_filter_fn" in (compile_kwargs.get("options") or {}):
        raise ValueError(
            "options has a guard_filter_fn, which would replace the filter to audit. Pass it as filter_fn."
        )

    criteria = Criteria(Tolerances(rtol, atol, grad_rtol, grad_atol), Ignored(ignore))
    options = with_own_options(fn, compile_kwargs | ({} if backend is None else {"backend": backend}))
    options.setdefault("backend", "aot_eager")
    (options.get("options") or {}).pop("guard_filter_fn", None)  # its own, in whose place the filter is audited
    auditor = _Auditor(uncompiled(fn), calls, filter_fn, options, criteria)
    unfiltered, filtered = auditor.with_guards(None), auditor.with_guards(frozenset())
    if not unfiltered.compiles:
        error = next((outcome.error for outcome in unfiltered.outcomes if outcome.error), None)
        raise ValueError(
            "The calls compiled nothing, so there are no guards to audit. Each has to call the function "
            f"that it is given, with tensors, {_EXAMPLE}." + (f" One raised {error!r}." if error else "")
        ) from error

    findings = list(auditor.findings())
    return Audit(
        calls=len(calls),
        compiles_unfiltered=unfiltered.compiles,
        compiles_filtered=filtered.compiles,
        mismatches=[found for found in findings if isinstance(found, Mismatch)],
        recompiles=[recompile for record in filtered.records for recompile in record.recompiles],
        dropped=filtered.dropped,
        violated=auditor.violated(),
        differ_anyway=[
            i for i, seen in enumerate(unfiltered.outcomes) if auditor.by_eager.verdict(i, seen).differences
        ],
        unchecked=[found for found in findings if isinstance(found, Unchecked)],
    )


class Spy:
    """``handed`` stands for ``compiled``, and adds the arguments that it gets to ``roots``."""

    def __init__(self, compiled: Any) -> None:
        self.roots: dict[str, Any] = {}
        self._on_new_roots: Callable[[dict[str, Any]], None] | None = None
        self._results: list[Any] = []
        self.uses, self.was_bypassed, self._depth = 0, False, 0
        if isinstance(compiled, torch.nn.Module):  # a wrapper, which passes all else on to the model
            compiled.forward = self._noting(compiled.forward)
            self.handed: Any = compiled
        else:
            self.handed = self._noting(compiled)

    def _noting(self, compiled: Any) -> Any:
        @functools.wraps(compiled)
        def noted(*args: Any, **kwargs: Any) -> Any:
            use = f" of use {self.uses}" if self.uses else ""
            arguments = {f"args{use}": args, f"kwargs{use}": kwargs}
            self.roots |= arguments
            if self._on_new_roots:
                self._on_new_roots(arguments)
            self.uses += 1
            self._depth += 1
            try:
                self._results.append(compiled(*args, **kwargs))
                return self._results[-1]
            finally:
                self._depth -= 1

        return noted

    def begin_call(self, roots: dict[str, Any], on_new_roots: Callable[[dict[str, Any]], None]) -> None:
        self.roots, self.uses, self.was_bypassed = roots, 0, False
        self._on_new_roots = on_new_roots

    def run(self, call: Any) -> Any:
        """Return what a call returns, or if that has no tensor, what the function returned to it as well."""
        self._results = []
        result = call(self.handed)
        if result is None:
            return self._results
        return result if walk.tensors({"result": result}) else [result, *self._results]

    @contextlib.contextmanager
    def watching(self, fn: Any) -> Iterator[None]:
        """Notice calls that bypass the wrapper. This is for an eager run only, as Dynamo would trace the hook."""

        def note(*_: Any) -> None:
            self.was_bypassed |= not self._depth

        with fn.register_forward_pre_hook(note) if isinstance(fn, torch.nn.Module) else contextlib.nullcontext():
            yield

    def complaint(self) -> str | None:
        if self.was_bypassed:
            return (
                "it ran the model without the compiled wrapper, as a method such as generate() does. "
                "Audit a function that makes that call"
            )
        return None if self.uses else "it never called the function that it was given. Put set-up in a call that does"
