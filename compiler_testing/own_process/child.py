"""The process of one test, as its parent sees it."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import faulthandler
import functools
import io
import os
import pickle
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from ..processes.channel import Channel
from ..processes.forking import CannotFork, why_fork_was_bad, why_no_fork
from ..processes.process import Process, describe, leave
from ..processes.warm_up import warm_up
from ..state.catalogue import TORCH_STATE
from ..state.generators import SavedGenerators
from .relay import Relay, coverage_options

_SHOW_STACK = getattr(signal, "SIGRTMAX", None)
_is_terminal = functools.partial(os.isatty, 0)


@dataclasses.dataclass
class _Parent:
    """The parent as it was before any fixture had run, as a new interpreter runs those again."""

    folder: str
    directory: str
    environment: dict[str, str]
    lasting_obstacle: str | None = None
    has_explained: bool = False


@functools.cache
def prepare() -> _Parent:
    folder = tempfile.mkdtemp(prefix="compiler_testing-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    parent = _Parent(folder, os.getcwd(), dict(os.environ))
    if not why_no_fork():
        warm_up()
    return parent


@dataclasses.dataclass(frozen=True)
class _Order:
    """What a new interpreter is told."""

    path: list[str]
    coverage: dict[str, Any] | None
    work: Callable[[Child], object]


def _write(path: str, data: bytes) -> None:
    with io.FileIO(path, "w") as file:  # which no fake file system has replaced
        file.write(data)


class Child:
    """After ``fork`` there is one in each process. In the child, ``send`` reaches the parent's ``events``."""

    def __init__(self, stem: str | None = None) -> None:
        self.stem = stem or f"{prepare().folder}{os.sep}{os.getpid()}"
        if stem is None:
            _write(f"{self.stem}.events", b"")
        self._channel = Channel(f"{self.stem}.events")
        self.send = self._channel.send
        self._process = Process(has_group=not _is_terminal())  # a debugger has to be able to read from it
        self._events: list[Any] = []
        self.is_inside = False
        self.obstacle: str | None = None

    def check(self) -> str | None:
        """Say why a fork will not do, if it will not."""
        self.obstacle = prepare().lasting_obstacle or why_no_fork()
        return self.obstacle

    def notice(self) -> str | None:
        """Give the message that explains why there is no fork, the first time that there is none."""
        if not self.obstacle or prepare().has_explained:
            return None
        prepare().has_explained = True
        return f"own_process starts a new interpreter for each test, which takes seconds, because {self.obstacle}."

    def _enter(self, coverage: dict[str, Any] | None, is_fork: bool) -> None:
        self.is_inside = True
        self._channel.take_over()
        if not faulthandler.is_enabled():
            faulthandler.enable(2)
        if _SHOW_STACK:
            faulthandler.register(_SHOW_STACK, 2)
        self.relay = Relay(self.send, coverage, is_fork)

    def _start_as_fork(self, generators: SavedGenerators, coverage: dict[str, Any] | None) -> None:
        try:
            self._channel.take_over()
            if reason := why_fork_was_bad():
                self.send(CannotFork(reason))
                leave()
            generators.restore()  # a fork reseeds Python's
            self._enter(coverage, is_fork=True)
        except BaseException:  # it must never go on as a second runner
            traceback.print_exc()
            leave(1)

    def fork(self) -> bool:
        """Fork, and return in the child, with ``is_inside`` set, then in the parent with whether it was of use."""
        if self.check():
            return False
        generators, coverage = SavedGenerators(TORCH_STATE.generators), coverage_options()
        with self._waiting():
            if self._process.fork():
                self._start_as_fork(generators, coverage)
                return True
        reasons = [event.reason for event in self._events if isinstance(event, CannotFork)]
        if reasons:
            self.obstacle = prepare().lasting_obstacle = reasons[0]
            self._events = []
        return not reasons

    def spawn(self, work: Callable[[Child], object], **variables: str) -> None:
        """Call ``work``, which has to be picklable, in a new interpreter."""
        _write(f"{self.stem}.order", pickle.dumps(_Order(list(sys.path), coverage_options(), work)))
        self._process = Process(has_group=not _is_terminal())
        with self._waiting():
            self._process.spawn(main, self.stem, cwd=prepare().directory, env=prepare().environment | variables)

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        """Wait for the child that the block starts. A timeout or Ctrl-C ends it too."""
        try:
            yield
            self._process.poll(wait=True)
        except BaseException as error:
            if _SHOW_STACK and self._process.pid and not isinstance(error, KeyboardInterrupt):  # where it hangs
                os.kill(self._process.pid, _SHOW_STACK)
                time.sleep(0.2)
            raise
        finally:
            if not self.is_inside:
                self._process.end()
                self._events += self._channel.receive()

    def leave(self) -> NoReturn:
        try:
            self.relay.finish()
        finally:
            leave()

    def events(self) -> Iterator[Any]:
        """Yield the events that the caller has to act on, and replay the others.

        This ends the parent's use of the child.
        """
        self._channel.close()
        for event in self._events:
            if hasattr(event, "replay"):
                event.replay()
            else:
                yield event

    @property
    def ending(self) -> str:
        return f"The test's process ended before the test did: {describe(self._process.status or 0)}."


def main(stem: str) -> None:
    with io.FileIO(f"{stem}.order") as file:
        order: _Order = pickle.loads(file.readall())
    sys.path[:] = order.path
    child = Child(stem)
    child._enter(order.coverage, is_fork=False)
    order.work(child)
    child.leave()
