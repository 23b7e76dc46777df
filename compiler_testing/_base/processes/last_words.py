"""A message that is printed only if this process dies during a block."""

from __future__ import annotations

import contextlib
import subprocess
import sys
from collections.abc import Iterator

# The reader blocks until the writing process is gone.
_READER = "import sys; sys.stderr.buffer.write(sys.stdin.buffer.read())"


@contextlib.contextmanager
def last_words(message: str, stderr: int | None = None) -> Iterator[None]:
    """Hand a message to a helper process, which writes it to ``stderr`` if this process dies inside the block."""
    command = [sys.executable, "-I", "-S", "-c", _READER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=stderr, bufsize=0, start_new_session=True) as reader:
        assert reader.stdin is not None
        reader.stdin.write(f"{message}\n".encode(errors="backslashreplace"))
        try:
            yield
        finally:
            reader.kill()
