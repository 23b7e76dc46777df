import unittest
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from compiler_testing import CompilerTestCase
from tests.helpers import messages, problems, run_classes


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
        self.offset, self.calls = 0, 0

    def forward(self, x):
        self.calls += 1
        return self.layers(x) + self.offset


def set_offset(model):
    model.offset = 5


def replace_layer(model):
    model.layers[0] = nn.Identity()


def compile_forward(model):
    model.forward = torch.compile(model.forward, backend=lambda graph, _: lambda *args: [torch.zeros(2)])


PATCHES = {
    "model.forward": compile_forward,
    "model.layers.0.forward": lambda model: mock.patch.object(model.layers[0], "forward", torch.sin).__enter__(),
    "model.layers._forward_hooks": lambda model: model.layers.register_forward_hook(lambda *call: call[2] + 1),
    "model.layers.0": replace_layer,
    "model.layers.1": lambda model: setattr(model.layers, "1", nn.Tanh()),
    "model.layers.2": lambda model: model.layers.append(nn.Tanh()),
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
        replace_layer(self.model)

    cls = type("T", (CompilerTestCase,), {"test_1": test_1, "test_2": test_2, **placeholder})
    assert problems(run_classes(cls)) == []
    assert isinstance(cls.model.layers[0], nn.Linear)
    assert [message.partition(":")[0] for message in messages(caplog)] == [
        "Running test changed shared model T.model.layers.0"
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


def test_plain_attribute_is_not_watched(caplog):
    before, after = results(CompilerTestCase, set_offset)
    assert before != after
    assert messages(caplog) == []


def test_hook_that_a_library_adds_is_undone_with_its_note_of_that(library, caplog):
    lib = library("""
        def observe(model):
            model.register_forward_hook(lambda *call: call[2] + 1)
            model.is_observed = True
    """)
    model = Net().eval()
    before, after = results(CompilerTestCase, lib.observe, lambda: model)
    assert before == after
    assert not hasattr(model, "is_observed")
    assert [message.partition(":")[0] for message in messages(caplog)] == [
        "Running test changed shared model T.model._forward_hooks"
    ]


@pytest.mark.parametrize(
    "change", [lambda model: prune.l1_unstructured(model, "weight", 0.5), parametrizations.orthogonal]
)
def test_patch_that_moves_a_weight_is_undone_whole(change):
    model = nn.Linear(2, 2, bias=False)
    weight = model.weight
    results(CompilerTestCase, change, lambda: model)
    assert type(model) is nn.Linear
    assert list(model.state_dict()) == ["weight"]
    assert model.weight is weight


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.__delitem__(1),
        lambda model: prune.remove(model[2], "weight"),
        lambda model: parametrize.remove_parametrizations(model[0], "weight"),
        lambda model: parametrize.register_parametrization(model[0], "bias", nn.Sigmoid()),
    ],
)
def test_what_a_test_takes_out_of_a_model_comes_back_in_its_place(change, caplog):
    model = nn.Sequential(parametrizations.weight_norm(nn.Linear(2, 2)), nn.Tanh(), nn.Linear(2, 2))
    prune.l1_unstructured(model[2], "weight", 0.5)
    names = list(model.state_dict())
    before, after = results(CompilerTestCase, change, lambda: model)
    assert (after, list(model.state_dict())) == (before, names)
    assert messages(caplog)
