"""What a recording holds, and how it prints."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

_RESUMED = re.compile(r"(?:torch_dynamo_resume_in_)+(.*?)(?:_at_\d+)+")

# A pattern in a guard failure, and the usual cure.
_RECOMPILE_FIXES = [
    (
        r"size mismatch|stride mismatch|\.size\(\)",
        "mark the dimension with torch._dynamo.mark_dynamic, or pass dynamic=True",
    ),
    (r"rank mismatch", "give the input the same number of dimensions on every call"),
    (r"dtype mismatch", "give the input the same dtype on every call"),
    (r"requires_grad mismatch", "keep requires_grad the same on every call"),
    (r"GLOBAL_STATE", "call it under the same grad mode, autocast and other global settings each time"),
    (r"BACKEND_MATCH", "create the backend once, and compile with the same one each time"),
    (r"___check_obj_id|___check_type_id", "pass the same object, or objects of one type, on every call"),
    (r" == -?\d", "pass the changing number as a tensor"),
]


@dataclasses.dataclass(frozen=True)
class Compile:
    """One frame that Dynamo compiled."""

    function: str
    filename: str
    lineno: int

    def __str__(self) -> str:
        resumed = _RESUMED.fullmatch(self.function)
        name = f"{resumed[1]}, after a graph break" if resumed else self.function
        return f"{name} ({self.filename}:{self.lineno})"


@dataclasses.dataclass(frozen=True)
class Recompile(Compile):
    """A compile of code that already had a cached entry, and the guard that failed in each entry."""

    reasons: list[str] = dataclasses.field(hash=False)

    @property
    def fix(self) -> str | None:
        found = (fix for reason in self.reasons for pattern, fix in _RECOMPILE_FIXES if re.search(pattern, reason))
        return next(found, None)

    def __str__(self) -> str:
        return f"{super().__str__()}: {'; '.join(self.reasons)}"


@dataclasses.dataclass(frozen=True)
class Fallback(Compile):
    """A frame that Dynamo gave up on and ran eagerly."""

    reason: str
    fix: str | None = None
    hit_recompile_limit: bool = False

    def __str__(self) -> str:
        return f"{super().__str__()}: {self.reason}"


@dataclasses.dataclass(frozen=True)
class GraphBreak(Compile):
    """A place in the source where Dynamo had to end a graph."""

    reason: str
    fix: str | None = None

    def __str__(self) -> str:
        return f"{super().__str__()}: {self.reason}"


@dataclasses.dataclass(eq=False)
class CompileRecord:
    """What Dynamo did during a ``record_compiles()`` block."""

    compiles: list[Compile] = dataclasses.field(default_factory=list)
    recompiles: list[Recompile] = dataclasses.field(default_factory=list)
    graph_breaks: list[GraphBreak] = dataclasses.field(default_factory=list)
    fallbacks: list[Fallback] = dataclasses.field(default_factory=list)
    graphs: list[Any] = dataclasses.field(default_factory=list, repr=False)
    # Frames that Dynamo began to trace, whatever came of them.
    _attempts: list[Compile] = dataclasses.field(default_factory=list, repr=False)

    def __str__(self) -> str:
        totals = ", ".join(
            f"{name.replace('_', ' ')}: {len(getattr(self, name))}"
            for name in ("compiles", "recompiles", "graph_breaks", "fallbacks", "graphs")
        )
        rows = [("recompile" if isinstance(event, Recompile) else "compile", event) for event in self.compiles]
        rows += [("graph break", event) for event in self.graph_breaks]
        rows += [("fallback", event) for event in self.fallbacks]
        return "\n".join([totals, *(f"  {kind:<11}  {event}" for kind, event in rows)])
