"""Cutting a graph into stretches that can be compared with eager by themselves, and finding the shortest that fails."""

from __future__ import annotations

import bisect
import dataclasses
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .._base.origin import is_library_file
from ..comparison.copying import Call, Copier
from ..recording.operators import called_by
from .site import Search

#: Says whether a graph, given its inputs, fails as the whole did.
Fails = Callable[[GraphModule, tuple[Any, ...]], bool]

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_MAX_NAMED = 6
_inputs, _users = operator.attrgetter("all_input_nodes"), operator.attrgetter("users")


def _sets_a_mode(node: Node) -> bool:
    """Whether a node enters or leaves something such as ``no_grad`` or autocast."""
    is_valueless = node.meta.get("example_value", node.meta.get("val")) is None
    return node.op == "call_function" and is_valueless and all(map(_sets_a_mode, node.all_input_nodes))


class Stretches:
    """A graph with the inputs of one call."""

    def __init__(self, graph: GraphModule, inputs: Sequence[Any]) -> None:
        self._graph, self._copier = graph, Copier(None, [Call(tuple(inputs), {})])
        nodes = [node for node in graph.graph.nodes if node.op in ("call_function", "call_method", "call_module")]
        self._modes = set(filter(_sets_a_mode, nodes))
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

    def cut(self, nodes: Sequence[Node]) -> tuple[GraphModule, tuple[Any, ...]]:
        """Give a graph of some nodes, and its inputs as eager computes them. It returns what other nodes use."""
        chosen = set(nodes)
        used = dict.fromkeys(other for node in nodes for other in node.all_input_nodes)
        inputs = [node for node in used if node not in chosen and node.op != "get_attr"]
        outputs = [node for node in nodes if not chosen.issuperset(node.users)]
        later = _reached(self.nodes, chosen, _inputs)
        earlier = [node for node in self.nodes[: self.nodes.index(nodes[-1])] if node not in later]
        prefix = self._module(earlier, self._graph.graph.find_nodes(op="placeholder"), inputs)
        return self._module(nodes, inputs, outputs), prefix(*self._copier.copy().calls[0].args)

    def shortest_failing(self, fails: Fails, search: Search) -> list[Node]:
        """Find the first stretch that fails and from which neither end can be dropped. It is empty if none fails."""
        known: dict[tuple[int, int], bool] = {}

        def is_failing(start: int, end: int) -> bool:
            if (start, end) not in known:
                search.check_time()
                known[start, end] = start < end and fails(*self.cut(self.nodes[start:end]))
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
            start = _first_true(start + 1, end, lambda start: not is_failing(start, end)) - 1
        return self._without_bystanders(self.nodes[start:end], fails)

    def _without_bystanders(self, nodes: list[Node], fails: Fails) -> list[Node]:
        """Drop the nodes that are not on the way from the first to the last, if it fails without them."""
        between = _reached(nodes, {nodes[0]}, _inputs) & _reached(nodes[::-1], {nodes[-1]}, _users)
        kept = [node for node in nodes if node in between]
        return kept if kept and kept != nodes and fails(*self.cut(kept)) else nodes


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


def name_operators(search: Search, nodes: Sequence[Node], module: str | None, kind: str) -> None:
    """Add a stretch that has failed to what a search has established."""
    assert search.site is not None
    names = list(map(_name, nodes))
    if len(names) > _MAX_NAMED:
        names[_MAX_NAMED // 2 : -_MAX_NAMED // 2] = ["..."]
    file, line = _line(nodes[-1])
    search.site = dataclasses.replace(search.site, op=", ".join(names), module=module, file=file, line=line)
    if kind == "gradients":
        search.notes.append("It is the backward pass of that which is wrong.")
    if len(nodes) > 1:
        search.notes.append(f"No shorter stretch fails than these {len(nodes)} operators, compiled together:")
        for node in nodes if len(nodes) <= _MAX_NAMED else [nodes[0], nodes[-1]]:
            file, line = _line(node)
            search.notes.append(f"  {_name(node)}" + (f" ({file}:{line})" if file else ""))
