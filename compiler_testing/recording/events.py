"""What a recording holds, and how it prints."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Hashable
from typing import Any

from .messages import recompile_fix

_RESUMED = re.compile(r"(?:torch_dynamo_resume_in_)+(.*?)(?:_at_\d+)+")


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
    _is_dynamic: bool = dataclasses.field(default=False, repr=False, compare=False)

    @property
    def fix(self) -> str | None:
        return recompile_fix(self.reasons, self._is_dynamic)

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
    #: The source of each Python module that Inductor generated.
    generated_code: list[str] = dataclasses.field(default_factory=list, repr=False)
    # Frames that Dynamo began to trace, whatever came of them.
    _attempts: list[Compile] = dataclasses.field(default_factory=list, repr=False)
    # Errors of the backend or of Dynamo itself, whether or not it then went on without the graph.
    _rejections: list[Fallback] = dataclasses.field(default_factory=list, repr=False)
    _break_places: set[Hashable] = dataclasses.field(default_factory=set, repr=False)
    # Where a cache had the result, a function that traces the graphs again.
    _aot_graphs: list[Any] = dataclasses.field(default_factory=list, repr=False)
    # Those of ``graphs`` that AOTAutograd went on with.
    _lowered: list[Any] = dataclasses.field(default_factory=list, repr=False)

    @property
    def aot_graphs(self) -> list[Any]:
        """The graphs of ATen operators that AOTAutograd made: each forward graph, and then its backward."""
        traced = [item() if inspect.isfunction(item) else [item] for item in self._aot_graphs]
        self._aot_graphs[:] = [graph for graphs in traced for graph in graphs]
        return list(self._aot_graphs)

    def __str__(self) -> str:
        totals = ", ".join(
            f"{name.replace('_', ' ')}: {len(getattr(self, name))}"
            for name in ("compiles", "recompiles", "graph_breaks", "fallbacks", "graphs")
        )
        rows = [("recompile" if isinstance(event, Recompile) else "compile", event) for event in self.compiles]
        rows += [("graph break", event) for event in self.graph_breaks]
        rows += [("fallback", event) for event in self.fallbacks]
        return "\n".join([totals, *(f"  {kind:<11}  {event}" for kind, event in rows)])
