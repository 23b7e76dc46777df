"""Running the jobs of a command in child processes: forks of the server or of the command, or new interpreters."""

from __future__ import annotations

import contextlib
import functools
import gc
import glob
import importlib
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from .._base.processes.child import Child
from .._base.processes.system import describe
from ..report.events import CRASHED, TIMED_OUT
from .protocol import EXIT_SECONDS, POLL_SECONDS, Invocation, Job, Mode
from .server import ServedChild, Server
from .trial import Trial
from .worker import session

_MIN_LOAD_SECONDS = 120  # importing a suite is not a test, and gets at least this long


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector. Importing torch makes little garbage, yet spends a sixth of its time collecting."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


class _RunningTrial:
    """A trial and its process."""

    def __init__(self, job: Job, child: Child) -> None:
        self.trial, self.child = Trial(job), child
        self.modules = {test.module for test in job.tests or ()}
        self.is_done, self._last_heard = False, time.monotonic()
        self.is_waiting = job.waits

    def let_go(self) -> None:
        self.is_waiting, self._last_heard = False, time.monotonic()
        Path(f"{self.child.stem}.go").touch()

    @property
    def needs_another_parent(self) -> bool:
        return isinstance(self.child, ServedChild) and (self.trial.is_declined or self.child.is_orphan)

    def poll(self, timeout: float) -> bool:
        """Take in the child's events, and return whether the trial is done."""
        status = self.child.poll()
        for event in self.child.channel.receive():
            self.trial.take(event)
            self._last_heard = time.monotonic()
        quiet = 0 if self.is_waiting else time.monotonic() - self._last_heard
        limit = timeout if self.trial.loaded else max(timeout, _MIN_LOAD_SECONDS)
        if self.needs_another_parent:
            return True
        if self.trial.is_finished:
            return status is not None or quiet > EXIT_SECONDS
        if status is not None:
            tail = session.output_of(self.child).strip().splitlines()[-3:]
            self.trial.cut_short(CRASHED, " | ".join([describe(status), *tail]))
        elif quiet > limit:
            self.trial.cut_short(TIMED_OUT, f"no result after {limit:g} s")
        return status is not None or quiet > limit

    def dispose(self) -> None:
        self.child.end()
        self.child.channel.close()
        for path in map(Path, glob.glob(f"{glob.escape(self.child.stem)}.*")):
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()


class Pool:
    """Runs up to ``jobs`` trials at a time, but never two that load the same module. ``timeout`` is for each test."""

    def __init__(self, jobs: int, timeout: float, fork: bool) -> None:
        self.jobs, self.timeout = jobs, timeout
        #: Whether any process may fork, and whether this process may, which imports torch ahead of the suite.
        self.fork = self._may_fork_here = fork
        self.count = 0
        #: Why trials have had to import more than they usually do.
        self.obstacles: dict[str, None] = {}
        self._running: list[_RunningTrial] = []
        self._server: Server | None = None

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

    def start_server(self, invocation: Invocation) -> None:
        if self.fork:
            self._server = Server(Job(invocation, Mode.SERVE), self._may_fork_here)
            self._server.wait_until_ready(max(self.timeout, _MIN_LOAD_SECONDS))

    def stop_server(self) -> None:
        server, self._server = self._server, None
        if server:
            server.close()
            if server.obstacle:
                self.obstacles[server.obstacle] = None

    def import_torch_last(self, invocation: Invocation) -> None:
        """Stop forking from this process, as the suite has to configure torch before torch is imported."""
        self._may_fork_here = False
        self.obstacles[f"the suite sets {invocation.torch_last} on import"] = None
        if self._server:
            self.stop_server()
            self.start_server(invocation)

    def stop_forking(self) -> None:
        self.fork = self._may_fork_here = False
        self.obstacles["a new interpreter gave another result than a fork"] = None
        self.stop_server()

    def warm_up(self, with_inductor: bool) -> None:
        if self._server and self._server.is_usable:
            self._server.warm_up(with_inductor, _MIN_LOAD_SECONDS)

    def _start(self, job: Job, may_share: bool = True) -> _RunningTrial:
        self.count += 1
        if may_share and not job.is_fresh and self._server and self._server.is_usable:
            self._running.append(_RunningTrial(job, ServedChild(self._server, job)))
        else:
            self._running.append(_RunningTrial(job, child := Child()))
            child.start(functools.partial(session.main, job=job), self._may_fork_here and not job.is_fresh)
        return self._running[-1]

    def _dispose(self, running: _RunningTrial) -> None:
        if running in self._running:
            running.dispose()
            self._running.remove(running)

    def _has_room_for(self, job: Job) -> bool:
        modules = set() if job.waits else {test.module for test in job.tests or ()}
        return len(self._running) < self.jobs and not any(modules & other.modules for other in self._running)

    def _poll(self, started: list[_RunningTrial], on_progress: Callable[[Trial], None]) -> None:
        for index, running in enumerate(started):
            if running.is_done:
                continue
            if running.is_waiting and index == 0:
                running.let_go()
            running.is_done = running.poll(self.timeout)
            if running.is_done:
                self._dispose(running)
            if running.is_done and running.needs_another_parent:
                started[index] = self._start(running.trial.job, may_share=False)
            if running.trial.cannot_fork:
                self.obstacles[running.trial.cannot_fork] = None
            on_progress(running.trial)

    def run(self, jobs: Iterable[Job], on_progress: Callable[[Trial], None] = lambda _: None) -> Iterator[Trial]:
        """Yield the trials in the order of their jobs. Trials that are still running are ended if the caller stops."""
        pending, started = iter(jobs), list[_RunningTrial]()
        job = next(pending, None)
        try:
            while job or started:
                while job and self._has_room_for(job):
                    started.append(self._start(job))
                    job = next(pending, None)
                self._poll(started, on_progress)
                if not (started and started[0].is_done):
                    time.sleep(POLL_SECONDS)
                while started and started[0].is_done:
                    yield started.pop(0).trial
        finally:
            for running in started:
                self._dispose(running)

    def close(self) -> None:
        try:
            for running in list(self._running):
                self._dispose(running)
        finally:
            self.stop_server()
