"""Noticing that what a compiler has returned only runs the code that it was given."""

from __future__ import annotations

import collections
import inspect
import sys
from types import FrameType
from typing import Any

import torch

from ..._base.blocks import Manager
from ..._base.gate import hide_from_dynamo, unseen_by_dynamo
from .variations import Variation


def entry_point(fn: Any) -> Any:
    """Return the function that does the work of a callable: a module's ``forward``, without its decorators."""
    fn = getattr(fn, "func", fn) if not isinstance(fn, torch.nn.Module) else fn.forward
    if not (inspect.isroutine(fn) or isinstance(fn, type)):
        fn = type(fn).__call__
    return inspect.unwrap(getattr(fn, "__func__", fn))


class PythonCalls(Variation):
    """A mode that counts how often the latest call has run a function, and each module's ``forward``, as Python.

    It counts nothing while another profiler is on.
    """

    def __init__(self, fn: Any) -> None:
        super().__init__()
        self._function = entry_point(fn)
        self._code = getattr(self._function, "__code__", self._function)
        self.counts = collections.Counter[Any]()

    @property
    def has_run_original(self) -> bool:
        return self._code in self.counts

    def applied(self, roots: Any) -> Manager:
        return self

    @unseen_by_dynamo
    def _profile(self, frame: FrameType, event: str, builtin: object) -> None:
        if event == "call" and (frame.f_code is self._code or frame.f_code.co_name == "forward"):
            self.counts[frame.f_code] += 1
        elif event == "c_call" and builtin is self._function:
            self.counts[builtin] += 1

    def __enter__(self) -> None:
        hide_from_dynamo()
        self.counts.clear()
        self._is_on = sys.getprofile() is None
        if self._is_on:
            sys.setprofile(self._profile)

    def __exit__(self, *_: object) -> None:
        if self._is_on:
            sys.setprofile(None)
