"""This process: its folder, its signals and its exit. CPython's private API for exits is used here."""

from __future__ import annotations

import atexit
import contextlib
import functools
import io
import multiprocessing.process
import os
import shutil
import signal
import sys
import tempfile
import types
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

#: A copy of ``os`` taken on import, which neither a test's mocks nor a fake file system can replace.
real_os: Any = types.SimpleNamespace(**vars(os))


def read_text(path: str) -> str:
    with io.FileIO(path) as file:  # fake file systems leave FileIO alone
        return os.fsdecode(file.readall())


@functools.cache
def _folder_of(pid: int) -> str:
    made = tempfile.mkdtemp(prefix="compiler_testing-")

    @atexit.register
    def remove() -> None:
        if os.getpid() == pid:  # not in a child that a test has forked
            shutil.rmtree(made, ignore_errors=True)

    return made


def folder() -> str:
    """Return the folder for the files that this process shares with its children. It is removed at exit."""
    return _folder_of(real_os.getpid())


def describe(status: int) -> str:
    with contextlib.suppress(ValueError):
        return f"killed by {signal.Signals(-status).name}"
    return f"exit status {status}"


def flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):  # it may be closed, or None
            stream.flush()  # type: ignore[union-attr]


def leave(status: int = 0) -> NoReturn:
    """Run the exit handlers, but skip the second that shutting torch down takes."""
    try:
        atexit._run_exitfuncs()
        flush()
    finally:
        os._exit(status)


def forget_parents_clean_ups() -> None:
    """In a fork, drop the inherited exit handlers and child processes, which are the parent's to clean up."""
    atexit._clear()
    finalize: Any = weakref.finalize
    for finalizer in list(finalize._registry):
        finalizer.atexit = False
    finalize._registered_with_atexit = False
    vars(multiprocessing.process)["_children"] = set()
    if util := sys.modules.get("multiprocessing.util"):  # its exit function ends only the fork's own processes
        atexit.register(util._exit_function)


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """Block signals for a moment, so that Ctrl-C cannot fall between starting a child and noting it down."""
    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM") if hasattr(signal, name)]
    mask = getattr(signal, "pthread_sigmask", None)
    before = mask(signal.SIG_BLOCK, numbers) if mask else ()
    try:
        yield
    finally:
        if mask:
            mask(signal.SIG_SETMASK, before)
