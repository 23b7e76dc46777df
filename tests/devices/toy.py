"""A real PrivateUse1 device, "toy": host memory, the CPU's kernels, a generator of its own and no float64.

Its tensors have real storages, strides, views and autograd. Importing this registers it for good, so do that only in a
process of its own, before any backward pass.
"""

import functools
import types

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from compiler_testing._base.gate import unseen_by_dynamo

aten, C = torch.ops.aten, torch._C
CPU_KEY = C.DispatchKeySet(C.DispatchKey.CPU)
#: float64 is "raise", as on MPS, or "demote", as on an NPU. ``wrong`` has functions to use in place of kernels.
options = types.SimpleNamespace(float64="raise", started=False, card=0, wrong={})
generator = torch.Generator()

module = types.ModuleType("toy")
vars(module).update(
    is_available=lambda: True,
    is_initialized=lambda: options.started,
    device_count=lambda: 2,
    _is_in_bad_fork=lambda: False,
    current_device=lambda: options.card,
    set_device=lambda index: setattr(options, "card", index),
    get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
    manual_seed=generator.manual_seed,
    manual_seed_all=generator.manual_seed,
    initial_seed=generator.initial_seed,
    get_rng_state=lambda device=0: generator.get_state(),
    set_rng_state=lambda state, device=0: generator.set_state(state),
)
_setup_privateuseone_for_python_backend("toy", module)
DEVICE, HOST = torch.device("toy", 0), torch.device("cpu")
_memory = []  # never freed


def _set(tensor, storage, offset, size, stride=()):
    with C._DisableTorchDispatch():
        return aten.set_.source_Storage_storage_offset.redispatch(CPU_KEY, tensor, storage, offset, size, stride)


def _seen_from(device, storage):
    return C._construct_storage_from_data_pointer(storage.data_ptr(), device, storage.nbytes())


def _on_device(tensor):
    options.started = True
    if tensor.dtype in (torch.float64, torch.complex128):
        if options.float64 == "raise":
            raise TypeError("toy has no float64")
        tensor = tensor.to(torch.float32 if tensor.dtype == torch.float64 else torch.complex64)
    _memory.append(tensor.untyped_storage())
    empty = C._acc.create_empty_tensor((0,), tensor.dtype)
    return _set(empty, _seen_from(DEVICE, _memory[-1]), tensor.storage_offset(), tensor.shape, tensor.stride())


def _on_host(value):
    if isinstance(value, torch.device) and value.type == "toy":
        return HOST
    if not (isinstance(value, torch.Tensor) and value.device.type == "toy"):
        return value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype, device=HOST)
    storage = _seen_from(HOST, value.untyped_storage())
    empty = torch.empty(0, dtype=value.dtype, device=HOST)
    return empty.set_(storage, value.storage_offset(), value.shape, value.stride())


@unseen_by_dynamo  # as the kernels of a real device are
def _run(op, *args, **kwargs):
    given = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
    hosts = {id(tensor): _on_host(tensor) for tensor in given}
    originals = {id(hosts[id(tensor)]): tensor for tensor in given}
    args, kwargs = tree_map(lambda value: hosts[id(value)] if id(value) in hosts else _on_host(value), (args, kwargs))
    takes_generator = any(argument.name == "generator" and argument.kwarg_only for argument in op._schema.arguments)
    if takes_generator and torch.Tag.nondeterministic_seeded in op.tags:
        kwargs["generator"] = generator

    def back(result):
        if not isinstance(result, torch.Tensor):
            return result
        original = originals.get(id(result))
        if original is None:
            return _on_device(result)
        if original.shape != result.shape:  # an out= argument that the kernel resized
            _set(original, _on_device(result).untyped_storage(), 0, result.shape, result.stride())
        return original

    return tree_map(back, options.wrong.get(op, op)(*args, **kwargs))


def _copy(source, target, non_blocking=False):
    _on_host(target).copy_(_on_host(source))
    return target


def _convolution_backward(grad, x, weight, *rest):
    return _run(aten.convolution_backward.default, grad, x, weight, [grad.shape[1]], *rest)


def _set_whole(tensor, storage):
    return _set(tensor, storage, 0, (storage.nbytes() // tensor.element_size(),), (1,))


def _is_structured(name):
    """Such an operator would otherwise go by way of its out= form."""
    keys = "CPU", "CompositeExplicitAutogradNonFunctional"
    return name.startswith("aten::") and all(C._dispatch_has_kernel_for_dispatch_key(name, key) for key in keys)


_fallback, _library = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL", "PrivateUse1")
_fallback.fallback(_run, "PrivateUse1")
_library.impl("_copy_from", _copy)
_library.impl("set_.source_Storage_storage_offset", _set)
_library.impl("set_.source_Storage", _set_whole)
_library.impl("convolution_overrideable", functools.partial(_run, aten.convolution.default))
_library.impl("convolution_backward_overrideable", _convolution_backward)
for _view in (aten.as_strided.default, aten.view.default, aten._reshape_alias.default, aten.unfold.default):
    _library.impl(_view, functools.partial(_view.redispatch, CPU_KEY))
for _name in filter(_is_structured, C._dispatch_get_all_op_names()):
    _packet, _, _overload = _name.removeprefix("aten::").partition(".")
    _op = getattr(getattr(aten, _packet), _overload or "default")
    _library.impl(_op, functools.partial(_run, _op))

# A device that is written in Python has no allocator, which cloning a storage needs.
_clone = torch.UntypedStorage.clone


def _clone_storage(storage):
    if storage.device.type != "toy":
        return _clone(storage)
    host = torch.empty(0, dtype=torch.uint8, device=HOST).set_(_seen_from(HOST, storage))
    return _on_device(host.clone()).untyped_storage()


torch.UntypedStorage.clone = _clone_storage
