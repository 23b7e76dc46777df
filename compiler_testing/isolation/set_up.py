"""State that a library sets up when a test calls it. The set-up may never run again, so it stays, as an import's does.

The journal sees what has changed, but not who has changed it. So the setters of this state check their caller.
"""

from __future__ import annotations

import functools
import logging
import multiprocessing
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .._base.gate import Feature, lazy, unseen_by_dynamo
from .._base.origin import Origin, author, callers
from .._base.patching import Patch, Wrap, passing_through
from . import journal
from .row import Row
from .rows import eager, graph_rules, interpreter, loggers, process

_is_compiling = torch.compiler.is_dynamo_compiling
_LOGGERS_ROWS = {"level": loggers.LEVELS, "disabled": loggers.LEVELS, "handlers": loggers.ROOT_HANDLERS}


def is_watched(module: object) -> bool:
    """Whether a module, given by name, is in the ``watch_packages`` of an owner that is running."""
    packages = [package for turn in journal.running_turns() for package in turn.owner.root.packages]
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def is_called_by_library(passed_over: Sequence[Origin] = (Origin.STANDARD_LIBRARY, Origin.TORCH)) -> bool:
    """Whether the nearest caller, other than the authors that are ``passed_over``, is outside the tests."""
    for frame in callers():
        found, module = author(frame.f_globals), frame.f_globals.get("__name__")
        if found in passed_over:
            continue
        if module == "torch._logging._internal":  # the levels of torch's logs are one of torch's settings
            return False
        return found not in (Origin.TESTS, Origin.RUNNER) and not is_watched(module)
    return False


def _set(row: Row, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a setter of the interpreter's state, and keep the change if a library or torch is the caller."""
    if is_called_by_library(passed_over=[Origin.STANDARD_LIBRARY]):
        return journal.for_good(row, original, *args, **kwargs)
    return original(*args, **kwargs)


def add_name(row: Row, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that registers a name with torch, and keep the name if a library is the caller."""
    if journal.is_booking() and is_called_by_library():
        return journal.for_good(row, original, *args, **kwargs)
    return original(*args, **kwargs)


def _set_field_of_logger(original: Any, logger: logging.Logger, field: str, value: Any) -> Any:
    if field in _LOGGERS_ROWS and vars(logger).get(field, value) != value:
        return _set(_LOGGERS_ROWS[field], original, logger, field, value)
    return original(logger, field, value)


def _add_filter(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Add a warning filter. Libraries add thousands inside ``catch_warnings``, whose list is dropped anyway."""
    owner = journal.running_owner()
    if owner and owner.root.warning_filters is interpreter.warning_filters():
        return _set(interpreter.FILTERS, original, *args, **kwargs)
    return original(*args, **kwargs)


def _observing(observer: Callable[..., Any], *rows: Row) -> Wrap:
    """Like ``passing_through``, for a function that compiled code may call. ``observer`` gets the rows first."""

    @functools.lru_cache(maxsize=1)
    def wrap(original: Any) -> Any:
        @functools.wraps(original)
        def observed(*args: Any, **kwargs: Any) -> Any:
            if _is_compiling() or not journal.is_booking():
                return original(*args, **kwargs)
            return observer(*rows, original, *args, **kwargs)

        return observed

    return wrap


unseen_by_dynamo(_observing(print)(print))  # all such wrappers have the same code

_SETTERS: list[Patch] = [
    (type(os.environ), "setdefault", _observing(_set, process.ENVIRONMENT)),
    (logging.Logger, "__setattr__", _observing(_set_field_of_logger)),
    (logging.RootLogger, "addHandler", _observing(_set, loggers.ROOT_HANDLERS)),
    (logging.RootLogger, "removeHandler", _observing(_set, loggers.ROOT_HANDLERS)),
    (logging, "disable", _observing(_set, loggers.DISABLED_LEVEL)),
    (logging, "captureWarnings", _observing(_set, interpreter.SHOW_WARNING)),
    (warnings, "_add_filter", _observing(_add_filter)),
    (signal, "signal", _observing(_set, interpreter.SIGNAL_HANDLERS)),
    (multiprocessing, "set_start_method", _observing(_set, interpreter.START_METHOD)),
    (torch.multiprocessing, "set_start_method", _observing(_set, interpreter.START_METHOD)),
    (sys, "setrecursionlimit", _observing(_set, interpreter.RECURSION_LIMIT)),
]

_LAZY_LIBRARIES = "torch._dynamo.trace_rules._lazy_module_init"
_INIT_LAZY_LIBRARY = "torch._dynamo.trace_rules._maybe_init_lazy_module"
_lazy_libraries = lazy(_LAZY_LIBRARIES)


def _init_lazy_library(original: Any, obj: object) -> None:
    """Treat Dynamo's one-time set-up for a library such as einops as an import, so that its changes stay."""
    module = getattr(obj, "__module__", None)
    if isinstance(module, str) and module.partition(".")[0] in _lazy_libraries():
        journal.as_an_import(original, obj)


_UNDONE = "What a library registers on first use is undone"
_ADDERS = {
    "torch._weights_only_unpickler._add_safe_globals": eager.SAFE_GLOBALS,
    "torch._weights_only_unpickler._remove_safe_globals": eager.SAFE_GLOBALS,  # or a tidy library's would stay
    "torch._dynamo.trace_rules._allowed_callable_ids.add": graph_rules.ALLOWED,
}
_FEATURES = [
    *(Feature(_UNDONE, wraps={path: _observing(add_name, row)}) for path, row in _ADDERS.items()),
    Feature(
        "A first use of einops may be called a leak",
        [_LAZY_LIBRARIES],
        {_INIT_LAZY_LIBRARY: passing_through(_init_lazy_library)},
        only_with=[_LAZY_LIBRARIES, _INIT_LAZY_LIBRARY],
    ),
]


def patches() -> Iterator[Patch]:
    yield from (patch for patch in _SETTERS if hasattr(*patch[:2]))
    for feature in _FEATURES:
        yield from feature.patches
