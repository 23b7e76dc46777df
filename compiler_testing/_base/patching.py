"""Patches that last for as long as a block is open."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar
from unittest import mock

B = TypeVar("B")

#: A function from an attribute's original value to its replacement.
Wrap = Callable[[Any], Any]
#: The owner, the attribute, and how to replace it.
Patch = tuple[Any, str, Wrap]

_INHERITED = object()


def passing_through(observer: Callable[..., Any]) -> Wrap:
    """Replace a function with one that calls ``observer`` with the original and the arguments."""

    @functools.lru_cache(maxsize=1)  # some patches are applied for every test
    def wrap(original: Any) -> Any:
        @functools.wraps(original)
        def observed(*args: Any, **kwargs: Any) -> Any:
            return observer(original, *args, **kwargs)

        return observed

    return wrap


class OpenBlocks(list[B]):
    """The open blocks of one feature, outermost first. The feature's patches are in place while any block is open."""

    def __init__(self, is_spared: Callable[[Any], bool] = lambda value: False) -> None:
        """A value for which ``is_spared`` holds, such as a user's mock, is left alone when the first block opens."""
        super().__init__()
        self._is_spared = is_spared
        self._applied: list[tuple[Any, str, Any, Any]] = []
        self._lock = threading.RLock()

    def enter(self, block: B, patches: Callable[[], Iterable[Patch]]) -> None:
        with self._lock:
            if not self:
                self._undo()
                self._apply([patch for patch in patches() if not self._is_spared(getattr(*patch[:2]))])
            self.append(block)

    def _apply(self, patches: Iterable[Patch]) -> None:
        for owner, name, wrap in patches:
            original = getattr(owner, name)
            replacement = wrap(original)
            # A static or class method has to come back as one.
            self._applied.append((owner, name, vars(owner).get(name, _INHERITED), replacement))
            setattr(owner, name, replacement)

    def _undo(self) -> None:
        """Remove the patches. A patch buried under someone else's is inert, and is removed once it resurfaces."""
        buried = []
        for patch in reversed(self._applied):
            owner, name, original, replacement = patch
            now = vars(owner).get(name, _INHERITED)
            if now is replacement and original is _INHERITED:
                delattr(owner, name)
            elif now is replacement:
                setattr(owner, name, original)
            elif now is not original:
                buried.append(patch)
        self._applied = buried[::-1]

    def add(self, patches: Iterable[Patch]) -> None:
        """Patch attributes that did not exist when the first block opened, unless they are patched already."""
        with self._lock:
            done = [replacement for *_, replacement in self._applied]
            self._apply([patch for patch in patches if self and getattr(*patch[:2]) not in done])

    def leave(self, block: B) -> None:
        """Close a block, if it is open. Closing the last block removes the patches."""
        with self._lock:
            if block in self:
                self.remove(block)
            if not self:
                self._undo()


# These live here so that ``isolation`` can close what a test left open without importing the features.
POLICIES: OpenBlocks[Any] = OpenBlocks()
RECORDINGS: OpenBlocks[Any] = OpenBlocks()


@contextlib.contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    """Apply patches for the length of a ``with`` statement."""
    with contextlib.ExitStack() as stack:
        for owner, name, wrap in patches:
            stack.enter_context(mock.patch.object(owner, name, wrap(getattr(owner, name))))
        yield
