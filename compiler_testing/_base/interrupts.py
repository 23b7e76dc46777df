"""Keeping Ctrl-C, or a timeout that raises, from leaving anything half open."""

from __future__ import annotations

from _signal import SIGINT, getsignal, signal  # type: ignore[import-not-found]  # the public ones are far slower
from collections.abc import Callable
from threading import current_thread, main_thread
from typing import Any, TypeVar

T = TypeVar("T")


class _HoldingHandler:
    """A handler that holds back the first Ctrl-C. A second gets through, in case the step hangs."""

    def __init__(self, handler: Any) -> None:
        self.handler = handler
        self.waiting: tuple[Any, ...] | None = None
        self.holding = True

    def __call__(self, *received: Any) -> None:
        if self.holding and self.waiting is None:
            self.waiting = received
        else:
            self.waiting = None
            self.handler(*received)

    def release(self) -> None:
        self.holding = False
        if getsignal(SIGINT) is self:
            signal(SIGINT, self.handler)
        if self.waiting:
            self(*self.waiting)


def uninterrupted(step: Callable[[], T]) -> T:
    """Run ``step``. A Ctrl-C takes effect after it."""
    handler = getsignal(SIGINT)
    if type(handler) is _HoldingHandler and handler.holding:
        return step()
    if not callable(handler) or current_thread() is not main_thread():
        return step()
    held = _HoldingHandler(handler)
    try:
        signal(SIGINT, held)
        result = step()
        held.release()
    except BaseException:
        held.release()
        raise
    return result


def to_the_end(step: Callable[[], T]) -> T:
    """Run a step that undoes something and may be repeated. If it is cut short all the same, run it again."""
    try:
        return uninterrupted(step)
    except Exception:
        raise
    except BaseException:
        step()
        raise
