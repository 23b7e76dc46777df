import contextlib
import functools
import random
import re
import warnings

import pytest
import torch
from torch import nn
from torch.export import Dim, ExportedProgram

import compiler_testing as ct
from compiler_testing import ParityError, assert_export_matches_eager
from tests.helpers import with_every_kernel, with_inductor

pytestmark = pytest.mark.usefixtures("device")

LOWERINGS = [None, *(pytest.param(name, marks=with_inductor) for name in ("save_load", "decompose"))]
BATCH = ({0: Dim("batch")},)


def net():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())


def data(rows=4):
    return (torch.randn(rows, 3),)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("through", [*LOWERINGS, lambda program: program.module()])
def test_passes_and_leaves_the_model_and_the_program_untouched(through, strict):
    model = net()
    program = assert_export_matches_eager(
        model, data(), also=[data(9)], dynamic_shapes=BATCH, strict=strict, through=through
    )
    assert isinstance(program, ExportedProgram)
    torch.testing.assert_close(dict(program.state_dict), model.state_dict())
    assert model[1].num_batches_tracked == 0


@with_every_kernel
def test_aoti_and_an_input_that_it_was_not_built_for():
    model = net().eval()
    with pytest.raises(AssertionError, match=r"1 place\(s\):\n1\. also\[1\]: exception: exported raised"):
        assert_export_matches_eager(model, data(), also=[data(), data(9)], through="aoti")


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))
        self.steps = 1

    def forward(self, x, *, scale=1.0):
        self.total.add_(x.sum(0))
        return {"y": x.mul_(scale) * self.steps}


def test_kwargs_and_writes():
    x = data()
    before = x[0].clone()
    ct.CompilerTestCase().assertExportMatchesEager(Counter(), x, {"scale": 2.0}, also=[data()])
    assert torch.equal(x[0], before)

    def without(operator):
        def lower(program):
            module = program.module()
            for node in module.graph.find_nodes(op="call_function", target=operator):
                node.target = getattr(torch.ops.aten, operator.__name__.partition("_.")[0]).Tensor
            module.recompile()
            return module

        return lower

    for operator, path in [(torch.ops.aten.add_.Tensor, "model.total"), (torch.ops.aten.mul_.Tensor, r"args\[0\]")]:
        with pytest.raises(AssertionError, match=rf"{path} \(after the call\) values differ"):
            assert_export_matches_eager(Counter(), x, {"scale": 2.0}, through=without(operator))


def test_state_that_cannot_be_seen_is_reported():
    with pytest.warns(ct.InconclusiveWarning, match="model.total .* cannot be seen"):
        assert_export_matches_eager(Counter(), data(), through=lambda program: program.module().__call__)


class Stepping(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.steps, self.factor = 0, factor

    def forward(self, x):
        self.steps += 1
        return x * self.factor(self.steps)


@pytest.mark.parametrize("factor", [lambda steps: steps, lambda steps: random.random()])
def test_frozen_state_that_decides_the_next_output(factor):
    with pytest.raises(AssertionError, match=r"also\[0\]: output values differ"):
        assert_export_matches_eager(Stepping(factor), data(), also=[data()])
    with pytest.raises(AssertionError, match=r"(?s)first call, made again.*frozen state"):
        assert_export_matches_eager(Stepping(factor), data())


@pytest.mark.parametrize(
    "factor, frozen",
    [(lambda steps: 2, ["model.steps"]), (lambda steps: 2 + (random.random() > 2), ["random.state", "model.steps"])],
)
def test_frozen_state_that_decides_only_a_later_output(factor, frozen):
    with pytest.raises(ParityError, match=f"has frozen.*ignore={re.escape(repr(frozen))}"):
        assert_export_matches_eager(Stepping(factor), data())
    assert_export_matches_eager(Stepping(factor), data(), ignore=frozen)


def test_model_that_has_no_next_output():
    assert_export_matches_eager(Stepping(lambda steps: [2][steps - 1]), data())


def test_through_that_only_runs_the_model():
    model = nn.Linear(3, 3).eval()
    with pytest.raises(ParityError, match="only runs the original"):
        assert_export_matches_eager(model, data(), through=lambda program: lambda x: model(x))


@pytest.mark.parametrize("strict", [False, True])
def test_functions_and_methods(strict):
    class Coder(nn.BatchNorm1d):
        def encode(self, x, scale=2):
            return self(x).sin() * scale

    layer, batch = nn.Linear(3, 3), {"x": {0: torch.export.Dim.AUTO}}
    for fn in (torch.sin, lambda x: layer(x).relu(), lambda x: x.mul_(2).sum(), Coder(3).encode):
        assert_export_matches_eager(fn, data(), strict=strict)
    assert_export_matches_eager(lambda x: x.mean(0), data(), dynamic_shapes=batch, strict=strict)
    with pytest.raises(ParityError, match="output values differ"):
        assert_export_matches_eager(lambda x: x + torch.compiler.is_exporting(), data(), strict=strict)


@pytest.mark.locates
@pytest.mark.parametrize("strict", [False, True])
def test_export_that_raises_gives_the_line(strict):
    def fn(x):
        return x * 0 if torch.equal(x, x.flip(0)) else x

    with pytest.raises(ParityError) as caught:
        assert_export_matches_eager(fn, data(), strict=strict)
    assert (caught.value.site.file, caught.value.site.line) == (__file__, fn.__code__.co_firstlineno + 1)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad


class Quantised(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, StraightThrough.apply(self.weight * 8) / 8, self.bias)


def for_inference(program):
    return torch.no_grad()(program.module().__call__)


@pytest.mark.parametrize("through", [*LOWERINGS, for_inference])
def test_gradients_are_compared_in_training_mode(through):
    check = functools.partial(assert_export_matches_eager, args=data(), through=through)
    check(nn.Linear(3, 3))
    with pytest.raises(ct.ParityError, match=r"(?s)gradient of model.weight.*model.eval\(\)") as caught:
        check(Quantised(3, 3))
    assert caught.value.kind == "gradients"
    check(Quantised(3, 3).eval())
    check(Quantised(3, 3), ignore="gradients")


def test_lowering_that_can_train_answers_for_its_own_gradients():
    def doubling_gradients(program):
        module = program.module()
        module.register_forward_hook(lambda module, args, y: 2 * y - y.detach())
        return module

    with pytest.raises(ct.ParityError, match=r"gradient of model\.weight"):
        assert_export_matches_eager(nn.Linear(3, 3), data(), through=doubling_gradients)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("through", LOWERINGS)
def test_tied_unused_and_frozen_parameters(through, strict):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.unused = (nn.Linear(3, 3) for _ in range(3))
            self.second.weight, self.again = self.first.weight, self.first
            self.first.bias.requires_grad = False

        def forward(self, x):
            return self.again(self.second(self.first(x)))

    model = Tied()
    assert_export_matches_eager(model, data(), through=through, strict=strict)
    model.first.register_forward_hook(lambda module, args, y: StraightThrough.apply(y * 8))
    if not strict:  # which keeps the custom backward
        with pytest.raises(ct.ParityError, match=r"gradient of model\.first\.weight"):
            assert_export_matches_eager(model, data(), through=through)


def test_lowering_that_has_the_parameters_and_cannot_train():
    with pytest.raises(ct.ParityError, match=r"gradient of model\.weight"):
        assert_export_matches_eager(nn.Linear(3, 3), data(), through=lambda p: p.module().requires_grad_(False))


def test_parameters_that_are_in_a_list_too():
    model = nn.Linear(3, 3)
    model.flat_weights = [model.weight, model.bias]  # as an LSTM has them
    assert_export_matches_eager(model, data())


def test_additional_inputs_are_verified_and_compared():
    class BySize(nn.Module):
        def forward(self, x):
            return x * 2 if len(x) < 6 else x * 3

    def inputs(rows):
        given = torch.export.AdditionalInputs()
        given.add(data(rows))
        return given

    def wrong_for_five(program):
        return lambda x: program.module()(x) + (len(x) == 5)

    assert_export_matches_eager(net(), data(), dynamic_shapes=inputs(5))
    with pytest.raises(AssertionError, match="Exporting BySize raised"):
        assert_export_matches_eager(BySize(), data(), dynamic_shapes=inputs(7))
    with pytest.raises(AssertionError, match="additional input 0: output values differ"):
        assert_export_matches_eager(nn.ReLU(), data(), dynamic_shapes=inputs(5), through=wrong_for_five)


def test_also_varies_keyword_arguments():
    shapes = {"input": BATCH[0]}
    assert_export_matches_eager(net(), (), {"input": data()[0]}, also=[{"input": data(9)[0]}], dynamic_shapes=shapes)
    with pytest.raises(AssertionError, match=r"also\[0\]: exception: exported raised"):
        assert_export_matches_eager(net(), (), {"input": data()[0]}, also=[{"input": data(9)[0]}])


def test_no_finite_number_is_no_pass():
    with pytest.raises(AssertionError, match="all NaN"):
        assert_export_matches_eager(net(), (torch.full((4, 3), torch.nan),))


def test_wrong_lowering_and_tolerances():
    def slightly_off(program):
        return lambda x: program.module()(x) + 1e-3

    with pytest.raises(AssertionError, match="Exported ReLU differs from eager"):
        assert_export_matches_eager(nn.ReLU(), data(), through=slightly_off)
    assert_export_matches_eager(nn.ReLU(), data(), through=slightly_off, atol=1e-2)


def test_shape_that_is_not_dynamic():
    with pytest.raises(AssertionError, match=r"also\[0\]: exception: exported raised"):
        assert_export_matches_eager(net(), data(), also=[data(9)])


def test_shapes_collection():
    shapes, args = torch.export.ShapesCollection(), data()
    shapes[args[0]] = BATCH[0]
    assert_export_matches_eager(net(), args, also=[data(9)], dynamic_shapes=shapes)


def test_errors_of_export_and_of_the_lowering_are_shown():
    class Branching(nn.Module):
        def forward(self, x):
            return x + 1 if x.sum() > 0 else x

    with pytest.raises(AssertionError, match="Exporting Branching raised GuardOnDataDependentSymNode"):
        assert_export_matches_eager(Branching(), data())
    with pytest.raises(AssertionError, match="inputs may be wrong, as eager raised RuntimeError"):
        assert_export_matches_eager(nn.Linear(5, 5), data())
    with pytest.raises(AssertionError, match="through='<lambda>' raised ZeroDivisionError"):
        assert_export_matches_eager(net(), data(), through=lambda program: 1 / 0)


def test_many_configurations_need_no_reset():
    for width in range(2, 13):
        assert_export_matches_eager(nn.Linear(3, width), data(), strict=True)


@pytest.mark.parametrize("strict", [False, True])
def test_recording_an_export(strict):
    with ct.assert_compiles() as record, ct.assert_no_recompile(), ct.assert_graph_break_count(0):
        programs = [torch.export.export(net(), data(rows), strict=strict) for rows in (2, 3)]
    assert record.graphs == [program.graph_module for program in programs]
    assert [event.function for event in record.compiles] == ["Sequential"] * 2


@pytest.mark.parametrize(
    "model, options, error, text",
    [
        (3, {}, TypeError, "must be a function or a module"),
        (nn.ReLU(), {"through": "onnx"}, ValueError, "'save_load', 'decompose', 'aoti'"),
        (nn.ReLU(), {"through": lambda program: None}, TypeError, "must return a callable"),
        (nn.ReLU(), {"rtol": -1}, ValueError, "rtol must be"),
    ],
)
def test_bad_input(model, options, error, text):
    with pytest.raises(error, match=text):
        assert_export_matches_eager(model, data(), **options)


def test_module_among_the_arguments_is_the_same_in_the_call_that_is_made_again():
    class Holder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.points = torch.ones(2)

    assert_export_matches_eager(lambda holder, x: (holder.points, x + 1), (Holder(), torch.ones(2)))


@pytest.mark.parametrize("step", [0, 1])
def test_attribute_that_is_only_cast_need_not_be_written(step):
    class Weighted(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = torch.rand(3).half()

        def forward(self, x):
            result = x * self.weights.to(x.dtype)
            self.weights = self.weights.to(x.dtype) + step
            return result

    with warnings.catch_warnings(), pytest.raises(ParityError, match="weights") if step else contextlib.nullcontext():
        warnings.simplefilter("ignore")  # of the assignment
        assert_export_matches_eager(Weighted(), (torch.rand(3),), vary=())


@pytest.mark.parametrize("name", ["_root", "total"])
def test_methods_object_may_lose_a_new_private_cache_as_a_module_may(name):
    class Posterior:
        def sample(self, x):
            vars(self).setdefault(name, torch.full((2,), 3.0))
            return x * getattr(self, name)

    with pytest.warns(match="cannot be seen") if name == "_root" else pytest.raises(ParityError, match="is missing"):
        assert_export_matches_eager(Posterior().sample, (torch.rand(2),))
