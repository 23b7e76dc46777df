import contextlib

import pytest
import torch
from torch import nn

from compiler_testing import ParityError, assert_matches_eager
from tests.checks.comparison.backends import drops_writes, rewriting, scaling_gradients
from tests.helpers import with_every_kernel

pytestmark = pytest.mark.usefixtures("device")


def off_by(share):
    return rewriting(lambda out, args: out * (1 + share))


@pytest.mark.parametrize("seed", range(3))
def test_another_order_of_summation_passes(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
    assert_matches_eager(model, (torch.randn(4, 3, 16, 16),), backend="aot_eager_decomp_partition")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_result_that_is_more_accurate_than_eager_passes_and_a_wrong_one_does_not(dtype):
    def fused(graph, inputs):
        return lambda x: [out.to(dtype) for out in graph(x.float())]

    def fn(x):
        return nn.functional.silu(x * 1.7 + 0.3) * x - x

    x = torch.randn(64, 64).to(dtype)
    assert_matches_eager(fn, (x,), backend=fused)
    with pytest.raises(AssertionError, match="Judged against a float64 run"):
        assert_matches_eager(fn, (x,), backend=off_by(0.1))


@pytest.mark.parametrize("scale", [1e-20, 1e-7, 1.0, 1e7, 1e20])
def test_verdict_does_not_depend_on_scale(scale):
    x = torch.randn(50) * scale
    assert_matches_eager(lambda x: x * 1.1, (x,), backend=off_by(3e-7))
    with pytest.raises(AssertionError, match="output values differ"):
        assert_matches_eager(lambda x: x * 1.1, (x,), backend=off_by(1e-3))


def test_tiny_gradients_count():
    with pytest.raises(AssertionError, match="gradient of args"):
        x = torch.randn(512, 1024, requires_grad=True)
        assert_matches_eager(lambda x: x.square().mean(), (x,), backend=scaling_gradients(0))


def test_one_wrong_element_among_many_or_beside_a_mask():
    def one_off(out, args):
        return out.index_add(0, torch.tensor([7]), torch.tensor([0.01]))

    x = torch.randn(100_000)
    for fn in (lambda x: x * 1.1, lambda x: x.masked_fill(x > 3, -1e30)):
        with pytest.raises(AssertionError, match=r"at \(7,\)"):
            assert_matches_eager(fn, (x.index_fill(0, torch.tensor([7]), 0.3),), backend=rewriting(one_off))


def test_infinities_and_nan_have_to_be_in_the_same_places():
    x = torch.tensor([-1.0, 0.0, 1.5])
    assert_matches_eager(torch.log, (x,), backend="aot_eager")
    with pytest.raises(AssertionError, match="NaN or infinity"):
        assert_matches_eager(torch.log, (x,), backend=rewriting(lambda out, args: out.nan_to_num()))


@with_every_kernel
def test_falls_back_to_the_scale_and_says_so():
    def fn(x):
        if x.dtype != torch.float32:
            raise TypeError("float32 only")
        return x.sin()

    assert_matches_eager(fn, (torch.randn(9),), backend=off_by(3e-7))
    with pytest.raises(AssertionError, match=r"by scale, as no float64 run was possible \(TypeError: float32 only"):
        assert_matches_eager(fn, (torch.randn(9),), backend=off_by(1e-3))
    with pytest.raises(AssertionError, match="nothing is more precise than float64"):
        assert_matches_eager(torch.sin, (torch.randn(9).double(),), backend=off_by(1e-5))


@pytest.mark.parametrize("fn, change", [(torch.argmax, lambda out: out + 1), (lambda x: x > 0, torch.logical_not)])
def test_integers_and_booleans_are_exact(fn, change):
    with pytest.raises(AssertionError, match="output values differ"):
        assert_matches_eager(fn, (torch.arange(999.0),), backend=rewriting(lambda out, _: change(out)), rtol=1, atol=9)


def test_gradients_take_the_given_tolerances_or_their_own():
    def check(backend, **tolerances):
        assert_matches_eager(torch.sin, (torch.rand(5, requires_grad=True),), backend=backend, **tolerances)

    check(scaling_gradients(1.01), rtol=0.02)
    check(scaling_gradients(1.01), grad_rtol=0.02)
    check(scaling_gradients(1.01), grad_atol=0.02)
    with pytest.raises(AssertionError, match="gradient of"):
        check(scaling_gradients(1.01), rtol=0.02, grad_rtol=0.001)
    with pytest.raises(AssertionError, match=r"1 place\(s\):\n1\. output"):
        check(off_by(0.01), grad_rtol=0.02)


def test_zeroed_query_gradient_of_bert():
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
    )
    config.attention_probs_dropout_prob = 0  # on CUDA, compiled attention drops other elements than eager's

    def zeroes_query(graph, inputs):
        names = [node.name for node in graph.graph.find_nodes(op="placeholder")]
        return lambda *args: graph(
            *(a.detach() + 0 * a if "query" in n else a for n, a in zip(names, args, strict=True))
        )

    model, ids = transformers.BertModel(config), torch.randint(50, (2, 8))
    assert_matches_eager(model, (ids,), backend="aot_eager_decomp_partition")
    with pytest.raises(AssertionError, match=r"2 place\(s\):\n1\. gradient of .*query\.weight"):
        assert_matches_eager(model, (ids,), backend=zeroes_query)


def test_16_bit_tensor_elsewhere_loosens_nothing():
    with pytest.raises(AssertionError, match=r"1\. output\[0\] values differ"):
        args = torch.randn(8), torch.randn(8).bfloat16()
        assert_matches_eager(lambda x, y: (x.sin(), y.sin()), args, backend=off_by(1e-3))


@with_every_kernel
def test_float64_run_draws_the_same_random_numbers():
    with pytest.raises(AssertionError, match="Judged against a float64 run"):
        noisy = lambda x: x + torch.randn_like(x) + torch.rand(9, dtype=x.dtype, device=x.device)  # noqa: E731
        assert_matches_eager(noisy, (torch.randn(9),), backend=off_by(1e-3))


def test_cancellation_of_the_inputs_is_no_rounding():
    x = torch.randn(64).bfloat16()
    with pytest.raises(AssertionError, match="output values differ"):
        assert_matches_eager(lambda a, b: a - b, (x, x + 0.01 * torch.randn(64).bfloat16()), backend=off_by(0.2))


@pytest.mark.parametrize("value, step", [(torch.tensor(500_000.0), 1), (torch.full((9,), 1.3).half(), 1e-3)])
def test_small_write_has_to_happen(value, step):
    def update(value):
        value.add_(step)

    assert_matches_eager(update, (value,), backend="aot_eager")
    with pytest.raises(AssertionError, match="eager has written to it"):
        assert_matches_eager(update, (value,), backend=drops_writes)


def replacing(old, new):
    def backend(graph, inputs):
        (node,) = graph.graph.find_nodes(op="call_function", target=old)
        node.target = new
        graph.recompile()
        return graph

    return backend


F = nn.functional
HALF_PRECISION_FAULTS = {
    "lost bias": (lambda: nn.Linear(4096, 64), 4096, replacing(F.linear, lambda x, weight, bias: F.linear(x, weight))),
    "lost slope": (
        lambda: nn.Sequential(nn.Linear(64, 64), nn.LeakyReLU()),
        64,
        replacing(F.leaky_relu, lambda x, *_: F.relu(x)),
    ),
    "scaled output": (lambda: nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)), 64, off_by(0.012)),
    "scaled gradient": (lambda: nn.Sequential(nn.Linear(64, 64), nn.Tanh()), 64, scaling_gradients(1.012)),
    "one element": (
        lambda: nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64), nn.LayerNorm(64)),
        64,
        rewriting(lambda out, args: out.where(out.abs() > out.abs().min(), out + 0.1)),
    ),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("precision", ["bfloat16", "float16", pytest.param("autocast", marks=with_every_kernel)])
@pytest.mark.parametrize("name", HALF_PRECISION_FAULTS)
def test_plain_fault_in_half_precision(name, precision, seed, device):
    make, width, backend = HALF_PRECISION_FAULTS[name]
    torch.manual_seed(seed)
    dtype = torch.float32 if precision == "autocast" else getattr(torch, precision)
    model, x = make().to(dtype).requires_grad_("gradient" in name), torch.randn(32, width).to(dtype)
    with torch.autocast(device, torch.bfloat16) if precision == "autocast" else contextlib.nullcontext():
        assert_matches_eager(model, (x,), backend="aot_eager_decomp_partition")
        with pytest.raises(AssertionError, match="values differ"):
            assert_matches_eager(model, (x,), backend=backend)


def test_scalar_factor_that_is_rounded_the_other_way_is_no_bias():
    def with_rounded_factor(graph, inputs):
        return lambda x: [x * torch.tensor(1.0039).bfloat16()]

    assert_matches_eager(lambda x: x * 1.0039, (torch.randn(64, 64).bfloat16(),), backend=with_rounded_factor)


def test_zeroed_row_of_a_gradient_in_which_rounding_is_large():
    def zeroing(graph, inputs):
        def run(*args):
            views = [arg.view_as(arg) if arg.requires_grad else arg for arg in args]
            (weight,) = [view for view in views if view.requires_grad]
            weight.register_hook(lambda grad: grad.index_fill(0, torch.tensor([7], device=grad.device), 0))
            return graph(*views)

        return run

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 512, bias=False), nn.BatchNorm1d(512, affine=False), nn.ReLU()).bfloat16()
    with pytest.raises(AssertionError, match="of the scale are zero"):
        assert_matches_eager(model, (torch.randn(32, 8).bfloat16(),), backend=zeroing)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("huge", [-1e4, -1e9])
def test_mask_that_is_added_hides_no_error_in_the_scores(dtype, huge, device):
    def scores(q, k, mask):
        return q @ k.T / 4 + mask

    def negating(graph, _):
        return lambda *args: [torch.where(result > -1e3, -result, result) for result in graph(*args)]

    q, k = torch.randn(2, 32, 16, generator=torch.Generator().manual_seed(0), device="cpu").to(device, dtype)
    args = q, k, torch.full((32, 32), huge, dtype=dtype).triu(1)
    assert_matches_eager(scores, args, backend="aot_eager")
    with pytest.raises(ParityError):
        assert_matches_eager(scores, args, backend=negating)
