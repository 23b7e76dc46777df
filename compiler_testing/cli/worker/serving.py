"""The server's loop, which forks on request, and refuses once a test has changed a shared folder."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from ..._base.origin import Origin, author, callers
from ..._base.processes.channel import Channel
from ..._base.processes.child import Child
from ..files import Files
from ..protocol import POLL_SECONDS, CannotFork, Declined, End, Exited, Job, Serving, Start, WarmUp


class NewFolders:
    """The folders that the suite makes while it loads. A test that runs alone would find them unchanged."""

    def __init__(self) -> None:
        self._paths: list[str] = []
        self._contents: dict[str, Files] = {}

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        make = os.mkdir

        def mkdir(path: Any, *args: Any, **kwargs: Any) -> None:
            make(path, *args, **kwargs)
            authors = (author(frame.f_globals) for frame in callers())
            if next((a for a in authors if a is not Origin.STANDARD_LIBRARY), None) in (Origin.USER, Origin.TESTS):
                self._paths.append(os.path.abspath(os.fsdecode(path)))

        os.mkdir = mkdir
        try:
            yield
        finally:
            if os.mkdir is mkdir:
                os.mkdir = make
            self._contents |= {path: Files(path) for path in self._paths if path not in self._contents}

    def obstacle(self) -> str | None:
        if any(files.have_changed() for files in self._contents.values()):
            return "tests write to a folder that the suite makes when it loads"
        return None


def serve(server: Child, folders: NewFolders) -> tuple[Child, Job] | None:
    """Fork whenever the command asks. Each fork returns its child and its job; the server returns None at the end."""
    requests, send = Channel(f"{server.stem}.requests"), server.channel.send
    children: dict[str, Child] = {}
    send(Serving())
    while True:
        for request in requests.receive():
            match request:
                case Start(stem, job):
                    child = children[stem] = Child(stem)
                    if obstacle := folders.obstacle() or child.fork():
                        send(CannotFork(obstacle))
                        child.channel.send(Declined())
                        child.status = 0
                    if child.is_inside:
                        return child, job
                case End(stem) if stem in children:
                    children[stem].end()
                case WarmUp(with_inductor):
                    from ...runners.warm_up import warm_up

                    warm_up(with_inductor)
                    send(Serving())
                case None:
                    return None
        _report_exits(children, send)
        time.sleep(POLL_SECONDS)


def _report_exits(children: dict[str, Child], send: Callable[[object], None]) -> None:
    for stem, child in list(children.items()):
        if (status := child.poll()) is not None:
            children.pop(stem).end()
            send(Exited(stem, status))
