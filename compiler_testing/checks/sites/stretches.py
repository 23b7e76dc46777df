"""Cutting a graph into stretches that can be lowered by themselves, and finding the shortest that fails."""

from __future__ import annotations

import bisect
import copy
import dataclasses
import inspect
import operator
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ..._base.origin import is_library_file
from ..comparison.copying import Call, Copier
from ..recording.operators import called_by
from .site import Search

#: Gives the callable that a backend makes of a stretch.
Lower = Callable[[GraphModule], Callable[..., Any]]
#: Says whether some nodes bring the failure about.
Fails = Callable[[Sequence[Node]], bool]

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_MAX_NAMED = 6
_inputs, _users = operator.attrgetter("all_input_nodes"), operator.attrgetter("users")


def unlowered(stretch: GraphModule) -> GraphModule:
    return stretch


def _sets_a_mode(node: Node) -> bool:
    """Whether a node enters or leaves something such as ``no_grad`` or autocast."""
    is_valueless = node.meta.get("example_value", node.meta.get("val")) is None
    return node.op == "call_function" and is_valueless and all(map(_sets_a_mode, node.all_input_nodes))


class Stretches:
    """A graph, which is left as it is."""

    def __init__(self, graph: GraphModule, modes: Collection[str] | None = None) -> None:
        """``modes`` names the nodes that change a mode, for a graph that has lost its example values."""
        self._graph, self._placeholders = graph, graph.graph.find_nodes(op="placeholder")
        self._results = graph.graph.output_node().all_input_nodes
        nodes = [node for node in graph.graph.nodes if node.op in ("call_function", "call_method", "call_module")]
        self._modes = {node for node in nodes if (_sets_a_mode(node) if modes is None else node.name in modes)}
        #: The operators, in their order. A module that is called for no result only checks an export's inputs.
        self.nodes = [node for node in nodes if node not in self._modes and (node.users or node.op != "call_module")]

    def _module(self, nodes: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node]) -> GraphModule:
        """Make a graph of some nodes. It has all the changes of mode, so that each node runs as it did."""
        graph, chosen = torch.fx.Graph(), {*nodes, *self._modes}
        copies = {node: graph.placeholder(f"{node.name}_") for node in inputs}
        for node in self._graph.graph.nodes:
            is_needed = node.op == "get_attr" and (node in outputs or not chosen.isdisjoint(node.users))
            if node in chosen or is_needed:
                copies[node] = graph.node_copy(node, copies.__getitem__)
                copies[node].type = None
                for key in ("example_value", "val"):  # fake tensors, which cannot be copied
                    copies[node].meta.pop(key, None)
        graph.output(tuple(copies[node] for node in outputs))
        return GraphModule(self._graph, graph)

    def whole(self) -> GraphModule:
        """Give a graph that takes and returns tensors in a row."""
        return self._module(self.nodes, self._placeholders, self._results)

    def _parts(self, nodes: Sequence[Node]) -> list[tuple[GraphModule, list[Node], list[Node]]]:
        """Split the graph into what precedes some nodes, those, and the rest, each with its inputs and outputs."""
        names = {node.name for node in nodes}  # they may be those of another trace of the same code
        chosen = [node for node in self.nodes if node.name in names]
        later = _reached(self.nodes, set(chosen), _inputs) | set(self.nodes[self.nodes.index(chosen[-1]) :])
        before = [node for node in self.nodes if node not in later]
        after = [node for node in self.nodes if node in later and node.name not in names]
        parts = []
        for part in (before, chosen, after):
            inside = set(part)
            used = dict.fromkeys(other for node in part for other in node.all_input_nodes)
            inputs = [node for node in used if node not in inside and node.op != "get_attr"]
            outputs = [node for node in part if not inside.issuperset(node.users)]
            parts.append((self._module(part, inputs, outputs), inputs, outputs))
        return parts

    def spliced(self, nodes: Sequence[Node], lower: Lower) -> Callable[..., tuple[Any, ...]]:
        """Give a callable like ``whole``, in which some nodes are lowered together."""
        parts = self._parts(nodes)
        callables: Sequence[Callable[..., Any]] = parts[0][0], lower(parts[1][0]), parts[2][0]

        def run(*values: Any) -> tuple[Any, ...]:
            known = dict(zip(self._placeholders, values, strict=True))
            known |= {
                node: operator.attrgetter(str(node.target))(self._graph)
                for node in self._results
                if node.op == "get_attr"
            }
            for call, (_, inputs, outputs) in zip(callables, parts, strict=True):
                results = call(*(known[node] for node in inputs))
                known.update(zip(outputs, results, strict=False))  # a runtime may give what it wrote to as well
            return tuple(known[node] for node in self._results)

        return run

    def with_stretch_lowered(self, nodes: Sequence[Node], lower: Lower) -> GraphModule:
        """Give the same as ``spliced``, but as a module with the graph's own signature and state."""
        spliced, graph = self.spliced(nodes, lower), self._graph.graph

        def forward(*args: Any, **kwargs: Any) -> Any:
            call = inspect.signature(self._graph.forward).bind(*args, **kwargs)
            known = dict(zip(self._results, spliced(*graph.process_inputs(*call.args)), strict=True))
            return graph.process_outputs(torch.fx.map_arg(graph.output_node().args[0], known.__getitem__))

        module = copy.copy(self._graph)
        module.forward = forward
        return module

    def cut(self, nodes: Sequence[Node], values: Sequence[Any]) -> tuple[Stretches, list[Any]]:
        """Give a graph of some nodes alone, and its inputs as they are when the whole is given some values."""
        found: list[tuple[Stretches, list[Any]]] = []

        def note(stretch: GraphModule) -> Callable[..., Any]:
            def run(*inputs: Any) -> Any:
                found.append((Stretches(stretch, {node.name for node in self._modes}), copies_of(inputs)))
                return stretch(*inputs)

            return run

        self.spliced(nodes, note)(*copies_of(values))
        return found[0]

    def shortest_failing(self, fails: Fails, search: Search) -> list[Node]:
        """Find the first stretch that fails and from which neither end can be dropped. It is empty if none fails."""
        known: dict[tuple[int, int], bool] = {}

        def is_failing(start: int, end: int) -> bool:
            if (start, end) not in known:
                search.check_time()
                known[start, end] = start < end and fails(self.nodes[start:end])
            return known[start, end]

        # Halves are quick to compile, and lead to an operator that is wrong by itself.
        start, end = 0, len(self.nodes)
        while end - start > 1:
            middle = (start + end) // 2
            if is_failing(start, middle):
                end = middle
            elif is_failing(middle, end):
                start = middle
            else:
                break
        if not is_failing(start, end):
            return []
        if end - start > 1:
            end = _first_true(start + 1, end, lambda end: is_failing(start, end))
            if start and is_failing(0, end - 1):  # it depends on what comes before the half
                start, end = 0, _first_true(1, end - 1, lambda end: is_failing(0, end))
            start = end - 1 if is_failing(end - 1, end) else start
            start = _first_true(start + 1, end, lambda start: not is_failing(start, end)) - 1
        return self._without_bystanders(self.nodes[start:end], fails)

    def _without_bystanders(self, nodes: list[Node], fails: Fails) -> list[Node]:
        """Drop the nodes that are not on the way from the first to the last, if it fails without them."""
        between = _reached(nodes, {nodes[0]}, _inputs) & _reached(nodes[::-1], {nodes[-1]}, _users)
        kept = [node for node in nodes if node in between]
        return kept if kept and kept != nodes and fails(kept) else nodes


def copies_of(values: Sequence[Any]) -> list[Any]:
    return list(Copier(None, [Call(tuple(values), {})]).copy().calls[0].args)


def _reached(nodes: Sequence[Node], starts: set[Node], sources: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """Give some nodes, and all that they lead to in the order of a list."""
    found = set(starts)
    for node in nodes:
        if not found.isdisjoint(sources(node)):
            found.add(node)
    return found


def _first_true(low: int, high: int, is_true: Callable[[int], bool]) -> int:
    """Bisect for the first number from ``low`` on that is true, given that ``high`` is."""
    return bisect.bisect_left(range(high), True, lo=low, key=is_true)


def _name(node: Node) -> str:
    return str(next(called_by(node), node.target))


def _line(node: Node) -> tuple[str, int] | tuple[None, None]:
    frames = [(file, int(line)) for file, line in _FRAME.findall(node.stack_trace or "")]
    return next((frame for frame in reversed(frames) if not is_library_file(frame[0])), (None, None))


def name_operators(search: Search, nodes: Sequence[Node], module: str | None, is_in_gradients: bool) -> None:
    """Add a stretch that has failed to what a search has established."""
    assert search.site is not None
    names = list(map(_name, nodes))
    if len(names) > _MAX_NAMED:
        names[_MAX_NAMED // 2 : -_MAX_NAMED // 2] = ["..."]
    file, line = _line(nodes[-1])
    search.site = dataclasses.replace(search.site, op=", ".join(names), module=module, file=file, line=line)
    if is_in_gradients:
        search.notes.append("It shows in the backward pass of that, and not in its result.")
    if len(nodes) > 1:
        search.notes.append(f"No shorter stretch fails than these {len(nodes)} operators, compiled together:")
        for node in nodes if len(nodes) <= _MAX_NAMED else [nodes[0], nodes[-1]]:
            file, line = _line(node)
            search.notes.append(f"  {_name(node)}" + (f" ({file}:{line})" if file else ""))
