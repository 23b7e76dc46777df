"""Containers that hold entries, such as a namespace or a list, and how each differs from when it was first seen."""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import itertools
import operator
import pathlib
import re
import types
from collections.abc import Collection, Iterator
from importlib.machinery import ModuleSpec
from typing import Any

from ..._base import introspection
from ..._base.introspection import bare, is_a
from ..._base.origin import Origin
from ..._base.secrets import shown_key
from ..._base.values import same
from ..row import UNSET, Described, Leak, differing

_PLAIN = (int, float, complex, str, bytes, tuple, frozenset, range, enum.Enum, pathlib.PurePath, types.MethodType)
_LEAST_ADDRESS = 2**32
_CONTAINERS = (list, set, dict, collections.deque)
# Python, Dynamo, TorchScript, pytest and pydantic leave these on whatever they have worked with.
_MARKS = ("_dynamo", "_torchdynamo", "_jit_", "__jit_", "_abc_", "@py", "_is_torch_compile", "__pydantic_")
# Dynamo adds such globals for the code that it compiles, and removes them when it discards that code.
_DYNAMOS_GLOBAL = re.compile(r"__.+_\d+(_[0-9a-f_]+)?|.*_\d{8,}_c\d+")
_LAZY = (
    *("__warningregistry__", "__slotnames__", "__abstractmethods__", "__signature__"),
    *("__annotations__", "__annotations_cache__", "__annotate__", "__annotate_func__"),
)


def is_same_value(a: Any, b: Any) -> bool:
    """Whether two values count as the same. No ``==`` of the user's runs, except inside a tuple."""
    return a is b or (type(a) is type(b) and (same(a, b) if is_a(a, _PLAIN) else bare(a) is bare(b)))


def _shown(container: str, key: Any) -> str:
    """Return a key as shown in a name. A key with a long or unstable repr, such as a tensor, shows only its type."""
    if type(key) is tuple:
        return f"({', '.join(_shown(container, item) for item in key)})"
    if is_a(key, type):
        return str(key.__qualname__)
    if is_a(key, (str, bytes)):
        return shown_key(container, key)
    if type(key) is int and (container.endswith("hooks") or key > _LEAST_ADDRESS):  # a handle's number, or an id()
        return "<int>"
    return repr(key) if key is None or is_a(key, (int, float, enum.Enum)) else f"<{type(key).__name__}>"


class Ref:
    """What an entry holds now, which is ``UNSET`` if it is gone."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ref) and is_same_value(self.value, other.value)


class Container:
    """A watched dict. ``changes`` holds the entries that differ from ``first``, as of the last ``look``."""

    #: Whether the version of ``entries`` reveals a change. If not, the row calls ``has_changed``.
    has_version = True
    #: The changed entry of another container through which this container was found, if any.
    origin: tuple[Container, Any] | None = None

    def __init__(self, label: str, entries: Any) -> None:
        self.label, self.entries = label, entries
        self.first = self.read()
        self.changes: dict[Any, Ref] = {}
        self._added: set[Any] = set()

    @property
    def has_order(self) -> bool:
        return type(self) is Container

    def read(self) -> dict[Any, Any]:
        return introspection.plain_copy(self.entries)

    def write(self, key: Any, value: Any) -> None:
        kind: Any = collections.OrderedDict if is_a(self.entries, collections.OrderedDict) else dict
        if value is not UNSET:
            kind.__setitem__(self.entries, key, value)
        elif kind.__contains__(self.entries, key):
            kind.__delitem__(self.entries, key)

    def name(self, key: Any) -> str:
        return f"{self.label}[{_shown(self.label, key)}]"

    def has_changed(self) -> bool:
        return True

    def stays(self, key: Any, old: Any, new: Any) -> bool:
        """Whether a change becomes part of ``first``, and so is neither undone nor reported."""
        return is_same_value(old, new)

    def is_added_by(self, authors: Collection[Origin], key: Any, old: Any, new: Any) -> bool:
        """Whether a change adds a key for an object that ``authors`` define, or replaces or removes such an entry."""
        if new is UNSET:
            return key in self._added
        if (old is UNSET or key in self._added) and introspection.definer(new) in authors:
            self._added.add(key)
            return True
        return False

    def is_quiet(self, key: Any, old: Any, new: Any) -> bool:
        """Whether a change is undone without a report, as when a saved copy has been put in a container's place."""
        if old is UNSET and is_a(self.entries, collections.defaultdict):  # reading it adds entries
            return type(new) in (*_CONTAINERS, int) and not new
        return type(old) is type(new) and is_a(old, _CONTAINERS) and same(old, new)

    def look(self) -> None:
        now, first = self.read(), self.first
        if len(now) == len(first) and all(map(operator.is_, now.values(), first.values())) and list(now) == list(first):
            self.changes = {}  # as after a patch that has been undone
            return
        is_changed = map(operator.is_not, now.values(), map(first.get, now, itertools.repeat(UNSET)))
        keys = [*itertools.compress(now, is_changed), *itertools.filterfalse(now.__contains__, first)]
        self.changes = {}
        for key in keys:
            new = now.get(key, UNSET)
            if not self.stays(key, first.get(key, UNSET), new):
                self.changes[key] = Ref(new)
            elif new is UNSET:
                del first[key]
            else:
                first[key] = new

    def value(self, key: Any, change: Any) -> Any:
        return change.value if isinstance(change, Ref) else self.first.get(key, UNSET)

    def put(self, wanted: dict[Any, Any]) -> None:
        """Write some entries. Each is a ``Ref`` to the wanted value, or ``UNSET`` for the entry's first value."""
        has_lost_order = self.has_order and not self.first.keys() <= self.read().keys()
        for key, change in wanted.items():
            self.write(key, self.value(key, change))
        if has_lost_order:
            self._restore_order()

    def _restore_order(self) -> None:
        """Put the entries back in their first order.

        An entry that comes back is added last, and a registry may go by order.
        """
        now = self.read()
        for key in [key for key in self.first if key in now] + [key for key in now if key not in self.first]:
            self.write(key, UNSET)
            self.write(key, now[key])

    def leaks(self, before: dict[Any, Any], after: dict[Any, Any]) -> Iterator[Leak]:
        """Yield the leaks between two moments. Each argument has the container's changes at one moment."""
        for key in differing(before, after):
            old, new = self.value(key, before.get(key)), self.value(key, after.get(key))
            if not self.is_quiet(key, old, new):
                yield Leak(self.name(key), old, new)


class Attributes(Container):
    """The namespace of a module, a class or an instance."""

    def __init__(self, label: str, owner: Any) -> None:
        self.owner, self.is_class = owner, is_a(owner, type)
        super().__init__(label, introspection.namespace(owner))

    def name(self, key: Any) -> str:
        return f"{self.label}.{key}"

    def write(self, key: Any, value: Any) -> None:
        if not self.is_class:
            super().write(key, value)
        elif value is not UNSET:  # through the type, which caches its attributes
            introspection.native_method(type(self.owner), "__setattr__")(self.owner, key, value)
        elif key in self.entries:
            introspection.native_method(type(self.owner), "__delattr__")(self.owner, key)

    def or_inherited(self, key: Any, value: Any) -> Any:
        if value is not UNSET:
            return value
        return introspection.from_class(
            self.owner if self.is_class else type(self.owner), key, UNSET, skip=self.is_class
        )

    def stays(self, key: Any, old: Any, new: Any) -> bool:
        if not isinstance(key, str) or key.startswith(_MARKS) or key in _LAZY or _DYNAMOS_GLOBAL.fullmatch(key):
            return True
        if old is UNSET and key.startswith("__") and not key.endswith("__"):  # Dynamo's imports and flags
            return True
        if old is UNSET and introspection.is_made_by_torch(new):
            inherited = self.or_inherited(key, old)
            return inherited is UNSET or is_same_value(inherited, new)
        if is_a(new, types.ModuleType) and (old is UNSET or is_a(old, types.ModuleType)):
            is_real = (
                introspection.was_imported(new)
                or introspection.is_being_imported(new)
                or type(new) is not types.ModuleType
            )
            return is_real and introspection.namespace(new).get("__name__") == self.name(key)  # a submodule
        return is_same_value(old, new)

    def is_quiet(self, key: Any, old: Any, new: Any) -> bool:
        old, new = self.or_inherited(key, old), self.or_inherited(key, new)
        if type(new) is types.MethodType and new.__self__ is self.owner:  # saved from the instance, and put back
            new = new.__func__
        if type(old) is types.ClassMethodDescriptorType and self.is_class and same(old.__get__(None, self.owner), new):
            return True
        is_computed = is_a(self.or_inherited(key, UNSET), functools.cached_property)
        return (
            is_computed
            or key == "_is_full_backward_hook"
            or bare(old) is bare(new)
            or is_same_value(old, new)
            or super().is_quiet(key, old, new)
        )

    def leaks(self, before: dict[Any, Any], after: dict[Any, Any]) -> Iterator[Leak]:
        """Yield the leaks. A reloaded module has rebound all its names, so it yields a single leak."""
        found = list(super().leaks(before, after))
        is_reloaded = any(leak.name == self.name("__spec__") and is_a(leak.after, ModuleSpec) for leak in found)
        yield from [Leak(self.name("__spec__"), Described("imported"), Described("reloaded"))] if is_reloaded else found


class UnversionedAttributes(Attributes):
    has_version = False

    def __init__(self, label: str, owner: Any) -> None:
        super().__init__(label, owner)
        self._seen = self.read()

    def has_changed(self) -> bool:
        seen, self._seen = self._seen, self.read()
        return seen.keys() != self._seen.keys() or any(map(operator.is_not, seen.values(), self._seen.values()))


class Slots(UnversionedAttributes):
    def __init__(self, label: str, owner: Any) -> None:
        self._slots = introspection.slots(type(owner))
        super().__init__(label, owner)

    def read(self) -> dict[Any, Any]:
        found = {}
        for name, slot in self._slots.items():
            with contextlib.suppress(AttributeError):  # not assigned
                found[name] = slot.__get__(self.owner)
        return found

    def write(self, key: Any, value: Any) -> None:
        if value is UNSET:
            self._slots[key].__delete__(self.owner)
        else:
            self._slots[key].__set__(self.owner, value)


class Items(Container):
    """A list, a set or a deque. Each new item is an entry, so that an import is credited only with its own items.

    The entry with the key None holds the original items that remain.
    """

    has_version = False

    def __init__(self, label: str, entries: Any) -> None:
        self.kind: Any = next(kind for kind in _CONTAINERS if is_a(entries, kind))
        self._at_first = collections.Counter(map(id, self.kind.__iter__(entries)))
        super().__init__(label, entries)

    def _keyed(self) -> Iterator[tuple[Any, Any]]:
        counts: collections.Counter[int] = collections.Counter()
        for item in list(self.kind.__iter__(self.entries)):
            counts[id(item)] += 1
            yield None if counts[id(item)] <= self._at_first[id(item)] else (id(item), counts[id(item)]), item

    def read(self) -> dict[Any, Any]:
        self.seen = self.kind(self.kind.__iter__(self.entries))
        keyed = list(self._keyed())
        earlier = [item for key, item in keyed if key is None]
        return dict(keyed) | {None: frozenset(earlier) if self.kind is set else tuple(earlier)}

    def _items(self, changes: dict[Any, Any]) -> list[Any]:
        added = [change.value for key, change in changes.items() if key is not None and change is not UNSET]
        return [*self.value(None, changes.get(None)), *added]

    def put(self, wanted: dict[Any, Any]) -> None:
        if None in wanted:
            items = self._items(self.changes | wanted)
        else:  # what stays keeps its place
            items = [item for key, item in self._keyed() if key not in wanted]
            items += [change.value for change in wanted.values() if change is not UNSET]
        self.kind.clear(self.entries)
        (set.update if self.kind is set else self.kind.extend)(self.entries, items)

    def name(self, key: Any) -> str:
        return self.label

    def has_changed(self) -> bool:
        return not same(self.entries, self.seen)

    def leaks(self, before: dict[Any, Any], after: dict[Any, Any]) -> Iterator[Leak]:
        old, new = (set(items) if self.kind is set else items for items in map(self._items, (before, after)))
        if not same(old, new):
            yield Leak(self.label, old, new)
