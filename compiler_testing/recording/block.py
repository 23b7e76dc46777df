"""What ``record_compiles()`` and the counting assertions return."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Callable
from typing import Any

from .._compat import user_frame
from .._decorating import F, decorate
from .._inconclusive import InconclusiveWarning
from .events import CompileRecord

__unittest = True


class RecordingBlock(contextlib.AbstractContextManager[CompileRecord]):
    """What ``record_compiles()`` and the counting assertions return, to use as a context manager or a decorator.

    One that is dropped unused gives an :class:`InconclusiveWarning`, as it has checked nothing.

    >>> @assert_max_compiles(1)
    ... def warm_up():
    ...     torch.compile(lambda x: x * 2, backend="eager")(torch.ones(2))
    >>> warm_up()
    """

    def __init__(self, name: str, make: Callable[[], contextlib.AbstractContextManager[CompileRecord]]) -> None:
        frame = user_frame() or sys._getframe()
        self._name, self._make, self._place = name, make, (frame.f_code.co_filename, frame.f_lineno)
        self._entered: list[contextlib.AbstractContextManager[CompileRecord]] = []
        self._is_used = False

    def __enter__(self) -> CompileRecord:
        self._is_used = True
        manager = self._make()
        record = manager.__enter__()
        self._entered.append(manager)
        return record

    def __exit__(self, *error: Any) -> None:
        self._entered.pop().__exit__(*error)

    def __call__(self, fn: F) -> F:
        self._is_used = True
        return decorate(fn, self._make, f"put {self._name}() on each of its tests")

    def __del__(self) -> None:
        if not self._is_used:
            message = f"{self._name}() was never entered, so it saw nothing. Use it in a with statement."
            warnings.warn_explicit(message, InconclusiveWarning, *self._place)
