"""Many containers as one row, which takes microseconds to read while no container changes.

The row's value has only the entries that differ from when their container was first seen, by container and key.
"""

from __future__ import annotations

import collections
import itertools
import operator
import threading
from collections.abc import Callable, Iterable
from typing import Any

from ..._base.introspection import dict_version
from ..._base.values import surely_equal
from ..row import UNSET, Change, Leak, Row, differing
from .containers import Container, Items, Ref

Changes = dict[tuple[Container, Any], Ref]

_contents = operator.attrgetter("seen")


def _by_container(changes: Changes) -> dict[Container, dict[Any, Ref]]:
    grouped: dict[Container, dict[Any, Ref]] = collections.defaultdict(dict)
    for (container, key), ref in changes.items():
        grouped[container][key] = ref
    return grouped


class _ChangesRow(Row):
    def reader_of(self, names: tuple[str, ...]) -> Callable[[], Any]:
        if self.entry_names:  # such names need not start with a container's label
            return self.read
        return _Part(self.get.__self__, names).get

    def compare(self, before: Any, after: Any) -> list[Leak]:
        containers = dict.fromkeys(container for container, _ in differing(before, after))
        old, new = _by_container(before), _by_container(after)
        return [leak for container in containers for leak in container.leaks(old[container], new[container])]

    def with_prerequisites(self, change: Change) -> list[Change]:
        found = [change]
        while origin := found[-1].key[0].origin:
            found.append(Change(self, origin, UNSET, origin[0].changes.get(origin[1], UNSET)))
        return found

    def entry_names_of(self, key: Any) -> list[str]:
        return [key[0].name(key[1])]


class ContainerRow:
    """The getter and the setter of a row of containers. A subclass overrides ``discover``, and perhaps ``follow``."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # an import on another thread reads too
        self._versioned: list[Container] = []
        self._dicts: list[dict[Any, Any]] = []
        self._versions: list[int] = []
        self._empty: list[dict[Any, Any]] = []
        self._lists: list[Items] = []
        self._listed: list[Any] = []
        self._others: list[Container] = []
        self._changed: dict[Container, None] = {}
        self._value: Changes = {}
        self._additions = 0

    def row(self, name: str, **options: Any) -> Row:
        return _ChangesRow(name, self.get, self.set, keyed=True, **options)

    def discover(self) -> None:
        pass

    def follow(self, container: Container) -> None:
        pass

    def add(self, container: Container) -> None:
        self._additions += 1
        if container.has_version:
            self._versioned.append(container)
            self._dicts.append(container.entries)
            self._versions.append(dict_version()(container.entries))
            if not dict.__len__(container.entries):
                self._empty.append(container.entries)
        elif isinstance(container, Items):
            self._lists.append(container)
            self._listed.append(container.entries)
        else:
            self._others.append(container)

    def look_again(self, container: Container) -> None:
        """Have the next reading look at a container whose version has not changed."""
        self._versions[self._versioned.index(container)] = -1

    def remove(self, containers: Iterable[Container]) -> None:
        gone = set(containers)
        is_kept = [container not in gone for container in self._versioned]
        for column in (self._versioned, self._dicts, self._versions):
            column[:] = itertools.compress(column, is_kept)  # type: ignore[arg-type]
        self._empty = [entries for entries in self._dicts if not dict.__len__(entries)]
        self._lists = [container for container in self._lists if container not in gone]
        self._listed = [container.entries for container in self._lists]
        self._others = [container for container in self._others if container not in gone]
        self._changed = {container: None for container in self._changed if container not in gone}

    def _touched(self) -> list[Container]:
        found: list[Container] = []
        versions = list(map(dict_version(), self._dicts))
        if versions != self._versions or any(map(dict.__len__, self._empty)):
            filled = {id(entries) for entries in self._empty if dict.__len__(entries)}
            found += itertools.compress(self._versioned, map(operator.ne, versions, self._versions))
            if filled:
                found += [container for container in self._versioned if id(container.entries) in filled]
            self._versions = versions
            self._empty = [entries for entries in self._empty if id(entries) not in filled]
            self._empty += [container.entries for container in found if not dict.__len__(container.entries)]
        if self._lists and not surely_equal(self._listed, list(map(_contents, self._lists))):
            found += [container for container in self._lists if container.has_changed()]
        if self._others:
            found += [container for container in self._others if container.has_changed()]
        return found

    def get(self) -> Changes:
        with self._lock:
            self.discover()
            if touched := self._touched():
                for container in touched:
                    container.look()
                    self._changed[container] = None
                for container in touched:
                    self.follow(container)
                self._changed = {container: None for container in self._changed if container.changes}
                self._value = {
                    (container, key): ref for container in self._changed for key, ref in container.changes.items()
                }
            return self._value

    def set(self, wanted: Changes) -> None:
        by_container: dict[Container, dict[Any, Any]] = {}
        for container, key in differing(self.get(), wanted):
            by_container.setdefault(container, {})[key] = wanted.get((container, key), UNSET)
        for container, entries in by_container.items():
            container.put(entries)


class _Part:
    """A getter that rereads a row only if a container that could hold ``names`` has changed, or the row has grown."""

    def __init__(self, whole: ContainerRow, names: tuple[str, ...]) -> None:
        self._whole, self._names = whole, names
        self._chosen, self._additions = ContainerRow(), -1

    def get(self) -> Changes:
        whole = self._whole
        whole.discover()
        if self._additions == whole._additions and not self._chosen._touched():
            return whole._value
        value = whole.get()
        if self._additions != whole._additions:
            self._chosen, self._additions = ContainerRow(), whole._additions
            for container in [*whole._versioned, *whole._lists, *whole._others]:
                if any(name.startswith(container.label) for name in self._names):
                    self._chosen.add(container)
        return value
