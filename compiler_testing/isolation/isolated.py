"""``isolated()``, a scope for a block or a function."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterable, Sequence

from .._base.blocks import F, decorate
from .._base.options import Cache, Options, Setting
from . import scope
from .names import check_names
from .row import Leak

__unittest = __tracebackhide__ = True  # a leak's failure shows none of these frames


@dataclasses.dataclass(frozen=True)
class Scope:
    """What ``isolated()`` hands to its block, so that you can check what the code left.

    >>> with isolated(on_leak="ignore") as scope:
    ...     torch.set_default_dtype(torch.float64)
    >>> [leak.name for leak in scope.leaks]
    ['default dtype']
    """

    #: A :class:`Leak` for each piece of state that was left changed. The list is filled in when the block ends.
    leaks: list[Leak]


class isolated:
    """Run a block, or each call of a function, with empty compile caches, and restore torch's state after.

    Use it where there is no test class, or to isolate each round of a loop. The options are those of
    ``CompilerTestCase``. The block gets a :class:`Scope`.

    >>> with isolated(allowed_leaks="default dtype"):
    ...     torch.set_default_dtype(torch.float64)
    >>> torch.get_default_dtype()
    torch.float32
    """

    def __init__(
        self,
        on_leak: str | None = None,
        extra_state: Iterable[Setting | Cache] = (),
        *,
        keep_state: str | Sequence[str] = (),
        allowed_leaks: str | Sequence[str] = (),
        watch_packages: str | Sequence[str] = (),
    ) -> None:
        if callable(on_leak):
            raise TypeError("Write @isolated(), with the parentheses, to decorate a function.")
        self._options = Options().overridden(
            on_leak=on_leak,
            extra_state=extra_state,
            keep_state=keep_state,
            allowed_leaks=allowed_leaks,
            watch_packages=watch_packages,
        )
        check_names(self._options)
        caller = sys._getframe(1)
        self._place = f"{caller.f_code.co_name} at {caller.f_code.co_filename}:{caller.f_lineno}"
        self._entered: list[scope.OwnerScope] = []

    def _make(self, name: str) -> scope.OwnerScope:
        made = scope.OwnerScope(name, self._options, is_block=True)
        made.hide_fixtures_code()
        return made

    def __enter__(self) -> Scope:
        self._entered.append(self._make(self._place).open())
        return Scope(self._entered[-1].leaks)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._entered.pop().close(failing=kind is not None)

    def __call__(self, fn: F) -> F:
        name = f"{fn.__module__}.{fn.__qualname__}" if hasattr(fn, "__qualname__") else self._place
        return decorate(fn, lambda: self._make(name), "make it a subclass of CompilerTestCase")
