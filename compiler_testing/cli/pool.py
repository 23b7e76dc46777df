"""Running the jobs of a command in child processes: forked where that is safe, and otherwise started afresh."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ..processes import guardian
from ..processes.channel import Channel
from ..processes.forking import why_no_fork
from ..processes.process import Process, describe
from .protocol import CRASHED, EVENTS, JOB, OUTPUT, TIMED_OUT, Job
from .trial import Trial
from .worker import session

_POLL_SECONDS = 0.002
_MIN_LOAD_SECONDS = 120  # importing a suite is not a test, and gets at least this long
_EXIT_SECONDS = 10  # for the suite's exit handlers


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Importing torch makes little garbage, and a sixth of its time goes on looking for it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


class _Child:
    def __init__(self, job: Job, folder: Path) -> None:
        self.trial, self.folder, self.process = Trial(job), folder, Process()
        self.modules = {test.module for test in job.tests or ()}
        self.is_done, self._last_heard = False, time.monotonic()
        folder.mkdir()
        (folder / JOB).write_bytes(pickle.dumps(job))
        self._channel = Channel(str(folder / EVENTS))

    def start(self, in_fork: Callable[[], None] | None) -> None:
        """Start the process. With no ``in_fork``, which a fork calls first, it starts a new interpreter."""
        with (self.folder / OUTPUT).open("wb") as output:

            def work() -> None:
                in_fork()  # type: ignore[misc]
                for target, source in enumerate([os.open(os.devnull, os.O_RDONLY), output.fileno(), output.fileno()]):
                    os.dup2(source, target)
                session.main(str(self.folder), is_fork=True)

            if in_fork:
                self.process.fork_for(work)
            else:
                self.process.spawn(
                    session.main, str(self.folder), stdin=subprocess.DEVNULL, stdout=output, stderr=output
                )

    def poll(self, timeout: float) -> bool:
        """Take in the child's events, and return whether it is done."""
        status = self.process.poll()
        for event in self._channel.receive():
            self.trial.take(event)
            self._last_heard = time.monotonic()
        quiet = time.monotonic() - self._last_heard
        limit = timeout if self.trial.loaded else max(timeout, _MIN_LOAD_SECONDS)
        if self.trial.is_finished:
            return status is not None or quiet > _EXIT_SECONDS
        if status is not None:
            tail = (self.folder / OUTPUT).read_text(errors="replace").strip().splitlines()[-3:]
            self.trial.cut_short(CRASHED, " | ".join([describe(status), *tail]))
        elif quiet > limit:
            self.trial.cut_short(TIMED_OUT, f"no result after {limit:g} s")
        return status is not None or quiet > limit

    def dispose(self) -> None:
        self.process.end()
        self._channel.close()
        shutil.rmtree(self.folder, ignore_errors=True)


class Pool:
    """Runs up to ``jobs`` trials at a time, but never two that load the same module. ``timeout`` is for each test."""

    def __init__(self, jobs: int, timeout: float, fork: bool) -> None:
        self.jobs, self.timeout = jobs, timeout
        self.fork = fork and not why_no_fork()
        self.count = 0
        self._running: list[_Child] = []
        self._root = Path(tempfile.mkdtemp(prefix="compiler_testing-"))
        self._guardian: subprocess.Popen[bytes] | None = None
        if hasattr(os, "killpg"):
            command = [sys.executable, "-I", "-S", guardian.__file__, str(self._root)]
            self._guardian = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)

    def preload(self, modules: Iterable[str], optional: Iterable[str] = ()) -> None:
        """Import, once, what every forked trial needs. The ``optional`` modules may fail, or start threads."""
        if not self.fork:
            return
        with _collector_paused():
            for module in modules:
                importlib.import_module(module)
            for module in optional:
                with contextlib.suppress(Exception):  # the trial will report it
                    importlib.import_module(module)
        self.fork = not why_no_fork()

    def warm_up(self) -> None:
        if self.fork:
            from ..processes.warm_up import warm_up

            warm_up()
            self.fork = not why_no_fork()

    def _tell_guardian(self, child: _Child) -> None:
        if self._guardian and self._guardian.stdin and child.process.pid:
            self._guardian.stdin.write(b"%d\n" % child.process.pid)

    def _in_fork(self) -> None:
        if self._guardian and self._guardian.stdin:
            self._guardian.stdin.close()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)

    def _start(self, job: Job) -> _Child:
        self.count += 1
        child = _Child(job, self._root / str(self.count))
        self._running.append(child)
        child.start(self._in_fork if self.fork and not job.is_fresh else None)
        self._tell_guardian(child)
        return child

    def _dispose(self, child: _Child) -> None:
        if child in self._running:
            self._tell_guardian(child)
            child.dispose()
            self._running.remove(child)

    def _has_room_for(self, job: Job) -> bool:
        modules = {test.module for test in job.tests or ()}
        return len(self._running) < self.jobs and not any(modules & child.modules for child in self._running)

    def _poll(self, started: list[_Child], on_progress: Callable[[Trial], None]) -> None:
        for index, child in enumerate(started):
            if child.is_done:
                continue
            child.is_done = child.poll(self.timeout)
            if child.is_done:
                self._dispose(child)
            if child.is_done and child.trial.cannot_fork and not child.trial.loaded:
                self.fork = False
                started[index] = self._start(child.trial.job)
            on_progress(child.trial)

    def run(self, jobs: Iterable[Job], on_progress: Callable[[Trial], None] = lambda _: None) -> Iterator[Trial]:
        """Yield the trials in the order of their jobs. Those still running are ended if the caller stops."""
        pending, started = iter(jobs), list[_Child]()
        job = next(pending, None)
        try:
            while job or started:
                while job and self._has_room_for(job):
                    started.append(self._start(job))
                    job = next(pending, None)
                self._poll(started, on_progress)
                if not (started and started[0].is_done):
                    time.sleep(_POLL_SECONDS)
                while started and started[0].is_done:
                    yield started.pop(0).trial
        finally:
            for child in started:
                self._dispose(child)

    def close(self) -> None:
        for child in list(self._running):
            self._dispose(child)
        shutil.rmtree(self._root, ignore_errors=True)
        if self._guardian:
            self._guardian.communicate()
