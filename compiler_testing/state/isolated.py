"""``isolated()``, a scope for a block or a function."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence

from .._base.blocks import F, decorate
from .._base.options import Options
from .row import Cache, Setting
from .scope import Scope


class isolated:
    """Run a block, or each call of a function, with empty compile caches, and restore torch's state after.

    Use it where there is no test class, or to isolate each round of a loop. The options are those of
    ``CompilerTestCase``, except that ``$COMPILER_TESTING_ON_LEAK`` is read only with ``on_leak=None``.
    The block gets a :class:`Scope`.

    >>> with isolated(allowed_leaks="default dtype"):
    ...     torch.set_default_dtype(torch.float64)
    >>> torch.get_default_dtype()
    torch.float32
    """

    def __init__(
        self,
        on_leak: str | None = "warn",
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
        self._options.check_names()
        caller = sys._getframe(1)
        self._place = f"{caller.f_code.co_name} at {caller.f_code.co_filename}:{caller.f_lineno}"
        self._scopes: list[Scope] = []

    def _scope(self, owner: str) -> Scope:
        return Scope(owner, self._options, rewind=True, cold=True)

    def __enter__(self) -> Scope:
        self._scopes.append(self._scope(self._place))
        try:
            return self._scopes[-1].open()
        except BaseException:
            self._scopes.pop().release()
            raise

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            self._scopes[-1].close(failing=kind is not None)
        finally:
            self._scopes.pop().release()

    def __call__(self, fn: F) -> F:
        owner = f"{fn.__module__}.{fn.__qualname__}" if hasattr(fn, "__qualname__") else self._place
        return decorate(fn, lambda: self._scope(owner), "make it a subclass of CompilerTestCase")
