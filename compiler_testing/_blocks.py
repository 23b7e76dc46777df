"""Building blocks for features that last for a ``with`` block: patches, and use as a decorator."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

B = TypeVar("B")
F = TypeVar("F", bound=Callable[..., Any])

# The owner, the attribute, and a function from the original value to its replacement.
Patch = tuple[Any, str, Callable[[Any], Any]]


class OpenBlocks(list[B]):
    """The open blocks of one feature, outermost first. Its patches are in place while there is one."""

    def __init__(self, patches: Callable[[], Iterable[Patch]] = tuple) -> None:
        super().__init__()
        self.patches = patches
        self._applied: list[tuple[Any, str, Any, Any]] = []
        self._lock = threading.RLock()

    def enter(self, block: B) -> None:
        with self._lock:
            if not self:
                for owner, name, wrap in list(self.patches()):
                    original = getattr(owner, name)
                    setattr(owner, name, replacement := wrap(original))
                    self._applied.append((owner, name, original, replacement))
            self.append(block)

    def leave(self, block: B) -> None:
        with self._lock:
            if block in self:
                self.remove(block)
            while self._applied and not self:
                owner, name, original, replacement = self._applied.pop()
                # Someone who patched over us keeps their patch; ours is inert with no block open.
                if getattr(owner, name, None) is replacement:
                    setattr(owner, name, original)


# These live here so that ``state`` can close what a test left open without importing the features.
POLICIES: OpenBlocks[Any] = OpenBlocks()
RECORDINGS: OpenBlocks[Any] = OpenBlocks()


def decorate(fn: F, block: Callable[[], contextlib.AbstractContextManager[Any]], class_advice: str) -> F:
    """Run each call of ``fn`` inside ``block()``, to its end even if it is a coroutine or generator."""
    if inspect.isclass(fn):
        raise TypeError(f"Cannot decorate the class {fn.__name__}: {class_advice}.")

    def call(*args: Any, **kwargs: Any) -> Any:
        with block():
            return fn(*args, **kwargs)

    async def wait(*args: Any, **kwargs: Any) -> Any:
        with block():
            return await fn(*args, **kwargs)

    def iterate(*args: Any, **kwargs: Any) -> Any:
        with block():
            return (yield from fn(*args, **kwargs))

    wrapper = wait if inspect.iscoroutinefunction(fn) else iterate if inspect.isgeneratorfunction(fn) else call
    return cast(F, functools.wraps(fn)(wrapper))
