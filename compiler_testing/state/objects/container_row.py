"""Many places as one row, which is read in microseconds for as long as none of them changes.

The row's value has only the entries that differ from when their place was first seen, by place and key.
"""

from __future__ import annotations

import dataclasses
import itertools
import operator
import threading
from collections.abc import Iterable
from typing import Any

from ..row import UNSET, Change, Leak, Row, differing
from ..values import surely_equal
from .containers import Container, Items, Ref
from .introspection import dict_version

Changes = dict[tuple[Container, Any], Ref]

_contents = operator.attrgetter("seen")


def _of(place: Container, changes: Changes) -> dict[Any, Ref]:
    return {key: ref for (owner, key), ref in changes.items() if owner is place}


@dataclasses.dataclass(frozen=True, eq=False)
class _SurveyRow(Row):
    def leaks(self, before: Any, after: Any) -> list[Leak]:
        places = dict.fromkeys(place for place, _ in differing(before, after))
        return [leak for place in places for leak in place.leaks(_of(place, before), _of(place, after))]

    def with_prerequisites(self, change: Change) -> list[Change]:
        found = [change]
        while origin := found[-1].key[0].origin:
            found.append(Change(self, origin, UNSET, origin[0].changes.get(origin[1], UNSET)))
        return found

    def entry_names_of(self, key: Any) -> list[str]:
        return [key[0].name(key[1])]


class ContainerRow:
    """A subclass adds places in ``discover``, and may react to a change in ``follow``."""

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

    def row(self, name: str, **options: Any) -> Row:
        return _SurveyRow(name, self.get, self.set, keyed=True, **options)

    def discover(self) -> None:
        pass

    def follow(self, place: Container) -> None:
        pass

    def add(self, place: Container) -> None:
        if place.has_version:
            self._versioned.append(place)
            self._dicts.append(place.entries)
            self._versions.append(dict_version(place.entries))
            if not dict.__len__(place.entries):
                self._empty.append(place.entries)
        elif isinstance(place, Items):
            self._lists.append(place)
            self._listed.append(place.entries)
        else:
            self._others.append(place)

    def remove(self, places: Iterable[Container]) -> None:
        gone = set(places)
        is_kept = [place not in gone for place in self._versioned]
        for column in (self._versioned, self._dicts, self._versions):
            column[:] = itertools.compress(column, is_kept)  # type: ignore[arg-type]
        self._empty = [entries for entries in self._dicts if not dict.__len__(entries)]
        self._lists = [place for place in self._lists if place not in gone]
        self._listed = [place.entries for place in self._lists]
        self._others = [place for place in self._others if place not in gone]
        self._changed = {place: None for place in self._changed if place not in gone}

    def _touched(self) -> list[Container]:
        found: list[Container] = []
        versions = list(map(dict_version, self._dicts))
        if versions != self._versions or any(map(dict.__len__, self._empty)):
            filled = {id(entries) for entries in self._empty if dict.__len__(entries)}
            found += itertools.compress(self._versioned, map(operator.ne, versions, self._versions))
            if filled:
                found += [place for place in self._versioned if id(place.entries) in filled]
            self._versions = versions
            self._empty = [entries for entries in self._empty if id(entries) not in filled]
            self._empty += [place.entries for place in found if not dict.__len__(place.entries)]
        if self._lists and not surely_equal(self._listed, list(map(_contents, self._lists))):
            found += [place for place in self._lists if place.has_changed()]
        if self._others:
            found += [place for place in self._others if place.has_changed()]
        return found

    def get(self) -> Changes:
        with self._lock:
            self.discover()
            if touched := self._touched():
                for place in touched:
                    place.look()
                    self._changed[place] = None
                for place in touched:
                    self.follow(place)
                self._changed = {place: None for place in self._changed if place.changes}
                self._value = {(place, key): ref for place in self._changed for key, ref in place.changes.items()}
            return self._value

    def set(self, wanted: Changes) -> None:
        by_place: dict[Container, dict[Any, Any]] = {}
        for place, key in differing(self.get(), wanted):
            by_place.setdefault(place, {})[key] = wanted.get((place, key), UNSET)
        for place, entries in by_place.items():
            place.put(entries)
