"""The ways in which a further eager run can differ from the first."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .._decorating import Manager

NO_MODE = contextlib.nullcontext()


class Variation:
    """The run as it is. A subclass may change the tensors that can be reached, which a checkpoint has to undo."""

    def applied(self, roots: Any) -> Manager:
        """Make the change, and give the mode that each call is to run under."""
        return NO_MODE


def _yes() -> bool:
    return True


@contextlib.contextmanager
def _answering_yes(question: Any) -> Iterator[None]:
    """Swap the function's code, as libraries import it by name."""
    own, question.__code__ = question.__code__, _yes.__code__
    try:
        yield
    finally:
        question.__code__ = own


class ToldCompiling(Variation):
    """Another variation, in which code that asks whether it is being compiled or exported is told that it is."""

    def __init__(self, inner: Variation, is_export: bool) -> None:
        self._inner = inner
        self._questions = [torch.compiler.is_compiling]
        self._questions.append(torch.compiler.is_exporting if is_export else torch.compiler.is_dynamo_compiling)
        self._mode: Manager = NO_MODE
        self._stack = contextlib.ExitStack()

    def applied(self, roots: Any) -> Manager:
        self._mode = self._inner.applied(roots)
        return self

    def __enter__(self) -> None:
        self._stack.enter_context(self._mode)
        for question in self._questions:
            self._stack.enter_context(_answering_yes(question))

    def __exit__(self, *_: object) -> None:
        self._stack.close()
