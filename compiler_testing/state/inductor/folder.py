"""An empty Inductor cache folder for each scope."""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import os
from collections.abc import Callable
from os import F_OK, access, getpid, urandom
from pathlib import Path
from shutil import rmtree

from ..._base.patching import OpenBlocks, Patch
from . import internals, store
from .inputs import Build

CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
_TRITON_VARIABLE = "TRITON_CACHE_DIR"
_HOME = "compiler_testing"
_STALE_AFTER_SECONDS = 24 * 60 * 60

_token = urandom(4).hex()
_serial = itertools.count()
_in_use: OpenBlocks[FolderInUse] = OpenBlocks()
_not_yet_removed: set[Folder] = set()


def home_in(cache_dir: str | None) -> str:
    """Our folder inside one of Inductor's cache directories, or with None inside its default one."""
    return os.path.join(os.path.abspath(cache_dir or internals.default_cache_dir()), _HOME)


class Folder:
    """A directory that does not exist yet; Inductor creates it if it needs one.

    No name is used twice, as ``dlopen`` answers a path that it knows with the library that it has.
    """

    def __init__(self) -> None:
        current = os.environ.get(CACHE_VARIABLE)
        is_nested = bool(_in_use) and is_ours(CACHE_VARIABLE, current)
        self.home: str = _in_use[-1].folder.home if is_nested else home_in(current)
        self._pid = getpid()
        self.path = f"{self.home}{os.sep}scope-{self._pid}-{_token}-{next(_serial)}"
        _sweep(self.home)
        _remove_at_exit()
        _not_yet_removed.add(self)

    def remove(self) -> None:
        if getpid() == self._pid and access(self.path, F_OK):  # not from a child that a test forked
            rmtree(self.path, ignore_errors=True)
            internals.forget_files()
        _not_yet_removed.discard(self)


class FolderInUse:
    """Points Inductor at a folder: a ``shared`` one, or else one of its own that goes at ``leave``."""

    def __init__(self, shared: Folder | None = None, store_home: str | None = None) -> None:
        self.folder, self._is_own = shared or Folder(), shared is None
        self.store_home: str = store_home or (_in_use[-1].store_home if _in_use else self.folder.home)
        self.store = store.location(self.store_home)
        self.values = {CACHE_VARIABLE: self.folder.path}
        self.saved = {CACHE_VARIABLE: os.environ.get(CACHE_VARIABLE)}
        triton_dir = os.environ.get(_TRITON_VARIABLE)
        if _in_use and _TRITON_VARIABLE in _in_use[-1].values and is_ours(_TRITON_VARIABLE, triton_dir):
            self.values[_TRITON_VARIABLE] = _in_use[-1].values[_TRITON_VARIABLE]
        elif triton_dir is None:  # Triton's own cache is content-addressed, and writes atomically
            self.values[_TRITON_VARIABLE] = os.path.join(self.store or self.folder.path, "triton")
        if _TRITON_VARIABLE in self.values:
            self.saved[_TRITON_VARIABLE] = triton_dir

    def enter(self) -> None:
        _in_use.enter(self, folder_patches)
        _set_variables(self.values)
        if self._is_own and internals.remembers_files():
            internals.forget_files()

    def leave(self) -> None:
        if self in _in_use:
            _set_variables(self.saved)
            if self._is_own:
                self.folder.remove()
        _in_use.leave(self)


def _set_variables(values: dict[str, str] | dict[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        elif os.environ.get(name) != value:
            os.environ[name] = value


def is_ours(name: str, value: str | None) -> bool:
    """Whether a variable holds what we or torch wrote, or what we wrote over, as a copy of the environment may."""
    if name not in (CACHE_VARIABLE, _TRITON_VARIABLE):
        return False
    if value is None or f"-{_token}-" in value or any(value == used.values.get(name) for used in _in_use):
        return True
    return value == internals.default_cache_dir() or any(value == used.saved.get(name) for used in _in_use[:1])


def reclaim_variables() -> None:
    """Point Inductor at the scope's folder again, if the environment has been cleared or put back since."""
    for used in _in_use[-1:]:
        _set_variables({name: value for name, value in used.values.items() if is_ours(name, os.environ.get(name))})


@functools.cache
def _sweep(home: str) -> None:
    """Remove what killed runs left behind."""
    with contextlib.suppress(OSError):
        os.utime(home)
        now = os.stat(home).st_mtime  # the disk's clock, which no test has frozen
        for path in Path(home).glob("scope-*"):
            if now - path.stat().st_mtime > _STALE_AFTER_SECONDS:
                rmtree(path, ignore_errors=True)


@functools.cache
def _remove_at_exit() -> None:
    """An interrupt between two tests leaves their class open."""

    @atexit.register
    def remove_all() -> None:
        for folder in list(_not_yet_removed):
            folder.remove()


def _holding(file: str) -> FolderInUse | None:
    return next((used for used in reversed(_in_use) if file.startswith(used.folder.path + os.sep)), None)


def _build(build: Build) -> None:
    used = _holding(build.target)
    return store.build(used.store, used.folder.path, build) if used and used.store else build.run(None)


def _loads(binary: str, check: Callable[[], bool]) -> bool:
    used = _holding(binary)
    return store.loads(used.store, binary, check) if used and used.store else check()


@functools.cache
def folder_patches() -> list[Patch]:
    return list(internals.patches(_build, _loads, lambda: _in_use[-1].folder.path if _in_use else None))
