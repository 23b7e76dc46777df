"""The accelerators' generators, and the seeds that wait in a queue until a runtime starts."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import default_generator

from ..._base import twister
from ..._base.gate import Feature
from . import accelerators

_CHOSEN_BELOW = 2**32  # a seed from the system has 53 random bits
_TRACKERS = Feature("A seed that waits for CUDA to start reaches the next test", ["torch.cuda._lazy_seed_tracker"])


class _Waiting(NamedTuple):
    """The saved state of a device that has not started: the seeding calls in its queue."""

    calls: tuple[Any, ...]


Saved = dict[str, list[torch.Tensor] | _Waiting]


@functools.cache
def _tracker(module: Any) -> Any:
    return getattr(module, "_lazy_seed_tracker", None)


def seed_trackers() -> list[Any]:
    """List where torch's own devices keep the last seed that they were given."""
    if not _TRACKERS.works:
        return []
    devices = accelerators.known().values()
    return [tracker for device in devices if (tracker := _tracker(device.module)) is not None]


def _call_of(entry: Any) -> Any:
    return entry[0] if type(entry) is tuple and entry else entry


def _is_seeding(entry: Any) -> bool:
    name = getattr(_call_of(entry), "__qualname__", "")
    return "seed" in name or "set_rng_state" in name


@functools.cache
def _list_names(module: Any) -> list[str]:
    """List the names of a device module's lists. Each vendor has its own name for the queue, so any list may be it."""
    members = {**vars(type(module)), **vars(module)}
    return [name for name, value in members.items() if type(value) is list and not name.startswith("__")]


def _queues(device: Any) -> Iterator[list[Any]]:
    return (getattr(device.module, name) for name in _list_names(device.module))


def _waiting_calls(device: Any) -> tuple[Any, ...]:
    return tuple([entry for queue in _queues(device) for entry in queue if _is_seeding(entry)])


def seed_unstarted_plugin(seed: int) -> None:
    """Seed a plug-in device that has not started.

    A device with no visible queue can be restored only by giving it the earlier seed again.
    """
    for device in accelerators.known().values():
        has_queue = _tracker(device.module) or _waiting_calls(device)
        if hasattr(device, "manual_seed_all") and not has_queue and not device.is_initialized():
            device.manual_seed_all(seed)


def get() -> Saved:
    saved: Saved = {
        kind: [device.get_rng_state(index) for index in range(device.device_count())]
        for kind, device in accelerators.having("get_rng_state")
    }
    for kind, device in accelerators.known().items():
        if kind not in saved and (calls := _waiting_calls(device)):
            saved[kind] = _Waiting(calls)
    return saved


def _start_again(device: Any, waiting: _Waiting) -> None:
    """Reset a device that started after the save to the state that it would have started with."""
    (getattr(device, "manual_seed_all", None) or device.manual_seed)(default_generator.initial_seed())
    tracker = _tracker(getattr(device, "module", None))
    tracked = tracker.get_calls() if tracker else ()
    for entry in filter(None, [*waiting.calls, *tracked]):
        _call_of(entry)()


def put(saved: Saved) -> None:
    started = dict(accelerators.having("get_rng_state"))
    for kind, device in (accelerators.known() | started).items():
        state = saved.get(kind, _Waiting(()))
        if not isinstance(state, _Waiting):
            for index, one in enumerate(state):
                device.set_rng_state(one, index)
        elif kind in started:
            _start_again(device, state)
        elif _waiting_calls(device) != state.calls:
            for queue in _queues(device):
                queue[:] = [entry for entry in queue if not _is_seeding(entry) or entry in state.calls]


def _has_chosen_seed_waiting(device: Any) -> bool:
    tracker = _tracker(device.module)
    for entry in filter(None, [*_waiting_calls(device), *(tracker.get_calls() if tracker else ())]):
        given = [cell.cell_contents for cell in getattr(_call_of(entry), "__closure__", None) or ()]
        if not any(type(value) is int and value >= _CHOSEN_BELOW for value in given):
            return True
    return False


def _may_start(kind: str) -> bool:
    """Whether this build of torch supports a device. Asking whether the device is present would spoil a fork."""
    versions = {"cuda": ("cuda", "hip"), "xpu": ("xpu",), "mtia": ()}
    return kind not in versions or any(getattr(torch.version, name, None) for name in versions[kind])


def reseed(text: str) -> None:
    """Seed each unseeded device from a text. A device that has not started keeps the seed until it starts."""
    for kind, device in accelerators.known().items():
        if not hasattr(device, "manual_seed_all"):
            continue
        if device.is_initialized():
            is_unseeded = hasattr(device, "initial_seed") and device.initial_seed() >= _CHOSEN_BELOW
        else:
            is_unseeded = _may_start(kind) and not _has_chosen_seed_waiting(device)
        if is_unseeded:
            device.manual_seed_all(twister.derive(text, bits=53))
