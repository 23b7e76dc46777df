"""Scopes for one row or one cache, as the small mixins own."""

from __future__ import annotations

from .._base.options import Options
from .names import named
from .row import Restored, Row
from .rows.binding import table_of
from .rows.caches import TorchCache
from .scope import clear, open_scopes
from .values import surely_equal
from .watch import Watch, put_back


class RowScope:
    """Restores one row. It needs no Dynamo, and so does not import it.

    A change that came with one to the row ``set_by`` is that row's to report, or to keep.
    """

    def __init__(self, row: Row, options: Options, set_by: Row | None = None) -> None:
        self._kept, self._allowed = named(options.keep_state), named(options.allowed_leaks)
        self._row, self._watch = row, Watch(table_of((set_by, row) if set_by else (row,)))

    def open(self) -> None:
        self._watch.start()

    def restore(self) -> Restored:
        table, (tidy, now) = self._watch.table, self._watch.read()
        if surely_equal(tidy, now):
            return Restored()
        causes = [change for change in table.diff(tidy, now) if change.row.name != self._row.name]
        if any(cause.row.name in self._kept for cause in causes):
            return Restored()
        restored = put_back(table, table.apply(tidy, causes), now, self._kept)
        return Restored(errors=restored.errors) if causes and open_scopes() else self._allowed.without(restored)

    def release(self) -> Restored:
        self._watch.stop()
        return self.restore()


class CacheScope:
    """Clears one cache at both ends."""

    def __init__(self, cache: TorchCache, options: Options) -> None:
        bound = cache.bind()
        self._caches = [bound] if bound and bound.name not in named(options.keep_state) else []

    def open(self) -> None:
        if errors := self.restore().errors:
            raise errors[0]

    def restore(self) -> Restored:
        return clear(self._caches)

    release = restore
