"""Shorthand for the common shapes of row."""

from __future__ import annotations

import collections
import copy
import itertools
from collections.abc import Callable
from typing import Any

from ..._base.gate import lazy
from ..._base.values import refill
from ..row import UNSET, Row, differing

# The guards that ``force`` has entered. Freeing a guard would undo its effect.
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
    """Like ``native``, for a flag that some releases or builds lack. If only one function exists, the row warns."""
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
    module, qualname = getattr(obj, "__module__", None), getattr(obj, "__qualname__", None)
    if qualname is None:
        return repr(obj)
    return f"{module}.{qualname}" if module else str(qualname)


def labelled(name: str) -> Callable[[dict[Any, Any]], dict[str, Any]]:
    """Make the ``view`` of a keyed row whose keys speak for themselves."""
    return lambda entries: {f"{name}[{key!r}]": value for key, value in entries.items()}


def _by_hook(name: str) -> Callable[[dict[Any, Any]], dict[str, Any]]:
    """Make the ``view`` of a table of hooks. Hooks are named by function, as their keys are just serial numbers."""

    def view(hooks: dict[Any, Any]) -> dict[str, Any]:
        named: dict[str, Any] = {}
        for hook in hooks.values():
            label = getattr(hook, "__name__", type(hook).__name__)
            labels = itertools.chain([label], (f"{label} #{number}" for number in itertools.count(2)))
            named[next(key for label in labels if (key := f"{name}[{label}]") not in named)] = hook
        return named

    return view


def mapping(name: str, path: str, **options: Any) -> Row:
    """Make a row for a dict that is changed in place, such as a registry of hooks."""
    registry = lazy(path)
    return Row(
        name,
        lambda: dict(registry()),
        lambda entries: refill(registry(), entries),
        needs=[path],
        view=_by_hook(name) if name.endswith("hooks") else labelled(name),
        keyed=True,
        entry_names=f"{name}[*]",
        **options,
    )


def remembering(read: Callable[[], Any]) -> Callable[[Callable[[Any], Any]], Callable[[], Any]]:
    """Make a getter from a function that converts the result of ``read``. The function runs only after a change."""

    def decorate(convert: Callable[[Any], Any]) -> Callable[[], Any]:
        last: tuple[Any, Any] = UNSET, None  # replaced as a whole, as an import on another thread reads too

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


def _in_order(entries: dict[Any, Any]) -> list[Any]:
    keys = [key for key in entries.get(None, ()) if key in entries]
    place = 0
    for key in filter(None, entries):
        if key not in keys:  # the item has come back since the order was last noted
            keys.insert(place, key)
        place = keys.index(key) + 1
    return [entries[key] for key in keys]


def ordered(
    name: str,
    read: Callable[[], list[Any]],
    write: Callable[[list[Any]], None],
    show: Callable[[Any], Any] = lambda item: item,
    **options: Any,
) -> Row:
    """Make a row for a list of plain values whose order counts.

    Each item is an entry, so that an import is credited only with its own items. The entry None holds their order.
    """

    @remembering(read)
    def get(items: list[Any]) -> dict[Any, Any]:
        counts = collections.Counter(items)
        entries: dict[Any, Any] = {}
        for item in items:  # counted from the end, as a repeated item is usually put in front
            entries[item, counts[item]] = item
            counts[item] -= 1
        return entries | {None: tuple(entries)}

    def view(entries: dict[Any, Any]) -> dict[str, Any]:
        return {name: list(map(show, _in_order(entries)))}

    return Row(name, get, lambda entries: write(_in_order(entries)), view=view, keyed=True, **options)


def overrides(
    name: str,
    labels: dict[Any, str],
    read: Callable[[], list[Any]],
    write: Callable[[Any, Any], object],
    is_override: Callable[[Any, Any], bool],
    **options: Any,
) -> Row:
    """Make a row for hooks that a runner swaps too, such as ``sys.stdout``. ``read`` returns a hook for each label.

    The value omits default hooks and the runner's hooks. Undoing an override restores the latest omitted hook.
    """
    underneath: dict[Any, Any] = {}

    @remembering(read)
    def get(values: list[Any]) -> dict[Any, Any]:
        found: dict[Any, Any] = {}
        for key, value in zip(labels, values, strict=True):
            (found if is_override(key, value) else underneath)[key] = value
        return found

    def put(wanted: dict[Any, Any]) -> None:
        for key in differing(get(), wanted):
            write(key, wanted[key] if key in wanted else underneath[key])

    def view(values: dict[Any, Any]) -> dict[str, Any]:
        return {labels[key]: value for key, value in values.items()}

    return Row(name, get, put, view=view, keyed=True, **options)
