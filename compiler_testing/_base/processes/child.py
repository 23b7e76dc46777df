"""The one way to start a child process: a fork where that is safe, and otherwise a new interpreter."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import io
import itertools
import os
import pickle
import random
import signal
import subprocess
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from . import guardian
from .channel import Channel
from .forking import pause_openmp, why_no_fork
from .open_files import OpenFiles
from .system import flush, folder, forget_parents_clean_ups, leave, real_os, signals_held

#: What a child does. For a new interpreter it has to be picklable.
Work = Callable[["Child"], object]

_KILL = getattr(signal, "SIGKILL", signal.SIGTERM)
_PACKAGES_FOLDER = str(Path(__file__).parents[2])
_numbers = itertools.count()


def new_stem() -> str:
    """Return a new prefix for the paths of a child's files."""
    return f"{folder()}{os.sep}{next(_numbers)}"


class Child:
    """A child process, which never outlives its parent. Both hold a ``Child``, whose ``channel`` leads to the parent.

    With ``has_group``, the child's descendants end with it, but the child cannot read from the terminal.
    """

    def __init__(self, stem: str | None = None, has_group: bool = True) -> None:
        self.stem = stem or new_stem()
        self.channel = Channel(f"{self.stem}.events")
        self.has_group = has_group and hasattr(os, "killpg")
        #: Whether this is the child's own object, and whether the child is a fork.
        self.is_inside = self.is_fork = False
        #: The child's process id, in the parent and until it is ended.
        self.pid = 0
        self.status: int | None = None
        self._popen: subprocess.Popen[bytes] | None = None
        self._files: OpenFiles | None = None

    def start(self, work: Work, may_fork: bool = True, **options: Any) -> None:
        """Have a child do some work. ``options`` are those of ``Popen``, for a new interpreter."""
        if not may_fork or self.fork():
            self.spawn(work, **options)
        elif self.is_inside:
            self.do(work)

    def fork(self) -> str | None:
        """Fork, or return why forking is unsafe. The call returns in the child too, which must end with ``leave``."""
        if obstacle := why_no_fork():
            return obstacle
        guardian.start(folder())
        flush()
        pause_openmp()
        faulthandler.cancel_dump_traceback_later()  # the child would wait for ever for that timer's thread
        self._files, numbers = OpenFiles(), random.getstate()
        with signals_held(), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about threads, which why_no_fork has checked
            self.pid, self.is_fork = os.fork(), True
            if self.has_group:
                with contextlib.suppress(OSError):
                    os.setpgid(self.pid, 0)
            if self.pid:
                guardian.toggle(self.pid)
                return None
            self.is_inside = True
        gc.freeze()  # or the collector would copy every page, and finalize the parent's garbage
        forget_parents_clean_ups()
        self._files.reopen()
        random.setstate(numbers)  # a fork reseeds it
        self.channel.take_over()
        return None

    def spawn(self, work: Work, **options: Any) -> None:
        """Have a new interpreter do some work."""
        with io.FileIO(f"{self.stem}.work", "w") as file:
            file.write(pickle.dumps(work))
        code = (
            f"import sys; sys.path.append({_PACKAGES_FOLDER!r}); "  # in case the package is not installed
            f"from {__name__} import main; main({self.stem!r})"
        )
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        guardian.start(folder())
        flush()
        self._popen = subprocess.Popen(
            [sys.executable, *flags, "-c", code], start_new_session=self.has_group, **options
        )
        self.pid = self._popen.pid
        guardian.toggle(self.pid)

    def do(self, work: Work) -> NoReturn:
        """Do the child's work and exit. Whatever happens, a fork must not go on as a second parent."""
        try:
            work(self)
        except BaseException:
            traceback.print_exc()
            leave(1)
        leave()

    def poll(self, wait: bool = False) -> int | None:
        """Return the exit status, or None while the child is running."""
        if self.status is None and self._popen:
            self.status = self._popen.wait() if wait else self._popen.poll()
        elif self.status is None and self.pid:
            try:
                pid, status = real_os.waitpid(self.pid, 0 if wait else os.WNOHANG)
            except ChildProcessError:  # the suite ignores SIGCHLD
                pid, status = self.pid, 0
            self.status = os.waitstatus_to_exitcode(status) if pid else None
        return self.status

    def signal(self, number: int) -> None:
        """Send a signal to the child, if it is running."""
        if self.pid and self.poll() is None:
            real_os.kill(self.pid, number)

    def end(self) -> None:
        """End the child and its descendants. The events that it has sent can still be received."""
        if not self.pid:
            return
        with signals_held():
            if self.has_group:
                with contextlib.suppress(OSError):
                    real_os.killpg(self.pid, _KILL)
            self.signal(_KILL)
            self.poll(wait=True)
            guardian.toggle(self.pid)
            self.pid = 0
        if self._files:
            self._files.pass_over_additions()


def main(stem: str) -> NoReturn:
    """Run the work of ``Child.spawn`` in the new interpreter."""
    child = Child(stem)
    child.is_inside = True
    child.do(pickle.loads(Path(f"{stem}.work").read_bytes()))
