"""The compiler's switches and hooks."""

from __future__ import annotations

from typing import Any

from ..._base.gate import lazy
from ..._base.patching import POLICIES, RECORDINGS, OpenBlocks
from ..row import Row
from .shapes import attribute, mapping, members, native_if_present

_autograd = lazy("torch._dynamo.compiled_autograd")
_engine = lazy("torch._C._dynamo.compiled_autograd")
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


def _open_blocks(name: str, blocks: OpenBlocks[Any], api: str) -> Row:
    def close_others(wanted: tuple[Any, ...]) -> None:
        for block in blocks[::-1]:
            if block not in wanted:
                block.close()

    return Row(name, lambda: tuple(blocks), close_others, view=list, one_way=True, api=api)


def _only_removed(before: dict[Any, Any], after: dict[Any, Any]) -> bool:
    return after.keys() <= before.keys()


# torch._dynamo.reset() wipes these three rows. A test that calls it is not at fault, and our reset keeps them.
LOST_IN_RESET = (
    members(
        "compile start callbacks",
        f"{_CALLBACKS}.start_callbacks",
        excuse=_only_removed,
        api="torch._dynamo.on_compile_start",
    ),
    members(
        "compile end callbacks", f"{_CALLBACKS}.end_callbacks", excuse=_only_removed, api="torch._dynamo.on_compile_end"
    ),
    Row(
        "compiled autograd",
        _compiled_autograd,
        _set_compiled_autograd,
        view=lambda value: dict(zip(_AUTOGRAD_GLOBALS, value[0], strict=True)),
        excuse=lambda before, after: after[0] == (False, *before[0][1:]),
        needs=[
            "torch._C._dynamo.compiled_autograd.set_autograd_compiler",
            *(f"torch._dynamo.compiled_autograd.{name}" for name in _AUTOGRAD_GLOBALS),
        ],
        api="torch._dynamo.compiled_autograd._enable",
    ),
)

SETTINGS = [
    _open_blocks("open guard policies", POLICIES, "compiler_testing.NpuGuardPolicy"),
    _open_blocks("open compile recordings", RECORDINGS, "compiler_testing.record_compiles"),
    attribute("compiler stance", "torch._dynamo.eval_frame._stance", api="torch.compiler.set_stance"),
    attribute(
        "default backend",
        "torch._dynamo.backends.registry._default_backend",
        only_with=["torch.compiler.set_default_backend"],
        api="torch.compiler.set_default_backend",
    ),
    Row(
        "error on graph break",
        "torch._dynamo.utils._get_error_on_graph_break",
        "torch._dynamo.utils._set_error_on_graph_break",
        api="torch._dynamo.error_on_graph_break",
    ),
    native_if_present(
        "Dynamo's recursion limit",
        "_dynamo.eval_frame.get_c_recursion_limit",
        "_dynamo.eval_frame.set_c_recursion_limit",
        api="torch._dynamo.set_recursion_limit",
    ),
    *LOST_IN_RESET,
    mapping(
        "bytecode hooks",
        "torch._dynamo.convert_frame._bytecode_hooks",
        api="torch._dynamo.convert_frame.register_bytecode_hook",
    ),
    members(
        "recompile context hooks",
        "torch._dynamo.utils._recompile_user_contexts",
        api="torch._dynamo.utils.register_hook_for_recompile_user_context",
    ),
    attribute("guard manager hook", "torch._dynamo.guards.guard_manager_testing_hook_fn"),
    members(
        "Inductor's intermediate hooks",
        "torch._inductor.hooks.INTERMEDIATE_HOOKS",
        api="torch._inductor.hooks.intermediate_hook",
    ),
    attribute("torch.fx.config.disable_progress", "torch.fx.config.disable_progress"),
    attribute("torch.fx.config.verbose_progress", "torch.fx.config.verbose_progress"),
    attribute(
        "torch.fx.config.do_not_emit_stack_traces",
        "torch.fx.config.do_not_emit_stack_traces",
        only_with=["torch.fx.config.do_not_emit_stack_traces"],
    ),
]
