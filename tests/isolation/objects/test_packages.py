import importlib
import itertools
import json
import logging
import sys

import pytest
import torch

from compiler_testing import CompilerTestCase, isolated
from tests.helpers import messages, problems, run_classes, write

_numbers = itertools.count()
SOURCE = """
import collections, dataclasses, functools, logging, threading, torch
from torch.utils._pytree import SUPPORTED_NODES

MODE, READERS, ORDER, SEEN = "plain", {"csv": {"sep": ","}}, [1], set()
COUNTS, local = collections.defaultdict(list), threading.local()
SAMPLE, MODEL = torch.ones(2, requires_grad=True), torch.nn.Linear(2, 2)
log, other_log = logging.getLogger(__name__ + ".io"), logging.getLogger("named_" + __name__)
loads, LAZY = [], None

class Dispatch:
    active, table = "plain", {}

    def run(self):
        return 1

    @functools.cached_property
    def slow(self):
        return 1

@dataclasses.dataclass(slots=True)
class Settings:
    level: int = 0

DISPATCH, SETTINGS = Dispatch(), Settings()

class Proxy:
    def __getattribute__(self, name):
        loads.append(name)
        raise AttributeError(name)

PROXY = Proxy()

def __getattr__(name):
    if name != "Late":
        raise AttributeError(name)
    from .late import Late
    globals()[name] = Late
    return Late

@functools.cache
def unbounded(key):
    return [MODE]

@functools.lru_cache(maxsize=2)
def bounded(key):
    return [MODE]

@functools.lru_cache
def untouched():
    return MODE

AT_IMPORT = unbounded(0), bounded(0)

def set_mode(mode):
    global MODE
    MODE = mode

def predict(x):
    print(end="")
    with torch.no_grad():
        return MODEL(x) * 2

def start():
    if "started" not in globals():
        globals()["started"] = True
        READERS["json"] = {}
"""
LATE = """
from . import LAZY, ORDER, READERS
ORDER.append("late")
if LAZY is not None:
    LAZY["late"] = 1
READERS["late"] = {}
TABLE = {}
class Late: pass
"""


@pytest.fixture
def name(tmp_path, monkeypatch):
    name = f"project{next(_numbers)}"
    (tmp_path / name).mkdir()
    write(tmp_path / name, __init__=SOURCE, late=LATE)
    monkeypatch.syspath_prepend(tmp_path)
    return name


@pytest.fixture
def lib(name):
    return importlib.import_module(name)


def watching(name, **options):
    return isolated(on_leak="ignore", watch_packages=name, **options)


def names(scope, name):
    return [leak.name.replace(name, "lib") for leak in scope.leaks]


@pytest.mark.parametrize(
    "leak, see, reported",
    [
        ("lib.set_mode('fast')", "lib.MODE", "lib.MODE"),
        ("lib.NEW = 1", "hasattr(lib, 'NEW')", "lib.NEW"),
        ("del lib.set_mode", "hasattr(lib, 'set_mode')", "lib.set_mode"),
        ("lib.Dispatch = dict", "lib.Dispatch", "lib.Dispatch"),
        ("lib.Dispatch.active = 'fused'", "lib.DISPATCH.active", "lib.Dispatch.active"),
        ("lib.Dispatch.run = lambda self: 2", "lib.DISPATCH.run()", "lib.Dispatch.run"),
        ("lib.Dispatch.table.update(a=1)", "dict(lib.Dispatch.table)", "lib.Dispatch.table['a']"),
        ("lib.DISPATCH.active = 'fused'", "lib.DISPATCH.active", "lib.DISPATCH.active"),
        ("lib.SETTINGS.level = 1", "lib.SETTINGS.level", "lib.SETTINGS.level"),
        ("lib.READERS['csv']['sep'] = ';'", "lib.READERS['csv']['sep']", "lib.READERS['csv']['sep']"),
        ("lib.READERS.clear()", "list(lib.READERS)", "lib.READERS['csv']"),
        ("lib.ORDER.append(torch.ones(2))", "len(lib.ORDER)", "lib.ORDER"),
        ("lib.bounded(0).append(1)", "len(lib.bounded(0))", "lib.bounded()"),
        ("lib.READERS.update({torch.ones(9): 1})", "len(lib.READERS)", "lib.READERS[<Tensor>]"),
        ("lib.SEEN.add(1)", "len(lib.SEEN)", "lib.SEEN"),
        ("lib.local.flag = 1", "hasattr(lib.local, 'flag')", "lib.local.flag"),
        ("lib.MODEL.eval()", "lib.MODEL.training", "lib.MODEL.training"),
        ("lib.SAMPLE.sum().backward()", "lib.SAMPLE.grad is None", "lib.SAMPLE.grad"),
        ("lib.MODEL.bias.sum().backward()", "lib.MODEL.bias.grad is None", "lib.MODEL._parameters['bias'].grad"),
        ("lib.log.propagate = False", "lib.log.propagate", "logging.getLogger('lib.io').propagate"),
        (
            "lib.other_log.addHandler(logging.NullHandler())",
            "len(lib.other_log.handlers)",
            "logging.getLogger('named_lib').handlers",
        ),
    ],
)
def test_leak_is_restored_and_named(lib, name, leak, see, reported):
    scope_of = {"lib": lib, "torch": torch, "logging": logging}
    before = eval(see, scope_of)
    for _ in range(2):
        with watching(name) as scope:
            exec(leak, scope_of)
        assert (eval(see, scope_of), names(scope, name)) == (before, [reported])
    with isolated():
        exec(leak, scope_of)
    assert eval(see, scope_of) != before, "without watch_packages the change stays"
    assert lib.loads == []


@pytest.mark.parametrize("without_versions", [False, True])
def test_writes_by_code_that_python_has_specialised(lib, name, without_versions, monkeypatch):
    if without_versions:
        monkeypatch.setattr("compiler_testing._base.introspection.versions_follow_attributes", lambda: False)

    def write_often(target, value):
        for _ in range(2000):
            target.active = value
            lib.set_mode(value)

    write_often(lib.DISPATCH, "plain")
    for _ in range(2):
        with watching(name) as scope:
            write_often(lib.DISPATCH, "fused")
        assert sorted(names(scope, name)) == ["lib.DISPATCH.active", "lib.MODE"]


def test_caches_lose_what_a_test_added_and_keep_what_the_import_did(lib, name):
    for mode in ("a", "b"):
        with watching(name, allowed_leaks=f"{name}.MODE") as scope:
            lib.set_mode(mode)
            assert (lib.unbounded(1), lib.bounded(1), lib.untouched()) == ([mode], [mode], mode)
            assert lib.unbounded(0) is lib.AT_IMPORT[0]
        assert (scope.leaks, lib.untouched.cache_info().misses) == ([], 0)
    with watching(name, keep_state=f"{name}.untouched"):
        lib.untouched()
    assert lib.untouched.cache_info().currsize == 1


def test_gradient_of_the_surroundings_gets_its_values_back(lib, name):
    lib.SAMPLE.sum().backward()
    for _ in range(2):
        with watching(name) as scope:
            lib.SAMPLE.sum().backward()
        assert (names(scope, name), lib.SAMPLE.grad.tolist()) == (["lib.SAMPLE.grad"], [1, 1])


def test_imports_nothing_and_covers_what_is_imported_later(name):
    with watching(name):
        assert name not in sys.modules
    with watching(name) as scope:
        lib = importlib.import_module(name)
        assert f"{name}.late" not in sys.modules
        lib.MODE = "fast"
        assert lib.Late
        lib.late.TABLE["key"] = lib.READERS["late"]["key"] = 1
    assert sorted(names(scope, name)) == ["lib.MODE", "lib.READERS['late']['key']", "lib.late.TABLE['key']"]
    assert (lib.READERS["late"], lib.late.TABLE, "Late" in vars(lib)) == ({}, {}, True)


def test_import_is_credited_with_its_own_items_and_with_the_table_that_it_needed(lib, name):
    with watching(name) as scope:
        lib.ORDER.append("mine")
        lib.LAZY = {}
        assert lib.Late
        lib.ORDER.remove("mine")
    assert (scope.leaks, lib.ORDER, lib.LAZY) == ([], [1, "late"], {"late": 1})


def test_order_and_secrets(lib, name):
    lib.READERS["json"] = {}
    with watching(name) as scope:
        del lib.READERS["csv"]
        lib.DISPATCH.api_key = "secret"
    assert list(lib.READERS) == ["csv", "json"] and "secret" not in repr(scope.leaks)


def test_healthy_use_is_silent(lib, name):
    with watching(name) as scope:
        assert lib.COUNTS["new"] == [] and lib.DISPATCH.slow == 1
        saved, lib.READERS = dict(lib.READERS), {}
        lib.READERS = saved
        lib.DISPATCH.run = lib.DISPATCH.run
        torch.compile(lib.MODEL, backend="eager")(torch.ones(2))
        logging.getLogger(f"{name}.new")
        torch.utils._pytree.register_pytree_node(lib.Settings, lambda _: ([], None), lambda *_: lib.Settings())
        exec("def fn(x):\n    print(end='')\n    return MODEL(x) * SETTINGS.level", vars(lib))
        torch.compile(vars(lib).pop("fn"), backend="eager")(torch.ones(2))
    assert scope.leaks == []
    assert lib.Settings in lib.SUPPORTED_NODES


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize("compiled_in", ["the test", "setUpClass", "the surroundings"])
def test_globals_that_dynamo_adds_and_takes_away_are_no_leak(lib, name, compiled_in, reuse, caplog):
    def predict(place):
        if place in (compiled_in, "the test"):
            torch.compile(lib.predict, backend="eager")(torch.ones(2))
            assert any(key.startswith("__compiled_fn") for key in vars(lib))

    class T(CompilerTestCase):
        on_leak, watch_packages, reuse_compiled = "fail", name, reuse

        @classmethod
        def setUpClass(cls):
            predict("setUpClass")

        def test_1(self):
            predict("the test")

        test_2 = test_1

    predict("the surroundings")
    assert (problems(run_classes(T)), messages(caplog)) == ([], [])


def test_library_that_starts_once_on_first_use_starts_again_in_each_test(lib, name):
    for _ in range(2):
        with watching(name) as scope:
            lib.start()
            assert "json" in lib.READERS
        assert sorted(names(scope, name)) == ["lib.READERS['json']", "lib.started"]


def test_what_a_class_sets_up_is_watched_for_its_tests(lib, name):
    class Tests(CompilerTestCase):
        watch_packages, on_leak = [name, f"{name}.late"], "ignore"

        @classmethod
        def setUpClass(cls):
            lib.SETTINGS = lib.Settings(level=1)

        def test_a(self):
            self.assertEqual(lib.SETTINGS.level, 1)
            lib.SETTINGS.level = 2

        test_b = test_a

    assert (problems(run_classes(Tests)), lib.SETTINGS.level) == ([], 0)


@pytest.mark.parametrize(
    "options, error, text",
    [
        ({"watch_packages": "no_such_package"}, ValueError, "cannot be imported"),
        ({"watch_packages": "json.nothing"}, ValueError, "cannot be imported"),
        ({"watch_packages": "torch"}, ValueError, "watched already"),
        ({"watch_packages": [logging]}, TypeError, "names of packages"),
        ({"watch_packages": "json", "keep_state": "jsno.table"}, ValueError, "matches no watched state"),
    ],
)
def test_bad_input(options, error, text):
    with pytest.raises(error, match=text):
        isolated(**options)


def test_new_container_is_watched_even_at_the_address_of_a_foreign_one_that_has_gone(lib, name, monkeypatch):
    monkeypatch.setattr(json, "scratch", None, raising=False)
    json.scratch = {"of": "a foreign module"}
    with watching(name):
        pass
    json.scratch = None
    lib.FRESH = {}
    with watching(name) as scope:
        lib.FRESH["key"] = 1
    assert names(scope, name) == ["lib.FRESH['key']"]


def test_first_use_of_a_pydantic_model_is_no_leak(library):
    pytest.importorskip("pydantic")
    source = """
        import pydantic

        class Outer(pydantic.BaseModel):
            inner: "Inner"

        class Inner(pydantic.BaseModel):
            x: int
    """
    module = library(source)
    for _ in range(2):
        with isolated("fail", watch_packages=module.__name__):
            assert module.Outer(inner={"x": 1}).inner.x == 1


def test_reload_is_one_leak(library):
    module = library("".join(f"def f{number}(): pass\n" for number in range(5)))
    before = module.f0
    with isolated(on_leak="ignore", watch_packages=module.__name__) as scope:
        importlib.reload(module)
    assert names(scope, module.__name__) == ["lib.__spec__"]
    assert module.f0 is before
