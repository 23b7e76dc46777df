"""Finding the tensors and other parts inside arbitrary values."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch

Parts = list[tuple[str, Any]]

# Objects of these packages belong to the process, not to a test's data: loggers, files, fixtures.
_FOREIGN = {*sys.stdlib_module_names, "_pytest", "compiler_testing", "numpy", "torch"}
_DATA_HOLDERS = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, types.SimpleNamespace)
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")


def has_own_attributes(value: Any) -> bool:
    """Whether a value is an instance whose attributes are the user's data."""
    if isinstance(value, _DATA_HOLDERS):
        return True
    if isinstance(value, torch.Tensor | type | types.ModuleType) or not hasattr(value, "__dict__"):
        return False
    return type(value).__module__.partition(".")[0] not in _FOREIGN


def parts(value: Any) -> Parts | None:
    """The direct parts of a value, each with the text that leads to it, or None for a leaf."""
    if isinstance(value, Mapping) and not isinstance(value, types.MappingProxyType):
        # A key that is a tensor, as in an optimizer's state, would put its values in the path.
        keys = (f"tensor {place}" if isinstance(key, torch.Tensor) else repr(key) for place, key in enumerate(value))
        return [(f"[{key}]", item) for key, item in zip(keys, value.values(), strict=True)]
    if isinstance(value, list | tuple | deque):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type | torch.nn.Module):
        return [(f".{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    if not has_own_attributes(value):
        return None
    attributes = dict(vars(value))
    if isinstance(value, torch.nn.Module):
        members = {name: item for table in _MODULE_TABLES for name, item in attributes[table].items()}
        own = {name: item for name, item in attributes.items() if name not in _module_internals()}
        return [(f".{name}", item) for name, item in (members | own).items()]
    # Private attributes often lead to frameworks, as in a TestCase; tensors there are still data.
    return [(f".{k}", item) for k, item in attributes.items() if k[:1] != "_" or isinstance(item, torch.Tensor)]


@functools.cache
def _module_internals() -> set[str]:
    return set(vars(torch.nn.Module())) - {"training"}


def global_names(fn: types.FunctionType) -> list[str]:
    def names(code: types.CodeType) -> Iterator[str]:
        yield from code.co_names
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                yield from names(constant)

    return [name for name in dict.fromkeys(names(fn.__code__)) if name in fn.__globals__]


def is_users_function(value: Any) -> bool:
    if not inspect.isfunction(value):
        return False
    package = str(value.__globals__.get("__name__")).partition(".")[0]
    return package not in _FOREIGN and "site-packages" not in value.__code__.co_filename


def captured(value: Any) -> Parts:
    """What a callable reaches without being passed it."""
    if inspect.ismethod(value):
        return [("", value.__self__), ("", value.__func__)]
    if isinstance(value, functools.partial):
        return [("", value.func), (".args", value.args), (".keywords", value.keywords)]
    if not inspect.isfunction(value):
        return []
    found: Parts = [("", value.__wrapped__)] if hasattr(value, "__wrapped__") else []
    if is_users_function(value):
        found += [(f":{name}", value.__globals__[name]) for name in global_names(value)]
        found += [(":defaults", value.__defaults__), (":defaults", value.__kwdefaults__)]
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                found.append((f":{name}", cell.cell_contents))
    return found


def reachable(roots: Mapping[str, Any], captures: bool = True) -> Iterator[tuple[str, Any]]:
    """Each object that can be reached from the roots, once, with its shortest path.

    Without ``captures``, the variables of plain functions are left out.
    """
    seen: dict[int, Any] = {}
    queue = deque(roots.items())
    while queue:
        path, value = queue.popleft()
        if id(value) not in seen:
            seen[id(value)] = value
            yield path, value
            follow = captures or not inspect.isfunction(value)
            queue.extend((path + step, part) for step, part in (parts(value) or []) + captured(value) * follow)


def leaves(value: Any, path: str, _parents: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The leaves of a value by path. A container appears as its type, so that structure is compared too."""
    inside = parts(value)
    if inside is None:
        yield path, value
    elif id(value) not in _parents:
        yield path, type(value)
        for step, part in inside:
            yield from leaves(part, path + step, (*_parents, id(value)))


def tensors(roots: Mapping[str, Any], captures: bool = True) -> dict[str, torch.Tensor]:
    return {path: value for path, value in reachable(roots, captures) if isinstance(value, torch.Tensor)}
