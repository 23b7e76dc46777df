"""Entries of ``sys.modules`` that are stubs or have replaced an earlier module, and evicted modules of torch's."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Iterator
from os import F_OK, access  # taken now, as a test may mock what os.path calls
from typing import Any
from unittest.mock import NonCallableMock

import torch

from ..._base.gate import plugin_name
from ..._base.introspection import dict_version, is_a, is_being_imported, namespace, was_imported
from ..row import UNSET, Change, Described, Leak
from .container_row import ContainerRow
from .containers import Container

EVICTED = "sys.modules['torch.*']"
_PROBED = {"triton", "numpy", "optree", "einops", "onnx", "tqdm", "dill", "torch_xla"}  # by importing Dynamo


def _is_stub(name: str, module: Any) -> bool:
    if not is_a(module, types.ModuleType):
        return True
    own = namespace(module)
    has_source = was_imported(module) or "__builtins__" in own or access(str(own.get("__file__")), F_OK)
    is_alias = was_imported(module) and namespace(own["__spec__"]).get("name") != name
    is_torchs = name.startswith("torch._C.") or name == f"torch.{plugin_name()}"  # a device registers only once
    return (is_alias or not (has_source or is_being_imported(module))) and not is_torchs


@contextlib.contextmanager
def stubs_set_aside() -> Iterator[None]:
    """Hide the stubs of optional packages and the mocks of torch's submodules, which break Dynamo's import."""
    real = {name.partition(".")[0] for name, module in list(sys.modules.items()) if was_imported(module)}
    names = [name for name in list(sys.modules) if name.partition(".")[0] in _PROBED - real and sys.modules[name]]
    mocked = [name for name, value in vars(torch).items() if is_a(value, NonCallableMock)]
    attributes = {name: vars(torch)[name] for name in mocked if f"torch.{name}" in sys.modules}
    stubs = {name: sys.modules.pop(name) for name in names}
    vars(torch).update({name: sys.modules[f"torch.{name}"] for name in attributes})
    try:
        yield
    finally:
        sys.modules.update(stubs)
        vars(torch).update(attributes)


class _Modules(Container):
    """``sys.modules``. Importing or dropping a module is no change, unless torch needs the dropped module."""

    def __init__(self) -> None:
        super().__init__("sys.modules", sys.modules)
        self.settled = {name for name, module in self.first.items() if was_imported(module)}
        #: The modules that torch has imported from other packages. torch would go on using them beside a second copy.
        self.torchs_imports: set[str] = set()

    def _torch_needs(self, name: str) -> bool:
        return name in self.settled and (name.partition(".")[0] == "torch" or name in self.torchs_imports)

    def name(self, key: Any) -> str:
        return EVICTED if self._torch_needs(key) and key not in self.entries else super().name(key)

    def leaks(self, before: dict[Any, Any], after: dict[Any, Any]) -> Iterator[Leak]:
        """Yield the leaks. Modules are evicted by the hundred, so all evictions make a single leak."""
        evicted = [name for name, ref in after.items() if ref.value is UNSET and before.get(name) != ref]
        if evicted:
            yield Leak(EVICTED, Described(f"{len(evicted)} module(s), such as {max(evicted)}"), UNSET)
        others = [{name: ref for name, ref in side.items() if name not in evicted} for side in (before, after)]
        yield from super().leaks(*others)

    def stays(self, key: Any, old: Any, new: Any) -> bool:
        if new is UNSET:  # a stub may yet replace a settled module, which must then be restored
            return key not in self.settled
        return not _is_stub(key, new) and key not in self.settled

    def look(self) -> None:
        super().look()
        self.changes = {
            name: ref for name, ref in self.changes.items() if ref.value is not UNSET or self._torch_needs(name)
        }

    def write(self, key: Any, value: Any) -> None:
        package, _, name = key.rpartition(".")
        members = namespace(self.entries.get(package))
        if value is not UNSET and members.get(name, UNSET) is self.entries.get(key):  # as a second import left it
            members[name] = value
        super().write(key, value)

    def is_quiet(self, key: Any, old: Any, new: Any) -> bool:
        is_pyfakefs = type(new).__module__.startswith("pyfakefs.")  # pyfakefs leaves an unused module behind
        return is_pyfakefs or key not in self.entries


class _ModulesRow(ContainerRow):
    def __init__(self) -> None:
        super().__init__()
        self.container: _Modules | None = None

    def discover(self) -> None:
        if self.container is None:
            self.container = _Modules()
            self.add(self.container)

    def settle(self) -> None:
        """Accept the modules imported so far as every test's starting point. Call this while no test is running."""
        container = self.container
        if container and dict_version()(container.entries) != self._versions[0]:
            with self._lock:
                new = {
                    name: module for name, module in container.read().items() if container.first.get(name) is not module
                }
                imported = {name: module for name, module in new.items() if was_imported(module)}
                container.first |= {name: module for name, module in imported.items() if name not in container.changes}
                container.settled.update(imported)

    def hold(self, name: str) -> None:
        """Note that torch has imported a module, which therefore has to stay."""
        container, module = self.container, sys.modules.get(name)
        if container and name not in container.settled and was_imported(module):
            with self._lock:
                container.first[name] = module
                container.settled.add(name)
                container.torchs_imports.add(name)


_modules_row = _ModulesRow()
settle, hold = _modules_row.settle, _modules_row.hold
MODULES = _modules_row.row("sys.modules", entry_names="sys.modules['*']", api="sys.modules")


def is_second_import(change: Change) -> bool:
    """Whether a change replaces a settled module with a fresh import of the same name."""
    if change.row is not MODULES:
        return False
    container, name = change.key
    return name in container.settled and was_imported(sys.modules.get(name)) and not _is_stub(name, sys.modules[name])
