"""torch's caches in memory, which are emptied before and after a scope."""

from __future__ import annotations

import operator
import sys
from typing import Any

import torch

from ..._base.gate import CLEARED_METRICS, Feature, lazy
from ..._base.introspection import was_imported
from ...report.events import CompileCost
from ...report.runner import current_runner, log
from ..row import Policy, Row
from . import torchscript

_UTILS = "torch._dynamo.utils"
_utils, _frames, _logging = lazy(_UTILS), lazy("torch._dynamo.eval_frame"), lazy("torch._logging._internal")


def _cache(name: str, clear: Any, api: str = "", needs: tuple[str, ...] = ()) -> Row:
    return Row(name, None, clear, Policy.CLEAR, needs=needs, api=api or clear)


def _clear_counters() -> None:
    for name, counts in _utils().counters.items():
        log.debug("Dynamo counters[%r]: %s", name, counts.most_common())
    _utils().counters.clear()


def _cost(metric: Any) -> CompileCost:
    facts = ("co_filename", "co_firstlineno", "co_name", "is_forward", "graph_op_count", "graph_node_shapes")
    return CompileCost(repr([getattr(metric, fact, None) for fact in facts]), (metric.duration_us or 0) / 1e6)


def _clear_metrics() -> None:
    if recorded := list(_utils().get_compilation_metrics()):
        CLEARED_METRICS.extend(recorded)
        _utils().clear_compilation_metrics()
        for metric in recorded:
            current_runner().emit(_cost(metric))


def _clear_example_inputs() -> None:
    if _frames()._EXAMPLE_INPUTS:
        _frames()._EXAMPLE_INPUTS.clear()


def _forget_logged_messages() -> None:
    _utils().reset_graph_break_dup_checker()
    _logging().warning_once.cache_clear()


_DTENSOR = "torch.distributed.tensor"
_PROPAGATOR = f"{_DTENSOR}.DTensor._op_dispatcher.sharding_propagator"
_CACHED_BY_MESH = [
    f"{_PROPAGATOR}.propagate_op_sharding.cache",
    f"{_DTENSOR}._redistribute._gen_transform_infos",
    f"{_DTENSOR}._collective_utils.MeshTopoInfo.build_from_mesh",
]
_CLEAR_NEWER_SHARDINGS = [
    "torch._C._clear_DTensor_sharding_propagator_cache",
    f"{_DTENSOR}._redistribute.clear_redistribute_planner_cache",
]
_STALE_MESH = "A DTensor may end up on the mesh of an earlier test"
_SHARDINGS = [
    *(Feature(_STALE_MESH, [path]) for path in _CACHED_BY_MESH),
    *(Feature(_STALE_MESH, [path], only_with=[path]) for path in _CLEAR_NEWER_SHARDINGS),
]


def _clear_shardings() -> None:
    """Empty DTensor's caches that are keyed by mesh. Two meshes are equal even if one mesh's groups are gone."""
    if was_imported(sys.modules.get(_DTENSOR)):
        for feature in _SHARDINGS:
            if feature.works:
                # Not lazy, as each thread has its own cache; and not resolve, which tries to import each part.
                found = operator.attrgetter(feature.needs[0].removeprefix("torch."))(torch)
                getattr(found, "cache_clear", found)()


COUNTERS = _cache("Dynamo's counters", _clear_counters, f"{_UTILS}.counters", needs=(f"{_UTILS}.counters",))
CACHES = [
    COUNTERS,
    _cache(
        "Dynamo's compilation metrics",
        _clear_metrics,
        f"{_UTILS}.get_compilation_metrics",
        needs=(f"{_UTILS}.get_compilation_metrics", f"{_UTILS}.clear_compilation_metrics"),
    ),
    _cache(
        "inputs seen by the eager_then_compile stances",
        _clear_example_inputs,
        "torch.compiler.set_stance",
        needs=("torch._dynamo.eval_frame._EXAMPLE_INPUTS",),
    ),
    _cache(
        "messages that torch logs only once",
        _forget_logged_messages,
        f"{_UTILS}.reset_graph_break_dup_checker",
        needs=(f"{_UTILS}.reset_graph_break_dup_checker", "torch._logging._internal.warning_once"),
    ),
    _cache("the fake-tensor dispatch cache", "torch._subclasses.fake_tensor.FakeTensorMode.cache_clear"),
    _cache("Inductor's metrics", "torch._inductor.metrics.reset"),
    _cache("artifacts for torch.compiler.save_cache_artifacts", "torch.compiler._cache.CacheArtifactManager.clear"),
    _cache("DTensor's sharding cache", _clear_shardings, f"{_DTENSOR}.DTensor"),
    _cache("autocast's cast weights", "torch.clear_autocast_cache"),
    _cache(
        "names of dropped TorchScript classes",
        torchscript.retire_class_names,
        "torch.jit.script",
        needs=("torch.jit._state._script_classes", "torch.jit._state._python_cu"),
    ),
]
