"""The server: a child that starts the runner and imports the project once, and forks trials from there."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable

from .._base.processes.channel import Channel
from .._base.processes.child import Child
from .protocol import EXIT_SECONDS, POLL_SECONDS, CannotFork, End, Exited, Finished, Job, Serving, Start, WarmUp
from .worker import session


def _wait_while(is_pending: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while is_pending() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)


class Server:
    """The command's handle on the server."""

    def __init__(self, job: Job, may_fork: bool) -> None:
        self._child = Child()
        self.request = Channel(f"{self._child.stem}.requests").send
        self.statuses: dict[str, int] = {}  # the exit status of each trial, by its stem
        self._is_busy, self._is_finished = True, False
        #: Why the server cannot fork, once it has said so.
        self.obstacle: str | None = None
        self._child.start(functools.partial(session.main, job=job), may_fork)

    @property
    def is_alive(self) -> bool:
        """Whether the server is running. Reading this property takes in the server's events."""
        has_exited = self._child.poll() is not None
        for event in self._child.channel.receive():
            match event:
                case Serving():
                    self._is_busy = False
                case Exited(stem, status):
                    self.statuses[stem] = status
                case CannotFork(reason):
                    self.obstacle = reason
                case Finished():
                    self._is_finished = True
        return not has_exited

    @property
    def is_usable(self) -> bool:
        return self.is_alive and not (self._is_busy or self._is_finished or self.obstacle)

    def wait_until_ready(self, seconds: float) -> None:
        _wait_while(lambda: self.is_alive and self._is_busy and not self._is_finished, seconds)

    def warm_up(self, with_inductor: bool, seconds: float) -> None:
        self._is_busy = True
        self.request(WarmUp(with_inductor))
        self.wait_until_ready(seconds)

    def close(self) -> None:
        """Let the server exit normally, with the suite's exit handlers. A busy server is killed."""
        try:
            self.request(None)
            _wait_while(lambda: self.is_alive and (self._is_finished or not self._is_busy), EXIT_SECONDS)
        finally:
            self._child.end()


class ServedChild(Child):
    """A trial's process that the server starts and ends on the command's behalf."""

    def __init__(self, server: Server, job: Job) -> None:
        super().__init__()
        self._server = server
        server.request(Start(self.stem, job))

    @property
    def is_orphan(self) -> bool:
        return not self._server.is_alive and self.stem not in self._server.statuses

    def poll(self, wait: bool = False) -> int | None:
        return None if self.is_orphan else self._server.statuses.get(self.stem)

    def end(self) -> None:
        if self.poll() is None:
            self._server.request(End(self.stem))
        _wait_while(lambda: self.poll() is None and not self.is_orphan, EXIT_SECONDS)
