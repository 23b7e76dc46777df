"""The hooks of every run. They load the rest of the plugin, and so torch, only when a test needs isolating."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Generator, Sequence
from typing import Any

import pytest

from ..._base.blocks import requiring_entry
from ..._base.options import is_ours, isolates_itself
from . import importing
from .options import MARKER, class_of, has_own_process, is_isolated, isolates_all, options_of_class_or_function
from .overrides import IN_A_CHILD
from .runner import PytestRunner
from .summary import Summary
from .top_level import TopLevel

_ISOLATION, _OWN_PROCESS = "compiler-isolation", "compiler-own-process"
_NOT_ISOLATED = (
    "Tests are not isolated, as {}. "
    "If a module stubs a package at its top level, move that to a fixture, as with monkeypatch.setitem."
)


def _import_isolation() -> str | None:
    """Import what isolation needs, or say why not. The tests may need none of it, so they can still run."""
    if importing.is_torch_replaced():
        return "sys.modules['torch'] holds a stand-in"
    try:
        with importing.for_good():
            importlib.import_module(".isolation", __package__)
            importlib.import_module("...isolation.scope", __package__).prepare()
    except Exception as error:
        return f"importing torch's compiler raised {error!r}"
    return None


class Loader:
    def __init__(self, config: pytest.Config) -> None:
        importing.bring_back()
        self._config, self._runner = config, PytestRunner(config)
        config.add_cleanup(self._runner.take_over())
        config.pluginmanager.register(self._runner, "compiler-runner")
        if not (
            hasattr(config, "workerinput") or config.pluginmanager.has_plugin(IN_A_CHILD)
        ):  # which sends its events
            config.pluginmanager.register(Summary(config, self._runner), "compiler-leak-summary")
        self._collected: list[pytest.Item] = []
        self._obstacle: str | None = None

    def pytest_sessionstart(self) -> None:
        if isolates_all(self._config) and not self._config.option.collectonly:
            self._register(TopLevel(self._config, self._runner), "compiler-top-level")

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._collected.append(item)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if not self._config.option.collectonly:
            self._load_survey(session.items)
            self._load_for(session.items)  # here, importing Dynamo is on no test's clock

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if not any(f"{__package__}.{name}" in sys.modules for name in ("isolation", "survey")):
            importing.bring_back()
        if item.get_closest_marker(MARKER) or not self._config.pluginmanager.has_plugin(_ISOLATION):  # it may be new
            self._load_for([item])
        return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None, object, object]:
        __tracebackhide__ = True
        with requiring_entry():
            return (yield)

    def _load_survey(self, items: Sequence[pytest.Item]) -> None:
        is_asked_for = self._config.option.compiler_survey or self._config.getini("compiler_survey")
        with_options = [
            item for item in items if is_asked_for or is_ours(class_of(item)) or item.get_closest_marker(MARKER)
        ]
        if any(options_of_class_or_function(item).survey for item in with_options):
            with importing.for_good():
                from .survey import SurveyHooks

                self._config.pluginmanager.register(SurveyHooks(self._runner, with_options), "compiler-survey")

    def _load_for(self, items: Sequence[pytest.Item]) -> None:
        plugins = self._config.pluginmanager
        items = [item for item in items if is_isolated(item) or isolates_itself(class_of(item))]
        if items and not plugins.has_plugin(_ISOLATION):
            self._obstacle = self._obstacle or _import_isolation()
            if self._obstacle:
                self._runner.notify(_NOT_ISOLATED.format(self._obstacle))
                return
            from .isolation import Isolation

            self._register(Isolation(self._runner, any(map(is_isolated, items)), self._collected), _ISOLATION)
        if not plugins.has_plugin(_OWN_PROCESS) and any(map(has_own_process, items)):
            with importing.for_good():
                from .own_process import OwnProcesses

                self._register(OwnProcesses(self._config, self._runner), _OWN_PROCESS)

    def _register(self, plugin: Any, name: str) -> None:
        self._config.add_cleanup(plugin.close)
        self._config.pluginmanager.register(plugin, name)
