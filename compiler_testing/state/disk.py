"""An empty Inductor cache directory for each scope."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from .._blocks import OpenBlocks
from . import hooks, kernels

CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
_TRITON_VARIABLE = "TRITON_CACHE_DIR"
_STALE_AFTER_SECONDS = 24 * 60 * 60

_token = secrets.token_hex(4)
_swept: set[str] = set()


def home_in(cache_dir: str | None) -> str:
    """Our folder inside one of Inductor's cache directories, or with None inside its default one."""
    return os.path.join(os.path.abspath(cache_dir or hooks.inductor_cache_dir()), "compiler_testing")


class FreshCache:
    """Points Inductor at a directory that does not exist yet; Inductor creates it if it needs one."""

    def __init__(self, store_home: str | None = None) -> None:
        self._saved = {CACHE_VARIABLE: os.environ.get(CACHE_VARIABLE)}
        outer = _open[-1] if _open else None
        nested = outer is not None and outer.path == self._saved[CACHE_VARIABLE]
        self.home: str = outer.home if outer and nested else home_in(self._saved[CACHE_VARIABLE])
        self.store_home: str = store_home or (outer.store_home if outer else self.home)
        # The name is reused from test to test, as the C library keeps every value a variable has had.
        self.path: str = f"{self.home}{os.sep}scope-{os.getpid()}-{_token}-{len(_open)}"
        if self.home not in _swept:
            _sweep(self.home)
        _open.enter(self)
        os.environ[CACHE_VARIABLE] = self.path
        if outer is None and _TRITON_VARIABLE not in os.environ:
            # Triton's own cache is content-addressed, and writes atomically.
            self._saved[_TRITON_VARIABLE] = None
            os.environ[_TRITON_VARIABLE] = os.path.join(kernels.location(self.store_home) or self.path, "triton")

    def close(self) -> None:
        global _token
        _open.leave(self)
        for name, value in self._saved.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        if os.access(self.path, os.F_OK):
            shutil.rmtree(self.path, ignore_errors=True)
            if os.path.exists(self.path):  # still in use, so the next test must not get this name
                _token = secrets.token_hex(4)
            hooks.forget_inductor_files()


def _sweep(home: str) -> None:
    """Remove what killed runs left behind."""
    _swept.add(home)
    with contextlib.suppress(OSError):
        for path in Path(home).glob("scope-*"):
            if time.time() - path.stat().st_mtime > _STALE_AFTER_SECONDS:
                shutil.rmtree(path, ignore_errors=True)


def _locate(file: str) -> tuple[str | None, str]:
    """The kernel store and the scope's directory for a file. There is no store for one outside every scope."""
    for cache in _open[::-1]:
        if file.startswith(cache.path + os.sep):
            return kernels.location(cache.store_home), cache.path
    return None, ""


def _build(command: str, target: str, compiler: str, run: Callable[[], None]) -> None:
    store, workdir = _locate(target)
    return kernels.build(store, workdir, command, target, compiler, run) if store else run()


def _loads(binary: str, check: Callable[[], bool]) -> bool:
    store, _ = _locate(binary)
    return kernels.loads(store, binary, check) if store else check()


_open: OpenBlocks[FreshCache] = OpenBlocks(lambda: [*hooks.kernel_patches(_build), *hooks.load_check_patches(_loads)])
