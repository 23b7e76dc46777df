"""Skipping the tests that ``$DISABLED_TESTS_FILE`` lists, in the format of torch's own test classes."""

from __future__ import annotations

import functools
import json
import os
import re
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

from .._torch import torchs_root
from .bracket import Mixin, method_name

__unittest = True

_VARIABLE = "DISABLED_TESTS_FILE"
_KEY = re.compile(r"(?P<method>\S+)\s+\((?:\S*\.)?(?P<cls>\S+)\)")
_SYSTEMS = {"mac": "darwin", "macos": "darwin", "win": "win32", "windows": "win32", "linux": "linux"}
# The other platforms are ways to run a suite, each turned on by PYTORCH_TEST_WITH_ and this.
_SWITCHES = {name: name.upper() for name in ("rocm", "asan", "dynamo", "inductor", "slow")} | {
    "dynamo_wrapped": "DYNAMO"
}


class _Entry(NamedTuple):
    method: str
    cls: str
    reason: str
    platforms: list[str]


@functools.cache
def _entries(path: str) -> list[_Entry]:
    try:
        listing = json.loads(Path(path).read_bytes())
        matches = ((_KEY.match(key.strip()), reason, platforms) for key, (reason, platforms) in listing.items())
        return [_Entry(key["method"], key["cls"], reason, list(platforms)) for key, reason, platforms in matches if key]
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
    return torch.xpu.is_available() if platform == "xpu" else sys.platform == _SYSTEMS[platform]


def _without_suffixes(method: str) -> str:
    """Take the dtype, or the device and the dtype, off the name of a generated test."""
    stem, _, dtype = method.rpartition("_")
    if not isinstance(vars(torch).get(dtype), torch.dtype):
        return method
    return re.sub(r"_(cpu|cuda|xpu|mps|npu)$", "", stem)


class DisabledTestsMixin(Mixin):
    """Skips the tests that the file lists."""

    def setUp(self) -> None:
        entries = load_disabled_tests()
        if entries and not torchs_root(type(self)):  # which would do this itself
            names = method_name(self), _without_suffixes(method_name(self))
            for entry in entries:
                if entry.method in names and type(self).__name__.startswith(entry.cls):
                    known = [platform for platform in entry.platforms if platform in (*_SYSTEMS, *_SWITCHES, "xpu")]
                    if not known or any(map(_is_here, known)):
                        self.skipTest(f"disabled in ${_VARIABLE}: {entry.reason}")
        super().setUp()
