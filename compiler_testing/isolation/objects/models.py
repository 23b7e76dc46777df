"""Patches of a model that several tests share, such as one that ``setUpClass`` has built.

A patch is a change to a method, a hook or a submodule. A model's other attributes are not watched, but they are put
back along with a patch, as the patch's author may have recorded the patch in them.
"""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Mapping
from typing import Any

from torch.nn import Module
from torch.nn.utils import parametrize

from ..._base.introspection import dict_version, is_a, namespace, versions_follow_attributes
from ..row import UNSET
from ..table import Table
from .container_row import Changes, ContainerRow
from .containers import Attributes, Container, UnversionedAttributes

NAMES = "shared model *"
_TENSORS = ("_parameters", "_buffers")
_CLASS = "__class__"
_MAX_ITEMS = 100


class _ModelPart(Container):
    """A dict of a module's submodules, parameters, buffers or hooks."""

    has_order = True

    def __init__(self, module: Container, entries: Any, kind: str) -> None:
        super().__init__(module.label, entries)
        self.module, self._kind = module, kind

    def name(self, key: Any) -> str:
        return f"{self.label}.{self._kind if self._kind.endswith('hooks') else key}"

    def is_quiet(self, key: Any, old: Any, new: Any) -> bool:
        is_lazy = "_initialize_hook" in self.module.first  # a lazy module drops its hooks once it has its weights
        return self._kind in _TENSORS or (is_lazy and new is UNSET)


class _ParametrizedClass(Attributes):
    """The class that torch makes for one module, with a property for each tensor that is parametrized."""

    def stays(self, key: Any, old: Any, new: Any) -> bool:
        return False

    def is_quiet(self, key: Any, old: Any, new: Any) -> bool:
        return True


class _Attributes(UnversionedAttributes):
    """The attributes of a module, and its class."""

    def __init__(self, label: str, owner: Any) -> None:
        super().__init__(label, owner)
        self.has_version = versions_follow_attributes()

    def read(self) -> dict[Any, Any]:
        return super().read() | {_CLASS: type(self.owner)}

    def write(self, key: Any, value: Any) -> None:
        if key == _CLASS:
            object.__setattr__(self.owner, key, value)
        else:
            super().write(key, value)

    def is_quiet(self, key: Any, old: Any, new: Any) -> bool:
        is_method = key != _CLASS and (callable(old) or callable(new))
        return not is_method or super().is_quiet(key, old, new)


class _Model(ContainerRow):
    def watch(self, label: str, module: Any, seen: set[int]) -> None:
        if id(module) in seen:
            return
        seen.add(id(module))
        own, attributes = namespace(module), _Attributes(label, module)
        self.add(attributes)
        if type(module).__module__ == parametrize.__name__:
            self.add(_ParametrizedClass(label, type(module)))
        for key, value in list(own.items()):
            if is_a(value, dict) and (key in ("_modules", *_TENSORS) or str(key).endswith("hooks")):
                self.add(_ModelPart(attributes, value, key))
        for key, child in list(own["_modules"].items()) if is_a(own.get("_modules"), dict) else ():
            if child is not None:
                self.watch(f"{label}.{key}", child, seen)

    def follow(self, container: Container) -> None:
        if isinstance(container, _ModelPart):  # a parametrization comes with a new class, which no dict shows
            container.module.look()
            self._changed[container.module] = None

    def get(self) -> Changes:
        """Return all changes if any is a patch, or else only changes of the training mode, which each test chooses."""
        changes = super().get()
        for (container, key), now in changes.items():
            if not container.is_quiet(key, container.value(key, None), now.value):
                return changes
        return {place: now for place, now in changes.items() if place[1] == "training"}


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
    """List the attributes of a class that are not functions. Cached, as each of thousands of tests may ask."""
    return [name for name, value in namespace(cls()).items() if type(value) is not types.FunctionType]


def models_of_class(cls: type) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        if not base.__module__.startswith(("compiler_testing.", "unittest.", "expecttest", "builtins")):
            members = namespace(base)
            names = _variable_names(weakref.ref(base), dict_version()(members))
            found |= models_in({name: members.get(name) for name in names})
    return {f"{cls.__qualname__}.{name}": model for name, model in found.items()}


def table_of(models: Mapping[str, Any]) -> Table:
    """Make a table of some models for one test. Tables are not reused, as that would keep the models alive."""
    rows, seen = [], set[int]()
    for name, module in models.items():
        model = _Model()
        model.watch(NAMES.replace("*", name), module, seen)
        rows.append(model.row("shared models"))
    return Table(rows)
