"""The private torch API behind recording what follows Dynamo or replaces it: AOTAutograd, Inductor and export."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._base.patching import Patch, patched
from .._torch import bind, observing, passing_through, patch_config, resolve
from .sink import Sink

_STAGES = "torch._functorch._aot_autograd.graph_compile"
_SIMPLIFIED = "torch._dynamo.backends.common.aot_module_simplified"


def _as_it_is_now(module: Any) -> Any:
    """A backend goes on to rewrite the graph that it is given."""
    return resolve("torch.fx._lazy_graph_module._LazyGraphModule")(module, copy.deepcopy(module.graph))


def _trace_again(simplified: Any, module: Any, given: dict[str, Any], sink: Sink) -> None:
    """AOTAutograd's cache on disk holds no graphs, so they are made again if someone asks for them."""
    inputs = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    compilers = dict.fromkeys(("fw_compiler", "bw_compiler", "inference_compiler"), lambda graph, _: graph)
    context = resolve("torch._guards.TracingContext")(resolve("torch._guards.detect_fake_mode")(inputs))
    settings = patch_config({"torch._functorch.config.enable_autograd_cache": False})[0]
    with settings, resolve("torch._guards.tracing")(context), patched(_capturing(sink.aot_graph)):
        simplified(module, inputs, **given | compilers)


def _capturing(keep: Callable[[Any], None]) -> Iterator[Patch]:
    def inference(original: Any, state: Any, capture: Any, *args: Any, **kwargs: Any) -> Any:
        keep(_as_it_is_now(capture.graph_module))
        return original(state, capture, *args, **kwargs)

    def partition(original: Any, joint: Any, *args: Any, **kwargs: Any) -> Any:
        halves = original(joint, *args, **kwargs)
        latest[:] = map(_as_it_is_now, halves)  # those of subgraphs come first, and end up inside these
        return halves

    def training(original: Any, *args: Any, **kwargs: Any) -> Any:
        call, wrap = bind(original, *args, **kwargs), passing_through(partition)
        patches: list[Patch] = []
        if "partition_fn" in call.arguments:
            call.arguments["partition_fn"] = wrap(call.arguments["partition_fn"])
        else:
            patches.append((call.arguments["aot_state"].aot_config, "partition_fn", wrap))
        try:
            with patched(patches):
                return original(*call.args, **call.kwargs)
        finally:
            while latest:
                keep(latest.pop(0))

    latest: list[Any] = []
    stages = {f"{_STAGES}.aot_stage2_inference": inference, f"{_STAGES}.aot_stage2_autograd": training}
    return observing("record_compiles", stages)


class _Observer:
    def __init__(self, sink: Sink) -> None:
        self.sink = sink
        self.graphs_seen = 0

    def aot_graph(self, module: Any) -> None:
        self.graphs_seen += 1
        self.sink.aot_graph(module)

    def simplified(self, original: Any, module: Any, inputs: Any, **given: Any) -> Any:
        before = self.graphs_seen
        compiled = original(module, inputs, **given)
        if self.graphs_seen == before and isinstance(module, torch.fx.GraphModule):
            again = torch.set_grad_enabled(torch.is_grad_enabled())(_trace_again)
            self.sink.cached_aot_graphs(lambda sink: again(original, module, given, sink))
        return compiled

    def generated(self, original: Any, compiled: Any, *args: Any, **kwargs: Any) -> Any:
        """Inductor comes here with what it has just generated, and with what it has found in its cache."""
        self.sink.generated_code(compiled.source_code)
        return original(compiled, *args, **kwargs)

    def export(self, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        with self.sink.muted():
            program = original(model, *args, **kwargs)
        self.sink.export(model, program.graph_module)
        return program


def observe(sink: Sink) -> Iterator[Patch]:
    observer = _Observer(sink)
    methods: dict[str, Callable[..., Any]] = {
        _SIMPLIFIED: observer.simplified,
        "torch._inductor.output_code.CompiledFxGraph.post_compile": observer.generated,
        "torch.export._trace._export": observer.export,
    }
    yield from observing("record_compiles", methods)
    yield from _capturing(observer.aot_graph)
