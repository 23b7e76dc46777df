"""The device tests on a real PrivateUse1 device, and what only that device can be made to do."""

import sys

import pytest
import torch
from torch import nn

from compiler_testing import OperatorTestCase, ParityError, assert_matches_eager, isolated
from tests.checks.comparison.backends import rewriting, scaling_gradients
from tests.helpers import ROOT, python, run_classes

aten = torch.ops.aten


@pytest.mark.spawns
@pytest.mark.parametrize("folder", ["checks/assertions", "checks/comparison", "devices"])
def test_device_tests_pass_on_the_toy_device(folder):
    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch has no devices in Python")
    options = "-q", "-p", "no:cacheprovider", "-m", "device", "--device", "toy"
    assert " passed" in python("-m", "pytest", *options, f"tests/{folder}", cwd=ROOT, fork=True)


@pytest.fixture
def toy(device, monkeypatch):
    if device != "toy":
        pytest.skip("only on toy")
    options = sys.modules["tests.devices.toy"].options
    monkeypatch.setattr(options, "wrong", {})
    monkeypatch.setattr(options, "float64", "raise")
    return options


def test_kernel_that_is_wrong_on_both_sides_needs_the_reference_device(toy):
    toy.wrong[aten.sin.default] = lambda x: x.sin() * 1.01
    assert_matches_eager(torch.sin, (torch.randn(9),), backend="aot_eager")
    with pytest.raises(ParityError, match="output values differ"):
        assert_matches_eager(torch.sin, (torch.randn(9),), backend="aot_eager", reference_device="cpu")


@pytest.mark.locates
def test_site_of_such_a_kernel_and_none_if_the_device_cannot_run_the_graph(toy):
    def site(backend):
        with pytest.raises(ParityError) as caught:
            assert_matches_eager(lambda x: x.cos().sin().exp(), (torch.randn(9),), backend=backend, **on_the_cpu)
        return caught.value.site

    on_the_cpu = {"reference_device": "cpu"}
    toy.wrong[aten.sin.default] = lambda x: x.sin() * 1.01
    found = site("aot_eager")
    assert (found.stage, found.op) == ("backend", "sin")
    toy.wrong[aten.sin.default] = lambda x: {}["no sin"]
    assert site(lambda graph, inputs: lambda x: [x * 2]) is None


def test_operator_tests_have_their_samples_on_the_device(toy):
    class Operators(OperatorTestCase):
        device, operators, max_samples, requires_grad = "toy", ["sin", "cos"], 1, False

        def check(self, fn, args, kwargs):
            self.assertMatchesEager(fn, args, kwargs, backend="aot_eager", reference_device="cpu")

    toy.wrong[aten.sin.default] = lambda x: x.sin() * 1.01
    with torch.device("cpu"):
        result = run_classes(Operators)
    assert [test.id().rpartition(".")[2] for test, _ in result.failures + result.errors] == ["test_sin_float32"]


def test_device_that_cannot_run_it_eagerly(toy):
    def missing(x):
        raise NotImplementedError("no sin")

    def through_cos(graph, inputs):
        return lambda x: [(x - torch.pi / 2).cos()]

    toy.wrong[aten.sin.default] = missing
    with pytest.raises(ParityError, match='pass reference_device="cpu"'):
        assert_matches_eager(torch.sin, (torch.randn(9),), backend=through_cos)
    assert_matches_eager(torch.sin, (torch.randn(9),), backend=through_cos, reference_device="cpu")


@pytest.mark.parametrize("float64", ["raise", "demote"])
def test_reference_is_taken_on_the_cpu(toy, float64):
    toy.float64 = float64
    with pytest.raises(ParityError, match=r"a float64 run on the CPU, where eager's error is \d\.?\d?e"):
        assert_matches_eager(lambda x: x.sin().exp(), (torch.randn(64),), backend=rewriting(lambda y, _: y * 1.01))
    with pytest.raises(ParityError, match="a float64 run on the CPU"):
        assert_matches_eager(
            nn.Linear(8, 8).bfloat16(), (torch.randn(32, 8).bfloat16(),), backend=scaling_gradients(1.05)
        )


def test_current_card_is_restored(toy):
    torch.ones(1)
    with isolated(on_leak="ignore") as scope:
        torch.toy.set_device(1)
    assert [leak.name for leak in scope.leaks] == ["current toy device"]
    assert toy.card == 0
