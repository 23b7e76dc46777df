"""The way from a child to its parent: a file of pickled events, which outlasts a crash and never fills up."""

from __future__ import annotations

import functools
import io
import os
import pickle
from collections.abc import Iterator
from typing import Any

_getpid = functools.partial(os.getpid)  # wrapped, so that a fake ``os`` does not take its place


class Channel:
    """Both ends. A fork inherits it, and a new interpreter opens the same ``path``."""

    def __init__(self, path: str) -> None:
        self._writer, self._reader = io.FileIO(path, "a"), io.BufferedReader(io.FileIO(path))
        self.take_over()

    def take_over(self) -> None:
        """Let only this process send from now on, and not one that a test forks."""
        self._pid = _getpid()

    def send(self, event: object) -> None:
        if _getpid() == self._pid:
            self._writer.write(pickle.dumps(event))  # in one write, so that two threads do not mix theirs

    def receive(self) -> Iterator[Any]:
        """Yield the events that have come since the last call."""
        while True:
            start = self._reader.tell()
            try:
                event = pickle.load(self._reader)
            except (EOFError, pickle.UnpicklingError):  # there is no more, or the rest is still being written
                self._reader.seek(start)
                return
            yield event

    def close(self) -> None:
        self._writer.close()
        self._reader.close()
