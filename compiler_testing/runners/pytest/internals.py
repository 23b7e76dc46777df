"""pytest's private API for collecting a test, running it and tearing it down."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import io
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import _pytest.faulthandler
import _pytest.logging
import _pytest.python
import _pytest.runner
import pytest

from ..._base.patching import Patch


def around_each_phase(run_phase: Callable[..., pytest.TestReport]) -> list[Patch]:
    """Patch the call that every runner of a test goes through, those of plugins that rerun tests too."""
    return [(_pytest.runner, "call_and_report", lambda original: functools.partial(run_phase, original))]


def count_finalizers(fixturedef: Any) -> int:
    return len(fixturedef._finalizers)


def before_own_finalizers(item: Any, call: Callable[[], None]) -> None:
    """Have a function called before each finalizer of a test that is neither pytest's nor ours."""
    finalizers, _ = item.session._setupstate.stack.get(item, ([], None))
    for index in reversed(range(len(finalizers))):
        function = getattr(finalizers[index], "func", finalizers[index])
        if not str(getattr(function, "__module__", "")).startswith(("_pytest.", "compiler_testing.")):
            finalizers.insert(index + 1, call)  # they run last first


def is_parameter(fixturedef: Any) -> bool:
    """Whether pytest has made a fixture only to pass on a value of ``parametrize``."""
    return getattr(fixturedef.func, "__name__", "") == "get_direct_param_fixture_func"


def fixtures_in_use(item: Any) -> Any:
    """List the fixtures that a test has asked for so far, or give None if it takes no fixtures."""
    request = getattr(item, "_request", None)
    return request.fixturenames if request else None


def definitions_in_use(item: Any) -> list[Any]:
    """List the definitions of the fixtures that have been set up for a test."""
    return list(getattr(getattr(item, "_request", None), "_fixture_defs", {}).values())


def definitions_of(item: Any) -> list[Any]:
    """List the definitions of the fixtures that a test names, before it has run."""
    chains = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
    return [fixturedef for chain in chains.values() for fixturedef in chain]


def is_for_doctests(module: pytest.Module) -> bool:
    return type(module).__module__ == "_pytest.doctest"


def import_package_of(module: pytest.Module) -> None:
    """Import a module's package ahead of it. With ``--import-mode=importlib`` that would look like its own work."""
    if (init := module.path.with_name("__init__.py")).exists():
        with contextlib.suppress(Exception, pytest.skip.Exception):  # the module's own import will report it
            _pytest.python.importtestmodule(init, module.config)


def own_objects(item: Any) -> list[Any]:
    """List a test's instance, the values of its function fixtures, and what its captured log records hold."""
    definitions = getattr(getattr(item, "_request", None), "_fixture_defs", {})
    values = getattr(item, "funcargs", None) or {}
    own = [value for name, value in values.items() if getattr(definitions.get(name), "scope", None) == "function"]
    for records in item.stash.get(_pytest.logging.caplog_records_key, {}).values():
        for record in records:
            frames = traceback.walk_tb(record.exc_info[2] if isinstance(record.exc_info, tuple) else None)
            own += [record, *(list(frame.f_locals.values()) for frame, _ in frames)]
    return [*own, getattr(vars(item).get("_obj"), "__self__", None), vars(item).get("_instance")]


def undo_levels_since(caplog: Any) -> Callable[[], None]:
    """Give a function that undoes, once, what ``caplog.set_level`` does from now on."""
    earlier = caplog._initial_logger_levels, caplog._initial_disabled_logging_level
    caplog._initial_logger_levels, caplog._initial_disabled_logging_level = {}, None

    @functools.cache
    def undo() -> None:
        caplog._finalize()
        caplog._initial_logger_levels, caplog._initial_disabled_logging_level = earlier

    return undo


def instance_of(item: Any) -> Any:
    """Give the instance of a test's class, or None. pytest 8.0 has one only from the test's set-up on."""
    return getattr(item, "instance", None) or getattr(item, "_testcase", None)


def run_once(item: pytest.Item) -> None:
    _pytest.runner.runtestprotocol(item)


def set_up_wider_fixtures(item: Any) -> None:
    if factory := getattr(item.config, "_tmp_path_factory", None):
        factory.getbasetemp()  # or each child would make its own, or empty the one that was given
    if getattr(item, "_testcase", False) is None:  # pytest 8.0 binds a class's fixtures to what set-up puts here
        item._testcase = item.cls(item.name)
    definitions = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
    for name in getattr(item, "fixturenames", ()):
        if definitions.get(name) and definitions[name][-1].scope != "function":
            item._request.getfixturevalue(name)
    for name, chain in list(definitions.items()):
        wrapped = list(chain)
        while wrapped and wrapped[-1].scope == "function" and name in wrapped[-1].argnames:
            wrapped.pop()
        if 0 < len(wrapped) < len(chain) and wrapped[-1].scope != "function":
            _set_up_overridden(item._request, name, wrapped)


def _set_up_overridden(request: Any, name: str, wrapped: list[Any]) -> None:
    """Set up the wider fixture that a function fixture of the same name asks for, by hiding that one for a moment."""
    chain, request._arg2fixturedefs[name] = request._arg2fixturedefs[name], wrapped
    try:
        request.getfixturevalue(name)
    finally:
        request._arg2fixturedefs[name] = chain
        request._fixture_defs.pop(name, None)
        getattr(request, "_arg2index", {}).pop(name, None)  # pytest 8.0


def real_stderr(config: Any) -> int | None:
    """Give the descriptor to which faulthandler writes, past the capturing of output."""
    return config.stash.get(_pytest.faulthandler.fault_handler_stderr_fd_key, None)  # type: ignore[no-any-return]


def restart_faulthandler_timeout(config: Any) -> None:
    """Start the timer of ``faulthandler_timeout`` again, as starting a child has cancelled it."""
    file = real_stderr(config)
    if file is not None and (seconds := _pytest.faulthandler.get_timeout_config_value(config)) > 0:
        exits = getattr(_pytest.faulthandler, "get_exit_on_timeout_config_value", lambda _: False)(config)
        faulthandler.dump_traceback_later(seconds, file=file, exit=exits)


def stashed_by_others(holder: Any) -> list[Any]:
    """List what is in the stash of a node or the config, less pytest's own."""
    return [value for key, value in holder.stash._storage.items() if key not in _own_stash_keys()]


@functools.cache
def _own_stash_keys() -> set[Any]:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("_pytest.")]
    return {value for module in modules for value in vars(module).values() if type(value) is pytest.StashKey}


def skip_own_set_up(item: Any) -> None:
    """Write what the teardown of a unittest item expects its set-up to have written."""
    item._explicit_tearDown = None


def leave_wider_teardown_to_parent(item: Any, fixtures: Iterable[Any]) -> list[Any]:
    """Take away the finalizers of wider fixtures. The caller has to keep them, as a generator that is freed goes on."""
    stack = item.session._setupstate.stack
    lists = [finalizers for node, (finalizers, _) in stack.items() if node is not item]
    lists += [definition._finalizers for definition in fixtures]  # a plugin may have set the others aside
    taken = [list(finalizers) for finalizers in lists]
    for finalizers in lists:
        finalizers.clear()
    return taken


def tear_down_the_rest(node: Any) -> None:
    node.session._setupstate.teardown_exact(None)


def count_failed_subtest(item: Any) -> None:
    """Add to the count by which pytest fails a test whose ``subtests`` fixture saw a failure."""
    key = getattr(sys.modules.get("_pytest.subtests"), "failed_subtests_key", None)
    if key in item.config.stash and "subtests" in item.fixturenames:
        item.config.stash[key][getattr(item, "id", item.nodeid)] += 1


def divert_reports(config: Any, take: Callable[[pytest.TestReport], None]) -> None:
    """Give each report to ``take``, and to no plugin in this process, from now on."""
    call_hook = config.pluginmanager._inner_hookexec

    def diverting(name: str, methods: Any, kwargs: dict[str, Any], first_result: bool) -> Any:
        if name != "pytest_runtest_logreport":
            return call_hook(name, methods, kwargs, first_result)
        take(kwargs["report"])
        return []

    config.pluginmanager._inner_hookexec = diverting


def silence_terminal(config: Any) -> io.StringIO:
    written = io.StringIO()
    if reporter := config.pluginmanager.get_plugin("terminalreporter"):
        reporter._tw._file = written
    return written


@contextlib.contextmanager
def noting_teardown_errors(item: Any) -> Iterator[list[Any]]:
    """Yield a list that gets the item, or its class or module, for each of their finalizers that raises."""
    failed: list[Any] = []

    def noting(node: Any, finalizer: Callable[[], object]) -> None:
        try:
            finalizer()
        except BaseException:
            failed.append(node)
            raise

    stack = item.session._setupstate.stack
    originals = {node: list(finalizers) for node, (finalizers, _) in stack.items()}
    for node, (finalizers, _) in stack.items():
        finalizers[:] = [functools.partial(noting, node, finalizer) for finalizer in finalizers]
    try:
        yield failed
    finally:
        for node in originals.keys() & stack.keys():
            stack[node][0][: len(originals[node])] = originals[node]
