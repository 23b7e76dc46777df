"""The compiler's switches, hooks and caches."""

from __future__ import annotations

import functools
import logging
from typing import Any

import torch

from ..._blocks import POLICIES, RECORDINGS, OpenBlocks
from ..model import Cache, Probe
from ..table import Table
from .rows import attribute, later, mapping, members, recent, table_of

log = logging.getLogger("compiler_testing")

_dynamo = later("torch._dynamo")
_autograd = later("torch._dynamo.compiled_autograd")
_engine = later("torch._C._dynamo.compiled_autograd")
_metrics = later("torch._inductor.metrics")
_fake_mode = later("torch._subclasses.fake_tensor.FakeTensorMode")
_artifacts = later("torch.compiler._cache.CacheArtifactManager")
_CALLBACKS = "torch._dynamo.callback_handler"
_AUTOGRAD_GLOBALS = (
    "compiled_autograd_enabled",
    "compiled_autograd_enabled_force_eager",
    "active_disable_ctx",
    "depth",
)


def _compiled_autograd() -> tuple[tuple[Any, ...], tuple[Any, bool]]:
    module = vars(_autograd())
    flags = tuple(map(module.__getitem__, _AUTOGRAD_GLOBALS))
    if not any(flags):
        return flags, (None, False)
    compiler = _engine().set_autograd_compiler(None, False)  # there is no getter
    _engine().set_autograd_compiler(*compiler)
    return flags, compiler


def _set_compiled_autograd(value: tuple[tuple[Any, ...], tuple[Any, bool]]) -> None:
    vars(_autograd()).update(zip(_AUTOGRAD_GLOBALS, value[0], strict=True))
    _engine().set_autograd_compiler(*value[1])


def _open_blocks(name: str, blocks: OpenBlocks[Any]) -> Probe:
    def close_others(wanted: tuple[Any, ...]) -> None:
        for block in blocks[::-1]:
            if block not in wanted:
                block.close()

    return Probe(name, lambda: tuple(blocks), close_others, view=list)


def _only_removed(before: dict[Any, Any], after: dict[Any, Any]) -> bool:
    return after.keys() <= before.keys()


# torch._dynamo.reset() wipes these three. A test that calls it is not at fault, and ours keeps them.
_LOST_IN_RESET = [
    members("compile start callbacks", f"{_CALLBACKS}.start_callbacks", excuse=_only_removed),
    members("compile end callbacks", f"{_CALLBACKS}.end_callbacks", excuse=_only_removed),
    Probe(
        "compiled autograd",
        _compiled_autograd,
        _set_compiled_autograd,
        view=lambda value: dict(zip(_AUTOGRAD_GLOBALS, value[0], strict=True)),
        excuse=lambda before, after: after[0] == (False, *before[0][1:]),
    ),
]

SETTINGS = [
    _open_blocks("open guard policies", POLICIES),
    _open_blocks("open compile recordings", RECORDINGS),
    attribute("compiler stance", "torch._dynamo.eval_frame._stance"),
    attribute(
        "default backend",
        "torch._dynamo.backends.registry._default_backend",
        feature="torch.compiler.set_default_backend",
    ),
    Probe(
        "error on graph break",
        "torch._dynamo.utils._get_error_on_graph_break",
        "torch._dynamo.utils._set_error_on_graph_break",
    ),
    recent(
        "Dynamo's recursion limit",
        "_dynamo.eval_frame.get_c_recursion_limit",
        "_dynamo.eval_frame.set_c_recursion_limit",
    ),
    *_LOST_IN_RESET,
    mapping("bytecode hooks", "torch._dynamo.convert_frame._bytecode_hooks"),
    members("recompile context hooks", "torch._dynamo.utils._recompile_user_contexts"),
    attribute("guard manager hook", "torch._dynamo.guards.guard_manager_testing_hook_fn"),
    members("Inductor's intermediate hooks", "torch._inductor.hooks.INTERMEDIATE_HOOKS"),
    attribute("torch.fx.config.disable_progress", "torch.fx.config.disable_progress"),
    attribute("torch.fx.config.verbose_progress", "torch.fx.config.verbose_progress"),
    attribute(
        "torch.fx.config.do_not_emit_stack_traces",
        "torch.fx.config.do_not_emit_stack_traces",
        feature="torch.fx.config.do_not_emit_stack_traces",
    ),
]


_NOTHING_TO_LOSE = [{}, {}, ((False, False, False, 0), (None, False))]


@functools.cache
def _lost_in_reset() -> Table:
    return table_of(_LOST_IN_RESET)


def reset_dynamo() -> None:
    """Empty Dynamo's caches, and keep the callbacks and compiled autograd of the surroundings."""
    table = _lost_in_reset()
    before = table.read()
    _dynamo().reset()
    if before != _NOTHING_TO_LOSE:
        table.restore(before, table.read(), [])


def clear_counters() -> None:
    counters = _dynamo().utils.counters
    for name, counts in counters.items():
        log.debug("Dynamo counters[%r]: %s", name, counts.most_common())
    counters.clear()


def _forget_logged_messages() -> None:
    _dynamo().utils.reset_graph_break_dup_checker()
    torch._logging._internal.warning_once.cache_clear()


CACHES = [
    Cache("Dynamo's compiled code and automatic dynamic shapes", reset_dynamo),
    Cache("Dynamo's counters", clear_counters),
    Cache("Dynamo's compilation metrics", lambda: _dynamo().utils.clear_compilation_metrics()),
    Cache(
        "inputs seen by the eager_then_compile stances",
        lambda: (_dynamo().eval_frame._EXAMPLE_INPUTS or {}).clear(),
    ),
    Cache("messages that torch logs only once", _forget_logged_messages),
    Cache("the fake-tensor dispatch cache", lambda: _fake_mode().cache_clear()),
    Cache("Inductor's metrics", lambda: _metrics().reset()),
    Cache("artifacts for torch.compiler.save_cache_artifacts", lambda: _artifacts().clear()),
]
