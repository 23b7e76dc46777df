"""Running trials in child processes: forked where that is safe, and otherwise started afresh."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from . import worker

Job = dict[str, Any]

_POLL_SECONDS = 0.002
_MIN_LOAD_SECONDS = 120  # importing a suite is not a test, and gets at least this long
_EXIT_SECONDS = 10  # for a fresh interpreter that has finished but is kept up by a thread


class UsageError(Exception):
    """The command cannot run as asked. The message names the cause."""


@dataclasses.dataclass
class Trial:
    """What one child reported."""

    job: Job
    suite: dict[str, Any] = dataclasses.field(default_factory=dict)  # the "loaded" event
    outcomes: dict[str, str] = dataclasses.field(default_factory=dict)
    messages: dict[str, str] = dataclasses.field(default_factory=dict)
    effects: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    leaks: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    running: str | None = None
    finished: bool = False
    #: The test during which, or before which, the child crashed or hung.
    casualty: str | None = None
    error: str | None = None

    def take(self, event: dict[str, Any]) -> None:
        match event:
            case {"loaded": suite}:
                self.suite = suite
            case {"started": test}:
                self.running = test
            case {"test": test, "outcome": outcome, "message": message}:
                self.outcomes[test], self.messages[test], self.running = outcome, message, None
            case {"test": test, "effects": effects}:
                self.effects[test] = effects
            case {"leaks": leaks}:
                self.leaks += leaks
            case {"error": error}:
                self.error = error
            case {"finished": True}:
                self.finished = True

    def cut_short(self, outcome: str, message: str) -> None:
        if not self.suite:
            self.error = self.error or f"the process {outcome} while it loaded the tests: {message}"
            return
        # Between two tests, the fixtures of the next one are the likely cause.
        waiting = (test for test in self.suite["tests"] if test not in self.outcomes)
        self.casualty = self.running or next(waiting, None)
        if self.casualty:
            self.outcomes[self.casualty], self.messages[self.casualty] = outcome, message


class _Child:
    def __init__(self, job: Job, folder: Path, fork: bool) -> None:
        self.trial, self.folder = Trial(job), folder
        self.last_heard, self._unread = time.monotonic(), b""
        self.process: subprocess.Popen[bytes] | None = None
        folder.mkdir()
        (folder / worker.JOB).write_text(json.dumps(job))
        (folder / worker.EVENTS).touch()
        self.events = (folder / worker.EVENTS).open("rb", buffering=0)
        with (folder / worker.OUTPUT).open("wb") as output:
            if fork:
                self.pid = _fork(folder, output.fileno())
            else:
                # The folder that holds this package goes last, in case it is not installed.
                start = f"import sys; sys.path.append({str(Path(__file__).parents[2])!r}); "
                start += f"from {worker.__name__} import main; main({str(folder)!r})"
                self.process = subprocess.Popen(
                    [sys.executable, "-c", start],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
                self.pid = self.process.pid
        self.status: int | None = None

    def _reap(self, wait: bool) -> None:
        if self.status is None and self.process:
            self.status = self.process.wait() if wait else self.process.poll()
        elif self.status is None:
            pid, status = os.waitpid(self.pid, 0 if wait else os.WNOHANG)
            self.status = os.waitstatus_to_exitcode(status) if pid else None

    def is_done(self, timeout: float) -> bool:
        self._reap(wait=False)
        if data := self.events.read():
            *lines, self._unread = (self._unread + data).split(b"\n")
            self.last_heard = time.monotonic()
            for line in lines:
                self.trial.take(json.loads(line))
        quiet = time.monotonic() - self.last_heard
        if self.trial.finished:
            # Shutting torch down takes a second, which a confirmation need not wait for.
            return self.status is not None or quiet > _EXIT_SECONDS or "fresh" in self.trial.job
        if self.status is not None:
            tail = (self.folder / worker.OUTPUT).read_text(errors="replace").strip().splitlines()[-3:]
            self.trial.cut_short("crashed", " | ".join([f"exit status {self.status}", *tail]))
            return True
        if quiet > (limit := timeout if self.trial.suite else max(timeout, _MIN_LOAD_SECONDS)):
            self.trial.cut_short("timed out", f"no result after {limit:g} s")
            return True
        return False

    def dispose(self) -> None:
        """End the child and whatever it started."""
        if self.status is None:
            with contextlib.suppress(OSError):
                os.kill(self.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
        if hasattr(os, "killpg"):
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
        self._reap(wait=True)
        self.events.close()
        shutil.rmtree(self.folder, ignore_errors=True)


def _fork(folder: Path, output: int) -> int:
    sys.stdout.flush()
    sys.stderr.flush()
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        worker.main(str(folder), forked=True)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C, so that it cannot fall between starting a child and noting it down."""
    caught: list[int] = []
    previous = {n: signal.signal(n, lambda n, _: caught.append(n)) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if caught:
        raise KeyboardInterrupt


class Pool:
    """Runs up to ``jobs`` trials at a time. ``timeout`` is for each test."""

    def __init__(self, jobs: int, timeout: float, fork: bool) -> None:
        self.jobs, self.timeout = jobs, timeout
        # If torch is here already, it may have started threads or a GPU, and neither survives a fork.
        self.fork = fork and sys.platform == "linux" and hasattr(os, "fork") and "torch" not in sys.modules
        self.count = 0
        self._children: list[_Child] = []
        self._root = Path(tempfile.mkdtemp(prefix="compiler_testing-"))

    def preload(self, modules: Iterable[str], optional: Iterable[str] = ()) -> None:
        """Import, once, what every forked trial needs. The ``optional`` modules may fail, or start threads."""
        if self.fork:
            for module in modules:
                importlib.import_module(module)
            native_threads = len(os.listdir("/proc/self/task"))
            for module in optional:
                with contextlib.suppress(Exception):  # the trial will report it
                    importlib.import_module(module)
            has_threads = threading.active_count() > 1 or len(os.listdir("/proc/self/task")) > native_threads
            self.fork = not has_threads and not sys.modules["torch"].cuda.is_initialized()
            gc.freeze()  # or each child's collector would copy every page

    def run(self, jobs: Iterable[Job], on_progress: Callable[[Trial], None] = lambda _: None) -> Iterator[Trial]:
        """Yield the trials in the order of their jobs. Those still running are ended if the caller stops."""
        pending, started, done = iter(jobs), list[_Child](), set[_Child]()
        try:
            while True:
                while len(started) - len(done) < self.jobs and (job := next(pending, None)) is not None:
                    self.count += 1
                    with _uninterrupted():
                        child = _Child(job, self._root / str(self.count), self.fork and not job.get("fresh"))
                        started.append(child)
                        self._children.append(child)
                if not started:
                    return
                for child in started:
                    if child not in done:
                        if child.is_done(self.timeout):
                            done.add(child)
                            self._dispose(child)
                        on_progress(child.trial)
                if started[0] not in done:
                    time.sleep(_POLL_SECONDS)
                while started and started[0] in done:
                    done.remove(started[0])
                    yield started.pop(0).trial
        finally:
            for child in started:
                self._dispose(child)

    def _dispose(self, child: _Child) -> None:
        with _uninterrupted():
            if child in self._children:
                self._children.remove(child)
                child.dispose()

    def close(self) -> None:
        with contextlib.suppress(KeyboardInterrupt), _uninterrupted():
            while self._children:
                self._children.pop().dispose()
            shutil.rmtree(self._root, ignore_errors=True)
