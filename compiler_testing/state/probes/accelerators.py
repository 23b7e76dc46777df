"""Accelerators, through the interface that every device module shares. None is ever started."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..model import Probe
from .rows import native


@functools.cache
def _kinds(private_use: str) -> set[str]:
    built_in = torch.accelerator.current_accelerator()  # what torch was built for; this starts nothing
    return {private_use} | ({built_in.type} if built_in else set())


def _started() -> dict[str, Any]:
    """The device modules, such as ``torch.cuda`` or ``torch.npu``, whose runtime is already up."""
    started = {}
    for kind in _kinds(torch._C._get_privateuse1_backend_name()):
        is_initialized = getattr(module := vars(torch).get(kind), "is_initialized", None)
        if is_initialized and is_initialized():
            started[kind] = module
    if getattr(torch.mps, "_default_mps_generator", None) is not None:  # it has no is_initialized
        started["mps"] = torch.mps
    return started


def any_started() -> bool:
    return bool(_started())


def _having(function: str) -> list[tuple[str, Any]]:
    started = _started()
    return [(kind, module) for kind, module in started.items() if hasattr(module, function)] if started else []


def _devices() -> dict[str, int]:
    """Only values other than the default are kept, so that starting a runtime is no change."""
    return {kind: index for kind, module in _having("set_device") if (index := module.current_device())}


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


def _generators() -> dict[str, list[torch.Tensor]]:
    return {
        kind: [module.get_rng_state(index) for index in range(module.device_count())]
        for kind, module in _having("get_rng_state")
    }


def _set_generators(saved: dict[str, list[torch.Tensor]]) -> None:
    for kind, module in _having("get_rng_state"):
        for index, state in enumerate(saved.get(kind, ())):
            module.set_rng_state(state, index)
        if kind not in saved:  # started within the scope; alone, the next test would find it just seeded
            (getattr(module, "manual_seed_all", None) or module.manual_seed)(torch.initial_seed())


SETTINGS = [
    Probe(
        "current device",
        _devices,
        _set_devices,
        view=lambda devices: {f"current {kind} device": devices.get(kind, 0) for kind in _started()},
        keyed=True,
    ),
    Probe(
        "current stream",
        _streams,
        _set_streams,
        view=lambda streams: {f"current stream of {kind}:{i}": s for (kind, i), s in streams.items()},
        excuse=_just_started,
        keyed=True,
    ),
    native("name of the PrivateUse1 backend", "_get_privateuse1_backend_name", None, declaration=True),
]
GENERATORS = Probe("each accelerator's generators", _generators, _set_generators)
