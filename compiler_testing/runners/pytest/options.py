"""A test's options: those of the ini file, then of its class, then of its markers from the outside in."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from ..._base.options import OPTION_NAMES, Options, attributes_of, beside, is_ours, may_fork
from ...report.runner import choose_on_leak

MARKER = "compiler_isolate"
_SWITCHES = (MARKER, "compiler_own_process")
NAME_LISTS = {
    "keep_state": "state that is not restored, cleared or reported",
    "allowed_leaks": "state that is restored without a report",
    "watch_packages": "packages whose own state is watched",
    "survey": "packages whose modules and functions are checked compiled and exported, with the tests' own calls",
}
FLAGS = {
    "reuse_compiled": "let the tests of a module share compiled code",
    "isolate_subtests": "isolate each subtest too",
    "own_process": "run every test isolated, and in a process of its own",
}


def class_of(item: pytest.Item) -> Any:
    return getattr(item, "cls", None)


def _enables(marker: pytest.Mark) -> Any:
    return marker.kwargs.get("enabled", marker.args[0] if marker.args else True)


def isolates_all(config: pytest.Config) -> bool:
    return any(getattr(config.option, name) or config.getini(name) for name in _SWITCHES)


def is_isolated(item: pytest.Item) -> bool:
    marker = item.get_closest_marker(MARKER)
    return isolates_all(item.config) if marker is None else _enables(marker) is not False


def _markers(node: pytest.Item | pytest.Collector) -> Iterator[tuple[Any, pytest.Mark]]:
    return reversed(list(node.iter_markers_with_node(MARKER)))


def _with_marker(options: Options, marker: pytest.Mark, file: Path) -> Options:
    given = {name: value for name, value in marker.kwargs.items() if name != "enabled"}
    got = f"The {MARKER} marker got {marker.args} and {marker.kwargs}"
    if len(marker.args) > 1 or not isinstance(_enables(marker), bool) or given.keys() - OPTION_NAMES:
        raise TypeError(f"{got}. It takes enabled=True or False, and the keywords {', '.join(OPTION_NAMES)}.")
    if "baseline" in given:
        given["baseline"] = beside(file, given["baseline"])
    try:
        return options.overridden(**given)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{got}: {error}") from None


def options_at(node: pytest.Item | pytest.Collector, test_or_class: Any = None) -> Options:
    options = Options().overridden(
        **{name: node.config.getini(f"compiler_{name}") or None for name in NAME_LISTS | FLAGS}
    )
    if node.config.option.compiler_own_process:
        options = options.overridden(own_process=True)
    if node.config.option.compiler_survey:
        options = options.overridden(survey=node.config.option.compiler_survey)
    if test_or_class is not None:
        options = options.overridden(**attributes_of(test_or_class))
    for _, marker in _markers(node):
        options = _with_marker(options, marker, node.path)
    return options


def options_of_class_or_function(item: pytest.Item) -> Options:
    """Give a test's options ahead of its run. Those that are wrong are reported when the test is set up."""
    try:
        return options_at(item, class_of(item) if is_ours(class_of(item)) else None)
    except (TypeError, ValueError):
        return Options()


def options_for_fixture(node: pytest.Collector, of_first_test: Options) -> Options:
    """Give the options of a wider fixture. The test that happens to need it first cannot relax ``on_leak`` for it."""
    if isinstance(node, pytest.Class):
        return of_first_test
    modes = choose_on_leak(of_first_test.on_leak), choose_on_leak(options_at(node).on_leak)
    return of_first_test.overridden(on_leak=max(modes, key=("ignore", "warn", "fail").index))


def has_own_process(item: pytest.Item) -> bool:
    is_opted_out = item.get_closest_marker(MARKER) is not None and not is_isolated(item)
    is_debugged = any(item.config.getoption(name, False) for name in ("usepdb", "trace", "setuponly"))
    return not (is_opted_out or is_debugged) and may_fork() and options_of_class_or_function(item).own_process


def sharing_node(item: pytest.Item) -> Any:
    """Find whose tests share compiled code: the class if it asks for that itself, or else the module."""
    askers = [node for node, marker in _markers(item) if marker.kwargs.get("reuse_compiled")]
    if askers and isinstance(askers[0], pytest.Class):
        return askers[0]
    if is_ours(class_of(item)):
        return item.getparent(pytest.Class)
    return item.getparent(pytest.File) or item.session
