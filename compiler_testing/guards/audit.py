"""``audit_guard_filter``: does a filter change any result, and what does it save?"""

from __future__ import annotations

import bisect
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._compat import uncompiled
from ..comparison.checkpoint import Checkpoint
from ..comparison.outcome import Outcome, differences, repeatable, run
from ..recording.events import CompileRecord, Recompile
from ..recording.recorder import record_compiles
from .filters import FilterFn, apply_filter, check_filter
from .policy import DroppedGuard, NpuGuardPolicy

Call = Callable[[Any], Any]


@dataclasses.dataclass(frozen=True)
class Mismatch:
    """A call that went wrong because of the filter."""

    index: int
    differences: list[str]
    #: The dropped guard that, once put back, made the call right again.
    guard: DroppedGuard
    #: How a guard failed on this call when all were kept, if the call recompiled.
    reasons: list[str]

    def __str__(self) -> str:
        caught = f"the dropped guard {self.guard} would have caught it"
        because = f" ({self.reasons[0]})" if self.reasons else ""
        return f"call {self.index}: {'; '.join(self.differences)}\n    {caught}{because}"


@dataclasses.dataclass(frozen=True)
class Audit:
    """What a filter did to a sequence of calls."""

    calls: int
    compiles_unfiltered: int
    compiles_filtered: int
    mismatches: list[Mismatch]
    #: The recompiles that remain with the filter.
    recompiles: list[Recompile]
    dropped: list[DroppedGuard]
    #: Calls that differ from eager with every guard kept, which is not the filter's doing.
    differ_anyway: list[int]

    @property
    def safe(self) -> bool:
        return not self.mismatches

    @property
    def compiles_saved(self) -> int:
        return self.compiles_unfiltered - self.compiles_filtered

    def __str__(self) -> str:
        verdict = "safe" if self.safe else f"UNSAFE, {len(self.mismatches)} differ from eager"
        saved = f"saved {self.compiles_saved}" if self.compiles_saved > 0 else "the filter saved nothing"
        lines = [
            f"Guard filter audit of {self.calls} call(s): {verdict}",
            f"Compiles: {self.compiles_unfiltered} with all guards, {self.compiles_filtered} filtered; {saved}",
            f"Distinct guards dropped: {len(self.dropped)}",
        ]
        for title, items in (
            ("Wrong results:", self.mismatches),
            ("Recompiles that remain:", self.recompiles),
        ):
            if items:
                lines += [title, *(f"  {item}" for item in items)]
        if self.differ_anyway:
            lines.append(f"Calls that differ from eager even with all guards: {self.differ_anyway}")
        return "\n".join([*lines, "This speaks only for the calls given; others may still go wrong."])


@dataclasses.dataclass
class _Pass:
    outcomes: list[Outcome]
    records: list[CompileRecord]
    dropped: list[DroppedGuard]

    @property
    def compiles(self) -> int:
        return sum(len(record.compiles) for record in self.records)


class _Auditor:
    def __init__(self, fn: Any, calls: Sequence[Call], filter_fn: FilterFn, backend: Any) -> None:
        self.fn, self.calls, self.filter_fn, self.backend = fn, calls, filter_fn, backend
        self.checkpoint = Checkpoint({"fn": fn, "calls": calls})
        self.filter_error: Exception | None = None
        self.with_guards = functools.cache(self._with_guards)

    def eager(self) -> list[Outcome]:
        with repeatable(self.checkpoint), torch.compiler.set_stance("force_eager"):
            return [run(functools.partial(call, self.fn)) for call in self.calls]

    def _with_guards(self, put_back: frozenset[DroppedGuard] | None) -> _Pass:
        """Compile with the filter but keep the guards in ``put_back``; with None, keep them all."""

        def keep(entries: Sequence[Any]) -> list[bool]:
            if put_back is None:
                return [True] * len(entries)
            try:
                decisions = apply_filter(self.filter_fn, entries)
            except Exception as error:
                self.filter_error = error
                raise
            return [kept or DroppedGuard.of(e) in put_back for e, kept in zip(entries, decisions, strict=True)]

        outcomes, records = [], []
        with repeatable(self.checkpoint), NpuGuardPolicy(filter_fn=keep) as policy:
            compiled = torch.compile(self.fn, backend=self.backend)
            for call in self.calls:
                with record_compiles() as record:
                    outcomes.append(run(functools.partial(call, compiled)))
                records.append(record)
                if self.filter_error:  # a broken filter is not a wrong result
                    raise self.filter_error
        return _Pass(outcomes, records, list(dict.fromkeys(policy.dropped)))

    def culprit(self, index: int, dropped: list[DroppedGuard]) -> DroppedGuard:
        """Put the dropped guards back one after another, by bisection, until the call is right."""
        right = self.with_guards(None).outcomes[index]

        def is_right_with(count: int) -> bool:
            return not differences(self.with_guards(frozenset(dropped[:count])).outcomes[index], right)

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


def audit_guard_filter(fn: Any, calls: Sequence[Call], filter_fn: FilterFn, backend: Any = "aot_eager") -> Audit:
    """Run ``calls`` eagerly, compiled with all guards and compiled with ``filter_fn``, and compare.

    Each call takes the function, as in ``lambda f: f(x)``, and returns what is to be compared.
    Dynamo's caches are empty afterwards.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function or a module, got {fn!r}.")
    check_filter(filter_fn)
    example = "such as [lambda f: f(x), lambda f: f(y)]"
    if callable(calls) or not all(map(callable, calls := list(calls))):
        raise TypeError(f"calls must be a sequence of one-argument callables, {example}.")
    if not calls:
        raise ValueError(f"calls is empty, so there is nothing to audit. Pass the calls that matter, {example}.")

    auditor = _Auditor(uncompiled(fn), calls, filter_fn, backend)
    eager, unfiltered, filtered = auditor.eager(), auditor.with_guards(None), auditor.with_guards(frozenset())
    if not unfiltered.compiles:
        error = next((outcome.error for outcome in unfiltered.outcomes if outcome.error), None)
        raise ValueError(
            "The calls compiled nothing, so there are no guards to audit. Each has to call the function "
            f"that it is given, with tensors, {example}." + (f" One raised {error!r}." if error else "")
        ) from error

    mismatches = []
    for index, (expected, guarded, got) in enumerate(zip(eager, unfiltered.outcomes, filtered.outcomes, strict=True)):
        if (found := differences(got, expected)) and differences(got, guarded):
            reasons = [reason for recompile in unfiltered.records[index].recompiles for reason in recompile.reasons]
            mismatches.append(Mismatch(index, found, auditor.culprit(index, filtered.dropped), reasons))
    return Audit(
        calls=len(calls),
        compiles_unfiltered=unfiltered.compiles,
        compiles_filtered=filtered.compiles,
        mismatches=mismatches,
        recompiles=[recompile for record in filtered.records for recompile in record.recompiles],
        dropped=filtered.dropped,
        differ_anyway=[i for i, expected in enumerate(eager) if differences(unfiltered.outcomes[i], expected)],
    )
