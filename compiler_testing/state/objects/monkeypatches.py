"""Monkeypatches of torch's main namespaces and classes."""

from __future__ import annotations

import sys
import types
from collections.abc import Iterator
from typing import Any

from ..._base.origin import Origin, origin
from ..._torch import plugin_name
from ..row import UNSET
from .container_row import ContainerRow
from .containers import Attributes
from .introspection import from_class, is_a, namespace

# Watched with the public classes in them.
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
_CAN_BE_PATCHED = 1 << 9  # the flag of a type that lives on the heap


def _is_code(value: Any) -> bool:
    return callable(value) or is_a(value, types.ModuleType) or from_class(type(value), "__get__") is not None


def _is_variable(key: str, old: Any, new: Any) -> bool:
    is_private = key.startswith("_") and not key.endswith("__")
    return key in _VARIABLES or (is_private and not (_is_code(old) or (old is UNSET and _is_code(new))))


class _Namespace(Attributes):
    """torch's own variables are left to it, or to other rows."""

    def stays(self, key: Any, old: Any, new: Any) -> bool:
        if super().stays(key, old, new) or (old is not UNSET and _is_variable(key, old, new)):
            return True
        if self.or_inherited(key, old) is not UNSET:
            return False
        if type(new) is types.FunctionType and origin(new.__code__.co_filename) is Origin.INSTALLED:
            return True  # an installed library has added a function, which is in nobody's way
        is_device_module = is_a(new, types.ModuleType) and self.name(key) == f"torch.{plugin_name()}"
        is_loaded_lazily = "__getattr__" in self.entries and is_a(new, type | types.FunctionType)
        return is_device_module or (
            is_loaded_lazily and str(new.__module__).startswith("torch.") and new.__name__ == key
        )

    def is_quiet(self, key: Any, old: Any, new: Any) -> bool:
        return _is_variable(key, self.or_inherited(key, old), new) or super().is_quiet(key, old, new)

    def put(self, wanted: dict[Any, Any]) -> None:
        """Write some entries back.

        A new private variable goes only with a patch: it may be what tells a library that it has made that.
        """
        held = {key: (self.value(key, change), self.entries.get(key, UNSET)) for key, change in wanted.items()}
        if not all(_is_variable(key, *values) for key, values in held.items()):
            super().put(wanted)


def _owners() -> Iterator[tuple[str, Any]]:
    yield from ((name, sys.modules[name]) for name in _WITH_CLASSES + _ALONE if name in sys.modules)
    for name in _WITH_CLASSES:
        members = list(namespace(sys.modules.get(name)).items())
        yield from ((f"{name}.{key}", value) for key, value in members if is_a(value, type) and key[0] != "_")
    for path in _CLASSES:
        module, _, key = path.rpartition(".")
        yield path, namespace(sys.modules.get(module)).get(key)


class _Torch(ContainerRow):
    is_loaded = False

    def discover(self) -> None:
        if self.is_loaded:
            return
        self.is_loaded, seen = True, set()
        for label, owner in _owners():
            is_torchs_class = (
                is_a(owner, type) and owner.__module__.startswith("torch") and "torch._C" not in owner.__module__
            )
            is_wanted = is_a(owner, types.ModuleType) or (is_torchs_class and owner.__flags__ & _CAN_BE_PATCHED)
            if is_wanted and id(owner) not in seen:
                seen.add(id(owner))
                self.add(_Namespace(label, owner))


def may_be_a_patch(pattern: str) -> bool:
    """Whether a name could be that of an attribute of something that is watched."""
    owner, _, key = pattern.rpartition(".")
    labels = dict(_owners())
    if "*" in owner:
        return any(label.startswith(owner.partition("*")[0]) for label in labels) and owner.startswith("torch.")
    # What is not there yet may be added, but that cannot be told from a misspelt name of a config module.
    return owner in labels and (key.isidentifier() or "*" in key) and not key.startswith("config")


MONKEYPATCHES = _Torch().row("monkeypatches of torch", api="unittest.mock.patch")
