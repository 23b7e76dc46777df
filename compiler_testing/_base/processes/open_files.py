"""The files that a process has open when it forks. The fork shares their offsets, and has a copy of their buffers."""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import os
import re
import stat
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from .system import read_text, real_os

_BUFFERING = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


class _File(NamedTuple):
    descriptor: int
    identity: tuple[int, int]
    size: int
    offset: int
    flags: int

    @property
    def access(self) -> int:
        return self.flags & os.O_ACCMODE


def _regular_files() -> Iterator[_File]:
    for descriptor in map(int, real_os.listdir("/proc/self/fd")):
        try:
            status = real_os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                continue
            offset = real_os.lseek(descriptor, 0, os.SEEK_CUR)
            (flags,) = re.findall(r"(?m)^flags:\s*(\d+)", read_text(f"/proc/self/fdinfo/{descriptor}"))
        except OSError:  # such as the descriptor that the listing itself has used
            continue
        yield _File(descriptor, (status.st_dev, status.st_ino), status.st_size, offset, int(flags, 8))


@functools.lru_cache(maxsize=1)
def _buffers(writable: frozenset[tuple[int, int]]) -> list[weakref.ref[Any]]:
    """Find Python's buffered file objects. The search is slow, so it is repeated only when ``writable`` changes."""
    return [weakref.ref(found) for found in gc.get_objects() if type(found) in _BUFFERING] if writable else []


class OpenFiles:
    """The regular files that are open before a fork. Their buffers are flushed, or each fork might write them again."""

    def __init__(self) -> None:
        for ref in _buffers(frozenset(file.identity for file in _regular_files() if file.access != os.O_RDONLY)):
            with contextlib.suppress(Exception):  # it may be closed, or gone
                ref().flush()  # type: ignore[union-attr]
        files = list(_regular_files())
        output = [file.identity for file in files if file.descriptor in (1, 2)]  # all processes share its offset
        self._readable = [file for file in files if file.access != os.O_WRONLY and file.identity not in output]

    def reopen(self) -> None:
        """Give the fork an offset of its own in each file that it can read."""
        for file in self._readable:
            with contextlib.suppress(OSError):
                flags = file.flags & (os.O_ACCMODE | os.O_APPEND)
                own = real_os.open(f"/proc/self/fd/{file.descriptor}", flags)
                real_os.lseek(own, file.offset, os.SEEK_SET)
                real_os.dup2(own, file.descriptor, inheritable=real_os.get_inheritable(file.descriptor))
                real_os.close(own)

    def pass_over_additions(self) -> None:
        """Move the parent's offsets past what the fork has appended, which the parent would otherwise overwrite."""
        at_end = [file for file in self._readable if file.access == os.O_RDWR and file.offset == file.size]
        for now in _regular_files() if at_end else ():
            if now._replace(size=now.offset) in at_end:
                real_os.lseek(now.descriptor, 0, os.SEEK_END)


def redirect_output(path: str) -> None:
    """Point the standard output and error, and a runner's copies of them, at a file. The input becomes empty."""
    with io.FileIO(os.devnull) as nothing, io.FileIO(path, "a") as output:
        files = list(_regular_files()) if os.path.isdir("/proc/self/fdinfo") else []
        earlier = [file.identity for file in files if file.descriptor == 1]
        for descriptor in {1, 2, *(file.descriptor for file in files if file.identity in earlier)}:
            os.dup2(output.fileno(), descriptor, inheritable=descriptor <= 2)
        os.dup2(nothing.fileno(), 0)
