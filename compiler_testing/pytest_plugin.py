"""The pytest plugin's options and summary. It is off, and imports no torch, until it is asked for."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from ._findings import ON_LEAK_CHOICES, list_leaks

MARKER = "compiler_isolate"
_MARKER_OPTIONS = ("enabled", "on_leak", "extra_state")
_ISOLATION = "compiler-isolation"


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


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{MARKER}(enabled=True, on_leak=None, extra_state=()): isolate torch's state, or opt out with False",
    )
    config.pluginmanager.register(_Summary(), "compiler-leak-summary")


def _for_all(config: pytest.Config) -> bool:
    return bool(config.option.compiler_isolate or config.getini(MARKER))


def _options(item: pytest.Item) -> dict[str, Any] | None:
    """The arguments of a test's scope, or None. The closest marker wins, and ``extra_state`` adds up."""
    enabled, on_leak, extra_state = _for_all(item.config), None, []
    for marker in reversed(list(item.iter_markers(MARKER))):
        given = dict(zip(("enabled",), marker.args, strict=False)) | dict(marker.kwargs)
        valid = len(marker.args) <= 1 and given.keys() <= set(_MARKER_OPTIONS)
        enabled, on_leak = given.get("enabled", True), given.get("on_leak") or on_leak
        extra = given.get("extra_state", ())
        valid = valid and isinstance(enabled, bool) and isinstance(extra, list | tuple)
        if not valid or on_leak not in (None, *ON_LEAK_CHOICES):
            pytest.fail(
                f"The {MARKER} marker got {marker.args} and {marker.kwargs}. It takes enabled=True or False, "
                "on_leak='warn', 'fail' or 'ignore', and extra_state=[...].",
                pytrace=False,
            )
        extra_state += extra
    return {"on_leak": on_leak, "extra_state": extra_state} if enabled else None


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    config = item.config
    marker = item.get_closest_marker(MARKER)
    marked = marker is not None and False not in (*marker.args[:1], marker.kwargs.get("enabled"))
    if (_for_all(config) or config.option.compiler_on_leak or marked) and not config.pluginmanager.has_plugin(
        _ISOLATION
    ):
        from ._pytest_scopes import Isolation

        config.pluginmanager.register(Isolation(config, _options), _ISOLATION)
    return (yield)


class _Summary:
    """Leaks ride on test reports, which is how they get here from pytest-xdist's workers."""

    def __init__(self) -> None:
        self.leaks: list[dict[str, Any]] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.leaks += getattr(report, "compiler_leaks", ())

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.leaks:
            terminalreporter.section("compiler state leaks", yellow=True)
            for line in list_leaks(self.leaks):
                terminalreporter.line(line)
