"""The settings that a test module makes at its top level, which are undone and then made again for its tests.

What it registers stays, and so does the work of the libraries that it imports.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
import sys
from collections.abc import Iterator

from .._base.findings import Finding
from .._base.options import Options
from .._base.patching import OpenBlocks
from .._base.runner import current_runner
from . import journal, set_up
from .catalogue import ALL_ROWS, TORCH_STATE, in_order
from .generators import SavedGenerators
from .journal import SURROUNDINGS, Owner, Reading
from .names import named
from .packages import package_tables
from .report import as_findings, conclude, unlisted
from .restoring import restore
from .row import Change, Leak, Policy, Row
from .scope import watched_tables
from .table import Snapshot, Table, apply, diff, write
from .values import same

KIND = "import"
_OF_THE_COMPILER = re.compile(r"torch\._(dynamo|inductor|functorch|export|higher_order_ops)")

_recordings: OpenBlocks[Recording] = OpenBlocks()


@functools.cache
def _eager_table() -> Table:
    """Give the rows that can be read without importing the compiler, which a module may yet configure."""
    return Table(row for row in ALL_ROWS if not any(map(_OF_THE_COMPILER.match, [*row.feature.needs, *row.only_with])))


def _tables(packages: tuple[str, ...]) -> list[Table]:
    if "torch._dynamo" in sys.modules:
        return watched_tables(packages)
    return [_eager_table(), *package_tables(packages)]


def _stays(row: Row, expected: object, now: object) -> bool:
    """Whether a change is a registration, cannot be made again, or is torch's own doing."""
    if row.declaration or row.one_way or row.set is None:
        return True
    return row.policy is Policy.REPORT and not row.leaks(expected, now)


@dataclasses.dataclass(eq=False)
class Settings:
    """What one module has set, and has had taken away."""

    changes: list[Change]
    generators: SavedGenerators
    leaks: list[Leak]
    packages: tuple[str, ...]

    def __bool__(self) -> bool:
        return bool(self.changes or self.generators)

    def make(self, owner: Owner, since: Snapshot | None = None) -> None:
        """Make them again, as changes of an owner. What has been changed ``since`` a snapshot is left as it is."""
        with journal.begin(owner, _tables(self.packages)) as turn:
            now = turn.read().now
            changed = {change.place for change in diff(since or {}, now)}
            changes = [change for change in self.changes if change.place not in changed]
            errors = write(in_order(apply(now, changes)), now).errors
        conclude(owner.name, errors + self.generators.restore().errors, None, failing=True)

    @contextlib.contextmanager
    def in_effect(self, name: str, since: Snapshot | None = None) -> Iterator[None]:
        """Make them for the length of a block. What others overwrite meanwhile, such as a session fixture, stays."""
        owner, before = Owner(name, KIND), SavedGenerators(self.generators)
        self.make(owner, since)
        try:
            yield
        finally:
            before.forget(self.generators.moved())
            with journal.begin(SURROUNDINGS, _tables(self.packages)) as turn:
                errors = restore(turn, owner, turn.read(owner)).errors
            conclude(name, errors + before.restore().errors, None, failing=True)


def snapshot(packages: tuple[str, ...]) -> Snapshot:
    with journal.begin(SURROUNDINGS, _tables(packages)) as turn:
        return turn.read().now


class Recording:
    """The turn of a test module's top level. ``module`` is the last part of its name."""

    def __init__(self, name: str, module: str, packages: tuple[str, ...]) -> None:
        self.owner, self._packages = Owner(name, KIND), packages
        self.owner.packages = packages
        self._turn = journal.begin(self.owner, _tables(packages), module)
        _recordings.enter(self, set_up.setter_patches)
        self._generators = SavedGenerators(TORCH_STATE.generators)
        self._generators.reseed(functools.partial(current_runner().seed_for, name, KIND))

    def watch_new_rows(self) -> None:
        """Watch the compiler's rows too, if it has been imported by now."""
        for table in _tables(self._packages):
            if table not in self._turn.tables:
                self._turn.watch(table)

    @contextlib.contextmanager
    def importing_library(self) -> Iterator[None]:
        """Keep for all modules what a library seeds, and keep its draws from shifting the numbers of this one."""
        before = SavedGenerators(TORCH_STATE.generators)
        yield
        if moved := before.moved():
            was_unseeded = set(moved).intersection(before.unseeded())
            is_unseeded = SavedGenerators(was_unseeded).unseeded()
            before.restore(is_unseeded)
            for recording in _recordings:
                recording._generators.save_again(was_unseeded.difference(is_unseeded))

    def finish(self, options: Options) -> Settings:
        """Undo what the module has set, except what it keeps."""
        try:
            return self._undo(options)
        finally:
            _recordings.leave(self)
            self._turn.end()
            self._turn.journal.pass_on(self.owner)

    def _undo(self, options: Options) -> Settings:
        kept = named(options.keep_state)
        expected, now = self._turn.read()
        target = {row: now[row] if _stays(row, expected[row], now[row]) else expected[row] for row in now}
        if not any(row.policy is Policy.REPORT and not same(target[row], now[row]) for row in now):
            target = now  # what is restored in silence only goes along with a setting
        restored = restore(self._turn, self.owner, Reading(target, now), kept)
        changes = diff(self._turn.read().now, now)
        lasting = [row for row in now if not row.declaration and (row.one_way or row.set is None)]
        leaks = [leak for row in lasting for leak in kept.without(row.leaks(expected[row], now[row]))]

        self._generators.forget(row for row in TORCH_STATE.generators if row.name in kept)
        seeded = SavedGenerators(self._generators.moved())
        seeded.forget(seeded.unseeded())
        conclude(self.owner.name, restored.errors + self._generators.restore().errors, None, failing=True)
        leaks = [dataclasses.replace(leak, restored=False) for leak in leaks]
        return Settings(changes, seeded, restored.leaks + leaks, self._packages)


def unexcused(owner: str, leaks: list[Leak], options: Options, is_complete: bool = True) -> list[Finding]:
    """List the settings of a module that neither its options nor its baseline cover."""
    runner = current_runner()
    excused = named((*options.allowed_leaks, *options.keep_state, *runner.own_state))
    findings = as_findings(owner, KIND, excused.without(leaks))
    if baseline := options.baseline or runner.baseline:
        return unlisted(findings, baseline, f"{runner.id_of(owner, baseline)} ({KIND})", "" if is_complete else None)
    return findings
