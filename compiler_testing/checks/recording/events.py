"""What a recording holds, and how it prints."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Hashable
from typing import Any

from torch.fx import GraphModule

from ..._base.origin import Origin, origin
from .messages import recompile_fix

_RESUMED = re.compile(r"(?:torch_dynamo_resume_in_)+(.*?)(?:_at_\d+)+")


@dataclasses.dataclass(frozen=True)
class Compile:
    """One frame that Dynamo compiled. It tells you where compile time goes.

    >>> def double(x):
    ...     return x * 2
    >>> with record_compiles() as record:
    ...     result = torch.compile(double, backend="eager")(torch.ones(2))
    >>> record.compiles[0].function
    'double'
    """

    #: Its name. The code after a graph break is a frame of its own.
    function: str
    #: The file that it is in.
    filename: str
    #: Its first line, or for a graph break the line of the break.
    lineno: int

    @property
    def own_function(self) -> str:
        """The name that its function has in the source."""
        resumed = _RESUMED.fullmatch(self.function)
        return resumed[1] if resumed else self.function

    def __str__(self) -> str:
        name = self.function if self.function == self.own_function else f"{self.own_function}, after a graph break"
        return f"{name} ({self.filename}:{self.lineno})"


@dataclasses.dataclass(frozen=True)
class Recompile(Compile):
    """A compile of code that had been compiled before. It tells you why the earlier code would not do.

    >>> double = torch.compile(lambda x: x * 2, backend="eager")
    >>> with record_compiles() as record:
    ...     results = double(torch.ones(2)), double(torch.ones(2).double())
    >>> record.recompiles[0].reasons
    ["tensor 'x' dtype mismatch. expected Float, actual Double"]
    """

    #: The guard that failed, for each earlier compile.
    reasons: list[str] = dataclasses.field(hash=False)
    _is_dynamic: bool = dataclasses.field(default=False, repr=False, compare=False)

    @property
    def fix(self) -> str | None:
        """A likely cure, if one is known."""
        return recompile_fix(self.reasons, self._is_dynamic)

    def __str__(self) -> str:
        return f"{super().__str__()}: {'; '.join(self.reasons)}"


@dataclasses.dataclass(frozen=True)
class Fallback(Compile):
    """A frame that Dynamo gave up on. It explains code that looks compiled and runs at eager speed.

    >>> double = torch.compile(lambda x: x * 2, backend="eager")
    >>> with torch._dynamo.config.patch(recompile_limit=1), record_compiles() as record:
    ...     results = double(torch.ones(2)), double(torch.ones(2).double())
    >>> record.fallbacks[0].hit_recompile_limit
    True
    """

    #: Why Dynamo gave up.
    reason: str
    #: A likely cure, if one is known.
    fix: str | None = None
    #: A call that hits the limit is a fallback, and not a recompile.
    hit_recompile_limit: bool = False
    # Whether fake tensors could not get through the graph, as for a shape that depends on values.
    _is_untraceable: bool = dataclasses.field(default=False, repr=False, compare=False)

    def __str__(self) -> str:
        return f"{super().__str__()}: {self.reason}"


@dataclasses.dataclass(frozen=True)
class GraphBreak(Compile):
    """A place in the source where Dynamo had to end a graph. It tells you which line to rewrite.

    >>> def fold(x):
    ...     return x + 1 if x.sum() > 0 else x - 1
    >>> with record_compiles() as record:
    ...     result = torch.compile(fold, backend="eager")(torch.ones(2))
    >>> record.graph_breaks[0].reason
    'Data-dependent branching...'
    """

    #: What Dynamo could not trace.
    reason: str
    #: A likely cure, if one is known.
    fix: str | None = None
    # The calls that lead to it, outside torch, innermost first.
    _callers: tuple[Compile, ...] = dataclasses.field(default=(), repr=False, compare=False)

    @property
    def called_from(self) -> Compile | None:
        """For a break in an installed package, the innermost line of your own code that leads to it."""
        own = (caller for caller in self._callers if origin(caller.filename) is Origin.USER)
        return next(own, None) if origin(self.filename) is not Origin.USER else None

    def __str__(self) -> str:
        caller = f", called from {self.called_from}" if self.called_from else ""
        return f"{super().__str__()}{caller}: {self.reason}"


@dataclasses.dataclass(eq=False)
class CompileRecord:
    """What the compiler did during a ``record_compiles()`` block or a counting assertion. Print it for an overview.

    >>> with record_compiles() as record:
    ...     result = torch.compile(lambda x: x * 2, backend="eager")(torch.ones(2))
    >>> print(record)
    compiles: 1, recompiles: 0, graph breaks: 0, fallbacks: 0, graphs: 1
      compile      <lambda> (...)
    """

    #: Each frame that was compiled, recompiles included. A frame with nothing to compile is not listed.
    compiles: list[Compile] = dataclasses.field(default_factory=list)
    #: Those compiles whose code had been compiled before for the same model.
    recompiles: list[Recompile] = dataclasses.field(default_factory=list)
    #: One for each place in the source.
    graph_breaks: list[GraphBreak] = dataclasses.field(default_factory=list)
    #: The frames that Dynamo gave up on and ran eagerly.
    fallbacks: list[Fallback] = dataclasses.field(default_factory=list)
    #: The graphs that were handed to backends.
    graphs: list[GraphModule] = dataclasses.field(default_factory=list, repr=False)
    #: The source of each Python module that Inductor generated. That of a backward graph comes with that pass.
    generated_code: list[str] = dataclasses.field(default_factory=list, repr=False)
    # Frames that Dynamo began to trace, whatever came of them, and those that gave a graph.
    _attempts: list[Compile] = dataclasses.field(default_factory=list, repr=False)
    _with_graphs: list[Compile] = dataclasses.field(default_factory=list, repr=False)
    # Errors of the backend or of Dynamo itself, whether or not it then went on without the graph.
    _rejections: list[Fallback] = dataclasses.field(default_factory=list, repr=False)
    _break_places: set[Hashable] = dataclasses.field(default_factory=set, repr=False)
    # Where a cache had the result, a function that traces the graphs again.
    _aot_graphs: list[Any] = dataclasses.field(default_factory=list, repr=False)
    # Those of ``graphs`` that AOTAutograd went on with.
    _lowered: list[Any] = dataclasses.field(default_factory=list, repr=False)
    # What was seen of calls of code that had been compiled before, if there was any.
    _cached_calls: Any = dataclasses.field(default=None, repr=False)

    @property
    def aot_graphs(self) -> list[GraphModule]:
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
