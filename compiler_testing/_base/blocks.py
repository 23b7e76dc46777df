"""What our context managers share: use as a decorator, and a failure if a check is never entered."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

__unittest = __tracebackhide__ = True

F = TypeVar("F", bound=Callable[..., Any])
Manager = contextlib.AbstractContextManager[Any]


def decorate(fn: F, block: Callable[[], Manager], class_advice: str) -> F:
    """Run each call of a function, or of a coroutine function, inside ``block()``."""
    if inspect.isclass(fn):
        raise TypeError(f"Cannot decorate the class {fn.__name__}: {class_advice}.")
    if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        raise TypeError(
            f"Cannot decorate the generator {fn.__name__}, whose body runs only after the call has returned. "
            "Put a with statement around the loop that uses it."
        )

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        with block():
            return fn(*args, **kwargs)

    @functools.wraps(fn)
    async def wait(*args: Any, **kwargs: Any) -> Any:
        with block():
            return await fn(*args, **kwargs)

    return cast(F, wait if inspect.iscoroutinefunction(fn) else call)


# For each test that is running, the checks that it has made and not yet entered.
_waiting: list[list[Unentered]] = []


def _discards_result(frame: types.FrameType) -> bool:
    """Whether the call that a frame is making is a statement by itself."""
    for instruction in dis.get_instructions(frame.f_code):
        if instruction.offset > frame.f_lasti:
            return instruction.opname == "POP_TOP"
    return False


class Unentered:
    """A check that has not been entered yet. If ``caller`` discards the check, it fails at once, under any runner."""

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
    """Fail if the block creates a check that it never enters, unless the block raises an error of its own."""
    made: list[Unentered] = []
    _waiting.append(made)
    try:
        yield
    finally:
        _waiting[:] = [other for other in _waiting if other is not made]
    if unused := [check.message for check in made if not check.is_used]:
        raise AssertionError("\n".join(unused))
