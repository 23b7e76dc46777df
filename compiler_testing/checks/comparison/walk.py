"""Finding the tensors and other parts inside arbitrary values, and the state that a callable keeps."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import inspect
import sys
import types
import unittest
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ..._base import introspection
from ..._base.introspection import is_foreign
from ..._base.origin import Origin, origin
from . import internals

Parts = list[tuple[str, Any]]

MAX_DEPTH = 200
#: The root of the paths into a model's own state.
MODEL = "model"

_DATA_IN_TORCH = ("torch.amp.", "torch.distributions.", "torch.nn.", "torch.optim.")
_DATA_HOLDERS = (torch.nn.Module, torch.optim.Optimizer, types.SimpleNamespace)
_NEVER_HOLDERS = (torch.Tensor, type, types.ModuleType, enum.Enum, str, bytes, int, float)
_PLAIN_KEYS = (str, bytes, int, float, type(None), enum.Enum, torch.dtype, torch.device)
_CODE = (type, types.FunctionType, types.ModuleType)
_OF_EVERY_TEST = frozenset(vars(unittest.TestCase()))


class Converted:
    """Stands for a model whose state another module may have taken over, as ``torch.jit.script`` makes one do."""

    def __init__(self, model: torch.nn.Module, result: Any, made: dict[int, Converted] | None = None) -> None:
        self.model, self._result = model, result
        self._made = {} if made is None else made  # a submodule that is used twice stays one object

    def attributes(self) -> dict[str, Any]:
        """Return the model's attributes, each with the value that the result has for it now."""
        found = internals.module_attributes(self.model)
        for name, own in found.items():
            theirs = getattr(self._result, name, own)
            if isinstance(own, torch.nn.Module):
                found[name] = self._made.setdefault(id(own), Converted(own, theirs, self._made))
            elif type(theirs) is type(own) or isinstance(own, torch.Tensor | int | float | dict | None):
                found[name] = theirs
        return found


def is_in_model(path: str) -> bool:
    return path.startswith(MODEL)


def too_deep(path: str) -> ValueError:
    return ValueError(
        f"{path[:60]}... is nested too deeply to compare: the limit is {MAX_DEPTH} levels, and what copy.deepcopy can "
        "follow within Python's recursion limit. Check a function that takes and returns only the tensors."
    )


def _is_installed_module(module: object) -> bool:
    file = getattr(sys.modules.get(str(module)), "__dict__", {}).get("__file__")
    return isinstance(file, str) and origin(file) is Origin.INSTALLED


def is_users(module: object) -> bool:
    """Whether the module of this name is part of the project under test, as opposed to an installed package."""
    return not is_foreign(module) and not _is_installed_module(module)


def is_installed_object(value: Any) -> bool:
    """Whether this is an instance of an installed package's class, and no model or optimizer."""
    module = type(value).__module__
    return not is_foreign(module) and not isinstance(value, _DATA_HOLDERS) and _is_installed_module(module)


def is_kernel(value: Any) -> bool:
    """Whether this is one of Triton's objects, which is code however much it caches."""
    return str(type(value).__module__).partition(".")[0] == "triton"


def slots(value: Any) -> dict[str, Any]:
    """Return the descriptors of an instance's slots, by name."""
    return introspection.slots(type(value))


def has_own_attributes(value: Any) -> bool:
    """Whether a value is an instance whose attributes are the user's data."""
    module = type(value).__module__
    if isinstance(value, (*_DATA_HOLDERS, Converted)):
        return True
    if isinstance(value, _NEVER_HOLDERS) or (is_foreign(module) and not str(module).startswith(_DATA_IN_TORCH)):
        return False
    return hasattr(value, "__dict__") or bool(slots(value))


def _attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, Converted):
        return value.attributes()
    if isinstance(value, torch.nn.Module):
        return internals.module_attributes(value)
    found = dict(getattr(value, "__dict__", {}))
    for name, slot in slots(value).items():
        with contextlib.suppress(AttributeError):  # not assigned yet
            found[name] = slot.__get__(value)
    if isinstance(value, unittest.TestCase):
        return {name: item for name, item in found.items() if name not in _OF_EVERY_TEST}
    return internals.without_cached_values(value, found)


def _key(key: Any, place: int) -> str:
    """Give a key as it stands in a path.

    Other keys, such as the tensors in an optimizer's state, print differently in each run.
    """
    is_plain = all(isinstance(item, _PLAIN_KEYS) for item in (key if isinstance(key, tuple) else [key]))
    return repr(key) if is_plain else f"{type(key).__name__} {place}"


def key_names(mapping: Mapping[Any, Any]) -> list[str]:
    return [_key(key, place) for place, key in enumerate(mapping)]


def parts(value: Any) -> Parts | None:
    """Return the direct parts of a value, each with the text that leads to it, or None for a leaf."""
    if isinstance(value, Mapping) and (isinstance(value, dict) or not has_own_attributes(value)):
        is_process_wide = not isinstance(value, dict) and type(value).__module__ != "collections"
        return None if is_process_wide else [(f"[{_key(key, n)}]", item) for n, (key, item) in enumerate(value.items())]
    if isinstance(value, list | tuple | deque):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if has_own_attributes(value):
        return [(f".{name}", item) for name, item in _attributes(value).items()]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(f".{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return None


@functools.lru_cache(maxsize=2**14)
def _names(code: types.CodeType) -> tuple[str, ...]:
    """Return the globals and attributes that some code names, with that of the functions in it."""
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names += _names(constant)
    return tuple(dict.fromkeys(names))


def global_variables(fn: types.FunctionType) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Return a label, the namespace and the name of each global that a function may use, also as ``module.name``."""
    if not is_users(fn.__globals__.get("__name__")):
        return
    names = _names(fn.__code__)
    for name in names:
        if name in fn.__globals__:
            yield name, fn.__globals__, name
            held = fn.__globals__[name]
            if isinstance(held, types.ModuleType) and is_users(held.__name__):
                yield from ((f"{name}.{inner}", vars(held), inner) for inner in names if inner in vars(held))


def closure(fn: types.FunctionType) -> dict[str, types.CellType]:
    """Return the variables that are assigned so far."""
    found = {}
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            _ = cell.cell_contents
            found[name] = cell
    return found


def is_users_class(value: Any) -> bool:
    """Whether a class belongs to the project under test.

    A test class is left out, as its methods lead to all that its module has.
    """
    return (
        isinstance(value, type) and is_users(value.__module__) and not issubclass(value, unittest.TestCase | enum.Enum)
    )


def class_attributes(cls: type) -> dict[str, Any]:
    return {name: item for name, item in vars(cls).items() if name == "__call__" or not name.startswith("__")}


def _of_function(fn: types.FunctionType) -> Parts:
    if is_foreign(fn.__globals__.get("__name__")):
        return [(".__wrapped__", fn.__wrapped__)] if hasattr(fn, "__wrapped__") else []
    return [
        *((f":{name}", cell.cell_contents) for name, cell in closure(fn).items()),
        *((f":{label}", namespace[name]) for label, namespace, name in global_variables(fn)),
        *((f".{name}", item) for name, item in vars(fn).items()),
        *((f".{name}", defaults) for name in ("__defaults__", "__kwdefaults__") if (defaults := getattr(fn, name))),
    ]


def captured(value: Any) -> Parts:
    """Return what a callable reaches without being passed it."""
    if isinstance(value, Converted):
        return captured(value.model)
    if inspect.ismethod(value):
        return [("", value.__self__), (f".{getattr(value, '__name__', '__func__')}", value.__func__)]
    if inspect.isbuiltin(value):  # such as the add_ of a tensor
        return [("", value.__self__)]
    if inspect.isfunction(value):
        return _of_function(value)
    if isinstance(value, functools.partial):
        return [("", value.func), (".args", value.args), (".keywords", value.keywords)]
    if isinstance(value, staticmethod | classmethod):
        return [("", value.__func__)]
    if isinstance(value, property):
        return [("", value.fget)]
    if isinstance(value, torch.Tensor):
        return internals.hooks(value)
    if is_users_class(value):
        return [(".__bases__", value.__bases__), *((f".{k}", item) for k, item in class_attributes(value).items())]
    return internals.hooks(value) + ([(".__class__", type(value))] if is_users_class(type(value)) else [])


def edges(roots: Mapping[str, Any], is_leaf: Callable[[str, Any], bool] | None = None) -> Iterator[tuple[str, Any]]:
    """Return each way to each object that can be reached from the roots, shortest first. An object is entered once."""
    seen: dict[int, Any] = {}
    queue = deque((path, value, 0) for path, value in roots.items())
    while queue:
        path, value, depth = queue.popleft()
        if depth > MAX_DEPTH:
            raise too_deep(path)
        yield path, value
        if id(value) in seen or isinstance(value, _PLAIN_KEYS) or (is_leaf and is_leaf(path, value)):
            continue
        seen[id(value)] = value
        inside = _of_function(value) if inspect.isfunction(value) else (parts(value) or []) + captured(value)
        for step, part in inside:
            # Most edges of a large project lead to a function or a class that has been entered, and add nothing.
            if not (id(part) in seen and isinstance(part, _CODE)):
                queue.append((path + step, part, depth + 1))


def reachable(roots: Mapping[str, Any]) -> list[Any]:
    return list({id(value): value for _, value in edges(roots)}.values())


def tensors(roots: Mapping[str, Any]) -> list[torch.Tensor]:
    return [value for value in reachable(roots) if isinstance(value, torch.Tensor)]


def outermost_modules(roots: Mapping[str, Any]) -> list[torch.nn.Module]:
    """List the modules that can be reached, less those that are a part of another."""
    modules = [value for value in reachable(roots) if isinstance(value, torch.nn.Module)]
    inner = {part for module in modules for part in module.children()}
    return [module for module in modules if module not in inner]


def _as_returned(value: Any) -> Parts | None:
    """Return the parts by which an output is judged.

    A function is made anew by each run, so those are what it holds.
    """
    if inspect.isfunction(value) and value.__closure__ and not is_foreign(value.__globals__.get("__name__")):
        held = [(f":{name}", cell.cell_contents) for name, cell in closure(value).items()]
        return [(".__code__", value.__code__), *held]
    if inspect.ismethod(value):
        return [(".__func__", value.__func__), (".__self__", value.__self__)]
    if isinstance(value, functools.partial):
        return [(".func", value.func), (".args", value.args), (".keywords", value.keywords)]
    if isinstance(value, dict | list | tuple | deque | torch.Tensor):
        return parts(value)
    return internals.pytree_contents(value) or parts(value)


class Node(NamedTuple):
    """A part of an output."""

    value: Any
    #: For each step into a container, the path of the node that it leads to. A leaf has None.
    links: dict[str, str] | None


def output_nodes(output: Any) -> dict[str, Node]:
    """Return the parts of an output by path. An object is entered once, at its shortest path."""
    nodes: dict[str, Node] = {}
    entered: dict[int, str] = {id(output): "output"}
    queue = deque([("output", output, _as_returned(output), 0)])
    while queue:
        path, value, inside, depth = queue.popleft()
        if depth > MAX_DEPTH:
            raise too_deep(path)
        links = {}
        for step, part in inside or ():
            if id(part) in entered:
                links[step] = entered[id(part)]
                continue
            links[step], further = path + step, _as_returned(part)
            queue.append((path + step, part, further, depth + 1))
            if further is not None:
                entered[id(part)] = path + step
        nodes[path] = Node(value, None if inside is None else links)
    return nodes
