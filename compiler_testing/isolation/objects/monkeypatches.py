"""Monkeypatches of torch.

In torch's main namespaces and classes, every change counts. Elsewhere torch patches itself too often, so a change
counts only if a mock, or code of the tests, has replaced a function or a class.
"""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

from ..._base.gate import exists, plugin_name, resolve
from ..._base.introspection import definer, from_class, is_a, is_being_imported, namespace, was_imported
from ..._base.origin import LIBRARIES, Origin
from ..row import UNSET
from .container_row import Changes, ContainerRow
from .containers import Attributes

# These modules are watched together with their public classes.
_WITH_CLASSES = ("torch", "torch.nn", "torch.optim", "torch.fx", "torch.autograd", "torch.amp", "torch.export")
_ALONE = (
    *("torch.nn.functional", "torch.nn.init", "torch.nn.utils", "torch.nn.parallel", "torch.nn.attention"),
    *("torch.linalg", "torch.fft", "torch.special", "torch.func", "torch.random", "torch.serialization", "torch.hub"),
    *("torch.cuda", "torch.accelerator", "torch.version", "torch.distributed", "torch.utils.checkpoint"),
    *("torch.mps", "torch.backends.mps", "torch.backends.cuda"),
    *("torch.utils.data", "torch.compiler", "torch.jit", "torch._dynamo", "torch._inductor"),
)
_CLASSES = (
    *("torch.fx.proxy.TracerBase", "torch.fx.experimental.proxy_tensor.PythonKeyTracer"),
    *("torch.nn.modules.conv._ConvNd", "torch.nn.modules.batchnorm._BatchNorm"),
    *("torch.nn.parallel.DistributedDataParallel", "torch.utils.data.DataLoader"),
    "torch.optim.lr_scheduler.LRScheduler",
)
_VARIABLES = ("default_generators", "Storage")  # public, but torch's to write
_DEFINITIONS = (type, types.FunctionType, types.BuiltinFunctionType, type(functools.cache(int)))
_CAN_BE_PATCHED = 1 << 9  # the flag of a type that lives on the heap
_started_patches: list[Any] = getattr(mock._patch, "_active_patches", [])


def _is_code(value: Any) -> bool:
    return callable(value) or is_a(value, types.ModuleType) or from_class(type(value), "__get__") is not None


def _is_variable(key: str, old: Any, new: Any) -> bool:
    is_private = key.startswith("_") and not key.endswith("__")
    return key in _VARIABLES or (is_private and not (_is_code(old) or (old is UNSET and _is_code(new))))


class _Namespace(Attributes):
    """One of torch's main modules or classes. Its variables are left to torch, or to other rows."""

    def stays(self, key: Any, old: Any, new: Any) -> bool:
        if super().stays(key, old, new) or (old is not UNSET and _is_variable(key, old, new)):
            return True
        if self.or_inherited(key, UNSET) is UNSET and self.is_added_by(LIBRARIES, key, old, new):
            return True  # a new name is in nobody's way, and the library may never add it again
        if self.or_inherited(key, old) is not UNSET:
            return False
        if is_a(new, types.ModuleType):
            return self.name(key) == f"torch.{plugin_name()}"
        if not is_a(new, _DEFINITIONS) or new.__name__ != key:
            return False
        # torch defines some names when a device starts, and loads others on first use.
        return new.__module__ == self.label or ("__getattr__" in self.entries and definer(new) is Origin.TORCH)

    def is_quiet(self, key: Any, old: Any, new: Any) -> bool:
        return _is_variable(key, self.or_inherited(key, old), new) or super().is_quiet(key, old, new)

    def put(self, wanted: dict[Any, Any]) -> None:
        """Write some entries back.

        A new private variable is removed only along with a patch, as it may be a library's flag for having patched.
        """
        held = {key: (self.value(key, change), self.entries.get(key, UNSET)) for key, change in wanted.items()}
        if not all(_is_variable(key, *values) for key, values in held.items()):
            super().put(wanted)


class _Definitions(Attributes):
    """Any other module or class of torch's."""

    def stays(self, key: Any, old: Any, new: Any) -> bool:
        old = self.or_inherited(key, old)
        if old is UNSET or new is UNSET or definer(new) is not Origin.TESTS:
            return True
        if self.is_class or is_a(new, mock.NonCallableMock):
            return not _is_code(old)
        # A variable, such as the latest backend, may well hold a function of the tests.
        return not (is_a(old, _DEFINITIONS) and getattr(old, "__name__", None) == key)


def _owners() -> Iterator[tuple[str, Any]]:
    yield from ((name, sys.modules[name]) for name in _WITH_CLASSES + _ALONE if name in sys.modules)
    for name in _WITH_CLASSES:
        members = list(namespace(sys.modules.get(name)).items())
        yield from ((f"{name}.{key}", value) for key, value in members if is_a(value, type) and key[0] != "_")
    for path in _CLASSES:
        module, _, key = path.rpartition(".")
        yield path, namespace(sys.modules.get(module)).get(key)


def _is_torchs(module: object) -> bool:
    return str(module).partition(".")[0] == "torch"


_watched: set[int] = set()  # the containers keep their owners alive, so no id is reused


class _Torch(ContainerRow):
    def _watch(self, kind: type[Attributes], label: str, owner: Any) -> Attributes | None:
        if id(owner) in _watched:
            return None
        _watched.add(id(owner))
        container = kind(label, owner)
        self.add(container)
        return container

    def set(self, wanted: Changes) -> None:
        super().set(wanted)
        for patch in list(_started_patches):  # stopping a patch raises if its attribute is already deleted
            target = getattr(patch, "target", None)
            if id(target) in _watched and not patch.is_local and patch.attribute not in namespace(target):
                _started_patches.remove(patch)


class _MainNamespaces(_Torch):
    def discover(self) -> None:
        if _watched:
            return
        for label, owner in _owners():
            is_torchs_class = is_a(owner, type) and _is_torchs(owner.__module__) and "torch._C" not in owner.__module__
            if is_a(owner, types.ModuleType) or (is_torchs_class and owner.__flags__ & _CAN_BE_PATCHED):
                self._watch(_Namespace, label, owner)


class _OtherNamespaces(_Torch):
    """The rest of torch's modules, of which there are over a thousand, and its mocked classes."""

    def __init__(self) -> None:
        super().__init__()
        self._names: set[str] = set()
        self._module_count = 0

    def _discover_modules(self) -> None:
        self._module_count = len(sys.modules)
        for name in sys.modules.copy().keys() - self._names:
            module = sys.modules.get(name)
            if is_being_imported(module):
                self._module_count = 0
                continue
            self._names.add(name)
            if _is_torchs(name) and was_imported(module):
                self._watch(_Definitions, name, module)

    def _discover_mocked_classes(self) -> None:
        """Add the classes on which a ``mock.patch`` has been started. There are too many to watch them all."""
        for patch in _started_patches:
            cls: Any = getattr(patch, "target", None)
            if not is_a(cls, type) or not _is_torchs(cls.__module__):
                continue
            if container := self._watch(_Definitions, f"{cls.__module__}.{cls.__qualname__}", cls):
                for earlier in reversed(_started_patches):
                    if getattr(earlier, "target", None) is cls:
                        container.first.pop(earlier.attribute, None)
                        if earlier.is_local:
                            container.first[earlier.attribute] = earlier.temp_original
                self.look_again(container)

    def discover(self) -> None:
        _main.discover()
        if len(sys.modules) != self._module_count:
            self._discover_modules()
        if _started_patches:
            self._discover_mocked_classes()


def may_be_a_patch(pattern: str) -> bool:
    """Whether a pattern could name an attribute of a watched module or class."""
    owner, _, key = pattern.rpartition(".")
    labels = dict(_owners())
    if "*" in owner:
        return any(label.startswith(owner.partition("*")[0]) for label in labels) and owner.startswith("torch.")
    if owner not in labels:
        is_path = _is_torchs(owner) and "config" not in owner and all(map(str.isidentifier, pattern.split(".")))
        return is_path and exists(pattern) and callable(resolve(pattern))
    # A missing attribute may yet be added, but under "config" it is more likely a misspelt config key.
    return (key.isidentifier() or "*" in key) and not key.startswith("config")


_main, _others = _MainNamespaces(), _OtherNamespaces()
MONKEYPATCHES = _main.row("monkeypatches of torch", api="unittest.mock.patch")
ELSEWHERE = _others.row(MONKEYPATCHES.name, api=MONKEYPATCHES.api)
