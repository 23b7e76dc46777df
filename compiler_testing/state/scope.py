"""A scope: an owner in the journal that has options, saves and restores tables, and reports its leaks."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from os import getpid
from typing import Any

from .._base.findings import Finding, Line
from .._base.options import Options
from .._base.patching import OpenBlocks, Patch
from .._base.runner import choose_on_leak, current_runner
from .._torch import Feature, lazy, load_dynamo
from . import journal, registrations
from .catalogue import ALL_TABLES, SHARED_CODE, TORCH_STATE
from .compiled import graph_caches, kept_code, reset
from .generators import SavedGenerators
from .journal import Owner, Turn
from .names import named
from .objects.packages import package_tables
from .report import announce, as_finding, conclude
from .restoring import culprits, except_put_back, restore
from .row import Leak, Restored, Row, users_row
from .rows import inductor, torchscript
from .table import Snapshot, Table, clear

_open: OpenBlocks[Scope] = OpenBlocks()  # those that isolate torch's state


class Excused(Owner):
    """A part of a test whose changes are undone without a report."""


class Scope(Owner):
    """One isolated stretch of code. As a context manager it saves every table; a mixin saves just its own.

    A scope whose kind is not "test" is wider than a test. It is named but never failed, as a runner would pin the
    failure on its last test, and it leaves alone whatever its tests keep.
    """

    def __init__(self, name: str, options: Options, kind: str = "test", *, rewind: bool = False) -> None:
        """Make a scope, which does nothing until a table is saved.

        With ``rewind``, a generator goes back to where it was even if nobody had seeded it.
        """
        super().__init__(name, kind)
        self.options, self.is_test = options, kind == "test"
        self.on_leak = choose_on_leak(options.on_leak)
        if self.on_leak == "fail" and not self.is_test:
            self.on_leak = "warn"
        self.kept, self.allowed = named(options.keep_state), named(options.allowed_leaks)
        self.shares_code = options.reuse_compiled and self.is_test
        if self.shares_code:
            self.kept += [row.name for row in SHARED_CODE.rows]
        if reset.CODE.name in self.kept:
            self.kept += [inductor.KERNEL_TABLE.name]

        self.turn: Turn | None = None
        self.generators = SavedGenerators()
        #: Every leak so far that is not allowed.
        self.leaks: list[Leak] = []
        #: Leaks that a comparison has seen and undone inside the scope. They are reported with its own.
        self.undone: list[Leak] = []
        self.has_ended = False
        self._rewind, self._pid = rewind, getpid()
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
        """Answer for a table's settings from now on."""
        if table.settings:
            self.turn = self.turn or journal.begin(self)
            self.turn.watch(table)
            if not self.is_test:
                self._start = self.turn.tables[table] | self._start

    def save(self, table: Table) -> None:
        """Do for each row of a table what its policy asks. The user's own state goes with ``TORCH_STATE``."""
        self.generators.save(row for row in table.generators if row.name not in self.kept)
        if table is not TORCH_STATE:
            return self.clear(table)
        self._enter()
        extra = [Table([users_row(state)]) for state in self.options.extra_state]
        # A cache of the user's may be part of a watched package, so it is emptied before that is read.
        errors = []
        for own in sorted([table, *package_tables(self.options.watch_packages), *extra], key=_has_no_cache):
            try:
                self.clear(own)
            except RuntimeError as error:
                errors.append(error)
        if self.shares_code:
            reset.resume_shared_code()
        if errors:
            raise errors[0]

    def _enter(self) -> None:
        """Join the open scopes, and so have the patches that isolation needs."""
        self._pid = getpid()  # with own_process, a scope is made in the parent and opened in the child
        for outer in reversed(_open):
            if outer.is_test or not self.options.keep_state:
                break
            outer.kept += self.options.keep_state
        _open.enter(self, _patches)

    def hide_fixtures_code(self) -> None:
        """Hide what wider fixtures have compiled until the scope closes. Call it before ``open``."""
        if reset.CODE.name not in self.kept:
            kept_code.hide(self)

    def open(self) -> Scope:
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
        self._culprits |= culprits(self, reading)
        return restore(self.turn, self, reading, self.kept)

    def _close_inner_scopes(self) -> None:
        for scope in reversed(self._inner_scopes()):
            scope.close(failing=True)

    def _inner_scopes(self) -> list[Scope]:
        """List the scopes that the code has opened and not closed."""
        later = _open[_open.index(self) + 1 :] if self in _open else []
        return [scope for scope in later if not isinstance(scope, FixtureScope)]

    def restore_all(self) -> None:
        """Put everything back, and keep what was found for the report. The scope stays open."""
        self._close_inner_scopes()
        restored = self._restore_settings()  # first, so that nothing else runs under a leaked mode
        restored.add(self.generators.restore(self._rewind))
        restored.add(clear(row for row in self._caches if row.name not in self.kept))

        changed = {leak.name for leak in restored.leaks}
        undone = {leak.name: leak for leak in self.undone if leak.name not in changed}
        self.undone = []
        for leak in [*restored.leaks, *named(self.options.keep_state).without(undone.values())]:
            if not self.allowed.covers(leak.name) and not isinstance(self._culprits.get(leak.name), Excused):
                self.leaks.append(leak)
                self._unreported.leaks.append(leak)
        self._unreported.errors += restored.errors

    def release(self) -> Restored:
        """Restore and end the scope, and return what has not been reported. It is safe at any time, and twice."""
        if self.has_ended:
            return Restored()
        self.has_ended = True
        with self._on_close as stack:
            stack.callback(_open.leave, self)
            stack.callback(self._leave_journal)
            stack.callback(self.restore_all)
            self._close_inner_scopes()
            kept_code.show(self)
            if self.turn:
                self.turn.end()  # first, so that the restore has no need to read again
        return self._unreported if getpid() == self._pid else Restored()  # a forked child leaves it to its parent

    def _leave_journal(self) -> None:
        """End the turn, and leave what has not been undone to the owner around this one."""
        turn, self.turn = self.turn, None
        if turn:
            turn.end()
            turn.journal.pass_on(self)

    def findings(self, restored: Restored) -> list[Finding]:
        """Give each leak with its owner: this scope, or a part of it such as a fixture."""
        owners = [self._culprits.get(leak.name, self) for leak in restored.leaks]
        return [as_finding(owner.name, owner.kind, leak) for owner, leak in zip(owners, restored.leaks, strict=True)]

    def close(self, failing: bool = False) -> None:
        """Restore, end and report. If the code is ``failing`` already, nothing is raised over its error."""
        restored = self.release()
        conclude(self.name, restored.errors, announce(self.findings(restored), self.on_leak), failing)

    def __enter__(self) -> Scope:
        return self.open()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(failing=kind is not None)

    def may_drop(self, name: str) -> bool:
        return self.has_ended and name not in self.kept

    def report_late(self, name: str, kind: str, leak: Leak, where: Line) -> None:
        """Report a leak with a warning. The test that is running is not at fault, so nothing fails."""
        if leak.name in self.allowed:
            return
        self.leaks.append(leak)
        if self.on_leak != "ignore":
            current_runner().on_leaks([dataclasses.replace(as_finding(name, kind, leak), where=where)], is_late=True)


class FixtureScope(Scope):
    """The scope of a fixture that is wider than a test. It has a turn for its set-up, and another for its teardown.

    Such fixtures do not always end in the reverse order of their start, and one may start inside a test.
    """

    def __init__(self, name: str, options: Options, kind: str) -> None:
        super().__init__(name, options, kind)
        self.generators.save(row for row in TORCH_STATE.generators if row.name not in self.kept)
        #: The generators that its set-up has seeded or drawn from.
        self.moved: list[Row] = []
        self._held: list[Scope] = []  # as by "with isolated(): yield"

    def resume(self) -> None:
        """Begin a turn, unless one is going on. The scopes that the fixture holds open come back inside it."""
        if self.turn is not None or self.has_ended:
            return
        _open.enter(self, _patches)
        for table in watched_tables(self.options.watch_packages):
            self.watch(table)
        self._move_held(to_top=True)

    def pause(self) -> None:
        """End the turn of the set-up. What it has seeded or holds open outlasts the test that is running, if one is."""
        self._held = self._inner_scopes()
        self._leave_journal()
        self._move_held(to_top=False)
        _open.leave(self)
        self.moved = self.generators.moved()
        for scope in _open:
            if scope not in self._held:
                scope.generators.save_again(self.moved)

    def _move_held(self, to_top: bool) -> None:
        held = [scope for scope in _open if scope in self._held]
        others = [scope for scope in _open if scope not in held]
        _open[:] = others + held if to_top else held + others
        if turns := [scope.turn for scope in held if scope.turn]:
            turns[0].journal.move(turns, to_top)

    def _leave_journal(self) -> None:
        """End the turn. Nothing is left to the test that is running, which is not around this fixture."""
        turn, self.turn = self.turn, None
        if turn:
            turn.end()


def _has_no_cache(table: Table) -> bool:
    return not (table.is_users and table.caches)


def watched_tables(packages: tuple[str, ...] = ()) -> list[Table]:
    """List torch's tables, and after them those of some packages."""
    load_dynamo()
    return [table for table in [*ALL_TABLES, *package_tables(packages)] if table.settings]


def open_scopes() -> Sequence[Scope]:
    return _open


_LAZY_LIBRARIES = "torch._dynamo.trace_rules._lazy_module_init"
_lazy_libraries = lazy(_LAZY_LIBRARIES)


def _crediting_lazy_registrations(init_lazy_module: Any) -> Any:
    """Treat what Dynamo registers on demand as an import.

    Dynamo allows some libraries, such as einops, into graphs once: when it first meets them.
    """

    def init(obj: object) -> None:
        module = getattr(obj, "__module__", None)
        if isinstance(module, str) and module.partition(".")[0] in _lazy_libraries():
            journal.as_an_import(init_lazy_module, obj)

    return init


_WRAPS = {"torch._dynamo.trace_rules._maybe_init_lazy_module": _crediting_lazy_registrations}
_LAZY_REGISTRATIONS = Feature(
    "A first use of einops may be called a leak", [_LAZY_LIBRARIES], _WRAPS, only_with=[_LAZY_LIBRARIES, *_WRAPS]
)


@functools.cache
def _patches() -> list[Patch]:
    """List the patches of torch that last for as long as a scope is open."""
    load_dynamo()
    features = [_LAZY_REGISTRATIONS, reset.FIRST_COMPILE, inductor.OWN_CHOICES, *torchscript.CLASS_NAMES]
    return [*(patch for feature in features for patch in feature.patches), *registrations.patches()]


def prepare() -> None:
    """Do the imports that the first scope would, which take seconds."""
    _patches()
    graph_caches.patches()
    for table in ALL_TABLES:
        table.load()
