"""Whether a fork is safe, and getting ready for one. torch is looked at only if it is there already."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import io
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from os import listdir
from typing import Any

# Threads that wait for work that a child never gives them, or whose owners start them again after a fork.
_HARMLESS = ("execnet", "tqdm", "pytest_timeout", "pytest_rerunfailures", "torch._inductor")
# torch's own pools and process groups, as the system names their threads.
_NATIVE = ("pt_thread_pool", "pt_autograd", "pt_gloo", "pt_nccl", "pt_tcpstore", "gloo_")
_SOFT_PAUSE = 1
_listdir = functools.partial(listdir)  # wrapped, so that a fake file system does not take its place


@dataclasses.dataclass(frozen=True)
class CannotFork:
    """What a fork sends when it finds that it is of no use."""

    reason: str


def _read(path: str) -> str:
    with io.FileIO(path) as file:
        return os.fsdecode(file.readall())


def devices() -> Iterator[tuple[str, Any]]:
    """Yield the modules of the accelerators that this machine may have. Counting CUDA's does not spoil a fork."""
    torch = sys.modules.get("torch")
    if torch is None:
        return
    from .._torch import plugin_name

    if torch.backends.cuda.is_built() and torch.cuda.device_count():
        yield "CUDA", torch.cuda
    if torch.version.xpu:
        yield "the XPU", torch.xpu
    if plugin := vars(torch).get(plugin_name()):
        yield f"the {plugin_name()} device", plugin


def _inductors_threads() -> set[Any]:
    pool = getattr(getattr(sys.modules.get("torch._inductor.async_compile"), "AsyncCompile", None), "pool", None)
    return set(pool()._threads) if pool and pool.cache_info().currsize else set()


def _live_threads() -> Iterator[str]:
    threads = {thread.ident: thread for thread in threading.enumerate()}
    for ident, top in sys._current_frames().items():
        thread = threads.get(ident)
        names = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(top)]
        is_harmless = any(name.startswith(_HARMLESS) for name in [*names, getattr(thread, "name", "")])
        if ident != threading.get_ident() and not is_harmless and thread not in _inductors_threads():
            yield thread.name if thread else str(ident)
    for task in _listdir("/proc/self/task"):
        try:
            name = _read(f"/proc/self/task/{task}/comm").strip()
        except OSError:  # it has just ended
            continue
        if name.startswith(_NATIVE):
            yield name


def why_no_fork() -> str | None:
    if sys.platform != "linux" or not hasattr(os, "fork"):
        return f"a fork is not safe on {sys.platform}"
    for name, device in devices():
        if getattr(device, "is_initialized", bool)():
            return f"{name} has started"
    thread = next(_live_threads(), None)
    return thread and f"the thread {thread!r} is running"


def why_fork_was_bad() -> str | None:
    """Say, in a child, if its parent had asked a driver for its devices. Only the child can tell."""
    probed = (name for name, device in devices() if getattr(device, "_is_in_bad_fork", bool)())
    return next((f"{name} has been probed" for name in probed), None)


@functools.lru_cache(maxsize=1)
def _openmp_runtimes(modules: int) -> list[Any]:
    """Find the OpenMP libraries, again whenever the number of modules has changed, as a package may bring its own."""
    paths = {line.split(maxsplit=5)[-1] for line in _read("/proc/self/maps").splitlines() if "libgomp" in line}
    return [ctypes.CDLL(path) for path in paths if not path.endswith("(deleted)")]


def pause_openmp() -> None:
    """Stop OpenMP's threads, or a child would wait for them for ever at its first parallel operation."""
    for runtime in _openmp_runtimes(len(sys.modules)):
        if hasattr(runtime, "omp_pause_resource_all"):
            runtime.omp_pause_resource_all(_SOFT_PAUSE)
