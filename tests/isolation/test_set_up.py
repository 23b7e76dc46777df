"""Who has made a change decides whether it stays. How their code is spelt does not."""

import logging
import logging.config
import multiprocessing
import os
import signal
import sys
import textwrap
import threading
import warnings

import pytest
import torch

from compiler_testing import isolated
from tests.helpers import names

IMPORTS = "import logging.config, multiprocessing, os, signal, sys, warnings, torch\n"
SPELLINGS = {
    "each call": "def start():\n    {}",
    "once": "done = False\ndef start():\n    global done\n    if not done:\n        done = True\n        {}",
}
DEFAULT = "os.environ.setdefault('MYLIB_HOME', 'models')"
ASSIGNMENT = "os.environ['MYLIB_HOME'] = 'models'"
log = logging.getLogger("mylib")
#: What stays if a library does it, and how to see that.
SET_UP = {
    DEFAULT: lambda: os.environ.get("MYLIB_HOME"),
    "logging.getLogger('mylib').setLevel(5)": lambda: log.level,
    "logging.getLogger('mylib').disabled = True": lambda: log.disabled,
    "logging.config.dictConfig(dict(version=1))": lambda: log.disabled,
    "logging.root.addHandler(logging.NullHandler())": lambda: list(logging.root.handlers),
    "logging.captureWarnings(True)": lambda: warnings.showwarning,
    "logging.disable(20)": lambda: logging.root.manager.disable,
    "warnings.simplefilter('ignore', BytesWarning, 3)": lambda: warnings.filters[0],
    "signal.signal(signal.SIGTERM, start)": lambda: signal.getsignal(signal.SIGTERM),
    "torch.multiprocessing.set_start_method('spawn', True)": lambda: multiprocessing.get_start_method(allow_none=True),
    "sys.setrecursionlimit(7000)": sys.getrecursionlimit,
}


@pytest.fixture(autouse=True)
def _undo_what_stays():
    """The journal goes by the net effect, so this is no leak of these tests."""
    loggers = [logger for logger in logging.root.manager.loggerDict.values() if isinstance(logger, logging.Logger)]
    fields = [(logger, logger.level, logger.disabled) for logger in loggers]
    handlers, on_term, limit = list(logging.root.handlers), signal.getsignal(signal.SIGTERM), sys.getrecursionlimit()
    method = multiprocessing.get_start_method(allow_none=True)
    yield
    for logger, level, logger.disabled in fields:
        logger.setLevel(level)
    logging.root.handlers[:] = [handler for handler in logging.root.handlers if handler in handlers]
    logging.disable(0)
    logging.captureWarnings(False)
    os.environ.pop("MYLIB_HOME", None)
    signal.signal(signal.SIGTERM, on_term)
    sys.setrecursionlimit(limit)
    multiprocessing.set_start_method(method, force=True)


def starting(line, spelling="each call"):
    return IMPORTS + SPELLINGS[spelling].format(line)


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("line", SET_UP)
def test_set_up_by_a_library_stays_in_silence(library, line, spelling):
    lib, before = library(starting(line, spelling)), SET_UP[line]()
    with isolated() as scope:
        lib.start()
    assert SET_UP[line]() != before
    assert scope.leaks == []


@pytest.mark.parametrize("line", SET_UP)
def test_same_change_by_the_tests_is_undone_and_named(line):
    module, before = {}, SET_UP[line]()
    exec(starting(line, "once"), module)
    with isolated("ignore") as scope:
        module["start"]()
    assert SET_UP[line]() == before
    assert scope.leaks


@pytest.mark.parametrize("framework", ["pytest", "unittest"])
def test_helper_that_imports_a_test_framework_counts_as_the_tests(library, framework):
    helper = library(f"import {framework}\n" + starting("logging.getLogger('mylib').setLevel(5)"))
    with isolated("ignore") as scope:
        helper.start()
    assert names(scope) == ["logging.getLogger('mylib').level"]


@pytest.mark.parametrize("line", SET_UP)
def test_watched_package_counts_as_the_tests(library, line):
    lib, before = library(starting(line)), SET_UP[line]()
    with isolated("ignore", watch_packages=lib.__name__) as scope:
        lib.start()
    assert SET_UP[line]() == before
    assert scope.leaks


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(
    "line, name",
    [
        (ASSIGNMENT, "os.environ['MYLIB_HOME']"),
        ("torch.set_default_dtype(torch.float64)", "default dtype"),
        ("sys.path.append('/mylib')", "sys.path"),
        ("torch._logging.set_logs(graph_breaks=True)", "torch._logging.set_logs"),
    ],
)
def test_any_other_change_by_a_library_is_undone_and_named(library, line, name, spelling):
    lib = library(starting(line, spelling))
    with isolated("ignore") as scope:
        lib.start()
    assert [(leak.name, leak.restored) for leak in scope.leaks] == [(name, True)]


def test_later_change_by_the_test_goes_back_to_the_librarys_value(library):
    lib = library(starting(DEFAULT))
    with isolated("ignore") as scope:
        lib.start()
        os.environ["MYLIB_HOME"] = "mine"
    assert (os.environ["MYLIB_HOME"], len(scope.leaks)) == ("models", 1)


def test_librarys_value_stays_after_the_test_has_set_it_aside(library):
    lib = library(starting(DEFAULT))
    with isolated() as scope, pytest.MonkeyPatch.context() as patch:
        lib.start()
        patch.delenv("MYLIB_HOME")
        with isolated():
            pass
    assert (os.environ["MYLIB_HOME"], scope.leaks) == ("models", [])


def test_set_up_on_another_thread_stays(library):
    thread = threading.Thread(target=library(starting("logging.getLogger('mylib').setLevel(5)")).start)
    with isolated() as scope:
        thread.start()
        thread.join()
    assert (log.level, scope.leaks) == (5, [])


def test_filter_that_a_library_takes_back_hides_none_of_the_tests(library):
    lib = library(starting("with warnings.catch_warnings(): warnings.simplefilter('ignore', BytesWarning, 3)"))
    with isolated("ignore") as scope:
        lib.start()
        warnings.simplefilter("ignore", BytesWarning, 3)
    assert names(scope) == ["warning filters"]


ADDS = textwrap.dedent("""
    import torch
    from torch._dynamo import register_backend

    class Settings:
        pass

    def backend():
        register_backend(lambda graph, _: graph, name=__name__)

    def method():
        torch.Tensor.doubled = property(lambda self: self * 2)

    def safe_global():
        torch.serialization.add_safe_globals([Settings])

    def opaque(x):
        return x

    def allow():
        torch.compiler.allow_in_graph(opaque)

    def tidy():
        with torch.serialization.safe_globals([Settings]):
            pass
""")


@pytest.mark.parametrize(
    "name, is_there",
    [
        ("backend", lambda lib: lib.__name__ in torch.compiler.list_backends()),
        ("allow", lambda lib: id(lib.opaque) in torch._dynamo.trace_rules._allowed_callable_ids),
        ("method", lambda lib: hasattr(torch.Tensor, "doubled")),
        ("safe_global", lambda lib: lib.Settings in torch.serialization.get_safe_globals()),
    ],
)
def test_name_that_a_library_adds_stays(library, name, is_there):
    lib = library(ADDS)
    with isolated() as scope:
        getattr(lib, name)()
    assert (is_there(lib), scope.leaks) == (True, [])
    if name == "method":
        del torch.Tensor.doubled


def test_method_that_a_library_adds_each_time_and_a_test_removes(library):
    lib = library(ADDS)
    for step in (lib.method, lib.method, lambda: delattr(torch.Tensor, "doubled")):
        with isolated() as scope:
            step()
        assert scope.leaks == []
    assert not hasattr(torch.Tensor, "doubled")


def test_safe_global_of_a_library_goes_if_the_test_added_it_or_it_was_temporary(library):
    lib = library(ADDS)
    with isolated("ignore") as scope:
        lib.tidy()
        torch.serialization.add_safe_globals([lib.Settings])
    assert (lib.Settings in torch.serialization.get_safe_globals(), len(scope.leaks)) == (False, 1)


def test_backend_of_a_library_is_dropped_when_it_collides(library):
    lib = library(ADDS)
    with isolated("ignore") as first:
        lib.backend()
    with isolated() as second:
        lib.backend()
        with pytest.raises(AssertionError, match="duplicate"):
            lib.backend()
    assert (names(first), names(second)) == ([], [])
    assert lib.__name__ in torch.compiler.list_backends()


def test_asking_for_a_librarys_backend_does_not_drop_it(library):
    lib = library(ADDS)
    with isolated():
        lib.backend()
    with isolated():
        assert torch.compile(lambda x: x + 1, backend=lib.__name__)(torch.ones(1)) == 2
    assert lib.__name__ in torch.compiler.list_backends()


def test_patched_setters_cost_compiled_code_no_more_frames():
    def fn(x):
        os.environ.setdefault("MYLIB_MODE", "fast")
        log.setLevel(5)
        return x + 1

    torch.compile(fn, backend="eager")(torch.ones(1))
    compiled = [metric.co_filename or "" for metric in torch._dynamo.utils.get_compilation_metrics()]
    assert compiled
    assert [file for file in compiled if "compiler_testing" in file.split(os.sep)] == []
