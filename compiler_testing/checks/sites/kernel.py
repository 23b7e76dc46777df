"""Finding the ATen operator that a backend gets wrong, among those that AOTAutograd makes of a failing stretch."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ..comparison.criteria import Criteria
from ..recording.lowering import with_aot_compilers
from ..recording.operators import called_by, signature
from .probes import Calls, GraphProbe, Symptom
from .reproducer import Lowering, Reproducer
from .site import Search
from .stretches import Lower, Stretches, copies_of


@dataclasses.dataclass
class _AtenGraph:
    """A graph that AOTAutograd has made for one of the backend's compilers, and the inputs of its calls."""

    graph: GraphModule
    role: str
    compiler: Any
    calls: list[Sequence[Any]] = dataclasses.field(default_factory=list)

    def run(self, *inputs: Any) -> Any:
        self.calls.append(copies_of([x.detach() if isinstance(x, torch.Tensor) else x for x in inputs]))
        return self.graph(*inputs)


def _aten_graphs(run: Callable[[], bool]) -> list[_AtenGraph]:
    """Run a stretch with torch's own kernels in the place of the backend's. If it still fails, none is to blame."""
    found: list[_AtenGraph] = []

    def compile_noting(role: str, own: Any, graph: GraphModule, example_inputs: Any) -> Any:
        found.append(_AtenGraph(graph, role, own))
        return found[-1].run

    with with_aot_compilers(lambda role, own: functools.partial(compile_noting, role, own)):
        return [] if run() else [graph for graph in found if graph.calls]


def _signatures(graph: GraphModule, inputs: Sequence[Any]) -> Iterator[str]:
    interpreter = torch.fx.Interpreter(graph, garbage_collect_values=False)
    interpreter.run(*copies_of(inputs))
    for node in graph.graph.nodes:
        if any(found.function is None for found in called_by(node)):  # and not getitem, or arithmetic on sizes
            yield signature(str(node.target), *interpreter.fetch_args_kwargs_from_env(node))


def name_kernel(
    stretch: Stretches,
    calls: Calls,
    lower: Lower,
    lowering: Lowering,
    criteria: Criteria,
    symptom: Symptom,
    search: Search,
) -> None:
    """Add the kernel to a search's site, and make it the reproducer if it fails as a graph by itself."""
    whole = GraphProbe(stretch, calls, criteria, symptom)
    if "gradients" in symptom.kinds:  # which are the results of the backward graph
        symptom = Symptom(frozenset(["values"]))
    for aten in reversed(_aten_graphs(lambda: whole.fails(lower, stretch.nodes))):
        stretches = Stretches(aten.graph)
        probe = GraphProbe(stretches, aten.calls, criteria, symptom)

        def fails_in_its_role(nodes: Sequence[Node], aten: _AtenGraph = aten, probe: GraphProbe = probe) -> bool:
            with with_aot_compilers(lambda *_: aten.compiler):
                return probe.fails(lower, nodes)

        nodes = stretches.shortest_failing(functools.partial(probe.fails, lower), search)
        fails_by_itself = bool(nodes)
        if not nodes and aten.role != "inference_compiler":  # a backend may have other kernels for training
            nodes = stretches.shortest_failing(fails_in_its_role, search)
        if nodes:
            cuts = [stretches.cut(nodes, inputs) for inputs in aten.calls]
            graph, kernel_calls = cuts[0][0].whole(), [inputs for _, inputs in cuts]
            kernel = "; ".join(_signatures(graph, kernel_calls[-1]))
            assert search.site is not None
            search.site = dataclasses.replace(search.site, kernel=kernel or None)
            where = " of the backward pass" if aten.role == "bw_compiler" else ""
            search.notes += [f"The kernel{where} is {kernel}"] if kernel else []
            if fails_by_itself:
                search.reproducer = Reproducer.of(graph, kernel_calls, lowering, criteria, symptom.kinds)
            return
