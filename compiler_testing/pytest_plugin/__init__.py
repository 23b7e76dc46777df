"""The pytest plugin. pytest loads this in every run, so it imports no torch until a test needs isolating.

Only ``_isolation`` crosses that boundary.

PYTEST_DONT_REWRITE: this spares a warning where the package is imported before pytest starts.
"""

from __future__ import annotations

import sys
from collections.abc import Generator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import pytest

from .._options import ON_LEAK_CHOICES
from .audience import PytestAudience
from .options import FLAGS, MARKER, NAME_LISTS, is_isolated, is_subclass_of_ours
from .summary import Summary

if TYPE_CHECKING:
    from ..state.model import Cache, Setting

_AUDIENCE, _ISOLATION = "compiler-audience", "compiler-isolation"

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
        "reuse_compiled=False, isolate_subtests=False, watch_packages=()): "
        "isolate torch's state, or opt out with False",
    )
    _import_again()
    audience = PytestAudience(config)
    config.add_cleanup(audience.take_over())
    config.pluginmanager.register(audience, _AUDIENCE)
    config.pluginmanager.register(Summary(), "compiler-leak-summary")


def pytest_collection_finish(session: pytest.Session) -> None:
    if not session.config.option.collectonly:
        _isolation(session.config, session.items)  # here, importing Dynamo is on no test's clock


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    _import_again()
    _isolation(item.config, [item])  # for a marker that was added late
    return (yield)


def _isolation(config: pytest.Config, items: Sequence[pytest.Item]) -> None:
    plugins = config.pluginmanager
    if plugins.has_plugin(_ISOLATION):
        return
    if any(is_isolated(item) or is_subclass_of_ours(item, "Bracketed") for item in items):
        known = set(sys.modules)
        from .isolation import Isolation

        isolation = Isolation(plugins.get_plugin(_AUDIENCE), any(map(is_isolated, items)))  # type: ignore[arg-type]
        _imported_by_us.update({name: module for name, module in list(sys.modules.items()) if name not in known})
        config.add_cleanup(isolation.close)
        plugins.register(isolation, _ISOLATION)


def _import_again() -> None:
    if _imported_by_us and f"{__name__}.isolation" not in sys.modules:
        sys.modules.update({name: module for name, module in _imported_by_us.items() if name not in sys.modules})
