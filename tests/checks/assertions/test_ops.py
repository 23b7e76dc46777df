import contextlib
import operator

import pytest
import torch
from torch import nn

import compiler_testing as ct
from compiler_testing import assert_ops, record_compiles

aten = torch.ops.aten


class Model(nn.Module):
    def forward(self, x):
        return nn.functional.relu(x.sin() + x)


def recorded(fn, backend, requires_grad=False):
    with ct.record_compiles() as record:
        torch.compile(fn, backend=backend)(torch.ones(2, requires_grad=requires_grad))
    return record


def exported(model):
    return torch.export.export(model, (torch.ones(2),))


SOURCES = {
    "Dynamo's graphs": lambda: recorded(Model(), "eager"),
    "ATen graphs": lambda: recorded(Model(), "aot_eager"),
    "program": lambda: exported(Model()),
    "exported module": lambda: exported(Model()).module(),
    "traced module": lambda: torch.fx.symbolic_trace(Model()),
}


@pytest.mark.parametrize("name", SOURCES)
def test_every_spelling_is_found_in_every_source(name):
    source = SOURCES[name]()
    present = [aten.sin, aten.sin.default, torch.sin, torch.Tensor.sin, nn.functional.relu, aten.add, operator.add]
    absent = [aten.cos, aten.cos.default, aten.sin_, torch.cos, operator.mul]
    ct.CompilerTestCase().assertOps(source, has=present, lacks=absent)
    for op in present:
        with pytest.raises(AssertionError, match=r"is called \d time"):
            assert_ops(source, lacks=op)
    for op in absent:
        with pytest.raises(AssertionError, match=r"is missing\nThe graphs call: .*sin"):
            assert_ops(source, has=[op])


def test_overloads_are_told_apart_where_the_graph_does():
    assert_ops(exported(Model()), has=[aten.add.Tensor], lacks=[aten.add.Scalar])
    with pytest.raises(AssertionError, match="another overload"):
        assert_ops(recorded(Model(), "eager"), has=[aten.add.Scalar])


def test_backward_graphs_count_and_the_line_is_named():
    with pytest.raises(AssertionError, match=r"aten.cos is called 1 time.*test_ops.py.*line \d+"):
        assert_ops(recorded(Model(), "aot_eager", requires_grad=True), lacks=[aten.cos])


def test_operator_that_was_decomposed_is_gone():
    assert_ops(recorded(nn.Linear(2, 2), "aot_eager"), has=[nn.functional.linear, aten.addmm], lacks=[aten.linear])


def test_each_graph_of_a_record_is_read_in_its_own_terms():
    with ct.record_compiles() as record:
        torch.compile(lambda x: x.sin(), backend="eager")(torch.ones(2))
        torch.compile(lambda x: x.cos(), backend="aot_eager")(torch.ones(2))
    assert_ops(record, has=[aten.sin, aten.cos])


def test_functions_whose_operator_has_another_name():
    class Loss(nn.Module):
        def forward(self, x):
            return nn.functional.cross_entropy(x, x), x.softmax(0)

    assert_ops(exported(Loss()), has=[nn.functional.cross_entropy])
    assert_ops(exported(Loss()).run_decompositions(), has=[torch.softmax])
    with pytest.raises(AssertionError, match="interpolate is no operator"):
        assert_ops(exported(Loss()), lacks=[nn.functional.interpolate])


def test_arithmetic_on_sizes_is_no_operator():
    with ct.record_compiles() as record:
        torch.compile(lambda x: x.new_ones(x.size(0) * 2), backend="eager", dynamic=True)(torch.ones(3))
    assert_ops(record, has=[operator.mul], lacks=[aten.mul])


def test_subgraphs_and_wrapped_custom_operators():
    with torch.library._scoped_library("test_ops", "FRAGMENT") as library:
        library.define("bump(Tensor(a!) x) -> ()")
        library.impl("bump", lambda x: x.add_(1) is None or None, "CPU")

        class Branching(nn.Module):
            def forward(self, x):
                y = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))
                torch.ops.test_ops.bump(y)
                return y

        assert_ops(exported(Branching()).run_decompositions({}), has=[aten.cos, torch.cond, torch.ops.test_ops.bump])


def test_no_pass_without_a_graph_to_look_at():
    with pytest.raises(AssertionError, match="Nothing was compiled"):
        assert_ops(recorded(lambda x: x, "eager"), lacks=[aten.sin])
    with pytest.raises(AssertionError, match="cannot see what these modules or functions call: ReLU"):
        assert_ops(torch.fx.symbolic_trace(nn.Sequential(nn.ReLU())), lacks=[aten.relu])


def in_a_skipped_frame(x):
    for _ in range(2):
        x = x.sin()
        if x.sum() > 0:
            x = torch.nn.functional.softmin(x, 0)
    return x


def in_a_disabled_function(x):
    return torch.compiler.disable(lambda x: x.sin())(x + 1)


@pytest.mark.parametrize("fn", [in_a_skipped_frame, in_a_disabled_function])
def test_lacks_cannot_speak_for_what_ran_eagerly(fn):
    with ct.record_compiles() as record:
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))
        torch.compile(fn, backend="eager")(torch.ones(2))
    assert_ops(record, has=[aten.add])
    assert_ops(record.graphs[0], lacks=[aten.sin])
    with pytest.raises(AssertionError, match="cannot see what was called outside the graphs"):
        assert_ops(record, lacks=[aten.sin])


def test_function_that_was_allowed_in_the_graph_is_closed():
    def hidden(x):
        return x.sin()

    allowed = torch.compiler.allow_in_graph(hidden)
    with pytest.raises(AssertionError, match="cannot see what these modules or functions call: hidden"):
        assert_ops(recorded(lambda x: allowed(x), "eager"), lacks=[aten.sin])


def test_break_that_hides_no_operator():
    def fn(x):
        x = x + 1
        print(end="")
        torch._dynamo.graph_break()
        return x * 2 if x.sum() > 0 else x

    assert_ops(recorded(fn, "eager"), lacks=[aten.sin])


@pytest.mark.parametrize(
    "source, options, error, text",
    [
        (Model(), {"has": [aten.sin]}, TypeError, "source must be a record"),
        (None, {"lacks": "aten.sin"}, TypeError, "lacks takes operators"),
        (None, {"has": [nn.ReLU]}, TypeError, "has takes operators"),
        (None, {}, ValueError, "nothing to check"),
    ],
)
def test_bad_input(source, options, error, text):
    with pytest.raises(error, match=text):
        assert_ops(source, **options)


def test_lacks_looks_inside_calls_that_are_not_lowered():
    with record_compiles() as record:
        torch.compile(lambda x: (x @ x).flatten(), backend="eager")(torch.ones(2, 2))
    assert_ops(record, lacks=[torch.ops.aten.bmm])
    with pytest.raises(AssertionError, match=r"aten\.mm is called inside"):
        assert_ops(record, lacks=[torch.ops.aten.mm])


@pytest.mark.parametrize("runs_warm_code", [False, True])
def test_lacks_cannot_see_warm_code(runs_warm_code):
    warm, cold = (torch.compile(fn, backend="aot_eager") for fn in (lambda x: x.sin(), lambda x: x + 1))
    warm(torch.ones(2))
    with record_compiles() as record:
        cold(torch.ones(2))
        warm(torch.ones(2)) if runs_warm_code else None
    with pytest.raises(AssertionError, match="before the block") if runs_warm_code else contextlib.nullcontext():
        assert_ops(record, lacks=[torch.ops.aten.sin])


def test_strict_export_is_read_as_it_stands():
    program = torch.export.export(nn.Sequential(nn.Linear(2, 2), nn.ReLU()), (torch.ones(2),), strict=True)
    assert_ops(program, lacks=[aten.dropout])
    with pytest.raises(AssertionError, match="relu"):
        assert_ops(program, lacks=[aten.relu])
