"""Running eager code on another device than the one that it names."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..._base.gate import without_modes
from ..._base.values import same
from . import internals

CPU = torch.device("cpu")


def has_float64(device: torch.device) -> bool:
    """Whether a device really computes in float64. Some raise, and some give float32 under either name."""
    try:
        one = torch.ones(1, dtype=torch.float32, device=device).to(torch.float64)
        return one.dtype == torch.float64 and ((one + 2.0**-40) - 1).cpu().item() == 2.0**-40
    except (TypeError, RuntimeError):
        return False


def is_elsewhere(value: Any, device: torch.device) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type != device.type and not internals.has_no_values(value)


def moved_copy(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return a copy on another device, with the same strides unless they overlap."""
    if not internals.is_plain(tensor) or 0 in tensor.stride():
        return tensor.detach().to(device, copy=True)
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device).copy_(tensor.detach())


def move_in_place(values: Iterable[Any], device: torch.device) -> None:
    """Move the caller's own tensors, which a checkpoint has to undo. Those that cannot be are left to ``Moved``."""
    for value in values:
        if is_elsewhere(value, device) and value.is_leaf and internals.base_of(value) is None:
            with contextlib.suppress(RuntimeError):  # the two kinds of tensor are not alike enough
                value.data = moved_copy(value, device)
                if value.grad is not None:
                    value.grad = moved_copy(value.grad, device)


class Moved(TorchFunctionMode):
    """Everything happens on ``device``, whichever of ``sources`` the code asks for, and under their autocast."""

    def __init__(self, device: torch.device, sources: Collection[str]) -> None:
        super().__init__()
        self._device, self._sources = device, set(sources) - {device.type, "meta"}
        # By id, each tensor that is still elsewhere, and the copy that stands for it until the call ends.
        self._stand_ins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        with without_modes():
            for original, stand_in in self._stand_ins.values():
                if not same(original.detach().to(self._device), stand_in.detach()):
                    original.detach().copy_(stand_in.detach())
        self._stand_ins.clear()

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        for source in self._sources:
            if torch.amp.is_autocast_available(source) and torch.is_autocast_enabled(source):
                return torch.autocast(self._device.type, torch.get_autocast_dtype(source))
        return contextlib.nullcontext()

    def _moved(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._moved, value))
        if isinstance(value, torch.device | str) and str(value).partition(":")[0] in self._sources:
            return self._device
        if not is_elsewhere(value, self._device):
            return value
        if id(value) not in self._stand_ins:
            with without_modes(), torch.enable_grad():
                self._stand_ins[id(value)] = value, value.to(self._device)
        return self._stand_ins[id(value)][1]

    def _leaves_the_device(self, name: str, given: Iterable[Any]) -> bool:
        """Whether this is a transfer to where everything is already, which would have made a copy."""
        targets = [str(value).partition(":")[0] for value in given if isinstance(value, str)]
        return bool(self._sources) and (name == self._device.type or (name == "to" and self._device.type in targets))

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("__get__", "__set__", "backward", "grad") or func is torch.device:
            return func(*args, **kwargs)
        if name in self._sources:  # such as x.cuda()
            return self._moved(args[0])
        result = func(*self._moved(args), **{key: self._moved(value) for key, value in kwargs.items()})
        if self._leaves_the_device(name, (*args, *kwargs.values())):
            return result.clone()
        return self._moved(result) if isinstance(result, torch.Tensor) else result
