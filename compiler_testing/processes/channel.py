"""The way from a child to its parent: a file of pickled events, which outlasts a crash and never fills up."""

from __future__ import annotations

import functools
import io
import os
import pickle
from collections.abc import Iterator
from typing import Any

_LENGTH = 4
_getpid = functools.partial(os.getpid)  # wrapped, so that a fake ``os`` does not take its place


class Channel:
    """Both ends. A fork inherits it, and a new interpreter opens the same ``path``."""

    def __init__(self, path: str) -> None:
        self._writer, self._reader = io.FileIO(path, "a"), io.FileIO(path, "r")
        self._unread = b""
        self.take_over()

    def take_over(self) -> None:
        """Only this process may send from now on, and not one that a test forks."""
        self._pid = _getpid()

    def send(self, event: object) -> None:
        if _getpid() == self._pid:
            data = pickle.dumps(event)
            self._writer.write(len(data).to_bytes(_LENGTH, "big") + data)

    def receive(self) -> Iterator[Any]:
        """The events that have come since the last call."""
        self._unread += self._reader.readall()
        while len(self._unread) >= (end := _LENGTH + int.from_bytes(self._unread[:_LENGTH], "big")):
            data, self._unread = self._unread[_LENGTH:end], self._unread[end:]
            yield pickle.loads(data)

    def close(self) -> None:
        self._writer.close()
        self._reader.close()
