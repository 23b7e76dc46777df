"""Putting another backend in the place of Dynamo's, and noting each graph as it runs. This is private API of torch."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from ..._base.gate import Feature, load_dynamo, patches_at, resolve
from ..._base.origin import Origin, origin
from ..._base.patching import passing_through, patched
from ..comparison import walk
from ..comparison.variations import present_modes
from .stretches import Lower, Stretches, copies_of

_CALL, _LOOK_UP = "torch._dynamo.output_graph.OutputGraph.call_user_compiler", "torch._dynamo.lookup_backend"
SWAPPING = Feature("A failed comparison cannot find its site", [_CALL, _LOOK_UP])


class GraphRun(NamedTuple):
    """One call of one of Dynamo's graphs."""

    graph: GraphModule
    #: Copies, as they were before the call.
    inputs: tuple[Any, ...]
    #: The backend that it was meant for.
    backend: Any
    #: Gives the modes that it ran under.
    modes: Callable[[], contextlib.AbstractContextManager[object]]
    #: By node, the modules that it is called in, innermost first.
    modules: dict[Node, list[torch.nn.Module]]
    #: The index of the comparison's call in which it ran.
    call: int

    def module_of(self, names: Mapping[torch.nn.Module, str], node: Node) -> str | None:
        """Name the innermost module of a node that is part of the model."""
        return next((names[module] for module in self.modules[node] if module in names), None)

    @property
    def is_dynamic(self) -> bool:
        values = [node.meta.get("example_value") for node in self.graph.graph.find_nodes(op="placeholder")]
        return any(isinstance(value, torch.SymInt) for value in values)


@contextlib.contextmanager
def with_backend(choose: Callable[[Any], Any]) -> Iterator[None]:
    """Compile each graph with what ``choose`` gives for its own backend, however the code was wrapped."""

    def call(original: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
        own, output.compiler_fn = output.compiler_fn, resolve(_LOOK_UP)(choose(output.compiler_fn))
        try:
            return original(output, *args, **kwargs)
        finally:
            output.compiler_fn = own

    with patched(patches_at({_CALL: passing_through(call)})):
        yield


def _follow(source: str, frame: FrameType) -> Any:
    """Find what Dynamo means by a source such as ``L['self'].layers.1``, or give None."""
    scope, *steps = re.findall(r"\w+", source)
    value: Any = {"L": frame.f_locals, "G": frame.f_globals}.get(scope)
    try:
        for step in steps:
            if isinstance(value, Mapping):
                value = value[step]
            else:
                value = value[int(step)] if isinstance(value, list | tuple) else getattr(value, step)
    except (AttributeError, LookupError, ValueError):
        return None
    return value


def _modules_of(graph: GraphModule) -> dict[Node, list[torch.nn.Module]]:
    """Find the modules of each node from the frames that are running, as one graph may serve many layers."""
    wrappers = vars(load_dynamo().eval_frame)
    frames = [
        frame
        for frame, _ in traceback.walk_stack(sys._getframe())
        if frame.f_globals is not wrappers and origin(frame.f_code.co_filename) is not Origin.OURS
    ]
    owners = (frame.f_locals.get("self") for frame in frames)
    around = next((owner for owner in owners if isinstance(owner, torch.nn.Module)), None)

    found = {}
    for node in graph.graph.nodes:
        sources = [source for source, _ in node.meta.get("nn_module_stack", {}).values()]
        modules = [_follow(source, frames[0]) for source in reversed(sources)] if sources else [around]
        found[node] = [module for module in modules if isinstance(module, torch.nn.Module)]
    return found


def noting_runs(runs: list[GraphRun], call: Callable[[], int], backend: Any) -> Any:
    """Make a backend that runs each graph as it is, and adds each such run to a list."""

    def noting(graph: GraphModule, example_inputs: Any) -> Any:
        def run(*inputs: Any) -> Any:
            copies, devices = tuple(copies_of(inputs)), {x.device.type for x in inputs if isinstance(x, torch.Tensor)}
            runs.append(GraphRun(graph, copies, backend, present_modes(devices), _modules_of(graph), call()))
            return graph.forward(*inputs)

        return run

    return noting


def splicing(numbers: Sequence[int], nodes: Sequence[Node], lower: Lower) -> Callable[[Any], Any]:
    """Choose backends that run each graph as it is, but for some nodes in the runs with given numbers."""
    runs, is_inside = itertools.count(), False

    def backend(graph: GraphModule, example_inputs: Any) -> Any:
        spliced = functools.cache(lambda: Stretches(graph).with_stretch_lowered(nodes, lower))

        def run(*inputs: Any) -> Any:
            nonlocal is_inside
            if next(runs) not in numbers:
                return graph.forward(*inputs)
            is_inside = True
            try:
                with torch.compiler.set_stance("default"):  # a further call may have forbidden compiles
                    return spliced()(*inputs)
            finally:
                is_inside = False

        return run

    return lambda own: own if is_inside else backend


def module_names(roots: Mapping[str, Any]) -> dict[torch.nn.Module, str]:
    """Name each module that can be reached, from the outermost module that has it."""
    names: dict[torch.nn.Module, str] = {}
    for model in walk.outermost_modules(roots):
        for name, module in model.named_modules():
            names.setdefault(module, name.replace("_orig_mod.", "").removesuffix("_orig_mod").rstrip("."))
    return names
