"""Shorthand for the common shapes of row, and the binding of rows to the installed torch."""

from __future__ import annotations

import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..._compat import exists, resolve
from ..model import UNSET, Probe
from ..table import Table
from ..values import refill

# RAII guards that were entered to set state with no setter. Releasing one would undo its work.
_guards: list[Any] = []


@dataclasses.dataclass(frozen=True)
class Late:
    """A getter that is made when the table is loaded, so that calling it runs no Python code."""

    make: Callable[[], Any]


def force(guard: Any) -> None:
    _guards.append(guard)
    guard.__enter__()


def later(path: str) -> Callable[[], Any]:
    """A cheap way to get the object at a path that must not be resolved on import."""
    return functools.cache(functools.partial(resolve, path))


def native(name: str, getter: str, setter: str | None, **options: Any) -> Probe:
    """A getter and a setter in ``torch._C``."""
    return Probe(name, f"torch._C.{getter}", setter and f"torch._C.{setter}", **options)


def recent(name: str, getter: str, setter: str, **options: Any) -> Probe:
    """The same for a flag that some releases or builds do not have at all."""
    return native(name, getter, setter, feature=f"torch._C.{setter}", **options)


def attribute(name: str, path: str, **options: Any) -> Probe:
    """A global variable or other attribute."""
    parent, _, key = path.rpartition(".")
    get = Late(lambda: functools.partial(getattr, resolve(parent), key))
    return Probe(name, get, lambda value: setattr(resolve(parent), key, value), **options)


def exchanged(name: str, setter: str, harmless: Any) -> Probe:
    """A flag with no getter, only a setter that returns the old value."""
    exchange = later(f"torch._C.{setter}")

    def get() -> Any:
        exchange()(value := exchange()(harmless))
        return value

    return Probe(name, get, f"torch._C.{setter}")


def describe(obj: Any) -> str:
    qualname = getattr(obj, "__qualname__", None)
    module = getattr(obj, "__module__", None)
    return repr(obj) if qualname is None else f"{module}.{qualname}" if module else str(qualname)


def labelled(name: str) -> Callable[[dict[Any, Any]], dict[str, Any]]:
    """The ``view`` of a keyed row whose keys speak for themselves."""
    return lambda entries: {f"{name}[{key!r}]": value for key, value in entries.items()}


def mapping(name: str, path: str, **options: Any) -> Probe:
    """A dict that is changed in place, such as a registry of hooks."""
    return Probe(
        name,
        Late(lambda: functools.partial(dict, resolve(path))),
        lambda entries: refill(resolve(path), entries),
        view=labelled(name),
        keyed=True,
        **options,
    )


def remembering(read: Callable[[], Any]) -> Callable[[Callable[[Any], Any]], Callable[[], Any]]:
    """Make a getter from a conversion of the container that ``read`` gives. It runs only after a change."""

    def decorate(convert: Callable[[Any], Any]) -> Callable[[], Any]:
        seen: Any = UNSET
        value = None

        def get() -> Any:
            nonlocal seen, value
            if (now := read()) != seen:
                seen, value = copy.copy(now), convert(now)
            return value

        return get

    return decorate


def members(name: str, path: str, **options: Any) -> Probe:
    """A list or set, which may be None while it is empty."""
    parent, _, key = path.rpartition(".")
    owner = later(parent)

    @remembering(lambda: getattr(owner(), key))
    def get(items: Any) -> dict[int, Any]:
        items = items or ()
        entries = dict(zip(map(id, items), items, strict=True))
        if len(entries) < len(items):  # a repeat gets a key that is no id
            entries = {}
            for index, item in enumerate(items):
                entries[-1 - index if id(item) in entries else id(item)] = item
        return entries

    def put(entries: dict[Any, Any]) -> None:
        if getattr(owner(), key) is None:
            setattr(owner(), key, [])
        refill(getattr(owner(), key), entries.values())

    def view(entries: dict[Any, Any]) -> dict[str, Any]:
        return {f"{name}[{describe(item)}]" + " again" * (place < 0): item for place, item in entries.items()}

    return Probe(name, get, put, view=view, keyed=True, **options)


def warn_skipped(name: str, error: Exception) -> None:
    message = f"compiler_testing cannot isolate {name!r} on torch {torch.__version__}: {error}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


@functools.cache
def _bind(probe: Probe) -> Probe | None:
    """The probe with its dotted paths resolved, or None if it cannot work here."""
    if probe.feature and not exists(probe.feature):
        return None
    try:
        get, put, *_ = (resolve(f) if isinstance(f, str) else f for f in (probe.get, probe.set, *probe.uses))
        get = get.make() if isinstance(get, Late) else get
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # some getters warn on their first call
            get()
    except (AttributeError, ImportError, TypeError) as error:
        warn_skipped(probe.name, error)
        return None
    return dataclasses.replace(probe, get=get, set=put)


def table_of(probes: Iterable[Probe]) -> Table:
    return Table(filter(None, map(_bind, probes)))
