"""What ``record_compiles()`` and the counting assertions return."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from .._compat import user_frame
from .._decorating import F, decorate
from .._unentered import Unentered
from .events import CompileRecord

__unittest = True


class RecordingBlock(contextlib.AbstractContextManager[CompileRecord]):
    """What ``record_compiles()`` and the counting assertions return, to use as a context manager or a decorator.

    A test that makes one and never enters it fails, as it has checked nothing.

    >>> @assert_max_compiles(1)
    ... def warm_up():
    ...     torch.compile(lambda x: x * 2, backend="eager")(torch.ones(2))
    >>> warm_up()
    """

    def __init__(self, name: str, make: Callable[[], contextlib.AbstractContextManager[CompileRecord]]) -> None:
        self._name, self._make = name, make
        self._entered: list[contextlib.AbstractContextManager[CompileRecord]] = []
        self._unentered = Unentered(name, user_frame() or sys._getframe())

    def __enter__(self) -> CompileRecord:
        self._unentered.is_used = True
        manager = self._make()
        record = manager.__enter__()
        self._entered.append(manager)
        return record

    def __exit__(self, *error: Any) -> None:
        self._entered.pop().__exit__(*error)

    def __call__(self, fn: F) -> F:
        self._unentered.is_used = True
        return decorate(fn, self._make, f"put {self._name}() on each of its tests")
