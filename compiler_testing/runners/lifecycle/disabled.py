"""Skipping the tests that ``$DISABLED_TESTS_FILE`` lists, in the format of torch's own test classes."""

from __future__ import annotations

import functools
import json
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..._base.gate import torchs_root
from .bracket import Mixin, method_name

__unittest = True

_VARIABLE = "DISABLED_TESTS_FILE"
_KEYS = [
    re.compile(r"(?P<method>\S+)\s+\((?:\S*\.)?(?P<cls>[^\s.]+)\.(?P=method)\).*"),  # as Python 3.11 prints a test
    re.compile(r"(?P<method>\S+)\s+\((?:\S*\.)?(?P<cls>[^\s.]+)\).*"),
    re.compile(r"(?:\S*(?:\.|::))?(?P<cls>\w+)(?<!\.py)(?:\.|::)(?P<method>(?![A-Z])\w+)"),  # unittest's or pytest's id
]
_SYSTEMS = {
    **dict.fromkeys(("mac", "macos", "osx", "darwin"), "darwin"),
    **dict.fromkeys(("win", "windows", "win32"), "win32"),
    "linux": "linux",
}
# The other platforms are ways to run a suite. Each is turned on by PYTORCH_TEST_WITH_ followed by its value here.
_SWITCHES = {name: name.upper() for name in ("rocm", "asan", "dynamo", "inductor", "slow")} | {
    "dynamo_wrapped": "DYNAMO"
}


class _Entry(NamedTuple):
    method: str
    cls: str
    reason: str
    platforms: list[str]


def _entry(key: str, value: Any) -> _Entry | None:
    match = next(filter(None, (pattern.fullmatch(key.strip()) for pattern in _KEYS)), None)
    if match is None:  # torch's own list has a few such keys, which must not invalidate the rest
        message = f"${_VARIABLE} has the key {key!r}, which disables nothing. Write it as 'test_name (module.Class)'."
        warnings.warn(message, stacklevel=2)
        return None
    if not isinstance(value, list) or len(value) != 2:
        raise ValueError(f"the value of {key!r} is not a reason and a list of platforms")
    reason, platforms = value
    words = [platforms] if isinstance(platforms, str) else platforms
    return _Entry(match["method"], match["cls"], reason, [word.strip().lower() for word in words if word.strip()])


@functools.cache
def _entries(path: str) -> list[_Entry]:
    try:
        listing = json.loads(Path(path).read_bytes())
        return [entry for key, value in listing.items() if (entry := _entry(key, value))]
    except FileNotFoundError:
        warnings.warn(f"${_VARIABLE} is {path}, which does not exist, so no test is disabled.", stacklevel=2)
        return []
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise ValueError(
            f"${_VARIABLE} is {path}, which cannot be read: {error}. It has to be JSON of the form "
            '{"test_name (module.Class)": ["the reason", ["linux"]]}, with no platforms for all.'
        ) from None


def load_disabled_tests() -> list[_Entry]:
    path = os.environ.get(_VARIABLE)
    return _entries(path) if path else []


def _is_here(platform: str) -> bool:
    if platform in _SWITCHES:
        return os.environ.get(f"PYTORCH_TEST_WITH_{_SWITCHES[platform]}") == "1"
    if platform in _SYSTEMS:
        return sys.platform == _SYSTEMS[platform]
    if platform == "xpu":
        return torch.xpu.is_available()
    raise ValueError(
        f"${_VARIABLE} disables this test for {platform!r}, which is not a platform that it can name. "
        f"Use {', '.join([*_SYSTEMS, *_SWITCHES])} or xpu, or no platform for all."
    )


def _without_suffixes(method: str) -> str:
    """Take the dtype, or the device and the dtype, off the name of a generated test."""
    stem, _, dtype = method.rpartition("_")
    if not isinstance(vars(torch).get(dtype), torch.dtype):
        return method
    return re.sub(r"_(cpu|cuda|xpu|mps|npu)$", "", stem)


class DisabledTestsMixin(Mixin):
    """Skips the tests that ``$DISABLED_TESTS_FILE`` lists."""

    def setUp(self) -> None:
        entries = load_disabled_tests()
        if entries and not torchs_root(type(self)):  # torch's classes read the file themselves
            names = method_name(self), _without_suffixes(method_name(self))
            for entry in entries:
                is_named = entry.method in names and type(self).__name__.startswith(entry.cls)
                if is_named and (not entry.platforms or any(map(_is_here, entry.platforms))):
                    self.skipTest(f"disabled in ${_VARIABLE}: {entry.reason}")
        super().setUp()
