"""``vary``: each kind of further call finds its kind of bug, and correct code passes them all."""

import contextlib
import dataclasses
import math

import pytest
import torch
from torch import nn

from compiler_testing import ParityError, assert_export_matches_eager, assert_matches_eager, record_compiles
from compiler_testing.checks.comparison import further, inputs
from compiler_testing.checks.comparison.copying import Call
from tests.helpers import Counting, needs_torchscript, only_on_cpu, with_inductor

pytestmark = pytest.mark.usefixtures("device")


def wrapping(spoil):
    """Make a backend that passes each tensor through ``spoil(tensor, memory)`` on its way in."""

    def backend(graph, example_inputs):
        memory = {}
        return lambda *args: graph(*(spoil(arg, memory) if torch.is_tensor(arg) else arg for arg in args))

    return backend


def by_address(x, memory):
    return memory.setdefault((x.data_ptr(), x.shape), (x, x.clone()))[1]


def from_the_second_call(x, memory):
    return x + (memory.setdefault("first", x) is not x)


BUGS = {
    "second call": ("values", from_the_second_call),
    "folded input": ("values", lambda x, memory: memory.setdefault(x.shape, x.clone())),
    "offset": ("values", lambda x, _: x.as_strided(x.shape, x.stride(), 0)),
    "stale address": ("values", by_address),
    "strides": ("layouts", lambda x, _: x if x.stride(-1) == 1 else x.flip(-1)),
    "expanded": ("layouts", lambda x, _: x if all(x.stride()) else x + 1),
    "tile": ("sizes", lambda x, _: x * (max(x.shape) <= 128)),
    "size one": ("sizes", lambda x, _: x * (min(x.shape) != 1)),
    "size zero": ("sizes", lambda x, _: x if x.numel() else x.new_ones(())),
    "NaN": ("special values", lambda x, _: x.nan_to_num(0.0, math.inf, -math.inf)),
    "infinity": ("special values", lambda x, _: x.nan_to_num(math.nan, 0.0, 0.0)),
    "large": ("special values", lambda x, _: torch.where(x.isfinite(), x.clamp(-1000, 1000), x)),
    "gradients": ("modes", lambda x, _: x.detach()),
}


@pytest.mark.parametrize("bug", BUGS)
def test_bug_shows_only_under_its_name(bug):
    name, spoil = BUGS[bug]
    args, options = (torch.randn(4, 8),), {"backend": wrapping(spoil)}
    assert_matches_eager(lambda x: x * 3, args, vary=() if name == "values" else None, **options)
    with pytest.raises(ParityError, match=f"vary='{name}'") as caught:
        assert_matches_eager(lambda x: x * 3, args, vary=None if name == "values" else name, **options)
    if name not in ("values", "modes"):
        with pytest.raises(ParityError, match=r"also\[0\]"):
            assert_matches_eager(lambda x: x * 3, args, also=[caught.value.call], vary=(), **options)


def test_ones_hide_no_transposition():
    with pytest.raises(ParityError, match="with other values"):
        assert_matches_eager(lambda x: x * 3, (torch.ones(3, 3),), backend=wrapping(lambda x, _: x.t().contiguous()))


def test_parameters_change_in_place_unless_they_are_frozen_and_are_put_back():
    layer, backend = nn.Linear(3, 3), wrapping(lambda x, memory: by_address(x, memory) if x.requires_grad else x)
    before, args = layer.weight.clone(), (torch.randn(2, 3),)
    with torch.no_grad():
        with pytest.raises(ParityError, match="the parameters was halved"):
            assert_matches_eager(lambda x: layer(x), args, backend=backend)
        with torch._inductor.config.patch(freezing=True):
            assert_matches_eager(lambda x: layer(x), args, backend=backend)
    assert torch.equal(layer.weight, before)


def test_mode_that_was_not_given():
    def for_training_only(graph, example_inputs):
        for node in graph.graph.nodes:
            node.args = tuple(True if arg is False else arg for arg in node.args) if "batch" in node.name else node.args
        return torch.fx.Interpreter(graph).run

    model = nn.BatchNorm1d(3)
    with pytest.raises(ParityError, match="in evaluation mode"):
        assert_matches_eager(model, (torch.randn(4, 3),), vary="modes", backend=for_training_only)
    assert model.training


def baking_rows(graph, example_inputs):
    rows = len(next(x for x in example_inputs if torch.is_tensor(x)))
    return lambda *args: (next(x for x in args if torch.is_tensor(x)).sum(0) / rows,)


@pytest.mark.parametrize("how", ["also", "dynamic", "marked"])
def test_dynamic_graph_runs_at_another_size(how):
    x = torch.randn(5, 3)
    options = {"also": {"also": [(torch.randn(9, 3),)]}, "dynamic": {"dynamic": True}}.get(how, {})
    torch._dynamo.mark_dynamic(x, 0) if how == "marked" else None
    with pytest.raises(ParityError, match="a further call"):
        assert_matches_eager(lambda x: x.mean(0), (x,), backend=baking_rows, **options)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_default_compiles_nothing_more(fullgraph):
    class Stepping(nn.Linear):
        steps = 0

        def forward(self, x):
            self.steps += 1  # so each call would need a compile
            return super().forward(x) * self.steps

    for model in (nn.Linear(3, 3), Stepping(3, 3)):
        assert_matches_eager(model, (torch.randn(4, 3),), backend=(backend := Counting()), fullgraph=fullgraph)
        assert backend.count == 1


def test_further_calls_do_not_use_up_the_recompile_limit():
    with torch._dynamo.config.patch(recompile_limit=1), record_compiles() as record:
        assert_matches_eager(lambda x: x.sum(0), (torch.randn(4, 8),), vary="all", backend="eager")
    assert (record.fallbacks, len(record.graphs) > 8) == ([], True)


def test_sizes_share_one_dynamic_graph():
    with record_compiles() as record:
        assert_matches_eager(lambda x: x.sum(0), (torch.randn(4, 8),), vary="sizes", backend="eager")
    assert len(record.graphs) == 1 + 1 + 4  # the given call, the dynamic graph, and 0 and 1 in each dimension


def made(*args, names=further.NAMES):
    return further.CallMaker(torch.sin, [Call(args, {})], follows_model=True, is_dynamic=False).make(names)


def test_calls_are_the_same_in_each_run_and_draw_nothing():
    x, before = torch.randn(4, 8), torch.get_rng_state()
    torch.testing.assert_close(*([call.args for call in made(x)] for _ in range(2)), rtol=0, atol=0, equal_nan=True)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    "make, holds",
    [
        (lambda: torch.rand(40), lambda new, old: old.min() <= new.min() and new.max() <= old.max()),
        (lambda: torch.ones(40), lambda new, old: new.unique().numel() == 40 and 0 < new.min() <= new.max() <= 1),
        (lambda: -torch.ones(()), lambda new, old: -1 < new < 0),
        (lambda: torch.randn(6, 6).tril(), lambda new, old: new.equal(new.tril()) and not new.equal(old)),
        (lambda: torch.full((6, 6), -math.inf).triu(1), torch.equal),
        (lambda: torch.randn(40).index_fill(0, torch.tensor([3]), -1e9), lambda new, old: new.argmin() == 3),
        (lambda: torch.tensor([1.0, 1, 0, 1]), torch.equal),
        (lambda: torch.rand(40) > 0.5, torch.equal),
        (lambda: torch.tensor([0, 2, 2, 7]), torch.equal),
        (lambda: torch.randint(9, (40,)), lambda new, old: new.sort().values.equal(old.sort().values)),
    ],
)
def test_fresh_values_stay_inside_what_the_given_ones_suggest(make, holds):
    old = make()
    assert holds(inputs.fresh(old, torch.Generator().manual_seed(0)), old.cpu())


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    same: torch.Tensor
    views: tuple


def test_what_inputs_share_stays_shared():
    x, base = torch.randn(4), torch.randn(8)
    (batch,) = made(Batch(x, x, (base[:5], base[3:])), names=["values"])[1].args
    assert batch.x is batch.same
    assert not batch.x.equal(x)
    assert batch.views[0][3:].data_ptr() == batch.views[1].data_ptr()


@pytest.mark.parametrize(
    "vary, args, message",
    [
        ("layout", lambda: torch.ones(2), "vary takes 'values'"),
        (True, lambda: torch.ones(2), "vary takes 'values'"),
        ("layouts", lambda: torch.ones(()), "vary='layouts' gave no call"),
        (["values", "special values"], lambda: torch.arange(3), "vary='special values' gave no call"),
    ],
)
def test_bad_name(vary, args, message):
    with pytest.raises(ValueError, match=message):
        assert_matches_eager(lambda x: x + 1, (args(),), vary=vary, backend="eager")
    assert_matches_eager(lambda x: x + 1, (args(),), vary="all", backend="eager")


def test_index_that_rounding_tips_is_no_failure():
    def more_precise(graph, example_inputs):
        return lambda x: graph(x.float())

    x = torch.linspace(0.5, 1.5, 8).bfloat16().expand(512, 8).contiguous()
    assert_matches_eager(lambda x: (x + 16).argmax(1), (x,), backend=more_precise)


def test_random_numbers_that_a_backend_has_frozen_and_those_that_it_skips():
    def frozen(graph, example_inputs):
        noise = []
        return lambda x: [x + (noise or noise.append(torch.rand_like(x)) or noise)[0]]

    def skipping_the_unused(graph, example_inputs):
        return lambda x: [x + torch.rand_like(x)]

    with pytest.raises(ParityError, match="the call again"):
        assert_matches_eager(lambda x: x + torch.rand_like(x), (torch.ones(9),), backend=frozen)
    fn = lambda x: (x + torch.rand_like(x), torch.rand_like(x))[0]  # noqa: E731
    assert_matches_eager(fn, (torch.ones(9),), backend=skipping_the_unused)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.head = nn.Embedding(9, 6), nn.BatchNorm1d(5), nn.Linear(6, 2)

    def forward(self, ids, x, mask):
        return self.head(self.norm(self.table(ids) + x)).masked_fill(mask[..., None], 0).softmax(-1)


def net_inputs():
    return torch.randint(9, (4, 5)), torch.randn(4, 5, 6), torch.rand(4, 5) > 0.5


def test_correct_code_passes_all():
    assert_matches_eager(Net(), net_inputs(), vary="all", backend="aot_eager")


@with_inductor
def test_default_on_inductor():
    assert_matches_eager(Net(), net_inputs())


@pytest.mark.parametrize("through", [None, pytest.param("decompose", marks=with_inductor)])
def test_export_gets_only_the_calls_that_it_serves(through):
    batch = [{0: torch.export.Dim("batch", max=16)}] * 3
    assert_export_matches_eager(Net().eval(), net_inputs(), vary="all", dynamic_shapes=batch, through=through)
    assert_export_matches_eager(Net().eval(), net_inputs(), vary="all", through=through)
    with pytest.raises(ValueError, match="dynamic_shapes"):
        assert_export_matches_eager(Net().eval(), net_inputs(), vary="sizes", through=through)


def test_runtime_that_bakes_a_size_into_a_dynamic_export():
    options = {"dynamic_shapes": [{0: torch.export.Dim.AUTO}], "through": lambda _: lambda x: x.sum(0) / 5}
    with pytest.raises(ParityError, match=r"args\[0\] of shape \(4, 3\)"):
        assert_export_matches_eager(lambda x: x.mean(0), (torch.randn(5, 3),), **options)


def test_runtime_may_refuse_a_layout_but_not_get_it_wrong():
    def refusing(fn):
        return lambda x: x.view(-1).sin().view(x.shape)

    def misreading(fn):
        return lambda x: x.as_strided(x.shape, (8, 1)).sin()

    assert_matches_eager(lambda x: x.sin(), (torch.randn(4, 8),), compile_with=refusing, vary="layouts")
    with pytest.raises(ParityError, match=r"strides \(1, 4\)"):
        assert_matches_eager(lambda x: x.sin(), (torch.randn(4, 8),), compile_with=misreading, vary="layouts")


@needs_torchscript
@only_on_cpu
def test_trace_that_has_baked_a_size():
    fn, args = lambda x: x / len(x), (torch.randn(4, 8),)
    with pytest.raises(ParityError, match="vary='sizes'"), pytest.warns(torch.jit.TracerWarning):
        assert_matches_eager(fn, args, compile_with=torch.jit.trace, example_inputs=args, vary="sizes")


@only_on_cpu
@pytest.mark.parametrize("seed", range(6))
def test_integers_that_may_be_shuffled_do_change(seed):
    assert inputs.fresh(torch.tensor([3, 1]), torch.Generator().manual_seed(seed)).tolist() == [1, 3]


def test_code_that_loops_over_a_dimension_is_not_compiled_past_a_tile():
    def by_rows(x):
        return torch.stack([row.sin().cos().exp().log() for row in x])

    with record_compiles() as record:
        assert_matches_eager(by_rows, (torch.randn(8, 3),), backend="eager", vary="sizes")
    assert 16 * 4 < max(len(graph.graph.nodes) for graph in record.graphs) < 129 * 4


@only_on_cpu
def test_parameters_that_change_under_autocast_are_cast_again():
    model, seen = nn.Linear(8, 8), []
    model.register_forward_hook(lambda module, args, output: seen.append(output.detach()))
    with torch.autocast("cpu"):
        assert_matches_eager(model, (torch.randn(4, 8),), backend="aot_eager", vary=["values", "sizes"])


def test_state_that_gains_a_history_in_place_has_no_gradient_of_its_own():
    total = torch.ones(2)

    def update(x):
        return total.add_(x) / 2

    assert_matches_eager(update, (torch.ones(2, requires_grad=True),), backend="aot_eager")


@pytest.mark.parametrize("error, fails", [(1, False), (5, True)])
def test_result_may_be_as_far_from_eager_as_that_is_from_float64(error, fails):
    def fn(x):
        return x * (1 + 1e4 * torch.finfo(x.dtype).eps)  # an error of 0.1%, which no nudge shows

    def backend(graph, _):  # only a further call has an offset
        return lambda x: [graph(x)[0] * (1 + error * 1e-3 * bool(x.storage_offset()))]

    with torch.no_grad(), pytest.raises(ParityError) if fails else contextlib.nullcontext():
        assert_matches_eager(fn, (torch.linspace(1, 2, 50),), backend=backend)
