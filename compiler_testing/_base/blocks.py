"""Using a context manager as a decorator."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import types
from collections.abc import Callable, Iterator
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


__unittest = True

# For each test that is running, the checks that it has made and not yet entered.
_waiting: list[list[Unentered]] = []


def _discards_result(frame: types.FrameType) -> bool:
    """Whether the call that a frame is making is a statement by itself."""
    for instruction in dis.get_instructions(frame.f_code):
        if instruction.offset > frame.f_lasti:
            return instruction.opname == "POP_TOP"
    return False


class Unentered:
    """A check that ``caller`` is making. If the caller throws it away, that fails at once, under any runner."""

    def __init__(self, name: str, caller: types.FrameType) -> None:
        self.is_used = False
        self.message = (
            f"{name}() at {caller.f_code.co_filename}:{caller.f_lineno} was never entered, so it saw nothing. "
            "Put the code that it is about in a with statement."
        )
        if _discards_result(caller):
            raise AssertionError(self.message)
        if _waiting:
            _waiting[-1].append(self)


@contextlib.contextmanager
def requiring_entry() -> Iterator[None]:
    """Fail if the block makes a check and ends, with no error of its own, before it has used it."""
    __tracebackhide__ = True
    made: list[Unentered] = []
    _waiting.append(made)
    try:
        yield
    finally:
        _waiting[:] = [other for other in _waiting if other is not made]
    if unused := [check.message for check in made if not check.is_used]:
        raise AssertionError("\n".join(unused))
