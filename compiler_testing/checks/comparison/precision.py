"""Running eager code in float64, to see how much of its result is rounding."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..._base.blocks import Manager
from ..._base.values import same
from ...isolation.door import npu_allows_hf32
from . import internals
from .devices import has_float64, is_elsewhere
from .variations import Variation
from .walk import tensors as tensors_in

_WIDER = dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64) | {
    torch.complex64: torch.complex128
}
_CASTS = {"half": torch.float16, "bfloat16": torch.bfloat16, "float": torch.float32}
# Words in the name of an operation, by the name of the setting that lets it compute float32 in fewer bits.
_SHORTCUTS = {
    "conv": ("conv",),
    "rnn": ("lstm", "gru", "rnn"),
    "matmul": ("mm", "matmul", "linear", "einsum", "attention"),
}
_BACKENDS = {"cuda": "cuda", "cpu": "mkldnn", "xpu": "mkldnn"}
_FEWER_BITS = {"tf32": torch.float16, "bf16": torch.bfloat16}  # TF32 and HF32 have the precision of float16


def _allowed_by(device: str, operation: str) -> torch.dtype:
    if device == "npu":
        return torch.float16 if npu_allows_hf32(operation) else torch.float32
    if device not in _BACKENDS:
        return torch.float32
    return _FEWER_BITS.get(internals.float32_precision(_BACKENDS[device], operation), torch.float32)


def coarsest_of(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def shortcut(name: str, devices: Collection[str]) -> torch.dtype:
    """Return the least precision in which an operation may compute float32 on any of some devices."""
    for operation, words in _SHORTCUTS.items():
        if any(word in name for word in words):
            return coarsest_of([torch.float32, *(_allowed_by(device, operation) for device in devices)])
    return torch.float32


def replace_values(tensors: Iterable[torch.Tensor], change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Give each tensor new memory, a storage at a time, so that strides and overlaps stay."""
    found = list(tensors)
    found += [base for tensor in found if (base := internals.base_of(tensor)) is not None]
    found += [tensor.grad for tensor in found if tensor.is_leaf and tensor.grad is not None]
    for tensor in found:
        if tensor.is_floating_point() and internals.is_storageless(tensor):
            tensor.data = change(tensor.detach())
    unique = {id(tensor): tensor for tensor in found if internals.is_plain(tensor) and tensor.numel()}
    changed: dict[Any, tuple[torch.Tensor, torch.Tensor]] = {}
    for tensor in unique.values():
        if tensor.dtype in (*_WIDER, *_WIDER.values()) and not (tensor.is_conj() or tensor.is_neg()):
            key = tensor.untyped_storage().data_ptr(), tensor.dtype
            if key not in changed:
                whole = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())
                changed[key] = whole, change(whole)  # the old memory is held, so that its address is not used again
            tensor.data = changed[key][1].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class Widened(Variation, TorchFunctionMode):
    """In float64, whatever precision the code asks for, or else with an error.

    ``devices`` are those that the code is meant for, and ``coarsest`` the least precision that it would use there.
    """

    def __init__(self, devices: Collection[str] = (), device: torch.device | None = None) -> None:
        super().__init__()
        self._devices, self.device = devices, device
        self.coarsest = torch.float64
        #: Whether TF32 or the like was allowed, which one side may use and the other not.
        self.has_shortcut = False
        #: Whether the code drew from a generator that it named, which may live only as long as the call.
        self.has_drawn = False
        self._usual = torch.float64
        self._proven: set[str] = set()

    def _note(self, dtype: torch.dtype) -> None:
        self.coarsest = coarsest_of([self.coarsest, dtype.to_real()])

    def _prove(self, tensor: torch.Tensor) -> None:
        if tensor.device.type not in self._proven and not internals.has_no_values(tensor):
            if not has_float64(tensor.device):
                raise TypeError(f"{tensor.device.type} has no float64")
            self._proven.add(tensor.device.type)

    def _widen(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._widen, value))
        dtype = value.dtype if isinstance(value, torch.Tensor) else value
        if not (isinstance(dtype, torch.dtype) and dtype in _WIDER):
            return value
        self._note(dtype)
        if not isinstance(value, torch.Tensor):
            return _WIDER[dtype]
        self._prove(value)
        return value.to(_WIDER[dtype])

    def _widen_given(self, tensor: torch.Tensor) -> torch.Tensor:
        wide: torch.Tensor = self._widen(tensor)
        if not same(wide.to(tensor.dtype), tensor):
            raise ValueError(f"{tensor.device.type} changed the values as it made them float64")
        return wide

    def applied(self, roots: Any) -> Manager:
        tensors = tensors_in(roots)
        self._usual = statistics.mode([t.dtype for t in tensors if t.is_floating_point()] or [torch.float64])
        replace_values([t for t in tensors if not (self.device and is_elsewhere(t, self.device))], self._widen_given)
        return self

    def _note_shortcuts(self, name: str, device: str) -> None:
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            self._note(torch.get_autocast_dtype(device))
        allowed = shortcut(name, self._devices or [device])
        if allowed != torch.float32:
            self._note(allowed)
            self.has_shortcut = True

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        inputs = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        if name in ("__get__", "__set__", "backward", "grad") or "out" in kwargs:
            return func(*args, **kwargs)
        self.has_drawn |= kwargs.get("generator") is not None
        draws_like = name in ("rand_like", "randn_like")
        if name.startswith("rand") and kwargs.get("dtype", inputs[0].dtype if draws_like else None) == torch.float64:
            kwargs = kwargs | {"dtype": self._usual}  # taken from a tensor that has been widened
        if draws_like or not (inputs or (args and isinstance(args[0], list | tuple) and tensors_in({"": args[0]}))):
            made = func(*args, **kwargs)  # in its own precision, or it would draw other random numbers
            if isinstance(made, torch.Tensor) and made.dtype in _WIDER:
                return self._widen(made.detach()).requires_grad_(made.requires_grad)
            return made
        if inputs:
            self._note_shortcuts(name, inputs[0].device.type)
        if name in _CASTS:
            return args[0].to(self._widen(_CASTS[name]))
        writes_first = name.startswith(("__i", "__setitem")) or (name.endswith("_") and not name.endswith("__"))
        written = args[:1] if writes_first else ()
        return func(*written, *self._widen(args[len(written) :]), **{k: self._widen(v) for k, v in kwargs.items()})
