"""The pytest plugin. pytest loads this in every run, so it imports no torch until a test needs isolating.

Only ``_load_what_is_needed`` crosses that boundary.

PYTEST_DONT_REWRITE: this spares a warning where the package is imported before pytest starts.
"""

from __future__ import annotations

import sys
from collections.abc import Generator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytest

from .._base.blocks import requiring_entry
from .._base.options import ON_LEAK_CHOICES
from .options import FLAGS, MARKER, NAME_LISTS, has_own_process, is_isolated, is_subclass_of_ours
from .runner import PytestRunner
from .summary import Summary

if TYPE_CHECKING:
    from ..state.row import Cache, Setting

_RUNNER, _ISOLATION, _OWN_PROCESS = "compiler-runner", "compiler-isolation", "compiler-own-process"

# pytester forgets what a run within a run has imported, and torch's compiler cannot be imported twice.
_imported_by_us: dict[str, ModuleType] = {}


class _HookSpecs:
    @pytest.hookspec
    def pytest_compiler_extra_state(self, config: pytest.Config) -> Sequence[Setting | Cache] | None:
        """Return ``Setting`` and ``Cache`` objects for every isolated test under this conftest."""


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(_HookSpecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("compiler_testing", "isolation of torch's state")
    help_text = "run every test with empty compile caches, and restore torch's state after it"
    group.addoption("--compiler-isolate", action="store_true", help=help_text)
    group.addoption("--compiler-own-process", action="store_true", help=FLAGS["own_process"])
    group.addoption(
        "--compiler-on-leak",
        choices=ON_LEAK_CHOICES,
        help="what to do about an isolated test that leaks state (default: $COMPILER_TESTING_ON_LEAK, else warn)",
    )
    parser.addini(MARKER, help_text, type="bool", default=False)
    for name, text in NAME_LISTS.items():
        parser.addini(f"compiler_{name}", f"{text}, one name a line", type="linelist", default=[])
    for name, text in FLAGS.items():
        parser.addini(f"compiler_{name}", text, type="bool", default=False)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{MARKER}(enabled=True, on_leak=None, extra_state=(), keep_state=(), allowed_leaks=(), "
        "reuse_compiled=False, isolate_subtests=False, watch_packages=(), own_process=False): "
        "isolate torch's state, or opt out with False",
    )
    _import_again()
    runner = PytestRunner(config)
    config.add_cleanup(runner.take_over())
    config.pluginmanager.register(runner, _RUNNER)
    config.pluginmanager.register(Summary(), "compiler-leak-summary")


def pytest_collection_finish(session: pytest.Session) -> None:
    if not session.config.option.collectonly:
        _load_what_is_needed(session.config, session.items)  # here, importing Dynamo is on no test's clock


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    _import_again()
    if item.get_closest_marker(MARKER) or not item.config.pluginmanager.has_plugin(_ISOLATION):  # it may be new
        _load_what_is_needed(item.config, [item])
    return (yield)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call() -> Generator[None, object, object]:
    __tracebackhide__ = True
    with requiring_entry():
        return (yield)


def _load_what_is_needed(config: pytest.Config, items: Sequence[pytest.Item]) -> None:
    plugins, known = config.pluginmanager, None
    runner: Any = plugins.get_plugin(_RUNNER)
    items = [item for item in items if is_isolated(item) or is_subclass_of_ours(item, "Bracketed")]
    if items and not plugins.has_plugin(_ISOLATION):
        known = set(sys.modules)
        from .isolation import Isolation

        _register(config, Isolation(runner, any(map(is_isolated, items))), _ISOLATION)
    if not plugins.has_plugin(_OWN_PROCESS) and any(map(has_own_process, items)):
        known = known or set(sys.modules)
        from .own_process import OwnProcess

        _register(config, OwnProcess(config, runner), _OWN_PROCESS)
    if known:
        _imported_by_us.update({name: module for name, module in list(sys.modules.items()) if name not in known})


def _register(config: pytest.Config, plugin: Any, name: str) -> None:
    config.add_cleanup(plugin.close)
    config.pluginmanager.register(plugin, name)


def _import_again() -> None:
    if _imported_by_us and f"{__name__}.isolation" not in sys.modules:
        sys.modules.update({name: module for name, module in _imported_by_us.items() if name not in sys.modules})
