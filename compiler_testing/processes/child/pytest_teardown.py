"""Telling whose teardown has failed: the test's, or its class's or module's. This uses pytest's private API."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def noting_teardown_errors(item: Any) -> Iterator[list[Any]]:
    """The list gets the item, or its class or module, for each of their finalizers that raises."""
    failed: list[Any] = []

    def noting(node: Any, finalizer: Callable[[], object]) -> None:
        try:
            finalizer()
        except BaseException:
            failed.append(node)
            raise

    stack = item.session._setupstate.stack
    originals = {node: list(finalizers) for node, (finalizers, _) in stack.items()}
    for node, (finalizers, _) in stack.items():
        finalizers[:] = [functools.partial(noting, node, finalizer) for finalizer in finalizers]
    try:
        yield failed
    finally:
        for node in originals.keys() & stack.keys():
            stack[node][0][: len(originals[node])] = originals[node]
