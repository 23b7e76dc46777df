"""Using a context manager as a decorator."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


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
