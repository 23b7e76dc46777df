import gc
import sys
import types
import unittest
import weakref
from unittest import mock

import numpy
import pytest
import torch

from compiler_testing import CompilerTestCase, isolated
from compiler_testing.isolation.rows import accelerators
from tests.helpers import messages, names, problems, run_classes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells the host's memory")
MB = 2**20
KEPT = []


@pytest.fixture(autouse=True)
def _no_other_collections():
    gc.collect()
    gc.disable()
    yield
    gc.enable()
    KEPT.clear()


def nothing(_):
    pass


def tensor(megabytes):
    return torch.ones(megabytes * MB, dtype=torch.uint8)


def run(*methods, base=CompilerTestCase, **members):
    tests = {f"test_{index:02}": method for index, method in enumerate(methods)}
    return problems(run_classes(type("T", (base,), tests | members)))


@pytest.mark.parametrize("base, most", [(CompilerTestCase, range(4)), (unittest.TestCase, [9])])
@pytest.mark.parametrize("is_on_instance", [False, True])
def test_dropped_models_do_not_pile_up(base, most, is_on_instance, caplog):
    models, alive = [], []

    def drop_a_model(self):
        alive.append(sum(model() is not None for model in models))
        model = torch.nn.Module()
        model.weight, model.cycle = tensor(48), [model]
        models.append(weakref.ref(model))
        if is_on_instance:
            self.model = model

    assert run(*[drop_a_model] * 10, base=base) == []
    assert max(alive) in most
    assert messages(caplog) == []


def test_no_collection_while_memory_does_not_grow():
    run(nothing)
    with mock.patch("gc.collect") as collect:
        assert run(*[lambda _: tensor(200).shape and None] * 3) == []
    assert not collect.called


@pytest.mark.parametrize("make", [tensor, lambda n: numpy.ones(n * MB, "u1"), lambda n: b"x" * (n * MB)])
def test_test_that_keeps_much_is_named_with_the_amount_and_the_holder(make, caplog):
    assert run(nothing, lambda _: KEPT.append(make(150)), nothing) == []
    (message,) = messages(caplog)
    assert message.startswith(f"Running test kept memory (cpu): {__name__}.T.test_01 (")
    assert int(message.partition("test_01 (")[2].split()[0]) in range(140, 152)
    assert f"MB more, in {__name__}.KEPT" in message


def test_many_small_tensors_count():
    with isolated("ignore") as scope:
        KEPT.extend(torch.ones(MB // 64) for _ in range(2400))
    assert names(scope) == ["memory (cpu)"]
    assert scope.leaks[0].after > 100 * MB


def test_what_ends_with_the_test_is_no_leak(caplog):
    def on_instance(self):
        self.weight = tensor(150)

    def failing(self):
        weight = tensor(150)
        self.fail(len(weight))

    assert len(run(on_instance, failing, nothing)) == 1
    with isolated():
        weight = tensor(150)
    assert len(weight)
    assert messages(caplog) == []


def test_memory_of_the_class_is_not_its_tests(caplog):
    set_up = classmethod(lambda cls: setattr(cls, "weight", tensor(150)))
    assert run(nothing, nothing, setUpClass=set_up) == []
    assert messages(caplog) == []


LIBRARY = """
    import functools, torch
    seen = []

    @functools.cache
    def table(key):
        return torch.ones(150 * 2**20, dtype=torch.uint8)
"""


def test_cache_of_a_library_is_named_from_its_second_growth(library, caplog):
    lib = library(LIBRARY)
    assert run(*(lambda _, key=key: lib.table(key).shape and None for key in (1, 1, 2))) == []
    assert [message.split()[5] for message in messages(caplog)] == [f"{__name__}.T.test_02"]


def test_list_of_a_library_is_named_at_once(library):
    lib = library(LIBRARY)
    with isolated("ignore") as scope:
        lib.seen.append(tensor(150))
    assert names(scope) == ["memory (cpu)"]


@pytest.mark.parametrize("option", ["allowed_leaks", "keep_state"])
def test_memory_can_be_allowed(option):
    with isolated("fail", **{option: "memory"}) as scope:
        KEPT.append(tensor(150))
    assert scope.leaks == []


def test_memory_on_a_device_is_freed_and_named(monkeypatch):
    class Buffer:
        pass

    buffers = weakref.WeakSet()
    device = types.SimpleNamespace(memory_allocated=lambda: len(buffers) * 200 * MB)
    monkeypatch.setattr(accelerators, "having", lambda name: [("npu", device)] if name == "memory_allocated" else [])
    with isolated("ignore") as dropping:
        buffers.add(buffer := Buffer())
        buffer.cycle = buffer
        del buffer
    assert (len(buffers), dropping.leaks) == (0, [])
    with isolated("ignore") as keeping:
        KEPT.append(Buffer())
        buffers.add(KEPT[-1])
    assert [(leak.name, leak.after) for leak in keeping.leaks] == [("memory (npu)", 200 * MB)]
