"""A store of kernel binaries, addressed by what was compiled and shared by all tests and runs."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from .inputs import Build, files_read, inputs_of, machine, stamp

VARIABLE = "COMPILER_TESTING_KERNEL_STORE"
_OFF = ("0", "off", "false", "no")
_ON = ("", "1", "on", "true", "yes")
_DIGEST_SIZE = hashlib.sha256().digest_size


def location(home: str) -> str | None:
    """The store's directory for this torch, or None if it is switched off."""
    return _location(home, os.environ.get(VARIABLE, ""))


@functools.cache  # so that a relative path does not follow os.chdir
def _location(home: str, choice: str) -> str | None:
    if choice.lower() in _OFF:
        return None
    root = os.path.join(home, "kernels") if choice.lower() in _ON else os.path.abspath(choice)
    return os.path.join(root, f"torch-{torch.__version__}")


def _fetch(entry: Path) -> bytes | None:
    """An entry is a checksum, a line that lists the headers and their stamp, and the binary."""
    with contextlib.suppress(OSError):
        stored = entry.read_bytes()
        checksum, body = stored[:_DIGEST_SIZE], stored[_DIGEST_SIZE:]
        if checksum == hashlib.sha256(body).digest():
            line, _, binary = body.partition(b"\n")
            files, stamped = json.loads(line)
            return binary if stamp(files) == stamped else None
    return None


def _keep(entry: Path, files: list[str], binary: bytes) -> None:
    """The entry appears by an atomic rename, so workers need no lock."""
    body = json.dumps([files, stamp(files)]).encode() + b"\n" + binary
    entry.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=entry.parent, prefix=".partial-") as folder:
        partial = Path(folder, entry.name)
        partial.write_bytes(hashlib.sha256(body).digest() + body)
        partial.replace(entry)


def build(store: str, workdir: str, wanted: Build) -> None:
    """Produce the target from the store, or else run the build and keep its result."""
    inputs = inputs_of(wanted, workdir)
    if inputs is None:
        return wanted.run(None)
    entry, target = Path(store, inputs.key), Path(wanted.target)
    target.parent.mkdir(parents=True, exist_ok=True)
    if (binary := _fetch(entry)) is not None:
        target.write_bytes(binary)
        return target.chmod(0o755)
    listing = Path(f"{target}.d")
    listing.write_text("")
    started_ns = listing.stat().st_mtime_ns
    wanted.run(str(listing))
    with contextlib.suppress(OSError, ValueError):  # a full store, or a listing that makes no sense, costs only time
        if (files := files_read(listing, inputs, workdir, started_ns)) is not None:
            _keep(entry, files, target.read_bytes())
    listing.unlink(missing_ok=True)


def loads(store: str, binary: str, check: Callable[[], bool]) -> bool:
    """Whether a binary loads on this machine. A yes is remembered."""
    described = f"{machine()} {os.environ.get('LD_LIBRARY_PATH')}".encode()
    marker = Path(store, hashlib.sha256(described + Path(binary).read_bytes()).hexdigest() + ".loads")
    if marker.exists():
        return True
    works = check()
    if works:
        with contextlib.suppress(OSError):
            marker.touch()
    return works
