"""Deciding whether a fork is safe, and preparing for one. Nothing here causes torch to be imported."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

from .system import read_text, real_os

# Threads that wait for work that a child never gives them, or whose owners start them again after a fork.
_HARMLESS = ("execnet", "tqdm", "pytest_timeout", "pytest_rerunfailures", "torch._inductor")
# Harmless threads outside Python, by their system names. OpenMP's and BLAS's threads carry the program's name.
_HARMLESS_NATIVE = ("python", "pytest", "pt_main_thread", "jemalloc", "cuda", "ZMQbg")
# Runtimes with unnamed threads: each one's module, and the function there that says whether it has started.
_RUNTIMES = {
    "XLA": ("_XLAC", "_xla_runtime_is_initialized"),
    "JAX": ("jax._src.xla_bridge", "backends_are_initialized"),
}
_MAX_NAME = 15
_SOFT_PAUSE = 1


def devices() -> Iterator[tuple[str, Any]]:
    """Yield the modules of the accelerators that this machine may have. Counting CUDA's does not spoil a fork."""
    torch = sys.modules.get("torch")
    if torch is None:
        return
    from ..gate import plugin_name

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


def _native_threads() -> Iterator[str]:
    """Yield the names of the threads of runtimes such as gloo, which a fork would wait for in vain."""
    pythons = {str(thread.native_id) for thread in threading.enumerate()}
    names = {}
    for task in real_os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):  # it may just have ended
            names[task] = read_text(f"/proc/self/task/{task}/comm").strip()
    program = os.path.basename(sys.argv[0] if sys.argv else "")[:_MAX_NAME]
    inherited = {program, *(name for task, name in names.items() if task in pythons)}
    return (name for name in names.values() if name not in inherited and not name.startswith(_HARMLESS_NATIVE))


def _has_been_probed(device: Any) -> bool:
    """Whether a device's driver has been queried, and so is unusable in a fork. Only a trial fork can tell."""
    if not hasattr(device, "_is_in_bad_fork"):
        return False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about threads
        pid = os.fork()
    if not pid:
        is_bad = True
        try:
            is_bad = device._is_in_bad_fork()
        finally:
            os._exit(is_bad)
    try:
        return bool(os.waitpid(pid, 0)[1])
    except ChildProcessError:  # the suite ignores SIGCHLD
        return True


def why_no_fork() -> str | None:
    if sys.platform != "linux" or not hasattr(os, "fork"):
        return f"a fork is not safe on {sys.platform}"
    for name, device in devices():
        if getattr(device, "is_initialized", bool)():
            return f"{name} has started"
    for name, (module, function) in _RUNTIMES.items():
        if module in sys.modules and getattr(sys.modules[module], function, lambda: True)():
            return f"{name} has started"
    c10d = sys.modules.get("torch.distributed.distributed_c10d")  # some releases do not name gloo's threads
    if c10d is not None and c10d.is_initialized() and "gloo" in c10d.get_backend_config():
        return "gloo has started"
    for thread in itertools.chain(_live_threads(), _native_threads()):
        return f"the thread {thread!r} is running"
    return next((f"{name} has been probed" for name, device in devices() if _has_been_probed(device)), None)


@functools.lru_cache(maxsize=1)
def _openmp_runtimes(modules: int) -> list[Any]:
    """Find the loaded OpenMP libraries. ``modules`` keys the cache, as a newly imported package may bring its own."""
    paths = {line.split(maxsplit=5)[-1] for line in read_text("/proc/self/maps").splitlines() if "libgomp" in line}
    return [ctypes.CDLL(path) for path in paths if not path.endswith("(deleted)")]


def pause_openmp() -> None:
    """Stop OpenMP's threads, or a child would wait for them for ever at its first parallel operation."""
    for runtime in _openmp_runtimes(len(sys.modules)):
        if hasattr(runtime, "omp_pause_resource_all"):
            runtime.omp_pause_resource_all(_SOFT_PAUSE)
