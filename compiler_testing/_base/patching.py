"""Patches that last for as long as a block is open."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

B = TypeVar("B")

# The owner, the attribute, and a function from the original value to its replacement.
Patch = tuple[Any, str, Callable[[Any], Any]]


def once(wrap: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For a patch that is applied for every test: make its replacement only once."""
    return functools.lru_cache(maxsize=1)(wrap)


class OpenBlocks(list[B]):
    """The open blocks of one feature, outermost first. Its patches are in place while there is one.

    ``leave`` is safe after an ``enter`` or a ``leave`` that was interrupted at any point.
    """

    def __init__(self) -> None:
        super().__init__()
        self._applied: list[tuple[Any, str, Any, Any]] = []
        self._lock = threading.RLock()

    def enter(self, block: B, patches: Callable[[], Iterable[Patch]]) -> None:
        with self._lock:
            if not self:
                self._apply(list(patches()))
            self.append(block)

    def _apply(self, patches: Iterable[Patch]) -> None:
        for owner, name, wrap in patches:
            original = getattr(owner, name)
            replacement = wrap(original)
            self._applied.append((owner, name, original, replacement))
            setattr(owner, name, replacement)

    def add(self, patches: Iterable[Patch]) -> None:
        """Patch what did not exist when the first block opened, unless that has been done."""
        with self._lock:
            done = [replacement for *_, replacement in self._applied]
            self._apply([patch for patch in patches if self and getattr(*patch[:2]) not in done])

    def leave(self, block: B) -> None:
        with self._lock:
            if block in self:
                self.remove(block)
            while self._applied and not self:
                owner, name, original, replacement = self._applied[-1]
                # Someone who patched over us keeps their patch; ours is inert with no block open.
                if getattr(owner, name, None) is replacement:
                    setattr(owner, name, original)
                self._applied.pop()


# These live here so that ``state`` can close what a test left open without importing the features.
POLICIES: OpenBlocks[Any] = OpenBlocks()
RECORDINGS: OpenBlocks[Any] = OpenBlocks()


@contextlib.contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    blocks: OpenBlocks[None] = OpenBlocks()
    try:
        blocks.enter(None, lambda: patches)
        yield
    finally:
        blocks.leave(None)
