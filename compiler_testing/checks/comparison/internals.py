"""The private attributes of tensors, modules, distributions, pytrees, devices and exports that comparison needs."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributions import Distribution, Transform
from torch.distributions.utils import lazy_property

from ..._base.gate import GRAPH_TREES, Feature, lazy, load_dynamo
from ..._base.patching import patched

_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_GLOBAL_HOOKS = tuple(f"_global{name}" for name in _MODULE_HOOKS)
_NO_DATA = ("_validate_args", "_inv", "_cached_x_y")  # compiling changes the first, and the others are caches

_PYTREE_NODES = "torch.utils._pytree.SUPPORTED_NODES"
_IS_WRAPPER_SUBCLASS = "torch.utils._python_dispatch.is_traceable_wrapper_subclass"
_pytree_nodes, _is_wrapper_subclass = lazy(_PYTREE_NODES), lazy(_IS_WRAPPER_SUBCLASS)

FREEZING = "torch._inductor.config.freezing"
#: It also lists the names that ``wrappers`` uses.
COMPARING = Feature(
    "A comparison with eager cannot work",
    [
        *(_PYTREE_NODES, _IS_WRAPPER_SUBCLASS, "torch._subclasses.FakeTensor", "torch._dynamo.maybe_mark_dynamic"),
        *("torch._C._autograd._unsafe_set_version_counter", "torch._C._get_fp32_precision_getter"),
        *("torch._TorchCompileInductorWrapper", "torch._TorchCompileWrapper", FREEZING),
        *(f"torch._dynamo.eval_frame.{name}" for name in ("OptimizedModule", "OptimizeContext", "innermost_fn")),
        *(f"torch._dynamo.exc.{name}" for name in ("TorchDynamoException", "TorchRuntimeError", "Unsupported")),
        *("torch._C._len_torch_dispatch_stack", "torch._C._functorch.peek_interpreter_stack"),
        *(f"torch.nn.modules.module.{name}" for name in _GLOBAL_HOOKS),
    ],
)
_CONTROL_FLOW = Feature("Eager cannot run torch.cond in a comparison", ["torch._dynamo.utils.disable_cache_limit"])
_TIMER = "torch._dynamo.guards.profile_guard_manager"
#: To time the guards for a log, each compile flushes the CPU's caches. That is a quarter of a small compile.
UNTIMED_GUARDS = Feature("A comparison is slower", wraps={_TIMER: lambda _: lambda *args: 0.0}, only_with=[_TIMER])


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Run compiled code as plain Python, except for what ``torch.cond`` and its kin compile in eager mode too."""

    def with_dynamo(around_their_compile: Callable[[], Any]) -> Callable[[], Any]:
        @contextlib.contextmanager
        def around() -> Iterator[None]:
            with around_their_compile(), torch.compiler.set_stance("default"):
                yield

        return around

    patches = [(load_dynamo().utils, "disable_cache_limit", with_dynamo)] if _CONTROL_FLOW.works else []
    with torch.compiler.set_stance("force_eager"), patched(patches):
        yield


def is_tracing_error(error: BaseException) -> bool:
    """Whether Dynamo raised this to stand for an exception that it met in the user's code."""
    exc = load_dynamo().exc
    return isinstance(error, exc.TorchRuntimeError | exc.Unsupported)


def is_compiler_error(error: BaseException) -> bool:
    return isinstance(error, load_dynamo().exc.TorchDynamoException)


@functools.cache
def _of_every_module() -> set[str]:
    return set(vars(torch.nn.Module())) - {"training"} | {"_compiled_call_impl", "_is_torch_compile"}


def module_tables(module: torch.nn.Module) -> list[Any]:
    return [table for name in _MODULE_TABLES if isinstance(table := vars(module).get(name), dict)]


def module_attributes(module: torch.nn.Module) -> dict[str, Any]:
    members = {name: item for table in _MODULE_TABLES for name, item in vars(module).get(table, {}).items()}
    return members | {name: item for name, item in vars(module).items() if name not in _of_every_module()}


def hooks(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, torch.Tensor):
        tables = {name: getattr(value, name) for name in _TENSOR_HOOKS}
    elif isinstance(value, torch.nn.Module):
        tables = {name: vars(value).get(name) for name in _MODULE_HOOKS}
        tables |= {name: getattr(torch.nn.modules.module, name) for name in _GLOBAL_HOOKS}
    else:
        return []
    return [(f".{name}", table) for name, table in tables.items() if table]


def without_cached_values(value: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    """Return an object's attributes without its cached values.

    A distribution keeps what it has computed on demand, which differs with how it was run.
    """
    if not isinstance(value, Distribution | Transform):
        return attributes
    data = {name: item for name, item in attributes.items() if name not in _NO_DATA}
    given = {name: item for name, item in data.items() if not isinstance(getattr(type(value), name, 0), lazy_property)}
    # A parameter that could have been computed, such as logits, is given if it comes first.
    first_lazy = [name for name in data if name not in given][:1]
    has_tensor = any(isinstance(item, torch.Tensor) for name, item in given.items() if name != "_param")
    return given if has_tensor else given | {name: data[name] for name in first_lazy}


def pytree_contents(value: Any) -> list[tuple[str, Any]] | None:
    """Return the children and the context of a registered pytree node, each with its step in a path, or None."""
    node = _pytree_nodes().get(type(value))
    if node is None:
        return None
    if node.flatten_with_keys_fn:
        children, context = node.flatten_with_keys_fn(value)
        found = [(str(key), child) for key, child in children]
    else:
        children, context = node.flatten_fn(value)
        found = [(f"[{index}]", child) for index, child in enumerate(children)]
    return [*found, (":context", context)]


def additional_inputs(dynamic_shapes: Any) -> list[tuple[tuple[Any, ...], dict[str, Any] | None]]:
    """Return the ``args`` and ``kwargs`` of each call that has been added to an ``AdditionalInputs``."""
    return list(dynamic_shapes._examples) if isinstance(dynamic_shapes, torch.export.AdditionalInputs) else []


def marked_dims(tensor: torch.Tensor) -> set[int]:
    """Return the dimensions that ``mark_dynamic`` or ``maybe_mark_dynamic`` has marked."""
    return {dim for name in ("dynamic", "weak_dynamic") for dim in getattr(tensor, f"_dynamo_{name}_indices", ())}


def mark_dims(tensor: torch.Tensor, dims: list[int]) -> None:
    if dims:
        torch._dynamo.maybe_mark_dynamic(tensor, dims)


def with_state_of(module: torch.nn.Module, owner: torch.nn.Module) -> torch.nn.Module:
    """Give a new module the very tables of another, so that an export which swaps their tensors reaches both."""
    vars(module).update({name: vars(owner)[name] for name in (*_MODULE_TABLES, "_non_persistent_buffers_set")})
    module.training = owner.training
    return module


def is_transformed() -> bool:
    """Whether code is running under a transform such as ``vmap``, a dispatch mode or a tracer."""
    is_under_a_mode = torch._C._len_torch_dispatch_stack() or torch._C._functorch.peek_interpreter_stack() is not None
    return bool(is_under_a_mode or torch.jit.is_tracing())


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def saved_version(tensor: torch.Tensor) -> Callable[[], None]:
    """Return a function that puts back the count of writes, by which the caller's graphs know they are valid."""
    if tensor.is_inference():
        return lambda: None
    return functools.partial(torch._C._autograd._unsafe_set_version_counter, (tensor,), (tensor._version,))


def _is_dense(tensor: torch.Tensor) -> bool:
    has_own_dispatch = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_special = tensor.is_nested or tensor.is_meta or tensor.layout != torch.strided
    return not (has_own_dispatch or is_special or torch.nn.parameter.is_lazy(tensor))


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor is no more than a window on one storage."""
    return _is_dense(tensor) and not tensor.is_quantized and not is_storageless(tensor)


def is_storageless(tensor: torch.Tensor) -> bool:
    """Whether a dense tensor has values but no memory that can be reached, as on XLA."""
    if not _is_dense(tensor):
        return False
    try:
        tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return True
    return False


def replays_graphs(device: torch.device) -> bool:
    """Whether CUDA or NPU graphs are in use on a device. Their outputs last only until the next call."""
    module, _ = GRAPH_TREES.get(device.type, ("", ""))
    trees = sys.modules.get(module)
    return trees is not None and trees.get_manager(device.index, create_if_none_exists=False) is not None


def float32_precision(backend: str, operation: str) -> str:
    """Return the precision of an operation, such as "tf32".

    The public attributes can be shadowed by a submodule, as ``cudnn.rnn`` is on torch 2.9.
    """
    return str(torch._C._get_fp32_precision_getter(backend, operation))


def inner_tensors(tensor: torch.Tensor) -> dict[str, Any]:
    """Return what a subclass, such as a distributed or quantised tensor, is made of."""
    if not _is_wrapper_subclass()(tensor):
        return {}
    return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}  # type: ignore[attr-defined]


def has_no_values(tensor: torch.Tensor) -> bool:
    return tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor)
