"""Shorthand for the common shapes of row."""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable
from typing import Any

from ..._torch import lazy
from ..row import UNSET, Row
from ..values import refill

# Releasing one of these would undo its work.
_guards: list[Any] = []


def force(guard: Any) -> None:
    """Set state that has no setter, by entering a guard and never leaving it."""
    _guards.append(guard)
    guard.__enter__()


def _api_unless_named(name: str, path: str) -> str:
    return "" if name.startswith("torch.") else path


def native(name: str, getter: str, setter: str | None, **options: Any) -> Row:
    """Make a row from a getter and a setter in ``torch._C``."""
    options.setdefault("api", _api_unless_named(name, f"torch._C.{setter}"))
    return Row(name, f"torch._C.{getter}", setter and f"torch._C.{setter}", **options)


def native_if_present(name: str, getter: str, setter: str, **options: Any) -> Row:
    """Make the same for a flag that some releases or builds do not have at all. Half a pair is a name that has gone."""
    return native(name, getter, setter, only_with=[f"torch._C.{getter}", f"torch._C.{setter}"], **options)


def attribute(name: str, path: str, **options: Any) -> Row:
    """Make a row for a global variable or other attribute."""
    parent, _, key = path.rpartition(".")
    owner = lazy(parent)
    options.setdefault("api", _api_unless_named(name, path))
    return Row(name, lambda: getattr(owner(), key), lambda value: setattr(owner(), key, value), needs=[path], **options)


def exchanged(name: str, setter: str, harmless: Any, api: str = "") -> Row:
    """Make a row for a flag with no getter, only a setter that returns the old value."""
    exchange = lazy(f"torch._C.{setter}")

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
    """Make the ``view`` of a keyed row whose keys speak for themselves."""
    return lambda entries: {f"{name}[{key!r}]": value for key, value in entries.items()}


def mapping(name: str, path: str, **options: Any) -> Row:
    """Make a row for a dict that is changed in place, such as a registry of hooks."""
    registry = lazy(path)
    return Row(
        name,
        lambda: dict(registry()),
        lambda entries: refill(registry(), entries),
        needs=[path],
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
    """Make a row for a list or set, which may be None while it is empty. An item's key is its id and its count."""
    parent, _, key = path.rpartition(".")
    owner = lazy(parent)

    @remembering(lambda: getattr(owner(), key))
    def get(items: Any) -> dict[tuple[int, int], Any]:
        counts = collections.Counter[int]()
        entries = {}
        for item in items or ():
            counts[id(item)] += 1
            entries[id(item), counts[id(item)]] = item
        return entries

    def put(entries: dict[Any, Any]) -> None:
        if getattr(owner(), key) is None:
            setattr(owner(), key, [])
        refill(getattr(owner(), key), entries.values())

    def view(entries: dict[Any, Any]) -> dict[str, Any]:
        named = {}
        for (_, count), item in entries.items():
            suffix = " again" if count > 1 else ""
            named[f"{name}[{describe(item)}]{suffix}"] = item
        return named

    return Row(name, get, put, view=view, keyed=True, needs=[path], entry_names=f"{name}[*", **options)
