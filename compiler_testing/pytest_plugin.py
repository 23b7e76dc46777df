"""The pytest plugin's entry point. pytest loads this in every run, so it works on any pytest and imports no torch.

PYTEST_DONT_REWRITE: this spares a warning where the package is imported before pytest starts.
"""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import Sequence

import pytest

from ._base.options import ON_LEAK_CHOICES, Cache, Setting
from .report.runner import REPRODUCERS_VARIABLE, Runner
from .runners.default_backend import BACKEND_VARIABLE, DefaultBackend
from .runners.pytest.options import FLAGS, MARKER, NAME_LISTS, is_isolated


class _HookSpecs:
    @pytest.hookspec
    def pytest_compiler_extra_state(self, config: pytest.Config) -> Sequence[Setting | Cache] | None:
        """Return ``Setting`` and ``Cache`` objects for every isolated test under this conftest."""


class _Refusal:
    """Takes the plugin's place on a pytest that is too old for it."""

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if any(map(is_isolated, session.items)):
            raise pytest.UsageError(
                f"compiler_testing cannot isolate tests on pytest {pytest.__version__}, whose pluggy has no new-style "
                "hook wrappers. Install pytest 8 or later."
            )


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(_HookSpecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("compiler_testing", "isolation of torch's state")
    help_text = "run every test with empty compile caches, and restore torch's state after it"
    about_leaks = "what to do about an isolated test that leaks state"
    group.addoption("--compiler-isolate", action="store_true", help=help_text)
    group.addoption("--compiler-own-process", action="store_true", help=FLAGS["own_process"])
    group.addoption(
        "--compiler-on-leak",
        choices=ON_LEAK_CHOICES,
        help=f"{about_leaks} (default: $COMPILER_TESTING_ON_LEAK, else compiler_on_leak, else warn)",
    )
    group.addoption(
        "--compiler-backend",
        metavar="NAME",
        help=f"the backend of every torch.compile that names none (default: ${BACKEND_VARIABLE}, else torch's)",
    )
    group.addoption("--compiler-survey", metavar="PACKAGE", action="append", default=[], help=NAME_LISTS["survey"])
    group.addoption("--compiler-report", metavar="FILE", help="write the leaks, survey and operators to a JSON file")
    group.addoption("--compiler-reproducers", metavar="FOLDER", help="write a script for each failed comparison")
    group.addoption(
        "--compiler-seed",
        metavar="N",
        type=int,
        help="the seed from which each isolated test's unseeded generators get theirs (default: a new one)",
    )
    parser.addini("compiler_on_leak", f"{about_leaks}: {', '.join(ON_LEAK_CHOICES)}", default="warn")
    parser.addini("compiler_baseline", "a JSON file of known leaks; any other leak fails the run", default="")
    parser.addini(MARKER, help_text, type="bool", default=False)
    for name, text in NAME_LISTS.items():
        parser.addini(f"compiler_{name}", f"{text}, one name a line", type="linelist", default=[])
    for name, text in FLAGS.items():
        parser.addini(f"compiler_{name}", text, type="bool", default=False)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Choose the backend before a ``conftest.py`` can import code that is decorated with ``torch.compile``."""
    _choose_backend(early_config, early_config.known_args_namespace.compiler_backend)


def _choose_backend(config: pytest.Config, given: str | None) -> None:
    name = (given or os.environ.get(BACKEND_VARIABLE, "")).strip()
    if name and not hasattr(config, "compiler_backend"):
        vars(config)["compiler_backend"] = name
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        stack.enter_context(pytest.MonkeyPatch.context()).setenv(BACKEND_VARIABLE, name)  # for ranks
        stack.enter_context(DefaultBackend(name))


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> None:
    """Lend a seed that has been given to pytest-randomly, so that it replays that plugin's order and numbers too."""
    if config.option.compiler_seed is None:
        try:
            config.option.compiler_seed = Runner().given_seed()
        except ValueError as error:
            raise pytest.UsageError(str(error)) from None
    if config.option.compiler_seed is not None and getattr(config.option, "randomly_seed", None) == "default":
        config.option.randomly_seed = config.option.compiler_seed


def pytest_configure(config: pytest.Config) -> None:
    _choose_backend(config, config.option.compiler_backend)  # a plugin that conftest.py loads has had no earlier hook
    if folder := config.option.compiler_reproducers:
        environment = pytest.MonkeyPatch()
        config.add_cleanup(environment.undo)
        environment.setenv(REPRODUCERS_VARIABLE, str(config.invocation_params.dir / os.path.expanduser(folder)))
    config.addinivalue_line(
        "markers",
        f"{MARKER}(enabled=True, on_leak=None, extra_state=(), keep_state=(), allowed_leaks=(), "
        "reuse_compiled=False, isolate_subtests=False, watch_packages=(), own_process=False, baseline=None, "
        "survey=()): isolate torch's state, or opt out with False",
    )
    if "wrapper" in inspect.signature(pytest.hookimpl.__call__).parameters:
        from .runners.pytest.loader import Loader

        config.pluginmanager.register(Loader(config), "compiler-loader")
    else:
        config.pluginmanager.register(_Refusal(), "compiler-refusal")
