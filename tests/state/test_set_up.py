"""What a library sets up once stays. What it would set again is undone."""

import logging
import os
import signal
import sys
import textwrap
import warnings

import pytest
import torch

from compiler_testing import isolated
from tests.helpers import names

SET = 'os.environ["MYLIB_HOME"] = "models"'
REMEMBERS = {
    "flag": "done = False\ndef start():\n    global done\n    if not done:\n        {}\n        done = True",
    "early return": "done = False\ndef start():\n    global done\n    if done:\n        return\n"
    "    done = True\n    {}",
    "cache": "@functools.lru_cache(maxsize=None)\ndef start():\n    {}",
    "helper": "def apply():\n    {}\n@functools.cache\ndef start():\n    apply()",
    "set": "seen = set()\ndef start():\n    if 'home' not in seen:\n        seen.add('home')\n        {}",
    "dict": "state = dict()\ndef start():\n    if not state.get('on'):\n        state['on'] = 1\n        {}",
    "class": "class A:\n    on = 0\n    @classmethod\n    def start(cls):\n        if not cls.on:\n"
    "            cls.on = 1\n            {}\nstart = A.start",
    "singleton": "class A:\n    on = 0\n    def start(self):\n        if not self.on:\n"
    "            self.on = 1\n            {}\na = A()\nstart = a.start",
    "getter": "done = False\ndef is_on():\n    return done\ndef start():\n    global done\n    if not is_on():\n"
    "        done = True\n        {}",
    "except": "made = dict()\ndef start():\n    try:\n        return made[0]\n    except KeyError:\n"
    "        made[0] = 1\n        {}",
    "property": "class A:\n    @functools.cached_property\n    def home(self):\n        {}\n"
    "a = A()\ndef start():\n    a.home",
    "closure": "def once(f):\n    ran = False\n    def run():\n        nonlocal ran\n        if not ran:\n"
    "            ran = True\n            f()\n    return run\ndef apply():\n    {}\nstart = once(apply)",
}
FORGETS = {
    "each call": "def start():\n    {}",
    "check of the variable": "def start():\n    if 'MYLIB_HOME' not in os.environ:\n        {}",
    "global with no check": "def start():\n    global mode\n    mode = 1\n    {}",
    "check of something else": "log = None\ndef start():\n    global log\n    if log is None:\n"
    "        log = []\n    {}",
    "property of a new object": "class A:\n    @functools.cached_property\n    def home(self):\n        {}\n"
    "def start():\n    A().home",
    "new object": "class A:\n    def __init__(self):\n        self.low = 1\n"
    "        if self.low:\n            {}\nstart = A",
}
IMPORTS = "import functools, logging, os, signal, sys, warnings, torch\n"


@pytest.fixture(autouse=True)
def _forget_the_variable():
    yield
    os.environ.pop("MYLIB_HOME", None)


@pytest.mark.parametrize("how", REMEMBERS)
def test_variable_that_a_library_remembers_stays(library, how):
    lib = library(IMPORTS + REMEMBERS[how].format(SET))
    for _ in range(2):
        with isolated() as scope:
            lib.start()
            assert os.environ["MYLIB_HOME"] == "models"
        assert scope.leaks == []


@pytest.mark.parametrize("how", FORGETS)
def test_variable_that_a_library_would_set_again_is_undone(library, how):
    lib = library(IMPORTS + FORGETS[how].format(SET))
    with isolated("ignore") as scope:
        lib.start()
    assert ("MYLIB_HOME" in os.environ, names(scope)) == (False, ["os.environ['MYLIB_HOME']"])


def test_set_up_in_the_tests_is_undone():
    module = {"os": os}
    exec(REMEMBERS["flag"].format(SET), module)
    with isolated("ignore") as scope:
        module["start"]()
    assert names(scope) == ["os.environ['MYLIB_HOME']"]


def test_watched_package_forgets_so_its_variable_is_undone(library):
    lib = library(IMPORTS + REMEMBERS["flag"].format(SET))
    with isolated("ignore", watch_packages=lib.__name__):
        lib.start()
    assert ("MYLIB_HOME" in os.environ, lib.done) == (False, False)


def test_later_change_by_the_test_goes_back_to_the_librarys_value(library):
    lib = library(IMPORTS + REMEMBERS["flag"].format(SET))
    with isolated("ignore") as scope:
        lib.start()
        os.environ["MYLIB_HOME"] = "mine"
    assert (os.environ["MYLIB_HOME"], len(scope.leaks)) == ("models", 1)


@pytest.mark.parametrize(
    "line, see",
    [
        ("logging.getLogger('mylib').setLevel(5)", lambda: logging.getLogger("mylib").level),
        ("warnings.simplefilter('ignore', BytesWarning, 3)", lambda: warnings.filters[0]),
        ("signal.signal(signal.SIGTERM, start)", lambda: signal.getsignal(signal.SIGTERM)),
        ("sys.setrecursionlimit(7000)", sys.getrecursionlimit),
    ],
)
def test_setting_of_the_interpreter_that_is_made_once_stays(library, line, see):
    lib, before = library(IMPORTS + REMEMBERS["flag"].format(line)), see()
    handler, limit = signal.getsignal(signal.SIGTERM), sys.getrecursionlimit()
    with isolated() as scope:
        lib.start()
    after = see()
    signal.signal(signal.SIGTERM, handler)
    sys.setrecursionlimit(limit)
    assert after != before
    assert scope.leaks == []


def test_logger_that_is_set_up_if_it_has_no_handler(library):
    lib = library("""
        import logging
        def logger():
            log = logging.getLogger(__name__)
            if not log.handlers:
                log.addHandler(logging.NullHandler())
                log.setLevel(logging.INFO)
            return log
    """)
    with isolated() as scope:
        lib.logger()
    assert (lib.logger().level, scope.leaks) == (logging.INFO, [])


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

    def tidy():
        with torch.serialization.safe_globals([Settings]):
            pass
""")


@pytest.mark.parametrize(
    "name, is_there",
    [
        ("backend", lambda lib: lib.__name__ in torch.compiler.list_backends()),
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
    assert (names(first), names(second)) == ([f"registered backends[{lib.__name__!r}]"], [])
    assert lib.__name__ in torch.compiler.list_backends()


def test_patched_setters_cost_compiled_code_no_more_frames():
    def fn(x):
        os.environ["MYLIB_MODE"] = "fast"
        return x + 1

    torch.compile(fn, backend="eager")(torch.ones(1))
    compiled = [metric.co_filename or "" for metric in torch._dynamo.utils.get_compilation_metrics()]
    assert compiled
    assert [file for file in compiled if "compiler_testing" in file.split(os.sep)] == []
