import inspect
import operator
import time
from unittest import mock

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from compiler_testing import ParityError, Site, assert_export_matches_eager, assert_matches_eager
from compiler_testing.checks.sites import site
from tests.helpers import Counting, needs_torchscript, python, write

pytestmark = pytest.mark.locates
aten = torch.ops.aten


class Block(torch.nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.linear, self.activation = torch.nn.Linear(4, 4), activation

    def forward(self, x):
        y = self.linear(x)
        y = self.activation(y)
        with torch.no_grad():
            scale = y.cos()
        y = y * scale
        other = x.sin()
        return y + other


class Model(torch.nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.breaks = breaks
        self.layers = torch.nn.ModuleList(map(Block, [torch.nn.ReLU(), torch.nn.Tanh(), torch.nn.ReLU()]))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
            if self.breaks:
                torch._dynamo.graph_break()
        return x


def line_of(text):
    lines, first = inspect.getsourcelines(Block)
    return first + next(number for number, line in enumerate(lines) if text in line)


def spoil(graph, is_wrong):
    for node in [node for node in graph.graph.nodes if is_wrong(node)]:
        with graph.graph.inserting_after(node):
            wrong = graph.graph.call_function(aten.mul.Tensor, (node, 1.5))
        node.replace_all_uses_with(wrong, lambda user, wrong=wrong: user is not wrong)
    graph.recompile()
    return graph


def calls(operator):
    return lambda node: node.target is operator


def faulty(is_wrong):
    return aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(spoil(graph, is_wrong)))


def failure(fn=None, args=None, check=assert_matches_eager, **options):
    torch.manual_seed(0)
    with pytest.raises(ParityError) as caught:
        check(Model() if fn is None else fn, args or (torch.randn(3, 4),), **options)
    return caught.value


TANH = Site("backend", "tanh", "layers.1.activation", __file__, line_of("self.activation(y)"))


@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("wrong, kind", [(aten.tanh.default, "values"), (aten.tanh_backward.default, "gradients")])
def test_operator_module_and_line(wrong, kind, breaks):
    error = failure(Model(breaks), backend=faulty(calls(wrong)))
    assert (error.kind, error.site) == (kind, TANH)
    assert str(TANH) in str(error)
    assert ("in the backward pass of that" in str(error)) == (kind == "gradients")


def test_module_that_is_no_part_of_the_model_gives_way_to_the_one_around_it():
    model = Model()
    del model.layers[1].activation
    model.layers[1].activation = lambda y: torch.nn.Tanh()(y)
    assert failure(model, backend=faulty(calls(aten.tanh.default))).site.module == "layers.1"


def test_operator_under_another_grad_mode():
    found = failure(backend=faulty(calls(aten.cos.default)), ignore="gradients").site
    assert (found.op, found.module, found.line) == ("cos", "layers.0", line_of("y.cos()"))


def test_graph_that_serves_several_layers_is_blamed_in_the_layer_that_has_shown_it():
    def backend(graph, inputs):
        def sin(x):
            return x.sin() if x.max() < 100 else x

        for node in graph.graph.find_nodes(op="call_method", target="sin"):
            node.op, node.target = "call_function", sin
        graph.recompile()
        return graph

    model = Model(breaks=True)
    model.layers[1].activation = torch.nn.ReLU()
    model.layers[1].linear.bias.data.fill_(2000 * torch.pi)
    model.layers[1].linear.weight.data.zero_()
    assert failure(model, backend=backend).site.module == "layers.2"


def test_fault_that_needs_fusion_gives_the_shortest_stretch():
    def is_fused(node):
        first = node.args[0] if node.target is aten.add.Tensor else None
        return getattr(first, "target", None) is aten.mul.Tensor

    error = failure(backend=faulty(is_fused), ignore="gradients")
    assert error.site == Site("backend", "mul, add", "layers.0", __file__, line_of("y + other"))
    assert f"mul ({__file__}:{line_of('y * scale')})" in str(error)


def test_fault_in_the_third_use_of_an_operator_ends_its_stretch_there():
    def is_third(node):
        return node in node.graph.find_nodes(op="call_function", target=aten.sin.default)[2:3]

    found = failure(backend=faulty(is_third), ignore="gradients").site
    assert (found.op.rpartition(", ")[2], found.module) == ("sin", "layers.2")


def test_write_and_dynamic_shape():
    def step(x, total):
        total.add_(x.exp().tanh())
        return x.sin()

    def is_wrong(node):
        return node.target is aten.tanh.default and isinstance(node.meta["val"].shape[0], torch.SymInt)

    error = failure(
        step, (torch.ones(2), torch.ones(2)), also=[(torch.ones(5), torch.ones(5))], backend=faulty(is_wrong)
    )
    assert (error.kind, error.site.op, error.site.module) == ("writes", "tanh", None)


def test_operator_that_the_backend_refuses():
    def backend(graph, inputs):
        if graph.graph.find_nodes(op="call_function", target=torch.tanh):
            raise NotImplementedError("no kernel")
        return graph

    assert failure(backend=backend).site == TANH


def saturating(graph, inputs):
    """Its tanh is wrong, and it has a finite number for minus infinity."""
    for node in graph.graph.nodes:
        node.args = tuple(-65504.0 if arg == -torch.inf else arg for arg in node.args if not isinstance(arg, list))
    return spoil(graph, lambda node: node.target in ("tanh", "tanh_", "exp"))


@pytest.mark.parametrize("breaks", [False, True])
def test_difference_that_comes_to_nothing_is_not_blamed(breaks):
    def attend(x):
        scores = x.masked_fill(x > 1, -torch.inf)
        if breaks:
            torch._dynamo.graph_break()
        return scores.softmax(-1).tanh()

    assert failure(attend, backend=saturating).site.op == "tanh"


def test_operator_whose_result_is_ignored_is_not_blamed():
    error = failure(lambda x: {"debug": x.exp(), "y": x.tanh()}, backend=saturating, ignore=["output['debug']"])
    assert error.site.op == "tanh"


def test_statement_that_writes_in_place():
    def fn(x):
        y = x.sin()
        y.tanh_()
        return y.cos()

    assert failure(fn, backend=faulty(calls(aten.tanh.default))).site.op == "tanh_"


def test_error_that_a_cut_brings_about_is_not_taken_for_the_first():
    def backend(graph, inputs):
        if any(x.dtype == torch.bool for x in inputs):
            raise RuntimeError("no bool inputs")
        if graph.graph.find_nodes(op="call_method", target="tanh"):
            raise RuntimeError("no kernel for tanh")
        return graph

    assert failure(lambda x: x.where(x > 0, x.sin()).tanh().cos(), backend=backend).site.op == "tanh"


def test_code_that_is_compiled_already():
    model = Model()
    model.layers[1].compile(backend=faulty(calls(aten.tanh.default)))
    assert failure(model).site == TANH


def test_dynamo():
    proxy = torch.fx.Tracer.create_node

    def capturing_cos_as_sin(tracer, kind, target, *args, **kwargs):
        return proxy(tracer, kind, "sin" if target == "cos" else target, *args, **kwargs)

    with mock.patch.object(torch.fx.Tracer, "create_node", capturing_cos_as_sin):
        assert failure(lambda x: x.cos(), backend="aot_eager").site == Site("dynamo")


@pytest.mark.parametrize(
    "fn, options",
    [
        (lambda x: x + torch.compiler.is_compiling(), {"backend": "aot_eager"}),
        (lambda x: x + torch.compiler.disable(time.perf_counter_ns)() % 1000, {"backend": "eager"}),
        (torch.sin, {"compile_with": lambda _: torch.compile(torch.cos, backend="eager")}),
    ],
    ids=["a branch", "a clock", "a rewrite"],
)
def test_dynamo_is_not_blamed_for_the_users_own_code(fn, options):
    error = failure(fn, **options)
    assert error.site is None
    assert "with no compiler too" in str(error)


def replacing_node(name, make):
    def backend(graph, example_inputs):
        for node in graph.graph.find_nodes(op="call_method", target=name):
            node.op, node.target = "call_function", make(node)
        return torch.fx.Interpreter(graph).run

    return backend


def test_fault_of_a_later_size_gets_its_operator():
    def baked(node):
        rows = node.args[0].meta["example_value"].shape[0]
        rows = rows.node.hint if isinstance(rows, torch.SymInt) else rows
        return lambda x, dim: x.sum(dim) / rows

    error = failure(lambda x: x.sin().mean(0).exp(), backend=replacing_node("mean", baked), dynamic=True)
    assert (error.site.op, error.call is None) == ("mean", False)


def test_stale_weight_gets_its_operator():
    def packing(node):
        packed = {}
        return lambda x, weight: x @ packed.setdefault(weight.data_ptr(), (weight, weight.clone()))[1]

    weight = torch.nn.Parameter(torch.ones(4, 4), requires_grad=False)
    with pytest.raises(ParityError, match="halved in place") as caught:
        fn, backend = lambda x: x.sin().matmul(weight).cos(), replacing_node("matmul", packing)
        assert_matches_eager(fn, (torch.randn(2, 4),), backend=backend)
    assert caught.value.site.op == "matmul"


@pytest.mark.spawns
def test_failure_is_printed_if_the_search_kills_the_process(tmp_path):
    source = """
        import os, torch
        from compiler_testing import assert_matches_eager

        def backend(graph, inputs, seen=[]):
            seen.append(os._exit(9) if seen else None)
            return lambda x: [graph(x)[0] + 1]

        def test():
            assert_matches_eager(lambda x: x.sin().cos(), (torch.ones(2),), backend=backend)
    """
    write(tmp_path, test_it=source)
    assert "output values differ" in python("-m", "pytest", cwd=tmp_path, status=9, fork=True)


def decomposing(table):
    """Stands for a wrong decomposition of torch's own, which every backend behind AOTAutograd would get."""

    def decompose(mode, op, args, kwargs):
        if op not in table:
            return NotImplemented
        with mode:
            return table[op](*args, **kwargs)

    return decompose


def test_aot_autograd():
    @torch.library.custom_op("sites::bump", mutates_args=())
    def bump(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    bump.register_fake(torch.empty_like)
    wrong = {torch.ops.sites.bump.default: lambda x: x + 2}
    with mock.patch.dict(torch.fx.experimental.proxy_tensor.__dict__, maybe_handle_decomp=decomposing(wrong)):
        found = failure(lambda x: bump(x.sin()).cos(), backend=faulty(lambda node: False)).site
    assert (found.stage, found.op) == ("aot_autograd", "sites.bump.default")


def test_error_in_aot_autograds_own_trace_is_not_the_backends():
    with torch.library._scoped_library("untraceable", "DEF") as library:
        library.define("same(Tensor(a) x) -> Tensor(a)")  # functionalization refuses a custom view
        library.impl("same", lambda x: x.view_as(x), "CompositeExplicitAutograd")
        found = failure(lambda x: torch.ops.untraceable.same(x.detach()).cos(), backend="aot_eager").site
    assert (found.stage, found.op) == ("aot_autograd", "untraceable.same")


def test_no_operator_is_named_if_all_are_wrong():
    error = failure(backend=lambda graph, _: lambda *inputs: [2 * result for result in graph(*inputs)])
    assert error.site == Site("backend")
    assert "even a graph that only copies" in str(error)


def test_through_and_export():
    def through(program):
        return spoil(program.module(), calls(aten.tanh.default))

    found = failure(Model().eval(), check=assert_export_matches_eager, through=through).site
    assert found == Site("through", "aten.tanh.default", TANH.module, __file__, TANH.line)

    class Frozen(torch.nn.Module):
        def forward(self, x):
            return x + torch.compiler.is_exporting()

    assert failure(Frozen(), check=assert_export_matches_eager, through="decompose").site == Site("export")


@needs_torchscript
def test_nothing_is_claimed_without_dynamo():
    assert failure(torch.sin, compile_with=lambda _: torch.cos).site is None


def test_passing_check_and_locate_false_compile_once():
    backend = Counting()
    assert_matches_eager(Model(), (torch.randn(3, 4),), backend=backend)
    assert backend.count == 1
    backend = Counting(faulty(calls(aten.tanh.default)))
    assert failure(backend=backend, locate=False).site is None
    assert backend.count == 1


@pytest.mark.parametrize("trouble, note", [(lambda: time.sleep(600), "stopped after"), (exit, "stopped by SystemExit")])
def test_search_that_hangs_or_exits_leaves_the_failure_and_what_is_established(monkeypatch, trouble, note):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        if len(graphs) > 1:
            trouble()
        return lambda x: [-result for result in graph(x)]

    monkeypatch.setattr(site, "SECONDS", 3)
    monkeypatch.setattr(site, "TIMES_THE_CHECK", 0)
    error = failure(lambda x: operator.neg(x.sin()), backend=backend)
    assert "differs from eager" in str(error)
    assert note in str(error)
    assert error.site == Site("backend")
