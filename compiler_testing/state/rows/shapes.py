"""Shorthand for the common shapes of row."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

from ..._torch import resolve
from ..row import UNSET, Row
from ..values import refill
from .binding import MadeOnLoad

# RAII guards that were entered to set state with no setter. Releasing one would undo its work.
_guards: list[Any] = []


def force(guard: Any) -> None:
    _guards.append(guard)
    guard.__enter__()


def lazy_object(path: str) -> Callable[[], Any]:
    """A cheap way to get the object at a path that must not be resolved on import."""
    return functools.cache(functools.partial(resolve, path))


def _api_unless_named(name: str, path: str) -> str:
    return "" if name.startswith("torch.") else path


def native(name: str, getter: str, setter: str | None, **options: Any) -> Row:
    """A getter and a setter in ``torch._C``."""
    options.setdefault("api", _api_unless_named(name, f"torch._C.{setter}"))
    return Row(name, f"torch._C.{getter}", setter and f"torch._C.{setter}", **options)


def native_if_present(name: str, getter: str, setter: str, **options: Any) -> Row:
    """The same for a flag that some releases or builds do not have at all."""
    return native(name, getter, setter, feature=f"torch._C.{setter}", **options)


def attribute(name: str, path: str, **options: Any) -> Row:
    """A global variable or other attribute."""
    parent, _, key = path.rpartition(".")
    owner = lazy_object(parent)
    get = MadeOnLoad(lambda: functools.partial(getattr, owner(), key))
    options.setdefault("api", _api_unless_named(name, path))
    return Row(name, get, lambda value: setattr(owner(), key, value), **options)


def exchanged(name: str, setter: str, harmless: Any, api: str = "") -> Row:
    """A flag with no getter, only a setter that returns the old value."""
    exchange = lazy_object(f"torch._C.{setter}")

    def get() -> Any:
        value = exchange()(harmless)
        exchange()(value)
        return value

    return Row(name, get, f"torch._C.{setter}", api=api or f"torch._C.{setter}")


def describe(obj: Any) -> str:
    qualname = getattr(obj, "__qualname__", None)
    module = getattr(obj, "__module__", None)
    return repr(obj) if qualname is None else f"{module}.{qualname}" if module else str(qualname)


def labelled(name: str) -> Callable[[dict[Any, Any]], dict[str, Any]]:
    """The ``view`` of a keyed row whose keys speak for themselves."""
    return lambda entries: {f"{name}[{key!r}]": value for key, value in entries.items()}


def mapping(name: str, path: str, **options: Any) -> Row:
    """A dict that is changed in place, such as a registry of hooks."""
    return Row(
        name,
        MadeOnLoad(lambda: functools.partial(dict, resolve(path))),
        lambda entries: refill(resolve(path), entries),
        view=labelled(name),
        keyed=True,
        entry_names=f"{name}[*]",
        **options,
    )


def remembering(read: Callable[[], Any]) -> Callable[[Callable[[Any], Any]], Callable[[], Any]]:
    """Make a getter from a conversion of the container that ``read`` gives. It runs only after a change."""

    def decorate(convert: Callable[[Any], Any]) -> Callable[[], Any]:
        last: tuple[Any, Any] = UNSET, None  # one value, as an import on another thread reads too

        def get() -> Any:
            nonlocal last
            now, (seen, value) = read(), last
            if now != seen:
                value = convert(now)
                last = copy.copy(now), value
            return value

        return get

    return decorate


def members(name: str, path: str, **options: Any) -> Row:
    """A list or set, which may be None while it is empty."""
    parent, _, key = path.rpartition(".")
    owner = lazy_object(parent)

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
        named = {}
        for place, item in entries.items():
            suffix = " again" if place < 0 else ""
            named[f"{name}[{describe(item)}]{suffix}"] = item
        return named

    return Row(name, get, put, view=view, keyed=True, entry_names=f"{name}[*", **options)
