"""Using a context manager as a decorator."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])
Manager = contextlib.AbstractContextManager[Any]


def decorate(
    fn: F, block: Callable[[], Manager], class_advice: str, paused: Callable[[Any], Manager] = contextlib.nullcontext
) -> F:
    """Run each call of ``fn`` inside ``block()``, to its end even if it is a coroutine or generator.

    ``paused`` is given what the block yielded, and is entered while a generator waits for its caller.
    """
    if inspect.isclass(fn):
        raise TypeError(f"Cannot decorate the class {fn.__name__}: {class_advice}.")

    def call(*args: Any, **kwargs: Any) -> Any:
        with block():
            return fn(*args, **kwargs)

    async def wait(*args: Any, **kwargs: Any) -> Any:
        with block():
            return await fn(*args, **kwargs)

    def iterate(*args: Any, **kwargs: Any) -> Any:
        with block() as entered:
            steps = fn(*args, **kwargs)
            resume, given = steps.send, None
            while True:
                try:
                    item = resume(given)
                except StopIteration as stop:
                    return stop.value
                try:
                    with paused(entered):
                        resume, given = steps.send, (yield item)
                except BaseException as error:
                    resume, given = steps.throw, error

    async def stream(*args: Any, **kwargs: Any) -> Any:
        with block() as entered:
            steps = fn(*args, **kwargs)
            resume, given = steps.asend, None
            while True:
                try:
                    item = await resume(given)
                except StopAsyncIteration:
                    return
                try:
                    with paused(entered):
                        resume, given = steps.asend, (yield item)
                except BaseException as error:
                    resume, given = steps.athrow, error

    kinds = {
        inspect.iscoroutinefunction: wait,
        inspect.isgeneratorfunction: iterate,
        inspect.isasyncgenfunction: stream,
    }
    wrapper: Any = next((wrapper for is_kind, wrapper in kinds.items() if is_kind(fn)), call)
    return cast(F, functools.wraps(fn)(wrapper))
