"""A store of kernel binaries, addressed by what was compiled and shared by all tests and runs."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import platform
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

VARIABLE = "COMPILER_TESTING_KERNEL_STORE"
_OFF = ("0", "off", "false", "no")
_ON = ("", "1", "on", "true", "yes")
_DIGEST_SIZE = hashlib.sha256().digest_size


def location(home: str) -> str | None:
    """The store's directory for this torch, or None if it is switched off."""
    choice = os.environ.get(VARIABLE, "")
    if choice.lower() in _OFF:
        return None
    root = os.path.join(home, "kernels") if choice.lower() in _ON else os.path.abspath(choice)
    return os.path.join(root, f"torch-{torch.__version__}")


@functools.cache
def _machine() -> str:
    """What a binary depends on beyond its command: ``-march=native`` means another thing on each CPU."""
    features = ""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as info:
        features = next((line for line in info if line.startswith(("flags", "Features"))), "")
    return f"{torch.version.git_version} {sys.version} {platform.machine()} {features or platform.node()}"


def _key(command: str, target: str, compiler: str, workdir: str) -> str:
    digest = hashlib.sha256(f"{_machine()}\0{compiler}\0{command.replace(workdir, '')}".encode())
    for rest in command.split(workdir)[1:]:
        source = workdir + rest.split(" ", 1)[0].rstrip("'\"")
        if source != target and os.path.isfile(source):
            digest.update(hashlib.sha256(Path(source).read_bytes()).digest())
    return digest.hexdigest()


def build(store: str, workdir: str, command: str, target: str, compiler: str, run: Callable[[], None]) -> None:
    """Produce ``target`` from the store, or else ``run`` the build and keep its result.

    An entry is a checksum and then the binary. It appears by an atomic rename, so workers need no
    lock, and one that is damaged all the same is built again.
    """
    entry = Path(store, _key(command, target, compiler, workdir))
    with contextlib.suppress(OSError):
        stored = entry.read_bytes()
        checksum, binary = stored[:_DIGEST_SIZE], stored[_DIGEST_SIZE:]
        if checksum == hashlib.sha256(binary).digest():
            Path(target).write_bytes(binary)
            os.chmod(target, 0o755)
            return
    run()
    binary = Path(target).read_bytes()
    with contextlib.suppress(OSError):  # a full or read-only store costs only time
        os.makedirs(store, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=store, prefix=".partial-", delete=False) as partial:
            partial.write(hashlib.sha256(binary).digest() + binary)
        os.replace(partial.name, entry)


def loads(store: str, binary: str, check: Callable[[], bool]) -> bool:
    """Whether a binary loads on this machine. A yes is remembered."""
    marker = Path(store, hashlib.sha256(_machine().encode() + Path(binary).read_bytes()).hexdigest() + ".loads")
    if marker.exists():
        return True
    if works := check():
        with contextlib.suppress(OSError):
            marker.touch()
    return works
