"""The interpreter's own settings. The checklist is CPython's ``libregrtest/save_env.py``."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # signal.getsignal is ten times slower
import functools
import locale
import logging
import multiprocessing
import signal
import sys
import warnings
from collections.abc import Callable
from typing import Any

from ..._base.introspection import definer, is_a
from ..._base.origin import Origin
from ..._base.values import refill
from ...report.runner import WARNING_FILTERS
from ..row import Row
from .shapes import ordered, overrides, remembering

# Taken now, so that a mock does not take their place.
_set_handler, _setlocale = signal.signal, locale.setlocale
_SIGNALS = {number: f"handler of {number.name}" for number in signal.Signals}
_STREAMS = {name: f"sys.{name}" for name in ("stdin", "stdout", "stderr")}


def _variable(module: Any, key: str) -> Row:
    return Row(f"{module.__name__}.{key}", lambda: vars(module)[key], functools.partial(setattr, module, key))


#: Returns the list of warning filters in effect. With context-aware warnings, that is not ``warnings.filters``.
warning_filters: Callable[[], list[Any]] = getattr(warnings, "_get_filters", lambda: vars(warnings)["filters"])


def set_warning_filters(filters: list[Any]) -> None:
    warnings.resetwarnings()  # which also makes Python forget the warnings that it has suppressed
    warning_filters().extend(filters)


def _as_option(entry: tuple[Any, ...]) -> str:
    """Return a warning filter as the option ``-W`` spells it."""
    action, message, category, module, _ = entry
    parts = action, getattr(message, "pattern", message), category.__name__, getattr(module, "pattern", module)
    return ":".join(part or "" for part in parts).rstrip(":")


def _set_showwarning(show: Any) -> None:
    if warnings.showwarning.__module__ == "logging":
        logging.captureWarnings(False)  # or logging would never capture warnings again
    warnings.showwarning = show


def _is_own_handler(number: int, handler: Any) -> bool:
    default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    if handler is None or handler == default:  # None stands for a handler that was set in C
        return False
    is_runners = definer(handler) is Origin.RUNNER or "asyncio" in str(getattr(handler, "func", ""))
    return not is_runners


def _is_own_stream(name: str, stream: Any) -> bool:
    return stream is not getattr(sys, f"__{name}__") and definer(stream) is not Origin.RUNNER


def _import_hooks(name: str) -> Row:
    """Make the row for a list of import hooks. Only the tests' hooks count, as libraries add hooks on first use."""

    @remembering(lambda: getattr(sys, name))
    def get(hooks: list[Any]) -> list[Any]:
        return [hook for hook in hooks if definer(hook) is Origin.TESTS]

    def put(wanted: list[Any]) -> None:
        now, added = getattr(sys, name), get()
        kept = [hook for hook in now if hook in wanted or hook not in added]
        refill(now, [hook for hook in wanted if hook not in now] + kept)

    return Row(f"sys.{name}", get, put, declaration=True)


@functools.cache
def _numpy() -> Any:
    numpy = sys.modules.get("numpy")
    return (numpy.geterr, numpy.seterr) if numpy and is_a(vars(numpy).get("ndarray"), type) else (dict, dict)


_DEFAULT_START_METHOD = multiprocessing.get_all_start_methods()[0]

ARGUMENTS = Row("sys.argv", lambda: list(sys.argv), lambda words: setattr(sys, "argv", list(words)))
RECURSION_LIMIT = Row("recursion limit", sys.getrecursionlimit, sys.setrecursionlimit, api="sys.setrecursionlimit")
FILTERS = ordered(WARNING_FILTERS, warning_filters, set_warning_filters, _as_option, api="warnings.filterwarnings")
SHOW_WARNING = Row("warnings.showwarning", lambda: warnings.showwarning, _set_showwarning)
SIGNAL_HANDLERS = overrides(
    "signal handlers",
    _SIGNALS,
    lambda: list(map(_signal.getsignal, _SIGNALS)),
    lambda number, handler: _set_handler(number, handler if callable(handler) else signal.Handlers(handler)),
    _is_own_handler,
    entry_names="handler of SIG*",
    api="signal.signal",
)
# Starting a process fixes the default start method. That is undone too, so that the next test can choose.
START_METHOD = Row(
    "start method",
    functools.partial(multiprocessing.get_start_method, allow_none=True),
    functools.partial(multiprocessing.set_start_method, force=True),
    view=lambda method: method or _DEFAULT_START_METHOD,
    api="multiprocessing.set_start_method",
)
SETTINGS = [
    ordered("sys.path", lambda: sys.path, lambda entries: refill(sys.path, entries), declaration=True),
    _import_hooks("meta_path"),
    _import_hooks("path_hooks"),
    _variable(sys.modules["builtins"], "__import__"),
    _variable(sys.modules["builtins"], "print"),
    ARGUMENTS,
    overrides(
        "standard streams",
        _STREAMS,
        lambda: [sys.stdin, sys.stdout, sys.stderr],
        functools.partial(setattr, sys),
        _is_own_stream,
        entry_names="sys.std*",
        api="sys.stdout",
    ),
    FILTERS,
    SHOW_WARNING,
    RECURSION_LIMIT,
    SIGNAL_HANDLERS,
    Row(
        "locale",
        functools.partial(_setlocale, locale.LC_ALL),
        functools.partial(_setlocale, locale.LC_ALL),
        api="locale.setlocale",
    ),
    START_METHOD,
    Row("NumPy's error mode", lambda: _numpy()[0](), lambda modes: _numpy()[1](**modes), api="numpy.seterr"),
]
