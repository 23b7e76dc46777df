"""Entries of ``sys.modules`` that are stubs, or that have replaced a module from before the tests."""

from __future__ import annotations

import sys
import types
from os import F_OK, access  # taken now, as a test may mock what os.path calls
from typing import Any

from ..._torch import plugin_name
from ..row import UNSET, Change
from .container_row import ContainerRow
from .containers import Container
from .introspection import dict_version, is_a, is_being_imported, namespace, was_imported


def _is_stub(name: str, module: Any) -> bool:
    if not is_a(module, types.ModuleType):
        return True
    own = namespace(module)
    has_source = was_imported(module) or "__builtins__" in own or access(str(own.get("__file__")), F_OK)
    is_alias = was_imported(module) and namespace(own["__spec__"]).get("name") != name
    is_torchs = name.startswith("torch._C.") or name == f"torch.{plugin_name()}"  # a device registers only once
    return (is_alias or not (has_source or is_being_imported(module))) and not is_torchs


class _Modules(Container):
    """Modules come and go as tests import and drop them, which is no change."""

    def __init__(self) -> None:
        super().__init__("sys.modules", sys.modules)
        self.settled = {name for name, module in self.first.items() if was_imported(module)}

    def stays(self, key: Any, old: Any, new: Any) -> bool:
        if new is UNSET:  # a stub may yet take the place of a settled module, which is then to come back
            return key not in self.settled
        return not _is_stub(key, new) and key not in self.settled

    def look(self) -> None:
        super().look()
        self.changes = {name: ref for name, ref in self.changes.items() if ref.value is not UNSET}

    def write(self, key: Any, value: Any) -> None:
        package, _, name = key.rpartition(".")
        members = namespace(self.entries.get(package))
        if value is not UNSET and members.get(name, UNSET) is self.entries.get(key):  # as a second import left it
            members[name] = value
        super().write(key, value)

    def is_quiet(self, key: Any, old: Any, new: Any) -> bool:
        is_pyfakefs = type(new).__module__.startswith("pyfakefs.")  # it forgets one of its own, which nobody imports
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
        """Take what has been imported for given, as every test would find it alone. Call it when none is running."""
        container = self.container
        if container and dict_version()(container.entries) != self._versions[0]:
            with self._lock:
                new = {
                    name: module for name, module in container.read().items() if container.first.get(name) is not module
                }
                imported = {name: module for name, module in new.items() if was_imported(module)}
                container.first |= {name: module for name, module in imported.items() if name not in container.changes}
                container.settled.update(imported)


_modules_row = _ModulesRow()
settle = _modules_row.settle
MODULES = _modules_row.row("sys.modules", entry_names="sys.modules['*']", api="sys.modules")


def is_second_import(change: Change) -> bool:
    """Whether a change is a module that was imported anew taking the place of a settled one."""
    if change.row is not MODULES:
        return False
    container, name = change.key
    return name in container.settled and was_imported(sys.modules.get(name)) and not _is_stub(name, sys.modules[name])
