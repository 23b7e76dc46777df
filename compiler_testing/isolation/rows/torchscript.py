"""TorchScript's flags, caches and classes."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..._base.gate import Feature, lazy
from ..row import Policy, Row
from .shapes import attribute, exchanged, native

_C: Any = torch._C
_state = lazy("torch.jit._state")
_recursive = lazy("torch.jit._recursive")
_CLASSES = "torch.jit._state._script_classes"

# A name, then the getter and the setter after "_jit_".
_FLAGS = [
    ("fusion on CPU", "can_fuse_on_cpu", "override_can_fuse_on_cpu"),
    ("legacy fusion on CPU", "can_fuse_on_cpu_legacy", "override_can_fuse_on_cpu_legacy"),
    ("fusion on GPU", "can_fuse_on_gpu", "override_can_fuse_on_gpu"),
    ("NNC fuser", "texpr_fuser_enabled", "set_texpr_fuser_enabled"),
    ("NNC dynamic shapes", "texpr_dynamic_shape_enabled", "set_texpr_dynamic_shape_enabled"),
    ("NNC reductions", "texpr_reductions_enabled", "set_texpr_reductions_enabled"),
    ("NNC fallback", "texpr_fallback_allowed", "texpr_set_fallback_allowed"),
    ("symbolic shapes test mode", "symbolic_shapes_test_mode_enabled", "set_symbolic_shapes_test_mode"),
    ("ONNX logging", "is_onnx_log_enabled", "set_onnx_log_enabled"),
    *(
        (name, f"get_{name}", f"set_{name}")
        for name in (
            "num_profiled_runs",
            "inline_everything_mode",
            "logging_option",
            "tracer_state_warn",
            "te_cuda_pointwise_block_count",
            "te_cuda_pointwise_block_size",
            "te_cuda_pointwise_loop_levels",
            "te_generate_block_code",
            "te_must_use_llvm_cpu",
        )
    ),
]

_class_names: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_names_taken: set[str] = set()
_type_store: list[Any] = []
_serial = itertools.count(1_000_000)  # clear of the numbers that torch hands out


def _follow_cleared_registry() -> None:
    """Free the class names if all classes were dropped, as ``JitTestCase`` does. A new type store is the sign."""
    store = _recursive().concrete_type_store
    if _type_store != [store]:
        _type_store[:] = [store]
        _class_names.clear()
        _names_taken.clear()


def _with_distinct_class_names(qualified_name: Callable[..., str]) -> Callable[..., str]:
    """Wrap torch's naming function, so that a class gets a distinct name if an earlier class had the same name.

    TorchScript finds classes by name, and can drop a name only by dropping all, which would break
    whatever was scripted earlier. A test would otherwise get an earlier test's class of the same name.
    """

    @functools.wraps(qualified_name)
    def distinct_name(obj: Any, mangle_name: bool = True) -> str:
        name = qualified_name(obj, mangle_name)
        if not (mangle_name and inspect.isclass(obj) and name.startswith("__torch__.")):
            return name
        if issubclass(obj, torch.nn.Module) or hasattr(obj, "_jit_override_qualname"):
            return name
        _follow_cleared_registry()
        if obj not in _class_names:
            if (scripted := _state()._script_classes.get(obj)) is not None:
                name = scripted.qualified_name()
            elif name in _names_taken or name in _state()._name_to_pyclass:
                prefix, _, last = name.rpartition(".")
                name = f"{prefix}.___torch_mangle_{next(_serial)}.{last}"
            _class_names[obj] = name
            _names_taken.add(name)
        return _class_names[obj]

    return distinct_name


def _distinct_names_in(module: str) -> Feature:
    path = f"{module}._qualified_name"
    needs = ["torch.jit._recursive.concrete_type_store", _CLASSES, "torch.jit._state._name_to_pyclass"]
    loss = f"{module} may give a test an earlier test's scripted class of the same name"
    return Feature(loss, needs, {path: _with_distinct_class_names}, only_with=["torch.jit.script"])


CLASS_NAMES = [
    _distinct_names_in(module) for module in ("torch._jit_internal", "torch.jit._script", "torch.jit.annotations")
]


def retire_class_names() -> None:
    """Let a class that was dropped, or failed half way, get a new name when it is scripted again."""
    if _class_names:
        for cls, name in list(_class_names.items()):
            if cls not in _state()._script_classes and _state()._python_cu.get_class(name) is not None:
                del _class_names[cls]


@dataclasses.dataclass
class _EmitHooks:
    """The JIT's emit hooks, compared by presence only, as some releases wrap a hook anew each time it is read."""

    present: tuple[bool, bool]
    hooks: tuple[Any, Any] = dataclasses.field(compare=False, repr=False)


def _emit_hooks() -> _EmitHooks:
    module_hook, function_hook = hooks = _C._jit_get_emit_hooks()
    return _EmitHooks((module_hook is not None, function_hook is not None), hooks)


def _drop_new_classes(wanted: dict[type, Any]) -> None:
    classes = _state()._script_classes
    # A module-level class is the same in every test, and code outside any scope may go on using it.
    for cls in classes.keys() - wanted.keys():
        if "<locals>" in cls.__qualname__:
            del classes[cls]


def _drop_new_functions(wanted: dict[Any, str]) -> None:
    cache = _state()._jit_caching_layer
    for fn in list(cache):
        if weakref.ref(fn) not in wanted:
            del cache[fn]


def _module_types() -> dict[Any, type]:
    store = _recursive().concrete_type_store.type_store
    return {concrete: cls for cls, known in store.items() for concrete in known}


def _drop_new_module_types(wanted: dict[Any, type]) -> None:
    store = _recursive().concrete_type_store
    for concrete, cls in _module_types().items():
        if concrete not in wanted:
            store.methods_compiled.discard(concrete)
            store.type_store[cls] = [other for other in store.type_store[cls] if other is not concrete]
    store.type_store = {cls: known for cls, known in store.type_store.items() if known}


# In these rows a scope's additions are dropped at its end; the earlier entries are still in use.
_additions = functools.partial(Row, keyed=True, policy=Policy.RESTORE)

EXECUTOR_OPTIMIZE = native(
    "graph executor optimize",
    "_get_graph_executor_optimize",
    "_set_graph_executor_optimize",
    api="torch.jit.optimized_execution",
)

SETTINGS = [
    EXECUTOR_OPTIMIZE,
    attribute("JIT enabled", "torch.jit._state._enabled.enabled", api="torch.jit._state.disable"),
    *(native(f"JIT {name}", f"_jit_{get}", f"_jit_{put}") for name, get, put in _FLAGS),
    native("JIT oneDNN fusion", "_jit_llga_enabled", "_jit_set_llga_enabled", api="torch.jit.enable_onednn_fusion"),
    native("JIT fusion group inlining", "_debug_get_fusion_group_inlining", "_debug_set_fusion_group_inlining"),
    exchanged("JIT profiling executor", "_jit_set_profiling_executor", True),
    exchanged("JIT profiling mode", "_jit_set_profiling_mode", True),
    exchanged("JIT autocast", "_jit_set_autocast_mode", True),
    exchanged("JIT fusion strategy", "_jit_set_fusion_strategy", [("STATIC", 1)], api="torch.jit.set_fusion_strategy"),
    Row(
        "JIT emit hooks",
        _emit_hooks,
        lambda value: _C._jit_set_emit_hooks(*value.hooks),
        needs=["torch._C._jit_get_emit_hooks", "torch._C._jit_set_emit_hooks"],
        api="torch._C._jit_set_emit_hooks",
    ),
    _additions(
        "scripted functions",
        lambda: _state()._jit_caching_layer.data.copy(),
        _drop_new_functions,
        needs=["torch.jit._state._jit_caching_layer"],
        api="torch.jit.script",
    ),
    _additions(
        "scripted module types",
        _module_types,
        _drop_new_module_types,
        needs=["torch.jit._recursive.concrete_type_store"],
        api="torch.jit.script",
    ),
    _additions(
        "scripted classes",
        lambda: _state()._script_classes.copy(),
        _drop_new_classes,
        needs=[_CLASSES],
        api="torch.jit.script",
    ),
]
