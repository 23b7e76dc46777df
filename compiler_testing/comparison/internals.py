"""The private attributes of tensors, modules, distributions, pytrees, devices and exports that comparison needs."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.distributions import Distribution, Transform
from torch.distributions.utils import lazy_property
from torch.utils import _pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ..state.compiled.reset import GRAPH_TREES

_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_GLOBAL_HOOKS = tuple(f"_global{name}" for name in _MODULE_HOOKS)
_NO_DATA = ("_validate_args", "_inv", "_cached_x_y")  # compiling changes the first, and the others are caches


@functools.cache
def _of_every_module() -> set[str]:
    return set(vars(torch.nn.Module())) - {"training"} | {"_compiled_call_impl"}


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
    """A distribution keeps what it has computed on demand, which differs with how it was run."""
    if not isinstance(value, Distribution | Transform):
        return attributes
    data = {name: item for name, item in attributes.items() if name not in _NO_DATA}
    given = {name: item for name, item in data.items() if not isinstance(getattr(type(value), name, 0), lazy_property)}
    # A parameter that could have been computed, such as logits, is given if it comes first.
    first_lazy = [name for name in data if name not in given][:1]
    has_tensor = any(isinstance(item, torch.Tensor) for name, item in given.items() if name != "_param")
    return given if has_tensor else given | {name: data[name] for name in first_lazy}


def pytree_contents(value: Any) -> list[tuple[str, Any]] | None:
    """The children and the context of a registered pytree node, each with the text that leads to it, or else None."""
    node = _pytree.SUPPORTED_NODES.get(type(value))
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
    """The ``args`` and ``kwargs`` of each call that has been added to an ``AdditionalInputs``."""
    return list(dynamic_shapes._examples) if isinstance(dynamic_shapes, torch.export.AdditionalInputs) else []


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def saved_version(tensor: torch.Tensor) -> Callable[[], None]:
    """Puts back the count of writes, by which a graph of the caller's tells whether it is still valid."""
    if tensor.is_inference():
        return lambda: None
    return functools.partial(torch._C._autograd._unsafe_set_version_counter, (tensor,), (tensor._version,))


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor is no more than a window on one storage."""
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor.layout != torch.strided
    has_own_dispatch = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not (is_special or has_own_dispatch or torch.nn.parameter.is_lazy(tensor) or is_storageless(tensor))


def is_storageless(tensor: torch.Tensor) -> bool:
    """Whether a dense tensor has values but no memory that can be reached, as on XLA."""
    is_ordinary = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and tensor.layout == torch.strided
    if not is_ordinary or tensor.is_meta or tensor.is_nested or torch.nn.parameter.is_lazy(tensor):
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
    """Such as "tf32". The public attributes can be shadowed by a submodule, as ``cudnn.rnn`` is on torch 2.9."""
    return str(torch._C._get_fp32_precision_getter(backend, operation))


def inner_tensors(tensor: torch.Tensor) -> dict[str, Any]:
    """What a subclass, such as a distributed or quantised tensor, is made of."""
    if not is_traceable_wrapper_subclass(tensor):
        return {}
    return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}


def has_no_values(tensor: torch.Tensor) -> bool:
    return tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor)
