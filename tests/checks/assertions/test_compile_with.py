"""``compile_with``, which takes the place of ``torch.compile``."""

import copy
import functools
from typing import NamedTuple

import pytest
import torch
from torch import nn

from compiler_testing import ParityError, assert_matches_eager
from tests.checks.comparison.backends import rewriting
from tests.helpers import needs_torchscript

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning")


class Result(NamedTuple):
    y: torch.Tensor
    steps: int


class Stateful(nn.Module):
    def __init__(self, fault=""):
        super().__init__()
        self.linear = nn.Linear(3, 3)
        self.net = nn.Sequential(self.linear, nn.BatchNorm1d(3), nn.Dropout())
        self.register_buffer("total", torch.zeros(3))
        self.steps, self.fault = 0, fault

    def forward(self, x):
        fault = self.fault if torch.jit.is_scripting() else ""
        y = self.net(x)
        self.steps += 2 if fault == "count" else 1
        if fault != "buffer":
            self.total = self.total + x.sum(0)
        if fault == "gradient":
            y = 2 * y - y.detach()
        return Result(y + 1 if fault == "output" else y, 0)


def data():
    return (torch.randn(4, 3),)


@needs_torchscript
def test_scripted_module_with_state():
    model = Stateful()
    assert_matches_eager(model, data(), also=[data(), data()], compile_with=torch.jit.script)
    assert model.steps == 0


@needs_torchscript
@pytest.mark.parametrize(
    "fault, kind, text",
    [
        ("output", "values", r"output\[0\] values differ"),
        ("count", "writes", r"model.steps \(after the call\) is 2, expected 1"),
        ("buffer", "writes", r"model.total \(after the call\) values differ"),
        ("gradient", "gradients", "gradient of model.linear.weight"),
    ],
)
def test_scripted_module_that_differs(fault, kind, text):
    with pytest.raises(ParityError, match=text) as caught:
        assert_matches_eager(Stateful(fault), data(), compile_with=torch.jit.script)
    assert caught.value.kind == kind


def positive(x):
    if x.sum() < 0:
        raise ValueError("negative")
    return x * 2


@needs_torchscript
def test_scripted_function_that_raises():
    x = torch.ones(2)
    assert_matches_eager(positive, (x,), also=[(-x,)], raises=ValueError, compile_with=torch.jit.script)


@needs_torchscript
def test_tracing_leaves_no_trace_but_freezes_a_branch():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout())
    assert_matches_eager(model, data(), compile_with=torch.jit.trace, example_inputs=data(), check_trace=False)
    x = torch.ones(2)
    with pytest.raises(ParityError, match=r"also\[0\]: exception: compiled returned"):
        assert_matches_eager(positive, (x,), also=[(-x,)], compile_with=torch.jit.trace, example_inputs=(x,))


@needs_torchscript
def test_lost_write_does_not_show_as_wrong_gradients():
    model = nn.Linear(3, 3)
    model.register_forward_hook(lambda module, args, y: setattr(module, "last", y))
    options = {"compile_with": torch.jit.trace, "example_inputs": data(), "check_trace": False}
    with pytest.raises(ParityError, match=r"ignore=\['model.last'\]"):
        assert_matches_eager(model, data(), **options)
    assert_matches_eager(model, data(), ignore="model.last", **options)


def falling_back(fn):
    return lambda *args: fn(*args)


def with_one_layer_traced(model):
    model[0] = torch.fx.symbolic_trace(model[0])
    return falling_back(model)


@pytest.mark.parametrize("convert", [torch.fx.symbolic_trace, with_one_layer_traced])
def test_any_conversion(convert):
    assert_matches_eager(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), data(), compile_with=convert)


@pytest.mark.parametrize("convert", [copy.deepcopy, falling_back])
@pytest.mark.parametrize("make", [lambda: nn.Linear(3, 3), lambda: lambda x: x * 2], ids=["module", "function"])
def test_conversion_that_only_runs_the_original(make, convert):
    with pytest.raises(ParityError, match=r"only runs the original|returned what it was given"):
        assert_matches_eager(make(), data(), compile_with=convert)
    assert_matches_eager(make(), data(), compile_with=falling_back, ignore="fallbacks")


def test_wrapper_of_torch_compile_is_held_to_its_rules():
    def in_place(model, **options):
        model.compile(**options)
        return model

    for compile_with in (torch.compile, in_place):
        assert_matches_eager(Stateful(), data(), compile_with=compile_with, backend="aot_eager")
        with pytest.raises(ParityError, match="values differ"):
            assert_matches_eager(Stateful(), data(), compile_with=compile_with, backend=rewriting(lambda y, _: y * 2))
    with pytest.raises(ParityError, match="Nothing was compiled"), torch.compiler.set_stance("force_eager"):
        assert_matches_eager(Stateful(), data(), compile_with=torch.compile)


@pytest.mark.parametrize(
    "compile_with, error, text",
    [
        (lambda fn: fn, ParityError, "Nothing was compiled"),
        (functools.partial(torch.compile, disable=True), ParityError, "Nothing was compiled"),
        (lambda fn: 1 / 0, ParityError, "compile_with raised ZeroDivisionError"),
        (lambda fn: None, TypeError, "must return the compiled"),
        ("script", TypeError, "must be a function"),
    ],
)
def test_bad_input(compile_with, error, text):
    with pytest.raises(error, match=text):
        assert_matches_eager(positive, (torch.ones(2),), compile_with=compile_with)
