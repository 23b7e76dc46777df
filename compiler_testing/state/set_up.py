"""Set-up that torch and libraries do on first use. It will not be done again, so it stays, as an import's work does.

The journal cannot tell who has made a change. So the setters that such code calls are patched, to look at their caller.
"""

from __future__ import annotations

import functools
import logging
import multiprocessing
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._base.origin import Origin, author, callers, user_frame
from .._base.patching import Patch, Wrap, in_place
from .._torch import Feature, lazy, resolve, unseen_by_dynamo
from . import journal
from .once import is_remembered_by, runs_once

_SETTERS: list[tuple[Any, str]] = [
    (os._Environ, "__setitem__"),
    (logging.Logger, "setLevel"),
    (logging.RootLogger, "addHandler"),
    (logging, "disable"),
    (warnings, "_add_filter"),
    (signal, "signal"),
    (multiprocessing, "set_start_method"),
    (torch.multiprocessing, "set_start_method"),
]
_is_compiling = torch.compiler.is_dynamo_compiling


def _is_in_a_turn() -> bool:
    """Whether a change would be booked to an owner, and not to an import."""
    turns = journal.running_turns()
    return bool(turns) and turns[-1].cause is None


def observing(observer: Callable[..., Any]) -> Wrap:
    """Like ``passing_through``, for a function that compiled code may call, and only while changes are booked."""

    @functools.lru_cache(maxsize=16)
    def wrap(original: Any) -> Any:
        @functools.wraps(original)
        def observed(*args: Any, **kwargs: Any) -> Any:
            if _is_compiling() or not _is_in_a_turn():
                return original(*args, **kwargs)
            return observer(original, *args, **kwargs)

        return observed

    return wrap


unseen_by_dynamo(observing(print)(print))  # all such wrappers have the same code


def _set(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if runs_once():
        return journal.as_an_import(original, *args, **kwargs)
    return original(*args, **kwargs)


def _set_recursion_limit(original: Any, limit: int) -> None:
    """Inductor raises the limit whenever it compiles. That is undone, but it is not the test's leak."""
    owner = journal.running_owner()
    if owner and author(next(callers()).f_globals) is Origin.TORCH:
        with journal.begin(journal.Excused(parent=owner.root)):
            original(limit)
    else:
        _set(original, limit)


@unseen_by_dynamo
def add_name(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Make a registration. That of a library is in nobody's way, so it stays whether or not the library remembers."""
    frame = user_frame()
    if _is_in_a_turn() and frame and is_remembered_by(frame):
        return journal.as_an_import(original, *args, **kwargs)
    return original(*args, **kwargs)


_LAZY_LIBRARIES = "torch._dynamo.trace_rules._lazy_module_init"
_lazy_libraries = lazy(_LAZY_LIBRARIES)


def _crediting_lazy_registrations(init_lazy_module: Any) -> Any:
    """Treat what Dynamo registers on demand as an import.

    Dynamo allows some libraries, such as einops, into graphs once: when it first meets them.
    """

    def init(obj: object) -> None:
        module = getattr(obj, "__module__", None)
        if isinstance(module, str) and module.partition(".")[0] in _lazy_libraries():
            journal.as_an_import(init_lazy_module, obj)

    return init


_WRAPS = {"torch._dynamo.trace_rules._maybe_init_lazy_module": _crediting_lazy_registrations}
_LAZY_REGISTRATIONS = Feature(
    "A first use of einops may be called a leak", [_LAZY_LIBRARIES], _WRAPS, only_with=[_LAZY_LIBRARIES, *_WRAPS]
)
_UNDONE = "What a library registers on first use is undone"
_NAMES = [
    Feature(_UNDONE, ["torch._weights_only_unpickler._add_safe_globals"]),
    Feature(_UNDONE, ["torch._weights_only_unpickler._remove_safe_globals"]),  # or a tidy library's would stay
    Feature(_UNDONE, ["torch._dynamo.decorators.allow_in_graph"]),
]


def setter_patches() -> Iterator[Patch]:
    """Yield those of the patches that need no Dynamo."""
    wrap = observing(_set)
    yield from ((owner, name, wrap) for owner, name in _SETTERS if hasattr(owner, name))
    yield sys, "setrecursionlimit", observing(_set_recursion_limit)


def patches() -> Iterator[Patch]:
    yield from _LAZY_REGISTRATIONS.patches
    yield from setter_patches()
    for feature in _NAMES:
        if feature.works:
            yield from in_place(resolve(feature.needs[0]), add_name)
