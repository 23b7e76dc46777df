"""The private torch API behind recording what follows Dynamo or replaces it: AOTAutograd, Inductor and export."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..._base.gate import Feature, bind, patched_config, patches_at, resolve
from ..._base.patching import Patch, passing_through, patched
from . import sink
from .dynamo import LOSS
from .events import Compile

_STAGES = "torch._functorch._aot_autograd.graph_compile"
_SIMPLIFIED = "torch._dynamo.backends.common.aot_module_simplified"
_GENERATED = "torch._inductor.output_code.CompiledFxGraph.post_compile"
_EXPORT = "torch.export._trace._export"
_COMPILERS = "fw_compiler", "bw_compiler", "inference_compiler"
_NO_CACHE = {"torch._functorch.config.enable_autograd_cache": False}
_OBSERVING = Feature(
    LOSS,
    [
        *(_SIMPLIFIED, _GENERATED, _EXPORT, f"{_STAGES}.aot_stage2_inference", f"{_STAGES}.aot_stage2_autograd"),
        *(f"torch._guards.{name}" for name in ("TracingContext", "detect_fake_mode", "tracing")),
        "torch.fx._lazy_graph_module._LazyGraphModule",
    ],
)


def _as_it_is_now(module: Any) -> Any:
    """Copy a graph, as a backend goes on to rewrite the one that it is given."""
    return resolve("torch.fx._lazy_graph_module._LazyGraphModule")(module, copy.deepcopy(module.graph))


def _trace_again(simplified: Any, module: Any, given: dict[str, Any]) -> list[Any]:
    """Make AOTAutograd's graphs again for someone who asks for them, as its cache on disk holds none."""
    inputs = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    compilers = dict.fromkeys(_COMPILERS, lambda graph, _: graph)
    context = resolve("torch._guards.TracingContext")(resolve("torch._guards.detect_fake_mode")(inputs))
    settings = patched_config(_NO_CACHE)
    graphs: list[Any] = []
    with sink.muted(), settings, resolve("torch._guards.tracing")(context), patched(_capturing(graphs.append)):
        simplified(module, inputs, **given | compilers)
    return graphs


def _capturing(keep: Callable[[Any], None]) -> list[Patch]:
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
    stages = {"aot_stage2_inference": inference, "aot_stage2_autograd": training}
    return patches_at({f"{_STAGES}.{name}": passing_through(stage) for name, stage in stages.items()})


@contextlib.contextmanager
def with_aot_compilers(choose: Callable[[str, Any], Any]) -> Iterator[None]:
    """Have AOTAutograd call what ``choose`` gives for each of a backend's compilers, such as its ``bw_compiler``."""

    def stage(original: Any, *args: Any, **kwargs: Any) -> Any:
        call = bind(original, *args, **kwargs)
        holder = call.arguments if "partition_fn" in call.arguments else vars(call.arguments["aot_state"].aot_config)
        holder.update({name: choose(name, holder[name]) for name in _COMPILERS if holder.get(name)})
        return original(*call.args, **call.kwargs)

    stages = {f"{_STAGES}.aot_stage2_{name}": passing_through(stage) for name in ("inference", "autograd")}
    with patched(patches_at(stages)), patched_config(_NO_CACHE):
        yield


class _LoweringObserver:
    def __init__(self) -> None:
        self.graphs_seen = 0

    def aot_graph(self, module: Any) -> None:
        self.graphs_seen += 1
        self._emit(module)

    def _emit(self, graph_or_tracer: Any) -> None:
        for record in sink.records():
            record._aot_graphs.append(graph_or_tracer)
            record._lowered += record.graphs[-1:]

    def simplified(self, original: Any, module: Any, inputs: Any, **given: Any) -> Any:
        before = self.graphs_seen
        compiled = original(module, inputs, **given)
        if self.graphs_seen == before and isinstance(module, torch.fx.GraphModule):
            again = torch.set_grad_enabled(torch.is_grad_enabled())(_trace_again)
            self._emit(lambda: again(original, module, given))
        return compiled

    def generated(self, original: Any, compiled: Any, *args: Any, **kwargs: Any) -> Any:
        """Note the source.

        Inductor comes here with what it has just generated, and with what it has found in its cache.
        """
        sink.emit("generated_code", compiled.source_code)
        return original(compiled, *args, **kwargs)

    def export(self, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        """Note an export as one compile. How it uses Dynamo inside differs between releases."""
        with sink.muted():
            program = original(model, *args, **kwargs)
        code = getattr(inspect.unwrap(model.forward), "__code__", None)
        event = Compile(type(model).__name__, *((code.co_filename, code.co_firstlineno) if code else ("", 0)))
        sink.emit("_attempts", event)
        sink.emit_compile(event)
        sink.emit("graphs", program.graph_module)
        return program


def patches() -> list[Patch]:
    _OBSERVING.require()
    observer = _LoweringObserver()
    methods: dict[str, Any] = {
        _SIMPLIFIED: observer.simplified,
        _GENERATED: observer.generated,
        _EXPORT: observer.export,
    }
    wraps = {path: passing_through(method) for path, method in methods.items()}
    return [*patches_at(wraps), *_capturing(observer.aot_graph)]
