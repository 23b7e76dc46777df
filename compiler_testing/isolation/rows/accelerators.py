"""Accelerators, read through the interface that every device module shares. No runtime is ever started."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest.mock import NonCallableMock

import torch

from ..._base.gate import Feature, plugin_name
from ..._base.introspection import namespace
from ..row import Row, differing
from .shapes import mapping, native, native_if_present

_INTERFACE = (
    *("is_initialized", "device_count", "current_device", "set_device", "current_stream", "default_stream"),
    *("set_stream", "get_rng_state", "set_rng_state", "manual_seed", "manual_seed_all", "initial_seed", "seed_all"),
    *("memory_allocated", "current_allocated_memory"),
)
_MEMORY = Feature("Memory on a device is neither freed nor named")
_WORKSPACES = Feature("cuBLAS's workspaces may be called a leak", ["torch._C._cuda_clearCublasWorkspaces"])
_GRAPH_HOOKS = ("capture_start", "capture_end", "instantiate", "replay_start", "replay_end", "destroy")
_FIRST_SEED_OF_XLA = 101
_first_cards: dict[str, int] = {}


@functools.cache
def _interface(module: Any) -> Any:
    """Return a device module's functions as they first were, so that a test's mocks are neither called nor believed."""
    found = {name: getattr(module, name) for name in _INTERFACE if hasattr(module, name)}
    defaults = {"module": module, "is_initialized": lambda: False, "current_device": lambda: 0}
    return SimpleNamespace(**defaults | found)


def _with_index(device: Any) -> Any:
    """Make the stream getters of a one-card device, such as MPS, accept an index as those of other devices do."""
    for name in ("current_stream", "default_stream"):
        if get := getattr(device, name, None):
            setattr(device, name, lambda index, get=get: get())
    return device


_torchs_names, _mps = vars(torch), torch.mps
_BUILT_IN = {kind: _interface(getattr(torch, kind)) for kind in ("cuda", "xpu", "mtia")}
_MPS = _with_index(_interface(_mps))


@functools.lru_cache(maxsize=4)
def _with_plugin(name: str, module: Any) -> dict[str, Any]:
    is_real = module is not None and not isinstance(module, NonCallableMock)
    return _BUILT_IN | ({name: _interface(module)} if is_real else {})


def known() -> dict[str, Any]:
    """Return the built-in devices, and the PrivateUse1 device, such as ``torch.npu``, if there is one."""
    name = plugin_name()
    return _with_plugin(name, _torchs_names.get(name))


class _Xla:
    """torch_xla's generators, behind the interface of a device module. A generator's state is its next seed."""

    def __init__(self, runtime: dict[str, Any]) -> None:
        self._get, self._set = runtime["_xla_get_rng_seed"], runtime["_xla_set_rng_seed"]
        self._count = len(runtime["_xla_get_devices"]())

    def device_count(self) -> int:
        return self._count

    def get_rng_state(self, index: int) -> int:
        return int(self._get(f"xla:{index}"))

    def set_rng_state(self, state: int, index: int) -> None:
        self._set(state, f"xla:{index}")

    def manual_seed_all(self, seed: int) -> None:
        """Go back to XLA's first seed.

        torch.manual_seed does not reach XLA, which starts from the same seed in every process.
        """
        for index in range(self.device_count()):
            self.set_rng_state(_FIRST_SEED_OF_XLA, index)


def _started() -> dict[str, Any]:
    """Return the devices whose runtime is already up."""
    started = {}
    for kind, device in known().items():
        if device.is_initialized():
            started[kind] = device
    if getattr(_mps, "_default_mps_generator", None) is not None:  # it has no is_initialized
        started["mps"] = _MPS
    runtime = namespace(sys.modules.get("_XLAC"))
    if "_xla_runtime_is_initialized" in runtime and runtime["_xla_runtime_is_initialized"]():
        started["xla"] = _Xla(runtime)
    return started


def watch_mps() -> None:
    """Make MPS count as started. Its kernels draw from a generator that Python creates only when asked for it."""
    if torch.backends.mps.is_available():
        _MPS.get_rng_state()


def started_kinds() -> set[str]:
    return set(_started())


def is_started(kind: str) -> bool:
    return kind in _started()


def having(function: str) -> list[tuple[str, Any]]:
    """List the started devices whose module has a function."""
    return [(kind, module) for kind, module in _started().items() if hasattr(module, function)]


def allocated() -> dict[str, int]:
    """Return the bytes that tensors take on the current card of each device."""
    sizes = {}
    for function in ("memory_allocated", "current_allocated_memory"):
        for kind, module in having(function):
            try:
                sizes[kind] = getattr(module, function)()
            except (AttributeError, RuntimeError) as error:  # an allocator of the user's own may keep no count
                _MEMORY.warn(f"cannot tell that of {kind} ({error!r})")
    return sizes


def free_workspaces() -> None:
    """Free what cuBLAS keeps for each thread and stream that has used it, which ``allocated`` would count."""
    if is_started("cuda") and _WORKSPACES.works:
        torch._C._cuda_clearCublasWorkspaces()


def _devices() -> dict[str, int]:
    """Return the current card of each device.

    Only values other than the default are kept, so that starting a runtime is no change.
    """
    indexes = {kind: module.current_device() for kind, module in having("set_device")}
    return {kind: index for kind, index in indexes.items() if index}


def _set_devices(wanted: dict[str, int]) -> None:
    for kind, module in having("set_device"):
        if module.current_device() != wanted.get(kind, 0):
            module.set_device(wanted.get(kind, 0))


@contextlib.contextmanager
def _on_an_open_card(kind: str, module: Any) -> Iterator[None]:
    """Select a card that is already in use, for the length of a block.

    Asking torch_npu for any stream opens the current card, and putting the device back may select a new one.
    """
    current = module.current_device()
    card = current if kind in _BUILT_IN else _first_cards.setdefault(kind, current)
    try:
        if card != current:
            module.set_device(card)
        yield
    finally:
        if module.current_device() != current:  # setting a stream selects its device too
            module.set_device(current)


def _default_stream(module: Any, index: int) -> Any:
    return module.default_stream(index) if hasattr(module, "default_stream") else None


def _streams() -> dict[tuple[str, int], Any]:
    found = {}
    for kind, module in having("set_stream"):
        with _on_an_open_card(kind, module):
            for index in range(module.device_count()):
                stream, default = module.current_stream(index), _default_stream(module, index)
                if default is None or stream != default:  # a stream may claim not to differ from None
                    found[kind, index] = stream
    return found


def _set_streams(wanted: dict[tuple[str, int], Any]) -> None:
    for kind, module in having("set_stream"):
        for index in range(module.device_count()):
            with _on_an_open_card(kind, module):
                stream = wanted.get((kind, index), _default_stream(module, index))
                if stream is not None and module.current_stream(index) != stream:
                    module.set_stream(stream)


def _just_started(before: dict[tuple[str, int], Any], after: dict[tuple[str, int], Any]) -> bool:
    """Whether the streams differ only because a runtime has started.

    A runtime with no ``default_stream`` shows its first streams as new.
    """
    return all(
        key not in before and not hasattr(_started()[key[0]], "default_stream") for key in differing(before, after)
    )


SETTINGS = [
    Row(
        "current device",
        _devices,
        _set_devices,
        view=lambda devices: {f"current {kind} device": devices.get(kind, 0) for kind in _started()},
        keyed=True,
        entry_names="current * device",
        api="torch.accelerator.set_device_index",
    ),
    Row(
        "current stream",
        _streams,
        _set_streams,
        view=lambda streams: {f"current stream of {kind}:{i}": s for (kind, i), s in streams.items()},
        excuse=_just_started,
        keyed=True,
        entry_names="current stream of *",
        api="torch.accelerator.set_stream",
    ),
    *(
        mapping(
            f"CUDA graph {kind} hooks",
            f"torch.cuda.graphs._global_{kind}_hooks",
            only_with=[f"torch.cuda.graphs.register_graph_{kind}_hook"],
            api=f"torch.cuda.graphs.register_graph_{kind}_hook",
        )
        for kind in _GRAPH_HOOKS
    ),
    native_if_present(
        "CUDA sync debug mode",
        "_cuda_get_sync_debug_mode",
        "_cuda_set_sync_debug_mode",
        api="torch.cuda.set_sync_debug_mode",
    ),
    native(
        "name of the PrivateUse1 backend",
        "_get_privateuse1_backend_name",
        None,
        declaration=True,
        api="torch.utils.rename_privateuse1_backend",
    ),
]
