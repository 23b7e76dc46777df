"""Accelerators, through the interface that every device module shares. None is ever started."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any
from unittest.mock import NonCallableMock

import torch
from torch import default_generator
from torch._C import _get_privateuse1_backend_name as _plugin_name

from ..model import Row
from .shapes import native

_INTERFACE = (
    *("is_initialized", "device_count", "current_device", "set_device", "current_stream", "default_stream"),
    *("set_stream", "get_rng_state", "set_rng_state", "manual_seed", "manual_seed_all", "initial_seed", "seed_all"),
    "_lazy_seed_tracker",
)
_CHOSEN_BELOW = 2**32  # a seed from the system has 53 random bits


@functools.cache
def _interface(module: Any) -> Any:
    """A device module's functions as they first were, so that a test's mocks are neither called nor believed."""
    found = {name: getattr(module, name) for name in _INTERFACE if hasattr(module, name)}
    return SimpleNamespace(**{"is_initialized": lambda: False} | found)


_torchs_names, _mps = vars(torch), torch.mps
_BUILT_IN = {kind: _interface(getattr(torch, kind)) for kind in ("cuda", "xpu", "mtia")}
_MPS = _interface(_mps)


@functools.lru_cache(maxsize=4)
def _with_plugin(name: str, module: Any) -> dict[str, Any]:
    is_real = module is not None and not isinstance(module, NonCallableMock)
    return _BUILT_IN | ({name: _interface(module)} if is_real else {})


def _known() -> dict[str, Any]:
    """The built-in devices, and the PrivateUse1 device, such as ``torch.npu``, if there is one."""
    name = _plugin_name()
    return _with_plugin(name, _torchs_names.get(name))


def _started() -> dict[str, Any]:
    """The devices whose runtime is already up."""
    started = {}
    for kind, device in _known().items():
        if device.is_initialized():
            started[kind] = device
    if getattr(_mps, "_default_mps_generator", None) is not None:  # it has no is_initialized
        started["mps"] = _MPS
    return started


def any_started() -> bool:
    return bool(_started())


def seed_queues() -> list[Any]:
    """Where a seed waits for a runtime to start."""
    return [device._lazy_seed_tracker for device in _known().values() if hasattr(device, "_lazy_seed_tracker")]


def seed_unstarted_plugin(seed: int) -> None:
    """A device with no queue that we know can only be given the earlier seed again."""
    for kind, device in _known().items():
        if kind not in _started() and hasattr(device, "manual_seed_all") and not hasattr(device, "_lazy_seed_tracker"):
            device.manual_seed_all(seed)


def _having(function: str) -> list[tuple[str, Any]]:
    started = _started()
    return [(kind, module) for kind, module in started.items() if hasattr(module, function)] if started else []


def _devices() -> dict[str, int]:
    """Only values other than the default are kept, so that starting a runtime is no change."""
    indexes = {kind: module.current_device() for kind, module in _having("set_device")}
    return {kind: index for kind, index in indexes.items() if index} if indexes else {}


def _set_devices(wanted: dict[str, int]) -> None:
    for kind, module in _having("set_device"):
        if module.current_device() != wanted.get(kind, 0):
            module.set_device(wanted.get(kind, 0))


def _default_stream(module: Any, index: int) -> Any:
    return module.default_stream(index) if hasattr(module, "default_stream") else None


def _streams() -> dict[tuple[str, int], Any]:
    return {
        (kind, index): stream
        for kind, module in _having("set_stream")
        for index in range(module.device_count())
        if (stream := module.current_stream(index)) != _default_stream(module, index)
    }


def _set_streams(wanted: dict[tuple[str, int], Any]) -> None:
    for kind, module in _having("set_stream"):
        device = module.current_device()
        for index in range(module.device_count()):
            stream = wanted.get((kind, index), _default_stream(module, index))
            if stream is not None and module.current_stream(index) != stream:
                module.set_stream(stream)
        if module.current_device() != device:  # setting a stream selects its device
            module.set_device(device)


def _just_started(before: dict[tuple[str, int], Any], after: dict[tuple[str, int], Any]) -> bool:
    """A runtime with no ``default_stream`` shows its first streams as new."""
    changed = [key for key in before | after if key not in before or after.get(key) != before[key]]
    return all(key not in before and not hasattr(_started()[key[0]], "default_stream") for key in changed)


def generators() -> dict[str, list[torch.Tensor]]:
    return {
        kind: [module.get_rng_state(index) for index in range(module.device_count())]
        for kind, module in _having("get_rng_state")
    }


def set_generators(saved: dict[str, list[torch.Tensor]]) -> None:
    for kind, module in _having("get_rng_state"):
        for index, state in enumerate(saved.get(kind, ())):
            module.set_rng_state(state, index)
        if kind not in saved:  # started within the scope; alone, the next test would find it just seeded
            (getattr(module, "manual_seed_all", None) or module.manual_seed)(default_generator.initial_seed())


def renew_unseeded() -> None:
    for _, module in _having("seed_all"):
        if module.initial_seed() >= _CHOSEN_BELOW:
            module.seed_all()


SETTINGS = [
    Row(
        "current device",
        _devices,
        _set_devices,
        view=lambda devices: {f"current {kind} device": devices.get(kind, 0) for kind in _started()},
        keyed=True,
        entry_names="current * device",
    ),
    Row(
        "current stream",
        _streams,
        _set_streams,
        view=lambda streams: {f"current stream of {kind}:{i}": s for (kind, i), s in streams.items()},
        excuse=_just_started,
        keyed=True,
        entry_names="current stream of *",
    ),
    native("name of the PrivateUse1 backend", "_get_privateuse1_backend_name", None, declaration=True),
]
