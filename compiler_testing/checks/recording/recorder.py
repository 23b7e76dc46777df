"""``record_compiles()``, the one source of events behind every assertion."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ..._base.blocks import F, Unentered, decorate
from ..._base.origin import user_frame
from ..._base.patching import RECORDINGS, Patch
from . import dynamo, lowering
from .cached import CachedCalls, has_warm_code
from .events import CompileRecord


class _Recording:
    def __init__(self, cached_calls: CachedCalls | None) -> None:
        self.record, self._cached_calls = CompileRecord(_cached_calls=cached_calls), cached_calls

    def __repr__(self) -> str:
        return "record_compiles()"

    def open(self) -> None:
        RECORDINGS.enter(self, _patches)
        if self._cached_calls:
            self._cached_calls.open()

    def close(self) -> None:
        if self._cached_calls:
            self._cached_calls.close()
        RECORDINGS.leave(self)


def _patches() -> list[Patch]:
    return [*dynamo.patches(), *lowering.patches()]


@contextlib.contextmanager
def recording(cached_calls: CachedCalls | None = None) -> Iterator[CompileRecord]:
    """Record a block. If given, ``cached_calls`` is filled in too, which costs each compiled call some microseconds."""
    opened = _Recording(cached_calls)
    try:
        opened.open()
        yield opened.record
    finally:
        opened.close()


def record_compiles() -> RecordingBlock:
    """Record what the compiler does during a block, on any thread, for a check that no assertion makes.

    The block gets a :class:`CompileRecord`. Recording changes neither the graphs nor the caching.

    >>> with record_compiles() as record:
    ...     result = torch.compile(lambda x: x * 2, backend="eager")(torch.ones(2))
    >>> len(record.graphs)
    1
    """
    return RecordingBlock("record_compiles", lambda: recording(CachedCalls() if has_warm_code() else None))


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
