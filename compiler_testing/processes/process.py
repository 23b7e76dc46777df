"""One child process, forked or new, which never outlives its parent. CPython's private API for exits is used here."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import gc
import os
import signal
import subprocess
import sys
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from .forking import pause_openmp

_SET_DEATH_SIGNAL, _SET_SIGNAL = 1, 10  # for prctl, and for fcntl
_pipe, _close = functools.partial(os.pipe), functools.partial(os.close)  # wrapped against a fake file system
_KILL = getattr(signal, "SIGKILL", signal.SIGTERM)
_PACKAGES_FOLDER = str(Path(__file__).parents[2])


def describe(status: int) -> str:
    with contextlib.suppress(ValueError):
        return f"killed by {signal.Signals(-status).name}"
    return f"exit status {status}"


def flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):  # it may be closed, or None
            stream.flush()  # type: ignore[union-attr]


def end_with(parent: int, has_lifeline: bool) -> None:
    """Have this process die with its parent.

    A death signal would come ahead of the lifeline's, which then would not reach the rest of the group.
    """
    if sys.platform == "linux":
        if not has_lifeline:
            ctypes.CDLL(None).prctl(_SET_DEATH_SIGNAL, _KILL)
        if os.getppid() != parent:
            os._exit(1)


def leave(status: int = 0) -> NoReturn:
    """Run the exit handlers, but skip the second that shutting torch down takes."""
    try:
        atexit._run_exitfuncs()
        flush()
    finally:
        os._exit(status)


def _forget_exit_handlers() -> None:
    """Drop the exit handlers, which are the parent's to run."""
    atexit._clear()
    finalize: Any = weakref.finalize
    for finalizer in list(finalize._registry):
        finalizer.atexit = False
    finalize._registered_with_atexit = False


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


class Process:
    """With ``has_group``, whatever the child starts ends with it, but it cannot read from the terminal."""

    def __init__(self, has_group: bool = True) -> None:
        self.pid = 0
        self.status: int | None = None
        self._has_group = has_group and hasattr(os, "killpg")
        self._popen: subprocess.Popen[bytes] | None = None
        self._lifeline: tuple[int, ...] = ()

    def _make_lifeline(self) -> None:
        self._lifeline = _pipe() if self._has_group and sys.platform == "linux" else ()

    def _arm_lifeline(self) -> None:
        """Linux kills the child's whole group when our end of the pipe closes, however we have died."""
        if self._lifeline:
            import fcntl

            childs_end, *own_end = self._lifeline
            fcntl.fcntl(childs_end, fcntl.F_SETOWN, -self.pid)
            fcntl.fcntl(childs_end, _SET_SIGNAL, _KILL)
            fcntl.fcntl(childs_end, fcntl.F_SETFL, os.O_ASYNC)
            _close(childs_end)
            self._lifeline = tuple(own_end)

    def fork(self) -> bool:
        """Fork, and return whether this is the child, which has to end with ``leave``."""
        flush()
        pause_openmp()
        parent = os.getpid()
        with signals_held(), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of threads, which the caller has looked at
            self._make_lifeline()
            self.pid = os.fork()
            if self._has_group:
                with contextlib.suppress(OSError):
                    os.setpgid(self.pid, 0)
            if self.pid:
                self._arm_lifeline()
            else:
                for parents_end in self._lifeline[1:]:
                    _close(parents_end)
                end_with(parent, bool(self._lifeline))
                _forget_exit_handlers()
                gc.freeze()  # or the collector would copy every page
        return not self.pid

    def fork_for(self, work: Callable[[], object]) -> None:
        if self.fork():
            try:
                work()
            except BaseException:
                traceback.print_exc()
                leave(1)
            leave()

    def spawn(self, main: Callable[[str], object], argument: str, **options: Any) -> None:
        """Call ``main(argument)`` in a new interpreter. ``options`` are those of ``Popen``."""
        self._make_lifeline()
        code = (
            f"import sys; sys.path.append({_PACKAGES_FOLDER!r}); "  # in case the package is not installed
            f"from {__name__} import end_with, leave; end_with({os.getpid()}, {bool(self._lifeline)}); "
            f"from {main.__module__} import {main.__name__} as main; main({argument!r}); leave()"
        )
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        flush()
        options["pass_fds"] = self._lifeline[:1]
        self._popen = subprocess.Popen(
            [sys.executable, *flags, "-c", code], start_new_session=self._has_group, **options
        )
        self.pid = self._popen.pid
        self._arm_lifeline()

    def poll(self, wait: bool = False) -> int | None:
        if self.status is None and self._popen:
            self.status = self._popen.wait() if wait else self._popen.poll()
        elif self.status is None and self.pid:
            try:
                pid, status = os.waitpid(self.pid, 0 if wait else os.WNOHANG)
            except ChildProcessError:  # the suite ignores SIGCHLD
                pid, status = self.pid, 0
            self.status = os.waitstatus_to_exitcode(status) if pid else None
        return self.status

    def end(self) -> None:
        """End the child and whatever it has started."""
        if not self.pid:
            return
        with signals_held():
            with contextlib.suppress(OSError):
                if self._has_group:
                    os.killpg(self.pid, _KILL)
            with contextlib.suppress(OSError):
                if self.status is None:
                    os.kill(self.pid, _KILL)
            self.poll(wait=True)
            for descriptor in self._lifeline:
                _close(descriptor)
            self._lifeline = ()
