"""Telling the user's code from that of Python, of torch, of other installed packages and of this one."""

from __future__ import annotations

import contextlib
import enum
import functools
import importlib.util
import io
import os
import sys
import types
from pathlib import Path


class Origin(enum.Enum):
    OURS = enum.auto()
    TORCH = enum.auto()
    STANDARD_LIBRARY = enum.auto()
    INSTALLED = enum.auto()
    USER = enum.auto()


_OURS = str(Path(__file__).parents[1]) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep, "<frozen "
_listdir = functools.partial(os.listdir)  # wrapped, so that neither a mock nor a fake file system takes its place


@functools.cache
def _torchs_folder() -> str:
    spec = importlib.util.find_spec("torch")
    assert spec is not None and spec.origin is not None
    return os.path.dirname(spec.origin) + os.sep


def is_library_file(file: str) -> bool:
    """Whether a file is torch's or ours, and so not where a user should be sent to look."""
    return file.startswith((_OURS, _torchs_folder()))


@functools.cache
def _records(folder: Path) -> list[bytes]:
    records = []
    with contextlib.suppress(OSError):
        for name in _listdir(folder):
            if name.endswith(".dist-info"):
                with contextlib.suppress(OSError), io.FileIO(folder / name / "RECORD") as record:
                    records.append(record.readall())
    return records


def _is_recorded(path: Path) -> bool:
    """Whether an installer has put a file where it is, as ``pip install --target`` does in any folder."""
    for folder in path.parents:
        entry = os.fsencode(f"{path.relative_to(folder).as_posix()},")
        if any(entry in record for record in _records(folder)):
            return True
    return False


@functools.cache
def origin(file: str) -> Origin:
    """Say whose code a file holds."""
    if is_library_file(file):
        return Origin.OURS if file.startswith(_OURS) else Origin.TORCH
    if {"site-packages", "dist-packages"} & set(Path(file).parts):
        return Origin.INSTALLED
    if file.startswith(_STANDARD_LIBRARY):
        return Origin.STANDARD_LIBRARY
    return Origin.INSTALLED if _is_recorded(Path(file)) else Origin.USER


def user_frame() -> types.FrameType | None:
    """Find the innermost caller that is neither torch nor this package."""
    frame: types.FrameType | None = sys._getframe()
    while frame and (is_library_file(frame.f_code.co_filename) or frame.f_globals is vars(contextlib)):
        frame = frame.f_back
    return frame
