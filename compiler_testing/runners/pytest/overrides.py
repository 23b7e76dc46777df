"""Running pytest with the user's arguments, but on other tests and with nothing in the way. This uses private API."""

from __future__ import annotations

import os
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import pytest

# What spreads, shuffles, stops or debugs a run, or writes where the user's own run does. Not all plugins are there.
_OFF = {
    **{"numprocesses": 0, "dist": "no", "tx": [], "distload": False, "looponfail": False},
    **{"randomly_reorganize": False, "maxfail": 0, "usepdb": False, "trace": False, "lf": False, "failedfirst": False},
    **{"stepwise": False, "xmlpath": None, "htmlpath": None, "report_log": None, "no_cov": True},
}
IN_A_CHILD = "compiler-overrides"
_PROBE = "compiler_testing-probe"


class Overrides:
    """A plugin. Going by the parsed options works whichever plugins are loaded, and however they were asked for."""

    def __init__(self, folder: str, targets: Sequence[str] | None, **more: Any) -> None:
        self._targets, self._values = targets, _OFF | {"basetemp": os.path.join(folder, "tmp")} | more
        self.__name__ = IN_A_CHILD
        self._cache = os.path.join(folder, "pytest")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: Any) -> Generator[None, Any, Any]:
        early_config.known_args_namespace.no_cov = True  # pytest-cov starts here, and would take over the tracing
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: Any) -> Generator[None, Any, Any]:
        vars(config.option).update({name: value for name, value in self._values.items() if name in vars(config.option)})
        config._inicache["cache_dir"] = self._cache
        if self._targets is not None:
            config.args, config.option.pyargs = list(self._targets), False
        return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        if config.pluginmanager.has_plugin("_cov"):  # when it is off, it fails each test that is marked no_cover
            config.pluginmanager.unregister(name="_cov")


def point_at(config: Any, folder: str, targets: Sequence[str] | None) -> None:
    """Give a fork of a run that has started, but has yet to collect, its own tests and folders."""
    if targets is not None:
        config.args, config.option.pyargs = list(targets), False
    if hasattr(config, "_tmp_path_factory"):
        config._tmp_path_factory._given_basetemp, config._tmp_path_factory._basetemp = Path(folder, "tmp"), None
    if getattr(config, "cache", None):
        config.cache._cachedir = Path(folder, "pytest")


def _is_target(config: Any, words: Sequence[str], index: int) -> bool:
    """Whether a word of the command line names tests. A word that reads like a target may be the value of an option."""
    if words[index] not in config.args:
        return False
    try:
        return _PROBE in config._parser.parse_known_args([*words[:index], _PROBE, *words[index + 1 :]]).file_or_dir
    except pytest.UsageError:
        return False


def options_for_a_command(config: Any, words: Sequence[str]) -> tuple[str, ...]:
    """Return the user's options without the targets, and those that keep named tests in one process and in order."""
    options = [word for index, word in enumerate(words) if not _is_target(config, words, index) and word != "--pyargs"]
    if hasattr(config.option, "randomly_reorganize"):
        given = [*words, *config.getini("addopts"), os.environ.get("PYTEST_ADDOPTS", "")]
        is_needed = any("--randomly" in word for word in given)
        options += ["--randomly-dont-reorganize", "--randomly-dont-reset-seed"] if is_needed else ["-p", "no:randomly"]
    return (*options, "-n0") if hasattr(config.option, "numprocesses") else tuple(options)
