"""Finding the containers in a package: its modules, and the classes, collections and objects that those hold."""

from __future__ import annotations

import argparse
import collections
import contextlib
import enum
import itertools
import logging
import sys
import threading
import types
import unittest
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ..._base import introspection
from ..._base.gate import with_fallback, without_modes
from ..._base.introspection import from_class, is_a, is_foreign, namespace
from ..row import UNSET, Leak
from .container_row import ContainerRow
from .containers import Attributes, Container, Items, Slots, UnversionedAttributes

_without_function_modes = with_fallback(
    "torch._C.DisableTorchFunction", contextlib.nullcontext, "A test's modes see the gradients of a package being read"
)


class Globals(Attributes):
    def _is_loaded_lazily(self, key: str, value: Any) -> bool:
        """Whether a new global was loaded on demand by the module itself.

        A module with a ``__getattr__`` caches the objects that it fetches from elsewhere in its package.
        """
        if "__getattr__" not in self.entries and from_class(type(self.owner), "__getattr__") is None:
            return False
        top = self.label.partition(".")[0]
        if is_a(value, types.ModuleType) or (is_a(value, type) and f"{value.__module__}.".startswith(f"{top}.")):
            return True
        others = (module for name, module in list(sys.modules.items()) if name.startswith(f"{top}."))
        return any(namespace(module).get(key) is value for module in others if module is not self.owner)

    def stays(self, key: Any, old: Any, new: Any) -> bool:
        return super().stays(key, old, new) or (old is UNSET and self._is_loaded_lazily(key, new))


class CachedResults(Container):
    """A ``functools`` cache. Results that a test adds are dropped; those of an import or a fixture are kept."""

    def __init__(self, label: str, cached: Any, results: dict[Any, Any]) -> None:
        self._cached = cached
        super().__init__(label, results)

    def name(self, key: Any) -> str:
        return self.label

    def put(self, wanted: dict[Any, Any]) -> None:
        for key, change in wanted.items():
            if self.value(key, change) is UNSET:
                self.entries.pop(key, None)
        if not self.entries:
            self._cached.cache_clear()  # which also zeroes its counts

    def stays(self, key: Any, old: Any, new: Any) -> bool:
        return new is UNSET  # what has gone cannot be put back

    def is_quiet(self, key: Any, old: Any, new: Any) -> bool:
        return True


class _Saved:
    """A gradient and a copy of its values. Instances compare by identity, to avoid running a tensor operation."""

    def __init__(self, grad: torch.Tensor) -> None:
        self.grad, self.values = grad, grad.detach().clone()


class _LastSeen(NamedTuple):
    grad: torch.Tensor | None
    version: int
    saved: _Saved | None


class Gradient(Container):
    """The ``.grad`` of one tensor. It is read with modes disabled, as a test's modes may be on at any time."""

    has_version = False
    _last = _LastSeen(None, 0, None)

    def _grad(self) -> tuple[torch.Tensor | None, int]:
        with _without_function_modes()():
            grad = self.entries.grad if self.entries.is_leaf else None
            return grad, 0 if grad is None or grad.is_inference() else grad._version

    def _is_as_last_seen(self) -> bool:
        grad, version = self._grad()
        return grad is self._last.grad and version == self._last.version

    def has_changed(self) -> bool:
        return not self._is_as_last_seen() or self._last.saved is not self.value("grad", self.changes.get("grad"))

    def read(self) -> dict[Any, Any]:
        if not self._is_as_last_seen():
            grad, version = self._grad()
            with without_modes():
                self._last = _LastSeen(grad, version, None if grad is None else _Saved(grad))
        return {"grad": self._last.saved}

    def write(self, key: Any, value: _Saved | None) -> None:
        if value is not None:
            value.grad.detach().copy_(value.values)
        self.entries.grad = value and value.grad
        self._last = _LastSeen(*self._grad(), value)

    def name(self, key: Any) -> str:
        return f"{self.label}.grad"

    def leaks(self, before: dict[Any, Any], after: dict[Any, Any]) -> Iterator[Leak]:
        old, new = self.value("grad", before.get("grad")), self.value("grad", after.get("grad"))
        yield Leak(self.name("grad"), old and old.values, new and new.values)


_MAX_DEPTH = 8
_MAX_ITEMS = 2000  # a larger container is watched, but its items are not explored
_SEQUENCES = (list, set, collections.deque)
# Foreign objects that only hold data.
_HOLDERS = (
    *(types.SimpleNamespace, argparse.Namespace, threading.local, torch.nn.Module),
    *(collections.UserDict, collections.UserList, collections.ChainMap),
)
_LEAVES = frozenset({str, int, float, bool, bytes, type(None), types.FunctionType, types.ModuleType, property})

_config_module = with_fallback(
    "torch.utils._config_module.ConfigModule", (), "Config modules are watched as plain ones"
)

Found = Iterable[tuple[str, Any]]


def _is_test_class(cls: type) -> bool:
    """Whether a class holds tests. Such a class is not watched: runners write to it, and it holds fixtures."""
    has_tests = cls.__name__.startswith("Test") and any(name.startswith("test") for name in namespace(cls))
    return has_tests or issubclass(cls, unittest.TestCase)


def _contents(container: Container, entries: dict[Any, Any]) -> Found:
    if isinstance(container, Items):
        items = entries[None] if None in entries else entries.values()
        return ((f"{container.label}[{n}]", item) for n, item in enumerate(items) if len(items) <= _MAX_ITEMS)
    if isinstance(container, Gradient) or (type(container) is Container and len(entries) > _MAX_ITEMS):
        return ()
    is_namespace = isinstance(container, Attributes)
    wanted = ((key, value) for key, value in entries.items() if type(value) not in _LEAVES)
    return ((container.name(key), value) for key, value in wanted if not (is_namespace and str(key).startswith("__")))


class Package(ContainerRow):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._name, self._modules_version = name, -1
        self._modules: dict[int, Any] = {}  # every module seen so far, of any package
        # Objects of torch or Python that the package may import by name. They are held so that no id is reused.
        self._borrowed: dict[int, Any] = {}
        #: The names of the loggers that the package holds.
        self.loggers: set[str] = set()
        self._seen: dict[int, Any] = {}
        # The containers found in each changed entry. They are dropped when the entry changes again.
        self._nested: dict[Container, dict[Any, tuple[Any, list[Container], list[int]]]] = {}

    def _is_ours(self, module: object) -> bool:
        return f"{module}.".startswith(f"{self._name}.")

    def discover(self) -> None:
        version = introspection.dict_version()(sys.modules)
        if version == self._modules_version:
            return
        self._modules_version = version
        modules = sys.modules.copy()
        is_new = [key not in self._modules for key in map(id, modules.values())]
        found: list[Container] = []
        for name, module in sorted(itertools.compress(modules.items(), is_new)):
            if (
                not is_a(module, types.ModuleType)
                or introspection.is_being_imported(module)
                or id(module) in self._modules
            ):
                continue
            self._modules[id(module)] = module
            if self._is_ours(name) and self._is_ours(namespace(module).get("__name__")):
                if not is_a(module, _config_module()):  # that has its own row
                    found.append(Globals(name, module))
            elif is_foreign(name):
                self._borrowed.update(
                    (id(value), value) for value in list(namespace(module).values()) if type(value) not in _LEAVES
                )
        for container in found:
            self.add(container)
        self._explore(itertools.chain.from_iterable(_contents(container, container.first) for container in found))

    def _containers_in(self, label: str, value: Any) -> Iterator[Container]:
        kind = type(value)
        if is_a(value, type):
            if self._is_ours(namespace(value).get("__module__")) and not (
                _is_test_class(value) or issubclass(value, enum.Enum)
            ):
                yield Attributes(f"{value.__module__}.{value.__qualname__}", value)
        elif is_a(value, torch.Tensor):
            yield Gradient(label, value)
        elif (results := introspection.results_of(value)) is not None:
            if self._is_ours(namespace(value).get("__module__")):
                yield CachedResults(label, value, results)
        elif is_a(value, logging.Logger):
            if value is not logging.root and not is_foreign(value.name):
                self.loggers.add(value.name)
        elif is_a(value, _SEQUENCES):
            yield Items(label, value)
        elif not is_a(value, types.ModuleType):
            if is_a(value, dict):
                yield Container(label, value)
            if is_a(value, _HOLDERS) or not is_foreign(kind.__module__):
                if introspection.has_namespace(value):
                    attributes = Attributes if introspection.versions_follow_attributes() else UnversionedAttributes
                    yield attributes(label, value)
                if introspection.slots(kind):
                    yield Slots(label, value)

    def _explore(self, roots: Found) -> tuple[list[Container], list[int]]:
        """Watch the new containers that ``roots`` lead to, nearest first. Return them, and the new objects' ids."""
        containers, ids = [], []
        queue = collections.deque((label, value, 0) for label, value in roots)
        while queue:
            label, value, depth = queue.popleft()
            if type(value) in (staticmethod, classmethod):
                value = value.__func__
            if type(value) in _LEAVES or id(value) in self._seen or id(value) in self._borrowed or depth > _MAX_DEPTH:
                continue
            self._seen[id(value)] = value
            ids.append(id(value))
            if is_a(value, tuple) and tuple.__len__(value) <= _MAX_ITEMS:
                queue.extend((f"{label}[{n}]", item, depth + 1) for n, item in enumerate(tuple.__iter__(value)))
            queue.extend((f"{label}()", result, depth + 1) for result in introspection.cached_values(value))
            for container in self._containers_in(label, value):
                self.add(container)
                containers.append(container)
                queue.extend((*found, depth + 1) for found in _contents(container, container.first))
        return containers, ids

    def _prune(self, nested: Iterable[tuple[Any, list[Container], list[int]]]) -> None:
        for _, containers, ids in nested:
            for key in ids:
                del self._seen[key]
            for container in containers:
                self._prune(self._nested.pop(container, {}).values())
            if containers:
                self.remove(containers)

    def follow(self, container: Container) -> None:
        """Also watch the objects that a fixture or an import has put in a container, for as long as they stay."""
        nested = self._nested.pop(container, {})
        self._prune([nested.pop(key) for key in list(nested) if nested[key][0] != container.changes.get(key)])
        for key, ref in container.changes.items():
            if key not in nested:
                nested[key] = (ref, *self._explore(_contents(container, {key: ref.value})))
                for found in nested[key][1]:
                    found.origin = container, key
        if nested:
            self._nested[container] = nested
