"""What an audit found, and how it prints."""

from __future__ import annotations

import dataclasses

from ..recording.events import Recompile
from .policy import DroppedGuard


@dataclasses.dataclass(frozen=True)
class Mismatch:
    """A call that went wrong because of the filter. It tells you which guard to keep.

    >>> def ignore_n(entries):
    ...     return [entry.name != "n" for entry in entries]
    >>> calls = [lambda f: f(torch.ones(1), 2), lambda f: f(torch.ones(1), 3)]
    >>> (mismatch,) = audit_guard_filter(lambda x, n: x * n, calls, ignore_n).mismatches
    >>> mismatch.index, mismatch.guard.name
    (1, 'n')
    """

    #: Its place among the calls.
    index: int
    #: The ways in which it differs from eager.
    differences: list[str]
    #: The dropped guard that, once put back, made the call right again.
    guard: DroppedGuard
    #: The failures of guards on this call when all were kept, if it recompiled.
    reasons: list[str]

    def __str__(self) -> str:
        caught = f"the dropped guard {self.guard} would have caught it"
        because = f" ({self.reasons[0]})" if self.reasons else ""
        return f"call {self.index}: {'; '.join(self.differences)}\n    {caught}{because}"


@dataclasses.dataclass(frozen=True)
class Unchecked:
    """A call that is no evidence for the filter. It tells you which call to repair before the audit can be safe.

    >>> calls = [lambda f: f(torch.ones(1)), lambda f: None]
    >>> audit_guard_filter(lambda x: x * 2, calls, make_npu_guard_filter()).unchecked
    [Unchecked(index=1, reason='it never called the function that it was given...')]
    """

    #: Its place among the calls.
    index: int
    #: It raised, did not go through the compiled function, ran eagerly, gave no finite number or something that
    #: cannot be compared, or is wrong with all guards too.
    reason: str

    def __str__(self) -> str:
        return f"call {self.index}: {self.reason}"


@dataclasses.dataclass(frozen=True)
class Audit:
    """What a filter did to a sequence of calls. Assert on it in a test, or print it for a report.

    >>> def ignore_n(entries):
    ...     return [entry.name != "n" for entry in entries]
    >>> calls = [lambda f: f(torch.ones(1), 2), lambda f: f(torch.ones(1), 3)]
    >>> audit = audit_guard_filter(lambda x, n: x * n, calls, ignore_n)
    >>> audit.safe, audit.compiles_saved
    (False, 1)
    """

    #: How many calls were made.
    calls: int
    #: The number of frames compiled with all guards.
    compiles_unfiltered: int
    #: The number of frames compiled with the filter.
    compiles_filtered: int
    #: The calls that differ from eager because of the filter.
    mismatches: list[Mismatch]
    #: The recompiles that remain with the filter.
    recompiles: list[Recompile]
    #: The distinct guards that the filter dropped.
    dropped: list[DroppedGuard]
    #: Those of them that would have failed on one of the calls, whether or not its result was wrong.
    violated: list[DroppedGuard]
    #: The indices of calls that differ from eager with every guard kept, which is not the filter's doing.
    #: They cannot show that it is safe either.
    differ_anyway: list[int]
    #: The calls that are no evidence either way.
    unchecked: list[Unchecked]

    @property
    def safe(self) -> bool:
        """Whether every call was checked and the filter made none wrong. It speaks only for the calls given."""
        return not self.mismatches and not self.unchecked

    def __bool__(self) -> bool:  # or "assert audit" could never fail
        return self.safe

    @property
    def compiles_saved(self) -> int:
        """How many fewer frames were compiled with the filter."""
        return self.compiles_unfiltered - self.compiles_filtered

    def _verdict(self) -> str:
        if self.mismatches:
            return f"UNSAFE, {len(self.mismatches)} differ from eager"
        return f"INCONCLUSIVE, {len(self.unchecked)} could not be checked" if self.unchecked else "safe"

    def __str__(self) -> str:
        saved = f"saved {self.compiles_saved}" if self.compiles_saved > 0 else "the filter saved nothing"
        lines = [
            f"Guard filter audit of {self.calls} call(s): {self._verdict()}",
            f"Compiles: {self.compiles_unfiltered} with all guards, {self.compiles_filtered} filtered; {saved}",
            f"Distinct guards dropped: {len(self.dropped)}",
        ]
        for title, items in (
            ("Wrong results:", self.mismatches),
            ("Dropped guards that would have failed:", self.violated),
            ("Not checked:", self.unchecked),
            ("Recompiles that remain:", self.recompiles),
        ):
            if items:
                lines += [title, *(f"  {item}" for item in items)]
        if self.differ_anyway:
            lines.append(f"Calls that differ from eager even with all guards: {self.differ_anyway}")
        return "\n".join([*lines, "This speaks only for the calls given; others may still go wrong."])
