import unittest
from collections import OrderedDict
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from compiler_testing import CompilerTestCase
from tests.helpers import messages, problems, run_classes


class Config:
    scale = 1


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
        self.config, self.offset, self.calls = Config(), 0, 0

    def forward(self, x):
        self.calls += 1
        return self.layers(x) * self.config.scale + self.offset


def set_offset(model):
    model.offset = 5


def set_scale(model):
    model.config.scale = 5


def replace_layer(model):
    model.layers[0] = nn.Identity()


def replace_bias(model):
    model.layers[0].bias = nn.Parameter(torch.ones(2))


def compile_forward(model):
    model.forward = torch.compile(model.forward, backend=lambda graph, _: lambda *args: [torch.zeros(2)])


PATCHES = {
    "model.forward": compile_forward,
    "model.layers.0.forward": lambda model: mock.patch.object(model.layers[0], "forward", torch.sin).__enter__(),
    "model.layers._forward_hooks": lambda model: model.layers.register_forward_hook(lambda *call: call[2] + 1),
    "model.offset": set_offset,
    "model.config.scale": set_scale,
    "model.layers.0": replace_layer,
    "model.layers.2": lambda model: model.layers.append(nn.Tanh()),
    "model.layers.0.bias": replace_bias,
}


def results(base, change, build=lambda: Net().eval()):
    """What the model gives before the change, and in the test after it."""
    seen = []

    class T(base):
        @classmethod
        def setUpClass(cls):
            cls.model = build()

        def test_1(self):
            seen.append(self.model(torch.ones(2)).tolist())
            change(self.model)

        def test_2(self):
            seen.append(self.model(torch.ones(2)).tolist())

    T.__qualname__ = "T"
    assert problems(run_classes(T)) == []
    return seen


@pytest.mark.parametrize("name", PATCHES)
def test_patch_is_undone_and_named(name, caplog):
    before, after = results(CompilerTestCase, PATCHES[name])
    assert before == after
    assert [message.partition(":")[0] for message in messages(caplog)] == [
        f"Running test changed shared model T.{name}"
    ]


@pytest.mark.parametrize("name", PATCHES)
def test_patch_stays_without_isolation(name):
    before, after = results(unittest.TestCase, PATCHES[name])
    assert before != after


@pytest.mark.parametrize("placeholder", [{}, {"model": None}, {"model": lambda self: None}])
def test_model_that_the_class_gets_later_is_watched(placeholder, caplog):
    def test_1(self):
        type(self).model = Net()

    def test_2(self):
        set_offset(self.model)

    cls = type("T", (CompilerTestCase,), {"test_1": test_1, "test_2": test_2, **placeholder})
    assert problems(run_classes(cls)) == []
    assert cls.model.offset == 0
    assert [message.partition(":")[0] for message in messages(caplog)] == [
        "Running test changed shared model T.model.offset"
    ]


def test_mode_is_restored_in_silence(caplog):
    before, after = results(CompilerTestCase, nn.Module.train)
    assert (before, messages(caplog)) == (after, [])


def test_what_a_model_does_to_itself_stays(caplog):
    model = Net().eval()
    results(CompilerTestCase, lambda model: model(torch.ones(2)).sum().backward(), lambda: model)
    assert (model.calls, messages(caplog)) == (3, [])


def test_lazy_module_stays_initialised(caplog):
    before, after = results(CompilerTestCase, id, lambda: nn.LazyLinear(3))
    assert (before, messages(caplog)) == (after, [])


def test_hook_that_a_library_adds_stays(library, caplog):
    lib = library("def observe(model): model.register_forward_hook(lambda *call: call[2] + 1)")
    before, after = results(CompilerTestCase, lib.observe)
    assert before != after
    assert messages(caplog) == []


def test_submodule_that_a_library_replaces_stays_with_the_rest_of_its_change(library, caplog):
    lib = library("""
        import torch
        def widen(model):
            model.head = torch.nn.Linear(2, 3)
            model.width = 3
    """)
    model = nn.Sequential(OrderedDict(head=nn.Linear(2, 2)))
    results(CompilerTestCase, lib.widen, lambda: model)
    assert (model.head.out_features, model.width, messages(caplog)) == (3, 3, [])


def test_name_that_a_test_only_reads_is_no_patch(caplog):
    def prune_and_look(model):
        prune.l1_unstructured(model, "weight", 0.5)
        assert "weight_mask" in model.state_dict()

    before, after = results(CompilerTestCase, prune_and_look, lambda: nn.Linear(2, 2))
    assert before != after
    assert messages(caplog) == []
