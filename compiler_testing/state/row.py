"""The kinds of row in a table of state, and what a comparison of two values yields."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from .secrets import shown
from .values import Held, detached_copy, same


class _Unset(enum.Enum):
    UNSET = "unset"

    def __repr__(self) -> str:
        return "<unset>"


UNSET = _Unset.UNSET


class Leak(NamedTuple):
    """One piece of state that some code left changed. Use it to assert what a library does to its caller.

    >>> with isolated(on_leak="ignore") as scope:
    ...     _ = torch.set_grad_enabled(False)
    >>> scope.leaks
    [Leak(name='grad mode', before=True, after=False)]
    """

    #: As reports give it.
    name: str
    #: The value at the start.
    before: Any
    #: The value that was left.
    after: Any

    @property
    def restored(self) -> bool:
        """False if the change could be seen but not undone."""
        return True

    def __repr__(self) -> str:  # a failed assert prints this
        before, after = shown(self.name, self.before), shown(self.name, self.after)
        return f"{type(self).__name__}(name={self.name!r}, before={before}, after={after})"


class LastingLeak(Leak):
    __slots__ = ()

    @property
    def restored(self) -> bool:
        return False


def _check_row(row: Setting | Cache) -> None:
    kind = type(row).__name__
    if not isinstance(row.name, str):
        raise TypeError(f"{kind} takes a name first, such as {kind}('mylib.mode', ...); got {row.name!r}.")
    for field in dataclasses.fields(row)[1:]:
        if not callable(value := getattr(row, field.name)):
            raise TypeError(
                f"{kind} {row.name!r}: {field.name} must be callable, got {value!r}. "
                "Pass the function itself, without calling it."
            )


@dataclasses.dataclass(frozen=True)
class Setting:
    """A value of your own, for ``extra_state``, so that it is restored and reported like torch's.

    ``get`` returns the value, and ``set`` takes one. Changes in place to lists, sets, dicts and tensors count.

    >>> options = {"mode": "fast"}
    >>> mode = Setting("mylib.mode", lambda: options["mode"], lambda value: options.update(mode=value))
    >>> with isolated(on_leak="ignore", extra_state=[mode]):
    ...     options["mode"] = "exact"
    >>> options
    {'mode': 'fast'}
    """

    name: str
    get: Callable[[], Any]
    set: Callable[[Any], object]

    def __post_init__(self) -> None:
        _check_row(self)

    def _row(self) -> Row:
        def put(held: Held) -> None:
            self.set(held.value if held.is_intact() else detached_copy(held.contents))

        return Row(self.name, lambda: Held(self.get()), put, view=lambda held: held.contents)


@dataclasses.dataclass(frozen=True)
class Cache:
    """A cache of your own, for ``extra_state``. Filling one is no fault, so it is emptied in silence at both ends.

    >>> plans = {}
    >>> with isolated(extra_state=[Cache("mylib.plans", plans.clear)]):
    ...     plans["conv"] = "winograd"
    >>> plans
    {}
    """

    name: str
    clear: Callable[[], object]

    def __post_init__(self) -> None:
        _check_row(self)


@dataclasses.dataclass(frozen=True, eq=False)
class Row:
    """One piece of watched state. ``get`` must be cheap and run no tensor operation."""

    name: str
    # Either may be a dotted path until the table is loaded. With no setter, a change lasts.
    get: Any
    set: Any
    # The value as a user knows it. A change that does not show here is undone without a report.
    view: Callable[[Any], Any] = lambda value: value
    # True for a change, given as (before, after), that is torch's doing and not the test's.
    excuse: Callable[[Any, Any], bool] = lambda before, after: False
    # The value is a dict of independent entries, and ``view`` gives a dict of them by name.
    keyed: bool = False
    # A registration, which is a normal thing for a module to make when it is imported.
    declaration: bool = False
    # A dotted path that this torch lacks only if it lacks the feature altogether.
    feature: str | None = None
    # Private names that only the setter needs.
    uses: tuple[str, ...] = ()
    # The names that ``view`` gives the entries of a keyed row, with * for the part that varies.
    entry_names: str = ""
    # For the manual: what a user's code calls to change it, unless that is its name.
    api: str = ""

    def leaks(self, before: Any, after: Any) -> list[Leak]:
        if same(before, after) or self.excuse(before, after):
            return []
        old, new = self.view(before), self.view(after)
        if not self.keyed:
            return [] if same(old, new) else [Leak(self.name, old, new)]
        return [Leak(key, old.get(key, UNSET), new.get(key, UNSET)) for key in differing(old, new)]

    def with_prerequisites(self, change: Change) -> list[Change]:
        """A change that has to stay, and those that it would be lost without."""
        return [change]

    def entry_names_of(self, key: Any) -> list[str]:
        """Names by which ``keep_state`` can choose an entry, even one that no report would show."""
        return []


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


def failure(name: str, step: str, error: Exception) -> RuntimeError:
    problem = RuntimeError(
        f"The {step} of {name!r} raised {error!r}. All other state is restored. "
        "If it comes from extra_state, make it work whatever a test has done, or take it out."
    )
    problem.__cause__ = error
    return problem


def differing(a: dict[Any, Any], b: dict[Any, Any]) -> list[Any]:
    return [] if a is b else [key for key in a | b if not same(a.get(key, UNSET), b.get(key, UNSET))]


def always(before: Any, after: Any) -> bool:
    """The ``excuse`` of state that is restored and never reported."""
    return True
