"""The hooks of every run. They load the rest of the plugin, and so torch, only when a test needs isolating."""

from __future__ import annotations

import sys
from collections.abc import Generator, Sequence
from types import ModuleType
from typing import Any

import pytest

from .._base.blocks import requiring_entry
from .._base.options import isolates_itself
from .options import MARKER, class_of, has_own_process, is_isolated
from .runner import PytestRunner
from .summary import Summary

_ISOLATION, _OWN_PROCESS = "compiler-isolation", "compiler-own-process"

# pytester forgets what a run within a run has imported, and torch's compiler cannot be imported twice.
_imported_by_us: dict[str, ModuleType] = {}


def _import_again() -> None:
    if not _imported_by_us.keys() <= sys.modules.keys():
        sys.modules.update({name: module for name, module in _imported_by_us.items() if name not in sys.modules})


class Loader:
    def __init__(self, config: pytest.Config) -> None:
        _import_again()
        self._config, self._runner = config, PytestRunner(config)
        config.add_cleanup(self._runner.take_over())
        config.pluginmanager.register(self._runner, "compiler-runner")
        config.pluginmanager.register(Summary(), "compiler-leak-summary")

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if not self._config.option.collectonly:
            self._load_for(session.items)  # here, importing Dynamo is on no test's clock

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if f"{__package__}.isolation" not in sys.modules:
            _import_again()
        if item.get_closest_marker(MARKER) or not self._config.pluginmanager.has_plugin(_ISOLATION):  # it may be new
            self._load_for([item])
        return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None, object, object]:
        __tracebackhide__ = True
        with requiring_entry():
            return (yield)

    def _load_for(self, items: Sequence[pytest.Item]) -> None:
        plugins, known = self._config.pluginmanager, None
        items = [item for item in items if is_isolated(item) or isolates_itself(class_of(item))]
        if items and not plugins.has_plugin(_ISOLATION):
            known = set(sys.modules)
            from .isolation import Isolation

            self._register(Isolation(self._runner, any(map(is_isolated, items))), _ISOLATION)
        if not plugins.has_plugin(_OWN_PROCESS) and any(map(has_own_process, items)):
            known = known or set(sys.modules)
            from .own_process import OwnProcess

            self._register(OwnProcess(self._config, self._runner), _OWN_PROCESS)
        if known:
            _imported_by_us.update({name: module for name, module in list(sys.modules.items()) if name not in known})

    def _register(self, plugin: Any, name: str) -> None:
        self._config.add_cleanup(plugin.close)
        self._config.pluginmanager.register(plugin, name)
