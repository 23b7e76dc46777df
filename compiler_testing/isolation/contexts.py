"""Keeping alive the context managers that a test left open. Collecting one would write old state over a restore.

Only a slow search of the heap finds the managers. So they are counted first, by the references to their classes.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import sys
from typing import Any

from torch import inference_mode

_generator_based = contextlib.contextmanager(lambda: iter(()))
_GENERATOR_BASED = type(_generator_based())

_pinned: list[Any] = []
_counts_at_search: tuple[int, int] | None = None


def count_contexts() -> int:
    """Return a number that rises by one for each context manager that exists, open or not."""
    return sys.getrefcount(_GENERATOR_BASED) + sys.getrefcount(inference_mode)


@functools.cache
def _can_count() -> bool:
    """Whether ``count_contexts`` works. Free-threaded Python does not count the references to a class."""
    before, _manager = count_contexts(), _generator_based()
    return count_contexts() > before


def _is_open(manager: Any) -> bool:
    if type(manager) is _GENERATOR_BASED:
        generator = getattr(manager, "gen", None)
        return inspect.isgenerator(generator) and inspect.getgeneratorstate(generator) == inspect.GEN_SUSPENDED
    return type(manager) is inference_mode


def pin_open_contexts(count_at_start: int) -> None:
    """Keep the open context managers alive. The search is skipped if the counts are as at the last search."""
    global _counts_at_search
    counts = count_at_start, count_contexts()
    if counts == _counts_at_search and _can_count():
        return
    _counts_at_search = counts
    # The search misses what gc.freeze() has frozen, so the managers that were found earlier are checked again.
    candidates = {id(manager): manager for manager in [*_pinned, *gc.get_referrers(_GENERATOR_BASED, inference_mode)]}
    _pinned[:] = filter(_is_open, candidates.values())
