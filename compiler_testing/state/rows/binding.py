"""Binding rows to the installed torch, less those that cannot work on it."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ..._torch import exists, resolve
from ..row import Row
from ..table import Table


@dataclasses.dataclass(frozen=True)
class MadeOnLoad:
    """A getter that is made when the table is loaded, so that calling it runs no Python code."""

    make: Callable[[], Any]


def warn_skipped(name: str, error: Exception) -> None:
    message = f"compiler_testing cannot isolate {name!r} on torch {torch.__version__}: {error}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


@functools.cache
def _bind(row: Row) -> Row | None:
    """The row with its dotted paths resolved, or None if it cannot work here."""
    if row.feature and not exists(row.feature):
        return None
    try:
        get, put, *_ = (resolve(f) if isinstance(f, str) else f for f in (row.get, row.set, *row.uses))
        get = get.make() if isinstance(get, MadeOnLoad) else get
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # some getters warn on their first call
            get()
    except (AttributeError, ImportError, TypeError) as error:
        warn_skipped(row.name, error)
        return None
    return dataclasses.replace(row, get=get, set=put)


@functools.cache
def table_of(rows: tuple[Row, ...]) -> Table:
    return Table(filter(None, map(_bind, rows)))
