"""The scope, which restores rows."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from os import getpid

from .._base.interrupts import to_the_end, uninterrupted
from .._base.options import Options
from .._base.patching import OpenBlocks
from .._base.runner import choose_on_leak
from . import patches, registrations
from .catalogue import catalogue
from .compiled import kept_code, reset
from .inductor.folder import FolderInUse, folder_patches
from .names import Names, named, spare
from .objects.packages import settings_with
from .report import report
from .row import Cache, Leak, Restored, Setting, failure
from .rows.caches import FOLDER_NAME
from .rows.inductor import KERNEL_TABLE
from .rows.saved_generators import Generator, SavedGenerators
from .shared_code import SharedCode
from .table import Snapshot, Table
from .watch import Watch

_open: OpenBlocks[Scope] = OpenBlocks()

# The one rule for owners wider than a test. They are named but never failed, as a runner would pin the
# failure on their last test, and they leave alone whatever their tests keep.
_WIDER_THAN_A_TEST = ("class", "module")


def clear(caches: Iterable[Cache]) -> Restored:
    errors: list[Exception] = []
    for cache in caches:
        try:
            cache.clear()
        except Exception as error:
            errors.append(failure(cache.name, "clear function", error))
    return Restored([], errors)


@functools.lru_cache(maxsize=32)
def _torchs_rows(kept: Names) -> tuple[list[Cache], list[Generator]]:
    known = catalogue()
    return [row for row in known.caches if row.name not in kept], [g for g in known.generators if g.name not in kept]


def open_scopes() -> Sequence[Scope]:
    return _open


def report_undone(leaks: list[Leak]) -> None:
    """Report leaks that have been undone already with those of the innermost scope, if one is open."""
    if _open:
        _open[-1].undone += leaks


def prepare() -> None:
    """Do the imports that the first scope would, which take seconds."""
    catalogue()
    patches.scope_patches()
    registrations.patches()
    folder_patches()


class Scope:
    """One isolated stretch of code. ``isolated()`` hands it to you, so that you can check what the code left.

    Only ``leaks`` is public.

    >>> with isolated(on_leak="ignore") as scope:
    ...     torch.set_default_dtype(torch.float64)
    >>> [leak.name for leak in scope.leaks]
    ['default dtype']
    """

    # The rows and caches named in ``not_ours`` have another owner. With ``rewind``, a generator goes back
    # to where it was even if nobody seeded it. With ``cold``, what a wider fixture compiled is hidden too.
    def __init__(
        self,
        owner: str,
        options: Options,
        kind: str = "test",
        *,
        not_ours: tuple[str, ...] = (),
        shared: SharedCode | None = None,
        rewind: bool = False,
        cold: bool = False,
    ) -> None:
        #: A :class:`Leak` for each piece of state that was left changed. It is filled in when the block ends.
        self.leaks: list[Leak] = []
        self.undone: list[Leak] = []
        self.owner, self.kind, self.on_leak = owner, kind, choose_on_leak(options.on_leak)
        if kind in _WIDER_THAN_A_TEST and self.on_leak == "fail":
            self.on_leak = "warn"
        self.allowed = named(options.allowed_leaks)
        self._keep_state = options.keep_state
        self.kept = named((*options.keep_state, *not_ours, *([reset.CODE_NAME] if shared else ())))
        if shared or reset.CODE_NAME in named(options.keep_state):
            self.kept += [KERNEL_TABLE.name]
        self._shared, self._rewind, self._cold = shared, rewind, cold
        self._own_caches = [row for row in options.extra_state if isinstance(row, Cache)]
        self.watch = Watch(uninterrupted(lambda: settings_with(options.watch_packages)))
        self.extra = Table([row._row() for row in options.extra_state if isinstance(row, Setting)])
        self.extra_entry: Snapshot = []
        self._generators = SavedGenerators(())
        self._folder: FolderInUse | None = None
        self._is_ready, self._pid = False, getpid()
        name = "" if kind in _WIDER_THAN_A_TEST else owner
        self.registrant = registrations.Owner(name, kind, self.on_leak, self.kept, self.allowed, self.leaks)

    def _clear(self) -> Restored:
        return clear(_torchs_rows(self.kept)[0] + [row for row in self._own_caches if row.name not in self.kept])

    def open(self) -> Scope:
        try:
            uninterrupted(self._enter)
            return self
        except BaseException:
            self.release()
            raise

    def _enter(self) -> None:
        self._pid = getpid()
        for outer in reversed(_open):
            if outer.kind not in _WIDER_THAN_A_TEST or not self._keep_state:
                break
            outer.kept += self._keep_state
        _open.enter(self, patches.scope_patches)
        if self._cold and reset.CODE_NAME not in self.kept:
            kept_code.hide(self)
        if errors := self._clear().errors:
            raise errors[0]
        self.extra_entry = self.extra.read(strict=True)
        self._generators = SavedGenerators(_torchs_rows(self.kept)[1])
        if FOLDER_NAME not in self.kept:
            self._folder = FolderInUse(self._shared.folder if self._shared else None)
            self._folder.enter()
        self.watch.start()
        registrations.begin(self.registrant)
        self._is_ready = True
        if self._shared:
            reset.resume_shared_code()

    def restore(self) -> Restored:
        """Put everything back, and stay open."""
        if not self._is_ready:
            return Restored()
        while _open[-1] is not self:
            _open[-1].close(failing=True)
        # torch comes first, so that the user's functions do not run under a leaked mode.
        restored = self.watch.restore(self.kept)
        if self.extra.rows:
            now = self.extra.read()
            target, spared = spare(self.extra, self.extra_entry, now, self.kept)
            restored.add(self.extra.restore(target, now, spared))
        restored.add(self._generators.restore(self._rewind))
        restored.add(self._clear())
        if self.undone:
            still_changed = {leak.name for leak in restored.leaks}
            undone = {leak.name: leak for leak in self.undone if leak.name not in still_changed}
            restored.add(named(self._keep_state).without(Restored(list(undone.values()))))
            self.undone = []
        restored = self.allowed.without(restored)
        self.leaks += restored.leaks
        return restored

    def release(self) -> Restored:
        """Restore and close, with no report. It is safe at any time, and more than once."""
        return to_the_end(self._leave)

    def _leave(self) -> Restored:
        kept_code.show(self)
        restored = self.restore()
        self._is_ready = False
        self.watch.stop()
        registrations.end(self.registrant)
        if self._folder:
            self._folder.leave()
        _open.leave(self)
        return restored if getpid() == self._pid else Restored()  # a forked child leaves the report to its parent

    def close(self, failing: bool = False) -> None:
        """Restore, close and report. If the code is ``failing`` already, nothing is raised over its error."""
        report(self.owner, self.kind, self.release(), self.on_leak, failing)

    def __enter__(self) -> Scope:
        return self.open()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(failing=kind is not None)
