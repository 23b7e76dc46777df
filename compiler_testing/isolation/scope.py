"""A scope: an owner in the journal that has options, saves and restores tables, and reports its leaks."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import getpid
from typing import Any

from .._base.gate import load_dynamo
from .._base.introspection import is_tests_stand_in
from .._base.options import Options
from .._base.patching import OpenBlocks, Patch
from ..report.findings import MEMORY, RECOMPILE_LIMIT, Finding, Line, summed_up
from ..report.runner import choose_on_leak, current_runner
from . import default_seed, journal, registrations, set_up
from .catalogue import ALL_TABLES, SHARED_CODE, TORCH_STATE
from .compiled import graph_caches, kept_code, reset
from .failures import lasting_findings, remember
from .generators import SavedGenerators
from .journal import Booking, Excused, Owner, Turn
from .leftovers import holders, memory, recompile_limit, tasks
from .names import named
from .objects import models
from .objects.modules import stubs_set_aside
from .packages import package_tables
from .reporting import Reporting, as_finding, as_findings, conclude
from .restoring import culprits, except_put_back, restore
from .row import Leak, Restored, Row, users_row
from .rows import inductor, interpreter, torchscript
from .table import Snapshot, Table, clear, leaks

__unittest = __tracebackhide__ = True  # a leak's failure shows none of these frames

_open: OpenBlocks[OwnerScope] = OpenBlocks(is_tests_stand_in)  # those that isolate torch's state


class OwnerScope(Owner):
    """One isolated stretch of code. As a context manager it saves every table; a mixin saves only its own table.

    A scope whose kind is not "test" is wider than a test. It leaves alone whatever its tests keep.
    """

    def __init__(
        self, name: str, options: Options, kind: str = "test", *, seed: object = None, is_block: bool = False
    ) -> None:
        """Make a scope, which does nothing until a table is saved.

        Unseeded generators are seeded from ``name`` and from ``seed``, or else the run's seed. A block lies inside a
        test, so it draws that test's numbers, and restores even the state that the runner resets after each test.
        """
        super().__init__(name, kind)
        runner = current_runner()
        self.options, self.is_test, self.is_block = options, kind == "test", is_block
        self.reporting = _reporting_of_block(name, options) if is_block else Reporting.of(name, options)
        self.packages = options.watch_packages
        self.kept = named(options.keep_state)
        self.allowed = named(options.allowed_leaks + (() if is_block else runner.own_state))
        if self.is_test and not is_block:
            self.kept += runner.own_state
        self.shares_code = options.reuse_compiled and self.is_test
        if self.shares_code:
            self.kept += [row.name for row in SHARED_CODE.rows]
        if reset.CODE.name in self.kept:
            self.kept += [inductor.KERNEL_TABLE.name]

        self.turn: Turn | None = None
        self.generators = SavedGenerators()
        #: Every leak so far that is not allowed.
        self.leaks: list[Leak] = []
        self._has_failed = False
        #: Whether any generator was seeded from the run's seed for this scope.
        self.has_reseeded = False
        self._meter: memory.Meter | None = None
        self._seed, self._pid = seed, getpid()
        self._caches: list[Row] = []
        self._start: Snapshot = {}
        self._culprits: dict[str, Owner] = {}
        self._unreported = Restored()
        self._on_close = contextlib.ExitStack()

    def clear(self, table: Table) -> None:
        """Empty a table's caches, now and whenever the scope is restored."""
        caches = [row for row in table.caches if row.name not in self.kept]
        if graph_caches.FOLDER in caches:
            self._on_close.enter_context(graph_caches.redirected())
        if errors := clear(caches).errors:
            raise errors[0]
        self._caches += caches
        self.watch(table)

    def watch(self, table: Table) -> None:
        """Watch a table's settings from now on, so that their changes are booked to this scope."""
        if table.settings:
            self.turn = self.turn or journal.begin(self)
            self.turn.watch(table)
            if not self.is_test:
                self._start = self.turn.tables[table] | self._start

    def save(self, table: Table) -> None:
        """Save each row of a table according to its policy. The user's own state is saved with ``TORCH_STATE``."""
        self.generators.save(row for row in table.generators if row.name not in self.kept)
        if table is not TORCH_STATE:
            return self.clear(table)
        self._reseed()
        self._enter()
        extra = [Table([users_row(state)]) for state in self.options.extra_state]
        # A user's cache may be part of a watched package, so caches are emptied before packages are read.
        errors = []
        for own in sorted(
            [table, tasks.RUNNING, *package_tables(self.options.watch_packages), *extra], key=_has_no_cache
        ):
            try:
                self.clear(own)
            except RuntimeError as error:
                errors.append(error)
        if self.shares_code:
            reset.resume_shared_code()
        if self.is_test and f"{MEMORY} (cpu)" not in self.kept:
            self._meter = memory.Meter()
        if errors:
            raise errors[0]

    def _reseed(self) -> None:
        runner = current_runner()
        if self.is_block:
            return
        if self._seed is None:
            self.has_reseeded = self.generators.reseed(functools.partial(runner.seed_for, self.name, self.kind))
        else:
            self.generators.reseed(lambda: f"{self._seed} {runner.id_of(self.name)}")

    def watch_models(self, shared: Mapping[str, Any]) -> None:
        """Watch some models that other tests use too, given by name, for patches."""
        if shared:
            self.watch(models.table_of(shared))

    def share(self, objects: Callable[[], Iterable[Any]]) -> None:
        """Take over the threads, processes and memory that tests add to the objects which this scope shares."""
        holders.shared[self] = objects

    def _enter(self) -> None:
        """Join the open scopes, which applies the patches that isolation needs."""
        self._pid = getpid()  # with own_process, a scope is made in the parent and opened in the child
        for outer in reversed(_open):
            if outer.is_test or not self.options.keep_state:
                break
            outer.kept += self.options.keep_state
        self._join()

    def _join(self) -> None:
        self.warning_filters = interpreter.warning_filters()
        _open.enter(self, _patches)

    def note_failure(self) -> None:
        """Note that the scope's code has raised or skipped: the run proves no leak fixed, and its memory is held."""
        self._has_failed = True

    def hide_fixtures_code(self) -> None:
        """Hide the code that wider fixtures have compiled until the scope closes. Call this before ``open``."""
        if reset.CODE.name not in self.kept:
            kept_code.hide(self)

    def open(self) -> OwnerScope:
        try:
            for table in ALL_TABLES:
                self.save(table)
        except BaseException:
            self.release()
            raise
        return self

    def _restore_settings(self) -> Restored:
        if self.turn is None:
            return Restored()
        reading = except_put_back(self.turn.read(self), self._start)
        if self.entries:
            self._culprits |= culprits(self, reading)
            remember(lasting_findings(self, reading.now), is_undone=False)
        if self.entries and self.options.keep_state:
            kept = [leak for _, leak in leaks(*reading) if self.kept.covers(leak.name)]
            self._remember(kept, is_undone=False)
        return restore(self.turn, self, reading, self.kept)

    def _close_inner_scopes(self) -> None:
        for scope in reversed(self._inner_scopes()):
            scope.close(failing=True)

    def _inner_scopes(self) -> list[OwnerScope]:
        """List the scopes that were opened inside this scope and are still open."""
        later = _open[_open.index(self) + 1 :] if self in _open else []
        return [scope for scope in later if not isinstance(scope, FixtureScope)]

    def restore_all(self) -> None:
        """Restore all state, and keep the leaks for the report. The scope stays open."""
        self._close_inner_scopes()
        restored = self._restore_settings()  # first, so that nothing else runs under a leaked mode
        restored.add(self.generators.restore())
        restored.add(clear(row for row in self._caches if row.name not in self.kept))

        self._report_later(restored)

    def _report_later(self, restored: Restored) -> None:
        """Keep for the report the leaks that a restore found and those in ``noted``, unless they are allowed."""
        found, noted, self.noted = list(restored.leaks), self.noted, []
        names = {leak.name for leak in found}
        for owner, leak in noted:
            if leak.name not in names and not named(self.options.keep_state).covers(leak.name):
                names.add(leak.name)
                found.append(leak)
                self._culprits[leak.name] = owner
        found = [leak for leak in found if not isinstance(self._culprits.get(leak.name), Excused)]
        self._remember([leak for leak in found if leak.restored], is_undone=True)
        self._remember([leak for leak in found if not leak.restored and leak.name != RECOMPILE_LIMIT], is_undone=False)
        found = self.allowed.without(found)
        self.leaks += found
        self._unreported.leaks += found
        self._unreported.errors += restored.errors

    def _remember(self, found: list[Leak], is_undone: bool) -> None:
        found = [leak for leak in found if leak.name not in current_runner().own_state]
        for findings in self._by_owner(found).values():
            remember(summed_up(findings), is_undone)

    def _name_leftovers(self, started: list[Booking]) -> None:
        """Note the threads, processes and memory that are left. Call this after the caches have been emptied."""
        own = holders.shared.pop(self, tuple)

        def passing() -> list[Any]:
            return [*own(), *current_runner().objects_of_test(), *holders.running_cases()]

        named_ones = [entry for entry in started if entry.owner.kind and not isinstance(entry.owner, Excused)]
        tasks.note_survivors(named_ones, passing, self._has_failed)
        if self._meter and not self._has_failed:  # a traceback holds the test's memory until the next test starts
            for leak in self._meter.finish(current_runner().objects_of_test, reset.CODE.name not in self.kept):
                self.note(leak)
                _restart_meters()
        if self.noted:
            self._report_later(Restored())

    def release(self) -> Restored:
        """Restore and end the scope, and return the unreported leaks and errors. Safe at any time, and twice."""
        if self.has_ended:
            return Restored()
        self.has_ended = True
        current_runner().has_run_a_test |= self.is_test and not self.is_block
        started: list[Booking] = []
        with self._on_close as stack:
            stack.callback(self._name_leftovers, started)
            stack.callback(_open.leave, self)
            stack.callback(self._leave_journal)
            stack.callback(self.restore_all)
            self._close_inner_scopes()
            kept_code.show(self)
            if self.turn:
                self.turn.end()  # first, so that the restore has no need to read again
            started += tasks.take_started(self)
        return self._unreported if getpid() == self._pid else Restored()  # a fork leaves reports to its parent

    def _leave_journal(self) -> None:
        """End the turn, and pass the changes that were not undone to the enclosing owner."""
        turn, self.turn = self.turn, None
        if turn:
            turn.end()
            turn.journal.pass_on(self)

    def _by_owner(self, found: Sequence[Leak]) -> dict[Owner, list[Finding]]:
        """Group leaks, as findings, by their owner: this scope, or a part of it such as a fixture."""
        grouped: dict[Owner, list[Leak]] = {}
        for leak in found:
            grouped.setdefault(self._culprits.get(leak.name, self), []).append(leak)
        return {owner: as_findings(owner.name, owner.kind, own) for owner, own in grouped.items()}

    @property
    def has_shown_all(self) -> bool:
        """Whether the scope's code ran to its end, so that a known leak which did not recur counts as fixed."""
        return not (self._has_failed or self.is_block)

    def findings(self, restored: Restored, elsewhere: Sequence[Finding] = ()) -> list[Finding]:
        """List the leaks to report. ``elsewhere`` holds the leaks from other processes or threads."""
        if getpid() != self._pid or self.kind in current_runner().kinds_of_parent:
            return []
        by_owner = self._by_owner(restored.leaks)
        own = [*by_owner.pop(self, []), *elsewhere]
        of_parts = [
            new for part, found in by_owner.items() for new in self.reporting.for_part(part.name).to_report(found)
        ]
        return of_parts + self.reporting.to_report(own, "" if self.has_shown_all else None)

    def close(self, failing: bool = False, reporting: Reporting | None = None) -> None:
        """Restore, end and report, through ``reporting`` if given. If the code is ``failing``, nothing is raised."""
        if self.has_ended:
            return
        self._has_failed |= failing
        self.reporting = reporting or self.reporting
        restored = self.release()
        # A test may assert what is logged inside it.
        is_in_a_test = self.is_block or any(scope.is_test and not scope.is_block for scope in _open)
        leaked: Exception | None = self.reporting.announce(self.findings(restored), may_hold_back=not is_in_a_test)
        if not self.is_test:
            leaked = leaked and current_runner().fail_run(leaked)
            current_runner().conclude()
        conclude(self.name, restored.errors, leaked, failing)

    def __enter__(self) -> OwnerScope:
        return self.open()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(failing=kind is not None)

    def may_drop(self, name: str) -> bool:
        return self.has_ended and name not in self.kept

    def report_late(self, name: str, kind: str, leak: Leak, where: Line) -> None:
        """Warn of a leak found after the scope's end. The running test is not at fault, so nothing fails."""
        if leak.name in self.allowed:
            return
        self.leaks.append(leak)
        # Such a leak shows only if a later test collides with it, so no run proves it fixed.
        reporting = self.reporting.for_part(f"{self.name if kind == self.kind else name} (registrations)")
        findings = reporting.to_report([dataclasses.replace(as_finding(name, kind, leak), where=where)])
        current_runner().on_leaks(findings, is_late=True)


class FixtureScope(OwnerScope):
    """The scope of a fixture that is wider than a test. It has a turn for its set-up, and another for its teardown.

    Such fixtures do not always end in the reverse order of their start, and one may start inside a test.
    """

    def __init__(self, name: str, options: Options, kind: str, listed_as: str | None = None) -> None:
        super().__init__(name, options, kind)
        self.reporting = self.reporting.for_part(listed_as or name)
        self.generators.save(row for row in TORCH_STATE.generators if row.name not in self.kept)
        #: The seeded generators that the fixture's set-up has seeded or drawn from.
        self.moved: list[Row] = []
        #: The settings that the fixture's set-up has changed.
        self.settings: list[Leak] = []
        self._held: list[OwnerScope] = []  # the scopes that the fixture holds open, as by "with isolated(): yield"

    def start(self) -> None:
        """Begin the turn of the set-up."""
        self._reseed()
        self.resume()

    def resume(self) -> None:
        """Begin a turn, unless one is going on. The scopes that the fixture holds open move inside the turn."""
        if self.turn is not None or self.has_ended:
            return
        self._join()
        if graph_caches.FOLDER.works and graph_caches.FOLDER.name not in self.kept:
            self._on_close.enter_context(graph_caches.redirected())
        for table in [*watched_tables(self.options.watch_packages), tasks.RUNNING]:
            self.watch(table)
        self._move_held(to_top=True)

    def pause(self) -> None:
        """End the turn of the set-up. The fixture's seeds and open scopes outlast any test that is running."""
        self._held, turn = self._inner_scopes(), self.turn
        self._leave_journal()
        if turn:
            reading = turn.read(self)
            remember(lasting_findings(self, reading.now), is_undone=False)
            made = [leak for row, leak in leaks(*reading) if not row.declaration]
            self.settings = self.kept.without(self.allowed.without(made))
        self._move_held(to_top=False)
        self._on_close.close()
        _open.leave(self)
        self.generators.restore(SavedGenerators(TORCH_STATE.generators).unseeded())  # tests get their own numbers
        self.moved = self.generators.moved()
        if self.kind == "module":
            default_seed.seeded_by_set_up[:] = default_seed.newly_seeded(self.generators)
        for scope in _open:
            if scope not in self._held:
                scope.generators.save_again(self.moved)
        _restart_meters()

    def release(self) -> Restored:
        if self.kind == "module":
            default_seed.seeded_by_set_up.clear()
        return super().release()

    def _move_held(self, to_top: bool) -> None:
        held = [scope for scope in _open if scope in self._held]
        others = [scope for scope in _open if scope not in held]
        _open[:] = others + held if to_top else held + others
        if turns := [scope.turn for scope in held if scope.turn]:
            turns[0].journal.move(turns, to_top)

    def _leave_journal(self) -> None:
        """End the turn without passing changes on, as the running test does not enclose this fixture."""
        turn, self.turn = self.turn, None
        if turn:
            turn.end()


def _reporting_of_block(name: str, options: Options) -> Reporting:
    """Report by a block's own ``on_leak``, and to the baseline of the test around it."""
    host = next((scope.reporting for scope in reversed(_open) if not scope.is_block), Reporting("warn", None, name))
    return Reporting(choose_on_leak(options.on_leak), host.baseline, host.owner)


def note_failure() -> None:
    """Note that the running code has raised or skipped, in each open test scope and in the innermost scope."""
    for scope in _open:
        if scope.is_test or scope is _open[-1]:
            scope.note_failure()


def _restart_meters() -> None:
    """Restart the running tests' memory meters, so that no test is blamed for another owner's memory."""
    for scope in _open:
        if scope._meter:
            scope._meter.restart()


def _has_no_cache(table: Table) -> bool:
    return not (table.is_users and table.caches)


def watched_tables(packages: tuple[str, ...] = ()) -> list[Table]:
    """List torch's tables, and after them those of some packages."""
    load_dynamo()
    return [table for table in [*ALL_TABLES, *package_tables(packages)] if table.settings]


def open_scopes() -> Sequence[OwnerScope]:
    return _open


@functools.cache
def _patches() -> list[Patch]:
    """List the patches of torch that last for as long as a scope is open."""
    load_dynamo()
    features = [recompile_limit.HITS, reset.FIRST_COMPILE, inductor.OWN_CHOICES, *torchscript.CLASS_NAMES]
    patches = [patch for feature in features for patch in feature.patches]
    return [*patches, *registrations.patches(), *set_up.patches()]


@functools.cache
def prepare() -> None:
    """Make the imports that the first scope needs ahead of time, as they take seconds."""
    with stubs_set_aside():
        _patches()
        graph_caches.patches()
        for table in ALL_TABLES:
            table.load()
