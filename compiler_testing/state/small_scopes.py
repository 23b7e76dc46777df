"""Scopes for one row or one cache, as the small mixins own."""

from __future__ import annotations

from .._options import Options
from .model import Restored, Row
from .names import named
from .probes import catalogue
from .probes.caches import TorchCache
from .probes.shapes import table_of
from .scope import clear
from .table import Table
from .watch import Watch


class RowScope:
    """Restores one row. It needs no Dynamo, and so does not import it."""

    def __init__(self, row: Row, options: Options) -> None:
        self._kept, self._allowed = named(options.keep_state), named(options.allowed_leaks)
        table = table_of((row,))
        if options.keep_state:  # this row may mirror one that is kept
            rows = catalogue().settings.rows
            table = Table(other for other in rows if other in table.rows or other.name in self._kept)
        self._watch = Watch(table)

    def open(self) -> None:
        self._watch.start()

    def restore(self) -> Restored:
        return self._allowed.without(self._watch.restore(self._kept))

    def release(self) -> Restored:
        self._watch.stop()
        return self.restore()


class CacheScope:
    """Clears one cache at both ends."""

    def __init__(self, cache: TorchCache, options: Options) -> None:
        self._caches = list(filter(None, [cache.bind()]))
        self._kept = named(options.keep_state)

    def open(self) -> None:
        for error in self.restore().errors:
            raise error

    def restore(self) -> Restored:
        return clear(self._caches, self._kept)

    release = restore
