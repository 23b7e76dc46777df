"""Patches that last for as long as a block is open."""

from __future__ import annotations

import contextlib
import functools
import threading
import types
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


def _trampoline(*args: Any, _observe: Any, **kwargs: Any) -> Any:
    return _observe(*args, **kwargs)


def in_place(function: types.FunctionType, observer: Callable[..., Any]) -> Iterator[Patch]:
    """Like ``passing_through``, but patch the function itself, as test modules may have imported it by name."""
    original = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    defaults = {"_observe": passing_through(observer)(original)}
    yield function, "__kwdefaults__", lambda own: (own or {}) | defaults
    yield function, "__code__", lambda _: _trampoline.__code__


class OpenBlocks(list[B]):
    """The open blocks of one feature, outermost first. Its patches are in place while there is one."""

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
            # A static or class method has to come back as one.
            stored = vars(owner).get(name, _INHERITED if isinstance(owner, type) else original)
            self._applied.append((owner, name, stored, replacement))
            setattr(owner, name, replacement)

    def add(self, patches: Iterable[Patch]) -> None:
        """Patch what did not exist when the first block opened, unless that has been done."""
        with self._lock:
            done = [replacement for *_, replacement in self._applied]
            self._apply([patch for patch in patches if self and getattr(*patch[:2]) not in done])

    def leave(self, block: B) -> None:
        """Close a block, if it is open. The last one takes the patches with it."""
        with self._lock:
            if block in self:
                self.remove(block)
            while self._applied and not self:
                owner, name, original, replacement = self._applied.pop()
                # Someone who patched over us keeps their patch; ours is inert with no block open.
                if getattr(owner, name, None) is not replacement:
                    continue
                if original is _INHERITED:
                    delattr(owner, name)
                else:
                    setattr(owner, name, original)


# These live here so that ``state`` can close what a test left open without importing the features.
POLICIES: OpenBlocks[Any] = OpenBlocks()
RECORDINGS: OpenBlocks[Any] = OpenBlocks()


@contextlib.contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    """Apply patches for the length of a ``with`` statement."""
    with contextlib.ExitStack() as stack:
        for owner, name, wrap in patches:
            stack.enter_context(mock.patch.object(owner, name, wrap(getattr(owner, name))))
        yield
