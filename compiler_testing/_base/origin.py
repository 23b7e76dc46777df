"""Telling whose code is whose: the tests', the user's other code, Python's, torch's, a runner's or this package's."""

from __future__ import annotations

import contextlib
import enum
import functools
import importlib.util
import io
import os
import re
import sys
import types
import unittest
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class Origin(enum.Enum):
    OURS = enum.auto()
    TORCH = enum.auto()
    STANDARD_LIBRARY = enum.auto()
    INSTALLED = enum.auto()
    USER = enum.auto()
    #: The last two depend on the module rather than the file, so only ``author`` returns them.
    TESTS = enum.auto()
    RUNNER = enum.auto()


#: The code that is under test, and what it uses besides Python and torch.
LIBRARIES = Origin.USER, Origin.INSTALLED


_OURS = str(Path(__file__).parents[1]) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep, "<frozen "
_TESTS = re.compile(r"(^|\.)(tests?|tests?_\w*|\w+_tests?|conftest|__main__|__mp_main__)(\.|$)")
_RUNNERS = re.compile(r"(unittest|doctest|_pytest|pytest\w*|pluggy|xdist|execnet)(\.|$)")
_WRAPPERS = "contextlib", "functools"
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
    """Whether an installer's RECORD lists a file, as after ``pip install --target`` in any folder."""
    for folder in path.parents:
        entry = os.fsencode(f"{path.relative_to(folder).as_posix()},")
        if any(entry in record for record in _records(folder)):
            return True
    return False


@functools.cache
def origin(file: str) -> Origin:
    """Return whose code a file holds."""
    if is_library_file(file):
        return Origin.OURS if file.startswith(_OURS) else Origin.TORCH
    if {"site-packages", "dist-packages"} & set(Path(file).parts):
        return Origin.INSTALLED
    if file.startswith(_STANDARD_LIBRARY):
        return Origin.STANDARD_LIBRARY
    return Origin.INSTALLED if _is_recorded(Path(file)) else Origin.USER


@functools.lru_cache(maxsize=4096)
def _author(name: str, file: str) -> Origin:
    found = origin(file)
    if found in (Origin.OURS, Origin.TORCH):
        return found
    if _RUNNERS.match(name) and found is not Origin.USER:
        return Origin.RUNNER
    if found is not Origin.STANDARD_LIBRARY and _TESTS.search(name):
        return Origin.TESTS
    if found is not Origin.USER:
        return found
    members = dict(getattr(sys.modules.get(name), "__dict__", {}))
    classes = [value for value in members.values() if issubclass(type(value), type)]
    has_tests = any(issubclass(cls, unittest.TestCase) and cls.__module__ == name for cls in classes)
    frameworks = unittest, sys.modules.get("pytest", unittest)
    is_helper = any(value is framework for value in members.values() for framework in frameworks)
    is_collected = "@pytest_ar" in members  # pytest adds that to a test module
    return Origin.TESTS if has_tests or is_helper or is_collected else found


def author(module_globals: dict[str, Any]) -> Origin:
    """Return whose module this is. A test module is named like one, defines tests, or imports a test framework."""
    name, file = module_globals.get("__name__"), module_globals.get("__file__")
    if not isinstance(name, str):  # as in exec()
        return Origin.TESTS
    if isinstance(file, str):
        return _author(name, file)
    if name.partition(".")[0] == "torch":
        return Origin.TORCH
    return Origin.STANDARD_LIBRARY if name in sys.builtin_module_names else Origin.TESTS


def callers() -> Iterator[types.FrameType]:
    """Yield the frames of the stack that are neither this package's nor a decorator's, innermost first."""
    frame: types.FrameType | None = sys._getframe()
    while frame:
        if not frame.f_code.co_filename.startswith(_OURS) and frame.f_globals.get("__name__") not in _WRAPPERS:
            yield frame
        frame = frame.f_back


def user_frame() -> types.FrameType | None:
    """Find the innermost caller that is neither torch nor this package."""
    return next((frame for frame in callers() if not is_library_file(frame.f_code.co_filename)), None)


@functools.lru_cache(maxsize=4096)
def _import_name(file: str, root: str | None) -> str:
    """Return a file's dotted name within its outermost package, prefixed by that package's path from ``root``."""
    folder, name = os.path.split(os.path.splitext(os.path.abspath(file))[0])
    parts = [] if name == "__init__" else [name]
    with contextlib.suppress(OSError):
        while "__init__.py" in _listdir(folder) and os.path.basename(folder).isidentifier():
            folder, name = os.path.split(folder)
            parts.insert(0, name)
    is_inside = root is not None and origin(file) is Origin.USER and Path(folder).resolve().is_relative_to(root)
    folders = Path(folder).resolve().relative_to(root).parts if root and is_inside else ()
    return "/".join([*folders, ".".join(parts)])


def stable_name(name: str, root: str | None = None) -> str:
    """Normalise a dotted name, such as a test's id, so that it does not depend on how its module was imported.

    Modules of the same name in different folders under ``root`` get different names.
    """
    module = "" if "::" in name else name
    while module:
        if isinstance(file := getattr(sys.modules.get(module), "__dict__", {}).get("__file__"), str):
            return _import_name(file, root) + name.removeprefix(module)
        module = module.rpartition(".")[0]
    return name
