"""Seeing how a call of an audit uses the compiled function that it is handed."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..comparison import walk


class Spy:
    """``handed`` stands for ``compiled``, and adds the arguments that it gets to ``roots``."""

    def __init__(self, compiled: Any) -> None:
        self.roots: dict[str, Any] = {}
        self._on_new_roots: Callable[[dict[str, Any]], None] | None = None
        self._results: list[Any] = []
        self.uses, self.was_bypassed, self._depth = 0, False, 0
        if isinstance(compiled, torch.nn.Module):  # a wrapper, which passes all else on to the model
            compiled.forward = self._noting(compiled.forward)
            self.handed: Any = compiled
        else:
            self.handed = self._noting(compiled)

    def _noting(self, compiled: Any) -> Any:
        @functools.wraps(compiled)
        def noted(*args: Any, **kwargs: Any) -> Any:
            use = f" of use {self.uses}" if self.uses else ""
            arguments = {f"args{use}": args, f"kwargs{use}": kwargs}
            self.roots |= arguments
            if self._on_new_roots:
                self._on_new_roots(arguments)
            self.uses += 1
            self._depth += 1
            try:
                self._results.append(compiled(*args, **kwargs))
                return self._results[-1]
            finally:
                self._depth -= 1

        return noted

    def begin_call(self, roots: dict[str, Any], on_new_roots: Callable[[dict[str, Any]], None]) -> None:
        self.roots, self.uses, self.was_bypassed = roots, 0, False
        self._on_new_roots = on_new_roots

    def run(self, call: Any) -> Any:
        """What a call returns, or if that has no tensor, what the function returned to it as well."""
        self._results = []
        result = call(self.handed)
        if result is None:
            return self._results
        return result if walk.tensors({"result": result}) else [result, *self._results]

    @contextlib.contextmanager
    def watching(self, fn: Any) -> Iterator[None]:
        """For an eager run only, as Dynamo would trace the hook."""

        def note(*_: Any) -> None:
            self.was_bypassed |= not self._depth

        with fn.register_forward_pre_hook(note) if isinstance(fn, torch.nn.Module) else contextlib.nullcontext():
            yield

    def complaint(self) -> str | None:
        if self.was_bypassed:
            return (
                "it ran the model without the compiled wrapper, as a method such as generate() does. "
                "Audit a function that makes that call"
            )
        return None if self.uses else "it never called the function that it was given. Put set-up in a call that does"
