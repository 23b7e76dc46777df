"""Running eager code in float64, to see how much of its result is rounding."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .._decorating import Manager
from . import internals
from .variations import Variation
from .walk import tensors as tensors_in

_WIDER = dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64) | {
    torch.complex64: torch.complex128
}
_CASTS = {"half": torch.float16, "bfloat16": torch.bfloat16, "float": torch.float32}
# Words in the name of an operation, and the settings by which it may compute float32 in fewer bits.
_SHORTCUTS = {
    ("conv",): {"cuda": "cudnn.conv", "cpu": "mkldnn.conv"},
    ("lstm", "gru", "rnn"): {"cuda": "cudnn.rnn", "cpu": "mkldnn.rnn"},
    ("mm", "matmul", "linear", "einsum", "attention"): {"cuda": "cuda.matmul", "cpu": "mkldnn.matmul"},
}
_FEWER_BITS = {"tf32": torch.float16, "bf16": torch.bfloat16}  # tf32 has the precision of float16


def shortcut(name: str, device: str) -> torch.dtype:
    """The precision in which an operation may compute float32 on a device."""
    for words, settings in _SHORTCUTS.items():
        if device in settings and any(word in name for word in words):
            library, operation = settings[device].split(".")
            return _FEWER_BITS.get(getattr(getattr(torch.backends, library), operation).fp32_precision, torch.float32)
    return torch.float32


def _replace_values(tensors: Iterable[torch.Tensor], change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Give each tensor new memory, a storage at a time, so that strides and overlaps stay."""
    found = list(tensors)
    found += [base for tensor in found if (base := internals.base_of(tensor)) is not None]
    found += [tensor.grad for tensor in found if tensor.is_leaf and tensor.grad is not None]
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
    """In float64, whatever precision the code asks for. ``coarsest`` is the least that it would have used."""

    def __init__(self) -> None:
        super().__init__()
        self.coarsest = torch.float64
        self._usual = torch.float64

    def _note(self, dtype: torch.dtype) -> None:
        self.coarsest = max(self.coarsest, dtype.to_real(), key=lambda dtype: torch.finfo(dtype).eps)

    def _widen(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._widen, value))
        dtype = value.dtype if isinstance(value, torch.Tensor) else value
        if not (isinstance(dtype, torch.dtype) and dtype in _WIDER):
            return value
        self._note(dtype)
        return value.to(_WIDER[dtype]) if isinstance(value, torch.Tensor) else _WIDER[dtype]

    def applied(self, roots: Any) -> Manager:
        tensors = tensors_in(roots)
        self._usual = statistics.mode([t.dtype for t in tensors if t.is_floating_point()] or [torch.float64])
        _replace_values(tensors, self._widen)
        return self

    def _note_shortcuts(self, name: str, device: str) -> None:
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            self._note(torch.get_autocast_dtype(device))
        if shortcut(name, device) != torch.float32:
            self._note(shortcut(name, device))

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        inputs = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        if name in ("__get__", "__set__", "backward", "grad") or "out" in kwargs:
            return func(*args, **kwargs)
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
