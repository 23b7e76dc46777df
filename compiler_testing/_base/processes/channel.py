"""A channel between processes: a file of pickled events, which outlasts a crash and never fills up."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterator
from typing import Any

from .system import real_os


class Channel:
    """The sending and the receiving end of a channel. Several processes may send to one ``path``."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._writer: io.FileIO | None = None
        self._reader: io.BufferedReader | None = None
        self._pid = real_os.getpid()
        io.FileIO(path, "a").close()

    def take_over(self) -> None:
        """Make this process the only sender through this object, so that a fork made by a test stays silent."""
        self._pid = real_os.getpid()

    def send(self, event: object) -> None:
        if real_os.getpid() == self._pid:
            self._writer = self._writer or io.FileIO(self.path, "a")
            self._writer.write(pickle.dumps(event))  # in one write, so that two senders' events do not mix

    def receive(self) -> Iterator[Any]:
        """Yield the events that have come since the last call."""
        self._reader = self._reader or io.BufferedReader(io.FileIO(self.path))
        while True:
            start = self._reader.tell()
            try:
                event = pickle.load(self._reader)
            except (EOFError, pickle.UnpicklingError):  # there is no more, or the rest is still being written
                self._reader.seek(start)
                return
            yield event

    def close(self) -> None:
        for file in (self._writer, self._reader):
            if file:
                file.close()

    def remove(self) -> None:
        self.close()
        real_os.remove(self.path)
