"""The guardian: a small process that ends its parent's children and removes its folder if the parent is killed.

This file runs as a script, with the folder as its argument. It reads a process id whenever a child starts or ends.
"""

import contextlib
import io
import os
import shutil
import signal
import subprocess
import sys

_pipes: list[io.FileIO] = []  # the pipe to this process's guardian, if it has one


def _forget() -> None:
    """Close the pipe in a fork, or the guardian would not see the end of the parent."""
    while _pipes:
        _pipes.pop().close()


def start(folder: str) -> None:
    """Start this process's guardian, unless it has one or the system has no process groups."""
    if _pipes or not hasattr(os, "killpg"):
        return
    reading, writing = os.pipe()
    _pipes.append(io.FileIO(writing, "w"))
    os.register_at_fork(after_in_child=_forget)
    command, nowhere = [sys.executable, "-I", "-S", __file__, folder], subprocess.DEVNULL
    with io.FileIO(reading) as stdin:
        subprocess.run(command, stdin=stdin, stdout=nowhere, stderr=nowhere, start_new_session=True, check=False)


def toggle(pid: int) -> None:
    """Tell the guardian that a child has started or, on the second call for ``pid``, that it has ended."""
    for pipe in _pipes:
        with contextlib.suppress(BrokenPipeError):
            pipe.write(b"%d\n" % pid)


def main() -> None:
    if os.fork():  # so that no suite finds the guardian among its children
        return
    children: set[int] = set()
    for line in sys.stdin:
        children ^= {int(line)}
    for pid in children:
        for kill in (os.killpg, os.kill):
            with contextlib.suppress(OSError):
                kill(pid, signal.SIGKILL)
    shutil.rmtree(sys.argv[1], ignore_errors=True)


if __name__ == "__main__":
    main()
