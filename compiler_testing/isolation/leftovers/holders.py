"""Finding the buffers that are alive, and the variables that hold them. No code of their owners runs."""

from __future__ import annotations

import collections
import contextlib
import gc
import itertools
import sys
import types
import unittest
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch

from ..._base.gate import without_modes
from ..._base.introspection import is_a, namespace
from ..._base.origin import LIBRARIES, Origin, author, callers
from ..journal import Owner

#: By device type, a number of bytes.
Sizes = collections.Counter[str]

_NOT_ENTERED = (type, types.ModuleType, types.CodeType, types.FrameType, types.TracebackType)
_MAX_OBJECTS = 300_000  # for one search, as a variable may lead to a runner and so to everything


class Tally:
    """Adds up the sizes of buffers. Each buffer counts once, for the first holder that is asked about."""

    def __init__(self) -> None:
        self._objects: set[int] = set()
        self._storages: set[tuple[str, int]] = set()

    def _add_tensor(self, tensor: torch.Tensor, sizes: Sizes) -> None:
        with contextlib.suppress(RuntimeError):  # a sparse tensor or a wrapper has no storage of its own
            storage = tensor.untyped_storage()
            device, address = storage.device.type, storage.data_ptr()
            if address and (device, address) not in self._storages:
                self._storages.add((device, address))
                sizes[device] += storage.nbytes()

    def reachable_from(self, roots: Iterable[Any]) -> Sizes:
        """Add up the tensors, arrays and bytes that some objects hold, other than through a class or a module."""
        sizes, queue, limit = Sizes(), collections.deque(roots), len(self._objects) + _MAX_OBJECTS
        with without_modes():
            while queue and len(self._objects) < limit:
                value = queue.popleft()
                if id(value) in self._objects or is_a(value, _NOT_ENTERED) or _is_runners(value):
                    continue
                self._objects.add(id(value))
                if type(value) in (bytes, bytearray, str):
                    sizes["cpu"] += len(value)
                elif type(value).__module__ == "numpy" and type(value).__name__ == "ndarray":
                    sizes["cpu"] += value.nbytes if value.base is None else 0
                    queue.append(value.base)
                elif is_a(value, torch.Tensor):
                    self._add_tensor(value, sizes)
                is_function = type(value) is types.FunctionType
                queue.extend(value.__closure__ or () if is_function else gc.get_referents(value))
        return sizes

    def other_tensors(self) -> Sizes:
        """Add up the tensors that have not been counted, whatever holds them."""
        objects, sizes = gc.get_objects(), Sizes()
        kinds = set(_subclasses(torch.Tensor))
        with without_modes():
            for tensor in itertools.compress(objects, map(kinds.__contains__, map(type, objects))):
                self._add_tensor(tensor, sizes)
        return sizes


def _is_runners(value: Any) -> bool:
    return str(type(value).__module__).startswith(("_pytest.", "pluggy.", "compiler_testing."))


def _subclasses(cls: Any) -> Iterator[type]:
    if cls.__name__ != "FakeTensor":
        yield cls
        for subclass in cls.__subclasses__():
            yield from _subclasses(subclass)


def variables(authors: Collection[Origin], start: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the name and the value of each global and class attribute in the modules of some authors.

    Only modules whose names begin with ``start`` count.
    """
    for name, module in list(sys.modules.items()):
        members = namespace(module) if name.startswith(start) else {}
        if "__file__" not in members or author(members) not in authors:
            continue
        for key, value in list(members.items()):
            if is_a(value, type) and namespace(value).get("__module__") == name:
                yield from ((f"{name}.{key}.{inner}", item) for inner, item in list(namespace(value).items()))
            elif not str(key).startswith("__"):
                yield f"{name}.{key}", value


def running_cases() -> Iterator[unittest.TestCase]:
    for frame in callers():
        if author(frame.f_globals) is Origin.RUNNER and is_a(frame.f_locals.get("self"), unittest.TestCase):
            yield frame.f_locals["self"]


def on_the_stack() -> Iterator[Any]:
    """Yield the local variables of the tests' running functions, and the running test case."""
    yield from running_cases()
    for frame in callers():
        if author(frame.f_globals) is Origin.TESTS and frame.f_locals is not frame.f_globals:
            yield from frame.f_locals.values()


#: For each open class and wider fixture, a function that returns the objects which it shares with its tests.
shared: dict[Owner, Callable[[], Iterable[Any]]] = {}


def of_libraries(start: str, watched: Collection[str]) -> Iterator[Any]:
    """Yield the variables of the unwatched libraries, and those of the module that holds Inductor's workers."""
    prefixes = tuple(f"{package}." for package in watched)
    yield from (value for name, value in variables(LIBRARIES, start) if not name.startswith(prefixes))
    yield from namespace(sys.modules.get("torch._inductor.async_compile")).values()


def held_by(roots: Iterable[Any]) -> dict[int, Any]:
    """Return, by id, every object that ``roots`` lead to, other than through a class, a module or a runner."""
    held = {id(members): members for members in map(namespace, list(sys.modules.values()))}  # functions lead to these
    is_entered: dict[type, bool] = {}
    level = list(roots)
    while level:
        new = {id(value): value for value in level if id(value) not in held}
        held |= new
        for kind, value in dict(zip(map(type, new.values()), new.values(), strict=True)).items():
            is_entered[kind] = not (is_a(value, _NOT_ENTERED) or _is_runners(value))
        level = gc.get_referents(*(value for value in new.values() if is_entered[type(value)]))
    return held
