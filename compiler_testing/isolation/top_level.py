"""torch's settings and seeds at a test module's top level, which are undone and then made again for its tests.

All else stays, as does the work of the libraries that the module imports.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
import sys
from collections.abc import Iterator

from .._base.options import Options
from ..report.findings import Finding
from ..report.runner import current_runner
from . import default_seed, journal
from .catalogue import ALL_ROWS, ROWS, TORCH_STATE, in_order
from .failures import lasting_findings
from .generators import SavedGenerators
from .journal import SURROUNDINGS, Owner, Reading
from .names import named
from .reporting import Reporting, as_findings, conclude
from .restoring import restore
from .row import Change, Leak, Policy
from .rows import loggers
from .scope import watched_tables
from .table import Snapshot, Table, apply, diff, leaks, write

KIND = "import"
_OF_THE_COMPILER = re.compile(r"torch\._(dynamo|inductor|functorch|export|higher_order_ops)")
_NOT_TORCHS_SETTINGS = {*ROWS["Patches"], *ROWS["The process"], *ROWS["The interpreter"]}

_recordings: list[Recording] = []


@functools.cache
def _eager_table() -> Table:
    """Return the rows that can be read without importing the compiler, which a module may yet configure."""
    return Table(row for row in ALL_ROWS if not any(map(_OF_THE_COMPILER.match, [*row.feature.needs, *row.only_with])))


def _tables() -> list[Table]:
    return watched_tables() if "torch._dynamo" in sys.modules else [_eager_table()]


def _is_held(change: Change) -> bool:
    """Whether a change is to one of torch's settings, and can be made again."""
    row = change.row
    if row is loggers.LEVELS:  # torch._logging.set_logs sets the levels of torch's loggers
        return bool(change.key[0].partition(".")[0] == "torch")
    return not (row in _NOT_TORCHS_SETTINGS or row.declaration or row.one_way or row.set is None)


@dataclasses.dataclass(eq=False)
class Settings:
    """A module's import-time settings, which are made again around its tests."""

    changes: list[Change]
    generators: SavedGenerators
    #: All that the module has changed, including what has stayed.
    leaks: list[Leak]
    #: The lasting changes of the libraries that the module was the first to import.
    of_imports: list[Finding]

    def __bool__(self) -> bool:
        return bool(self.changes or self.generators)

    def make(self, owner: Owner, since: Snapshot | None = None) -> None:
        """Apply the settings as an owner's changes, except to state that has changed ``since`` a snapshot."""
        with journal.begin(owner, _tables()) as turn:
            now = turn.read().now
            changed = {change.place for change in diff(since or {}, now)}
            changes = [change for change in self.changes if change.place not in changed]
            errors = write(in_order(apply(now, changes)), now).errors
        conclude(owner.name, errors + self.generators.restore().errors, None, failing=True)

    @contextlib.contextmanager
    def in_effect(self, name: str, since: Snapshot | None = None) -> Iterator[None]:
        """Apply the settings for the length of a block. What others overwrite meanwhile, as a fixture may, stays."""
        owner, before = Owner(name, KIND), SavedGenerators(self.generators)
        self.make(owner, since)
        try:
            yield
        finally:
            before.forget(self.generators.moved())
            with journal.begin(SURROUNDINGS, _tables()) as turn:
                errors = restore(turn, owner, turn.read(owner)).errors
            conclude(name, errors + before.restore().errors, None, failing=True)


def snapshot() -> Snapshot:
    with journal.begin(SURROUNDINGS, _tables()) as turn:
        return turn.read().now


class Recording:
    """The turn of a test module's top level. ``module`` is the last part of its name."""

    def __init__(self, name: str, module: str) -> None:
        self.owner = Owner(name, KIND)
        self._turn = journal.begin(self.owner, _tables(), module)
        _recordings.append(self)
        self._generators = SavedGenerators(TORCH_STATE.generators)
        self._generators.reseed(functools.partial(current_runner().seed_for, name, KIND))
        default_seed.note_import()

    def watch_new_rows(self) -> None:
        """Watch the compiler's rows too, if the compiler has been imported by now."""
        for table in _tables():
            if table not in self._turn.tables:
                self._turn.watch(table)

    @contextlib.contextmanager
    def importing_library(self) -> Iterator[None]:
        """Surround a library's import. Its seeds stay for all modules, and its unseeded draws are undone."""
        before = SavedGenerators(TORCH_STATE.generators)
        yield
        if moved := before.moved():
            was_unseeded = set(moved).intersection(before.unseeded())
            is_unseeded = SavedGenerators(was_unseeded).unseeded()
            before.restore(is_unseeded)
            for recording in _recordings:
                recording._generators.save_again(was_unseeded.difference(is_unseeded))

    def finish(self, options: Options) -> Settings:
        """Undo the module's settings, except those that ``options`` keep, and return the settings."""
        try:
            return self._undo(options)
        finally:
            _recordings.remove(self)
            self._turn.end()
            self._turn.journal.pass_on(self.owner)

    def _undo(self, options: Options) -> Settings:
        kept = named(options.keep_state)
        expected, now = self._turn.read()
        of_imports = lasting_findings(self.owner, now)
        target = apply(expected, [change for change in diff(expected, now) if not _is_held(change)])
        held = {row for row, _ in leaks(target, now)}
        silent = {row for row in now if row.policy is Policy.RESTORE and held}  # undone only along with a setting
        target = {row: target[row] if row in held | silent else now[row] for row in now}
        restored = restore(self._turn, self.owner, Reading(target, now), kept)
        changes = diff(self._turn.read().now, now)
        staying = kept.without(leak for row, leak in leaks(expected, target) if not row.declaration)

        self._generators.forget(row for row in TORCH_STATE.generators if row.name in kept)
        seeded = SavedGenerators(self._generators.moved())
        seeded.forget(seeded.unseeded())
        conclude(self.owner.name, restored.errors + self._generators.restore().errors, None, failing=True)
        staying = [dataclasses.replace(leak, restored=False) for leak in staying]
        return Settings(changes, seeded, restored.leaks + staying, of_imports)


def unexcused(owner: str, changed: list[Leak], options: Options, is_complete: bool = True) -> list[Finding]:
    """List the settings of a module that neither its options nor its baseline cover."""
    runner = current_runner()
    excused = named((*options.allowed_leaks, *options.keep_state, *runner.own_state))
    findings = as_findings(owner, KIND, excused.without(changed))
    baseline = options.baseline or runner.baseline
    reporting = Reporting("warn", baseline, f"{runner.id_of(owner, baseline)} ({KIND})")
    # The module's own tests run with these settings.
    findings = [dataclasses.replace(found, restored=False) for found in findings]
    return reporting.to_report(findings, "" if is_complete else None)
