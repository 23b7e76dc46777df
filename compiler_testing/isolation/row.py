"""A row, which is one piece of watched state, and the changes and leaks found by comparing its values."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .._base.gate import Feature, resolve, without_modes
from .._base.options import Cache, Setting
from .._base.showing import shown
from .._base.values import Held, detached_copy, same


class _Unset(enum.Enum):
    UNSET = "unset"

    def __repr__(self) -> str:
        return "<unset>"


UNSET = _Unset.UNSET


@dataclasses.dataclass(frozen=True, repr=False)
class Described:
    """A text that a leak shows in place of a value."""

    text: str

    def __repr__(self) -> str:
        return self.text


@dataclasses.dataclass(frozen=True)
class Leak:
    """One piece of state that some code left changed. Use it to assert what a library does to its caller.

    >>> with isolated(on_leak="ignore") as scope:
    ...     _ = torch.set_grad_enabled(False)
    >>> scope.leaks
    [Leak(name='grad mode', before=True, after=False)]
    """

    #: The name of the state, as reports give it.
    name: str
    #: The value at the start.
    before: Any
    #: The value that was left.
    after: Any
    #: False if the change could be seen but not undone.
    restored: bool = True

    def __repr__(self) -> str:  # a failed assert prints this, so it must show no secret
        before, after = shown(self.name, self.before), shown(self.name, self.after)
        lasting = "" if self.restored else ", restored=False"
        return f"Leak(name={self.name!r}, before={before}, after={after}{lasting})"


class Policy(enum.Enum):
    """What a scope does about a row."""

    #: A setting, which is restored and reported.
    REPORT = enum.auto()
    #: State that even tidy code changes. It is restored in silence.
    RESTORE = enum.auto()
    #: A random number generator. It is restored, and if it is unseeded each owner gets its own numbers.
    RESEED = enum.auto()
    #: A cache, which is emptied before and after. It has no getter, and its setter takes no value.
    CLEAR = enum.auto()


@dataclasses.dataclass(eq=False)
class Row:
    """One piece of state. Its getter runs many times a test, so it must be cheap and run no tensor operation."""

    name: str
    #: The getter and the setter, each a function or its dotted path. Without a setter, a change cannot be undone.
    get: Any
    set: Any
    policy: Policy = Policy.REPORT
    #: Returns the value as a user knows it. A change that does not show in the view is undone without a report.
    view: Callable[[Any], Any] = lambda value: value
    #: True for a change, given as (before, after), that is torch's doing and not the test's.
    excuse: Callable[[Any, Any], bool] = lambda before, after: False
    #: For a generator: whether a value is one that nobody has seeded.
    is_unseeded: Callable[[Any], bool] = lambda value: False
    #: For a generator: seeds the generator from a text, in such a way that it still counts as unseeded.
    reseed: Callable[[str], object] = lambda text: None
    #: True if the value is a dict of independent entries. ``view`` then returns the entries by name.
    keyed: bool = False
    #: True for a registration, which is a normal thing for a module to make when it is imported.
    declaration: bool = False
    #: True if the setter can undo a change, but cannot make it again.
    one_way: bool = False
    #: The private names that the functions above use.
    needs: Sequence[str] = ()
    #: For state that not every release has: torch lacks it altogether if it has none of these names.
    only_with: Sequence[str] = ()
    #: The names that ``view`` gives the entries of a keyed row, with * for the part that varies.
    entry_names: str = ""
    #: For the manual: the function that users call to change the state, unless that is the row's name.
    api: str = ""
    #: True if the row comes from ``extra_state``.
    is_users: bool = False

    def __post_init__(self) -> None:
        paths = [function for function in (self.get, self.set) if isinstance(function, str)]
        self.feature = Feature(
            f"compiler_testing cannot isolate {self.name!r}", [*paths, *self.needs], only_with=self.only_with
        )

    @functools.cached_property
    def works(self) -> bool:
        """Whether the installed torch has all that the row needs. Its paths are looked up now, before any mock."""
        if not self.feature.works:
            return False
        self.read: Callable[[], Any] = resolve(self.get) if isinstance(self.get, str) else self.get
        self.write: Callable[..., object] = resolve(self.set) if isinstance(self.set, str) else self.set
        try:
            if self.read and not self.is_users:
                with warnings.catch_warnings():
                    for category in (UserWarning, DeprecationWarning, FutureWarning):  # some getters warn once
                        warnings.simplefilter("ignore", category)
                    self.read()
        except (AttributeError, ImportError, LookupError, TypeError) as error:
            self.feature.warn(f"has changed ({error!r})")
            return False
        return True

    def leaks(self, before: Any, after: Any) -> list[Leak]:
        """List the leaks that a report shows for the difference between two values."""
        try:
            return self.compare(before, after)
        except AttributeError as error:
            if self.is_users:
                raise
            self.feature.warn(f"has changed ({error!r})")
            return []

    def compare(self, before: Any, after: Any) -> list[Leak]:
        """Do the work of ``leaks``. A subclass overrides this."""
        if self.policy is not Policy.REPORT or same(before, after) or self.excuse(before, after):
            return []
        old, new = self.view(before), self.view(after)
        if not self.keyed:
            return [] if same(old, new) else [Leak(self.name, old, new)]
        return [Leak(key, old.get(key, UNSET), new.get(key, UNSET)) for key in differing(old, new)]

    def reader_of(self, names: tuple[str, ...]) -> Callable[[], Any]:
        """Return a getter that may be quicker, as it need only notice changes to the state in ``names``."""
        return self.read

    def with_prerequisites(self, change: Change) -> list[Change]:
        """List a change that has to stay, together with the changes that it depends on."""
        return [change]

    def entry_names_of(self, key: Any) -> list[str]:
        """List the names by which ``keep_state`` can choose an entry, even one that no report would show."""
        return []


def users_row(state: Setting | Cache) -> Row:
    """Make the row for an item of ``extra_state``."""
    if isinstance(state, Cache):
        return Row(state.name, None, state.clear, Policy.CLEAR, is_users=True)

    def get() -> Held:
        with without_modes():
            return Held(state.get())

    def put(held: Held) -> None:
        state.set(held.value if held.is_intact() else detached_copy(held.contents))

    return Row(state.name, get, put, view=lambda held: held.contents, is_users=True)


class Change(NamedTuple):
    """One difference in a row, or in one entry of a keyed row, where a missing entry is ``UNSET``."""

    row: Row
    key: Any
    before: Any
    after: Any

    @property
    def place(self) -> tuple[Row, Any]:
        return self.row, self.key


@dataclasses.dataclass
class Restored:
    """What restoring found: the leaks, and the errors of getters, setters and clear functions."""

    leaks: list[Leak] = dataclasses.field(default_factory=list)
    errors: list[Exception] = dataclasses.field(default_factory=list)

    def add(self, other: Restored) -> None:
        self.leaks += other.leaks
        self.errors += other.errors

    def note_error(self, row: Row, step: str, error: Exception) -> None:
        """Keep an error for the report. A name that torch has dropped is no test's fault, so it gets a warning."""
        if not row.is_users and isinstance(error, AttributeError | ImportError):
            row.feature.warn(f"has changed ({error!r})")
            return
        problem = RuntimeError(
            f"The {step} of {row.name!r} raised {error!r}. All other state is restored. "
            "If it comes from extra_state, make it work whatever a test has done, or take it out."
        )
        problem.__cause__ = error
        self.errors.append(problem)

    @contextlib.contextmanager
    def catching(self, row: Row, step: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.note_error(row, step, error)


def differing(a: dict[Any, Any], b: dict[Any, Any]) -> list[Any]:
    """List the keys under which two dicts differ."""
    return [] if a is b else [key for key in a | b if not same(a.get(key, UNSET), b.get(key, UNSET))]
