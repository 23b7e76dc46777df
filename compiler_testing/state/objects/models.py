"""Patches of a model that several tests share, such as one that ``setUpClass`` has built.

A model changes itself too, and often along with its weights, which are not restored. So only what the tests' own code
has put there is undone: a value that it defines, or an attribute that it assigns by name.
"""

from __future__ import annotations

import dis
import functools
import itertools
import sys
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from torch.nn import Module

from ..._base.origin import LIBRARIES, Origin, author
from ..row import UNSET
from ..table import Table
from .container_row import ContainerRow
from .containers import Container, UnversionedAttributes
from .introspection import definer, dict_version, has_namespace, is_a, namespace, versions_follow_attributes

NAMES = "shared model *"
_MEMBERS = ("_modules", "_parameters", "_buffers")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_COMPILED = "_compiled_call_impl"
_MAX_ITEMS = 100
_SETTERS = {"setattr", "delattr", "patch", "add_module", "set_submodule"}
_SETTERS |= {"register_module", "register_buffer", "register_parameter"}
_ANY_INDEX = "[]"


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> frozenset[str]:
    """Collect the attributes and keys that some code assigns or deletes. With a setter, any string may be one."""
    names = set()
    for before, step in itertools.pairwise(dis.get_instructions(code)):
        if step.opname in ("STORE_ATTR", "DELETE_ATTR"):
            names.add(step.argval)
        elif step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR"):
            is_key = before.opname == "LOAD_CONST" and isinstance(before.argval, str)
            names.add(before.argval if is_key else _ANY_INDEX)
    for constant in code.co_consts:
        if isinstance(constant, str) and not _SETTERS.isdisjoint(code.co_names):
            names.add(constant)
        elif isinstance(constant, types.CodeType):
            names |= _names_in(constant)
    return frozenset(names)


def _functions(members: Mapping[str, Any]) -> Iterator[types.FunctionType]:
    """Yield the functions of a test module and of its classes, but not those of its models."""
    for value in list(members.values()):
        is_model = is_a(value, type) and issubclass(value, Module)
        classes = value.__mro__ if is_a(value, type) and not is_model else ()
        for function in [value, *(item for cls in classes for item in vars(cls).values())]:
            while type(function) is types.FunctionType:
                if author(function.__globals__) is Origin.TESTS:
                    yield function
                function = vars(function).get("__wrapped__")


class _Patches(ContainerRow):
    def __init__(self, test_module: str) -> None:
        super().__init__()
        self._test_module = test_module

    @functools.cached_property
    def _assigned(self) -> set[str]:
        functions = _functions(namespace(sys.modules.get(self._test_module)))
        return {name for function in functions for name in _names_in(function.__code__)}

    def is_patch(self, key: Any, new: Any) -> bool:
        is_tests_code = callable(new) and not is_a(new, Module) and definer(new) is Origin.TESTS
        return is_tests_code or key in self._assigned


class _Part(Container):
    """A dict of a module's submodules, parameters, buffers or hooks."""

    def __init__(self, patches: _Patches, label: str, entries: Any, kind: str) -> None:
        super().__init__(label, entries)
        self._patches, self._kind = patches, kind

    def name(self, key: Any) -> str:
        return f"{self.label}.{self._kind if self._kind in _HOOKS else key}"

    def stays(self, key: Any, old: Any, new: Any) -> bool:
        if super().stays(key, old, new):
            return True
        if self._kind == "_modules" and str(key).isdigit():  # an item of a Sequential or a ModuleList
            return old is not UNSET and not self._patches.is_patch(_ANY_INDEX, new)
        return not self._patches.is_patch(key, new)


class _Attributes(UnversionedAttributes):
    """The attributes of a module, or of an object that it holds, such as its config."""

    def __init__(self, patches: _Patches, label: str, owner: Any) -> None:
        super().__init__(label, owner)
        self._patches, self.has_version = patches, versions_follow_attributes()

    def stays(self, key: Any, old: Any, new: Any) -> bool:
        if key in ("training", _COMPILED) or self._patches.is_patch(key, new):
            return Container.stays(self, key, old, new)
        return True

    def is_quiet(self, key: Any, old: Any, new: Any) -> bool:
        return key == "training" or super().is_quiet(key, old, new)  # each test chooses its mode, and that is healthy


def _is_plain_object(value: Any) -> bool:
    return not callable(value) and has_namespace(value) and definer(value) in (Origin.TESTS, *LIBRARIES)


def _containers(patches: _Patches, label: str, module: Any, seen: set[int]) -> Iterator[Container]:
    if id(module) in seen:
        return
    seen.add(id(module))
    own = namespace(module)
    yield _Attributes(patches, label, module)
    for key, value in list(own.items()):
        if key in (*_MEMBERS, *_HOOKS) and is_a(value, dict):
            yield _Part(patches, label, value, key)
        elif id(value) not in seen and _is_plain_object(value):
            seen.add(id(value))
            yield _Attributes(patches, f"{label}.{key}", value)
    for key, child in list(own["_modules"].items()) if is_a(own.get("_modules"), dict) else ():
        if child is not None:
            yield from _containers(patches, f"{label}.{key}", child, seen)


def models_in(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Find the models among some variables, also in a list, a tuple or a dict."""
    found = {}
    for name, value in variables.items():
        if is_a(value, Module):
            found[name] = value
        elif type(value) in (list, tuple, dict) and len(value) <= _MAX_ITEMS:
            items = value.items() if type(value) is dict else enumerate(value)
            found |= {f"{name}[{key!r}]": item for key, item in items if is_a(item, Module)}
    return found


@functools.lru_cache(maxsize=64)
def _variable_names(cls: weakref.ref[type], version: int) -> list[str]:
    """List the attributes of a class that are no functions. It may have thousands of tests, and each of them asks."""
    return [name for name, value in namespace(cls()).items() if type(value) is not types.FunctionType]


def models_of_class(cls: type) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        if not base.__module__.startswith(("compiler_testing.", "unittest.", "expecttest", "builtins")):
            members = namespace(base)
            names = _variable_names(weakref.ref(base), dict_version()(members))
            found |= models_in({name: members.get(name) for name in names})
    return {f"{cls.__qualname__}.{name}": model for name, model in found.items()}


def table_of(models: Mapping[str, Any], test_module: str) -> Table:
    """Make the table for one test. None is kept for the next, as it would keep the models alive."""
    patches, seen = _Patches(test_module), set[int]()
    for name, model in models.items():
        for container in _containers(patches, NAMES.replace("*", name), model, seen):
            patches.add(container)
    return Table([patches.row("shared models")])
