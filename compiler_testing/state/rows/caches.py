"""torch's caches, which are cleared before and after a scope."""

from __future__ import annotations

import collections
import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from torch._logging._internal import warning_once

from ..._base.runner import CompileCost, current_runner
from ..._torch import resolve
from ..compiled import reset
from ..row import Cache
from . import torchscript
from .binding import warn_skipped

FOLDER_NAME = "Inductor's cache folder"

log = logging.getLogger("compiler_testing")


class TorchCache(NamedTuple):
    name: str
    path: str
    # Takes the object at the path. By default that is itself the function that clears.
    clear: Callable[[Any], object] = lambda function: function()
    # For the manual, where the path is not what a user would look up.
    api: str = ""

    @functools.cache  # noqa: B019 (the rows are constants)
    def bind(self) -> Cache | None:
        try:
            return Cache(self.name, functools.partial(self.clear, resolve(self.path)))
        except (AttributeError, ImportError) as error:
            warn_skipped(self.name, error)
            return None


def _clear_counters(counters: dict[str, Any]) -> None:
    for name, counts in counters.items():
        log.debug("Dynamo counters[%r]: %s", name, counts.most_common())
    counters.clear()


# Code can outlast the test that compiled it, and only its metrics say why it has a break.
CLEARED_METRICS: collections.deque[Any] = collections.deque(maxlen=128)


def _cost(metric: Any) -> CompileCost:
    facts = ("co_filename", "co_firstlineno", "co_name", "is_forward", "graph_op_count", "graph_node_shapes")
    return CompileCost(repr([getattr(metric, fact, None) for fact in facts]), (metric.duration_us or 0) / 1e6)


def _clear_metrics(utils: Any) -> None:
    if recorded := utils.get_compilation_metrics():
        current_runner().on_compiles(list(map(_cost, recorded)))
        CLEARED_METRICS.extend(recorded)
        utils.clear_compilation_metrics()


def _forget_logged_messages(reset_break_messages: Callable[[], None]) -> None:
    reset_break_messages()
    warning_once.cache_clear()


CODE = TorchCache(reset.CODE_NAME, "torch._dynamo.reset", lambda _: reset.reset_dynamo())
COUNTERS = TorchCache("Dynamo's counters", "torch._dynamo.utils.counters", _clear_counters)
CACHES = [
    CODE,
    COUNTERS,
    TorchCache(
        "Dynamo's compilation metrics",
        "torch._dynamo.utils",
        _clear_metrics,
        api="torch._dynamo.utils.get_compilation_metrics",
    ),
    TorchCache(
        "inputs seen by the eager_then_compile stances",
        "torch._dynamo.eval_frame",
        lambda frames: (getattr(frames, "_EXAMPLE_INPUTS", None) or {}).clear(),
        api="torch.compiler.set_stance",
    ),
    TorchCache(
        "messages that torch logs only once",
        "torch._dynamo.utils.reset_graph_break_dup_checker",
        _forget_logged_messages,
    ),
    TorchCache("the fake-tensor dispatch cache", "torch._subclasses.fake_tensor.FakeTensorMode.cache_clear"),
    TorchCache("Inductor's metrics", "torch._inductor.metrics.reset"),
    TorchCache("artifacts for torch.compiler.save_cache_artifacts", "torch.compiler._cache.CacheArtifactManager.clear"),
    TorchCache("autocast's cast weights", "torch.clear_autocast_cache"),
    TorchCache(
        "names of dropped TorchScript classes",
        "torch.jit._state",
        lambda _: torchscript.retire_class_names(),
        api="torch.jit.script",
    ),
]
