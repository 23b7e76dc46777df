"""``assert_ops``."""

from __future__ import annotations

import collections
import inspect
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from ..._base.introspection import is_foreign
from ..recording.events import CompileRecord
from ..recording.messages import may_hide_operators
from ..recording.operators import IDENTIFYING, Operator, aten_operators, called_by, identify
from .counts import NOTHING_COMPILED, listing

__unittest = True


class _Use(NamedTuple):
    operator: Operator
    node: torch.fx.Node
    #: Whether ATen graphs show what became of this call, so that its name need not be taken for an operator's.
    is_lowered: bool

    def matches(self, wanted: Operator) -> bool:
        found = self.operator
        if wanted.function is not None:
            return wanted.function is found.function or (
                wanted.name is not None and wanted.name in (found.name, found.plain_name)
            )
        if found.overload is None and self.is_lowered and str(found.name).startswith("aten::"):
            return False
        return wanted.name == found.name and (
            None in (wanted.overload, found.overload) or wanted.overload == found.overload
        )

    def __str__(self) -> str:
        frames = [line.strip() for line in (self.node.stack_trace or "").splitlines() if 'File "' in line]
        return f"{self.operator}, as node {self.node.name}" + (f" ({frames[-1]})" if frames else "")


def operators_in(keyword: str, given: Any) -> list[Operator]:
    is_one = callable(given) or isinstance(given, str) or not isinstance(given, Iterable)
    found = []
    for item in [given] if is_one else given:
        operator = identify(item)
        if operator is None:
            examples = "torch.ops.aten.mm, torch.ops.aten.add.Tensor or torch.sin"
            raise TypeError(f"{keyword} takes operators such as {examples}; got {item!r}.")
        found.append(operator)
    return found


def _nodes(graphs: Iterable[GraphModule]) -> Iterator[Any]:
    for graph in graphs:
        for module in graph.modules():  # the branches of a cond, and the like
            inner = getattr(module, "graph", None)
            if isinstance(inner, torch.fx.Graph):
                yield from inner.nodes


def _graphs(source: Any) -> tuple[list[GraphModule], list[GraphModule]]:
    """Return those that were captured, and the ATen graphs that were made from them."""
    if isinstance(source, CompileRecord):
        if not source.graphs and not source.aot_graphs:
            raise AssertionError(NOTHING_COMPILED)
        return source.graphs, source.aot_graphs
    if not isinstance(source, ExportedProgram | GraphModule):
        kinds = "a record from record_compiles(), a GraphModule or an ExportedProgram"
        raise TypeError(f"source must be {kinds}; got {type(source).__name__}.")
    return [source.graph_module if isinstance(source, ExportedProgram) else source], []


def _closed_modules(graphs: list[GraphModule]) -> list[str]:
    called = [
        node.graph.owning_module.get_submodule(node.target) for node in _nodes(graphs) if node.op == "call_module"
    ]
    names = {type(module).__name__ for module in called if not hasattr(module, "graph")}
    # Those that allow_in_graph has put there.
    functions = [node.target for node in _nodes(graphs) if node.op == "call_function"]
    names |= {fn.__name__ for fn in functions if inspect.isfunction(fn) and not is_foreign(fn.__module__)}
    return sorted(names - {"GuardsFn"})  # with which an exported module checks its inputs


def _why_presence_is_unknown(wanted: list[Operator], uses: list[_Use]) -> Iterator[str]:
    for operator in wanted:
        overloads = {use.operator.overload for use in uses if use.matches(operator)}
        if operator.overload not in (None, "default", *overloads):
            yield (
                f"The graphs do not say whether it is {operator} or another overload that they call. "
                'Leave the overload out, or use ATen graphs, such as an export or backend="aot_eager" gives.'
            )


def _inside_calls(graph: GraphModule, unwanted: list[Operator]) -> Iterator[str]:
    """Name the ATen operators that one of Dynamo's graphs calls in other words, as ``x @ y`` calls ``mm``."""
    try:
        called = aten_operators(graph) if unwanted else []
    except Exception as error:
        yield f"assert_ops() cannot see the ATen operators of a graph ({error!r:.200}). Use the backend 'aot_eager'."
        return
    for operator in unwanted:
        if any(found.name == operator.name and operator.overload in (None, found.overload) for found in called):
            yield f"{operator} is called inside a call that Dynamo's graph has not lowered."


def _why_absence_is_unknown(unwanted: list[Operator], uses: list[_Use], source: Any) -> Iterator[str]:
    captured, lowered = _graphs(source)
    if any(use.operator.overload for use in uses) and not lowered:
        for operator in unwanted:
            if operator.name is None and operator.is_torchs:
                yield f"{operator} is no operator, so ATen graphs never show it. Name those that it calls."
    if closed := _closed_modules([graph for graph in captured if graph not in getattr(source, "_lowered", ())]):
        names = ", ".join(closed)
        yield f"assert_ops() cannot see what these modules or functions call: {names}. Export the model instead."
    for graph in captured:
        if graph not in getattr(source, "_lowered", ()):
            yield from _inside_calls(graph, [operator for operator in unwanted if operator.function is None])
    if getattr(getattr(source, "_cached_calls", None), "has_run_warm_code", False):
        yield "assert_ops() cannot see the code that was compiled before the block. Call torch.compiler.reset() first."
    if isinstance(source, CompileRecord):
        breaks = [found for found in source.graph_breaks if may_hide_operators(found.reason)]
        if eager := [*source.fallbacks, *breaks]:
            yield listing("assert_ops() cannot see what was called outside the graphs, by:", eager)
            yield "Remove the cause. To ask about one graph alone, pass an item of record.graphs or record.aot_graphs."


def assert_ops(source: Any, *, has: Any = (), lacks: Any = ()) -> None:
    """Assert that the graphs of ``source`` call all of ``has`` and none of ``lacks``.

    Use it to show that a rewrite or a decomposition happened, without a snapshot that changes with torch.
    ``source`` is a :class:`CompileRecord`, a ``GraphModule`` or an ``ExportedProgram``. An operator is an overload,
    such as ``aten.add.Tensor``, a packet, such as ``aten.add``, which stands for all its overloads, or a function.

    >>> program = torch.export.export(torch.nn.Linear(2, 2), (torch.ones(3, 2),)).run_decompositions()
    >>> assert_ops(program, has=[torch.ops.aten.addmm], lacks=[torch.ops.aten.linear])
    """
    IDENTIFYING.require()
    wanted, unwanted = operators_in("has", has), operators_in("lacks", lacks)
    if not wanted and not unwanted:
        raise ValueError("assert_ops() was given nothing to check. Pass operators as has= or lacks=.")
    captured, lowered = _graphs(source)
    uses = [
        _Use(found, node, graph in getattr(source, "_lowered", ()))
        for graph in captured + lowered
        for node in _nodes([graph])
        for found in called_by(node)
    ]

    lines = [f"{operator} is missing" for operator in wanted if not any(use.matches(operator) for use in uses)]
    for operator in unwanted:
        if found := [use for use in uses if use.matches(operator)]:
            lines.append(f"{operator} is called {len(found)} time(s), first by {found[0]}")
    if lines:
        counts = collections.Counter(str(use.operator) for use in uses)
        present = ", ".join(f"{name} x{count}" for name, count in sorted(counts.items())) or "nothing"
        raise AssertionError("\n".join([*lines, f"The graphs call: {present}"]))

    unknown = list(_why_presence_is_unknown(wanted, uses))
    if unwanted:
        unknown += _why_absence_is_unknown(unwanted, uses, source)
    if unknown:
        raise AssertionError("\n".join(unknown))
