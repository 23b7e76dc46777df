"""Comparisons on each device, and the keywords that describe a backend."""

import collections
import functools
import gc

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from compiler_testing import ParityError, assert_export_matches_eager, assert_matches_eager
from tests.checks.comparison.backends import drops_writes, rewriting, scaling_gradients
from tests.helpers import with_every_kernel, with_inductor

pytestmark = pytest.mark.usefixtures("device")


def too_large(factor):
    return rewriting(lambda out, args: out * factor)


def failure(*args, **options):
    with pytest.raises(ParityError) as caught:
        assert_matches_eager(*args, **options)
    return caught.value


@pytest.fixture
def backend(device):
    return "inductor" if device in with_inductor.args else "aot_eager"


@pytest.fixture(autouse=True)
def _seed(device):
    torch.manual_seed(0)


class Residual(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.drop = layer, nn.Dropout(0.1)

    def forward(self, x):
        return x + self.drop(self.layer(x))


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8))


@pytest.mark.parametrize("factor", [1.05, 1.4, 0.5, 30])
@pytest.mark.parametrize(
    "make",
    [
        lambda: (Residual(nn.Linear(64, 64)).bfloat16(), torch.randn(32, 64).bfloat16()),
        lambda: (Residual(nn.Conv2d(8, 8, 3, padding=1)), torch.randn(2, 8, 16, 16)),
    ],
    ids=["bfloat16", "conv"],
)
def test_error_behind_dropout_is_caught(make, factor):
    model, x = make()
    assert failure(model.requires_grad_(False), (x,), backend=too_large(factor)).kind == "values"


@pytest.mark.parametrize("is_held", [False, True], ids=["copied", "in a closure"])
def test_gradient_that_is_five_percent_off_in_bfloat16(is_held):
    model, x = mlp().bfloat16(), torch.randn(32, 16).bfloat16()
    fn = (lambda x: model(x)) if is_held else model
    assert_matches_eager(fn, (x,), backend="aot_eager_decomp_partition")
    assert failure(fn, (x,), backend=scaling_gradients(1.05)).kind == "gradients"
    assert (model[0].weight.device, model[0].weight.dtype) == (x.device, torch.bfloat16)


def test_transformer_layer_with_dropout(backend):
    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).bfloat16()
    assert_matches_eager(model, (torch.randn(4, 8, 16).bfloat16(),), backend=backend)


def test_conv_and_batch_norm_whose_bias_has_no_gradient():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8))
    assert_matches_eager(model, (torch.randn(4, 3, 16, 16),), backend="aot_eager_decomp_partition")


def attend(q, k, v):
    return nn.functional.dropout(torch.matmul(q, k.transpose(-2, -1)).div(4.0).softmax(dim=-1), p=0.4).matmul(v)


def test_hand_written_attention_with_dropout(device, backend):
    dtype = torch.float16 if device == "cuda" else torch.float32
    args = tuple(torch.randn(2, 4, 16, 32, dtype=dtype, requires_grad=True) for _ in range(3))
    assert_matches_eager(attend, args, backend=backend)


@pytest.mark.only_on("cpu", "cuda", "xpu", "mps", "npu")
def test_lstm_with_dropout_that_has_run_before():
    lstm, x = nn.LSTM(8, 8, 2, dropout=0.5), torch.randn(5, 3, 8)
    run = torch.compiler.disable(lambda x: lstm(x)[0])
    run(x)
    assert_matches_eager(lambda x: run(x.sin()).cos(), (x,), backend="aot_eager")


@pytest.mark.only_on("cuda", "xpu", "npu")
@pytest.mark.parametrize("channels, width", [(3, 16), (3, 128), (16, 32), (128, 128)])
def test_tf32_convolution(channels, width):
    assert_matches_eager(nn.Conv2d(channels, width, 3, bias=False), (torch.randn(4, channels, 16, 16),))


@pytest.mark.only_on("cuda", "xpu")
@pytest.mark.parametrize("rows, inner, width", [(2, 33, 7), (511, 1023, 1025)])
def test_tf32_matmul(rows, inner, width):
    torch.set_float32_matmul_precision("high")
    assert_matches_eager(nn.Linear(inner, width), (torch.randn(rows, inner),))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_atomic_additions(dtype, backend):
    def add(x, index):
        return x.new_zeros(8, 32).index_add(0, index, x * 2)

    assert_matches_eager(add, (torch.randn(4096, 32, dtype=dtype), torch.randint(8, (4096,))), backend=backend)


@pytest.mark.only_on("cuda", "npu")
@pytest.mark.parametrize("make", [mlp, lambda: torch.sin], ids=["training", "inference"])
def test_replayed_graphs(make):
    first, *others = [(torch.randn(4, 16),) for _ in range(6)]
    assert_matches_eager(make(), first, also=others, mode="reduce-overhead")


@pytest.mark.only_on("cuda", "xpu")
@pytest.mark.parametrize("name", ["add", "tuned_add"])
def test_triton_kernel(name):
    from tests.devices import triton_kernels

    assert_matches_eager(getattr(triton_kernels, name), (torch.randn(64), torch.randn(64)))


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize("is_training, limit", [(False, 2), (True, 3)])
def test_memory_on_the_device(is_training, limit):
    model, x = nn.Sequential(*[nn.Linear(2048, 2048, bias=False) for _ in range(16)]), torch.randn(2, 2048)
    model(x).sum().backward()  # cuBLAS's workspaces, on both threads
    model.zero_grad()
    size, before = 16 * 2048 * 2048 * 4, torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with torch.set_grad_enabled(is_training):
        assert_matches_eager(model, (x,), also=[(x,), (x,)], backend="aot_eager")
    assert torch.cuda.max_memory_allocated() - before < limit * size
    gc.collect()
    assert torch.cuda.memory_allocated() - before < size / 4


class NamesItsDevice(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.net, self.device = nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8)), device

    def forward(self, x, view):
        x.add_(1)
        return self.net(x) + torch.ones(8, device=torch.device(self.device, x.device.index)) + view.to(
            self.device
        ).sum(), x[1:]


@pytest.mark.parametrize("is_held", [False, True], ids=["copied", "in a closure"])
def test_reference_device(device, is_held):
    model, x = NamesItsDevice(device), torch.randn(4, 16)
    fn = (lambda *args: model(*args)) if is_held else model
    check = functools.partial(assert_matches_eager, fn, (x, x[0]), reference_device="cpu")
    check(backend="eager")
    with pytest.raises(ParityError, match="values differ"):
        check(backend=too_large(1.001))
    assert (model.net[1].running_mean.device.type, model.net[1].num_batches_tracked) == (device, 0)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, held: (held[0].add_(1), x + held)[1],
        lambda x, held: torch.add(x, 1, out=held) * 2,
        lambda x, held: x.cpu().mul_(2),
        lambda x, held: (x + 1, x[0].cpu()),
    ],
)
def test_writes_and_transfers_on_the_reference_device(fn):
    held = torch.zeros(4, 8)
    assert_matches_eager(lambda x: fn(x, held), (torch.randn(4, 8),), reference_device="cpu", backend="eager")
    assert not held.any()


def test_cache_out_of_reach_gets_no_tensor_of_the_reference_device(device):
    table = torch.compiler.disable(functools.cache(lambda size: torch.ones(size, device=device)))
    assert_matches_eager(lambda x: x + table(8), (torch.randn(8),), reference_device="cpu", backend="eager")
    assert table(8).device.type == device


@with_every_kernel
def test_backend_that_computes_float64_in_float32():
    def backend(graph, inputs):
        return lambda x: [out.double() for out in graph(x.float())]

    args = (torch.randn(16, 2048, dtype=torch.float64),)
    assert "computes_in=torch.float32" in str(failure(lambda x: x @ x.t(), args, backend=backend))
    assert_matches_eager(lambda x: x @ x.t(), args, backend=backend, computes_in=torch.float32)


def test_reference_device_of_an_export():
    assert_export_matches_eager(mlp(), (torch.randn(4, 16),), reference_device="cpu")


@with_inductor
def test_reference_device_follows_autocast(device):
    with torch.autocast(device, torch.bfloat16):
        assert_matches_eager(mlp(), (torch.randn(4, 16),), reference_device="cpu", backend="aot_eager")


def test_random_numbers_on_the_reference_device(device):
    if device == "cpu":
        pytest.skip("needs two devices")
    torch.default_generator.manual_seed(1)
    error = failure(lambda x: x + torch.rand_like(x), (torch.ones(8),), reference_device="cpu", backend="eager")
    assert "each device has its own" in str(error)


def computing_in(dtype, factor=1):
    def backend(graph, inputs):
        def run(*args):
            return [(out * factor).float() for out in graph(*(arg.to(dtype) for arg in args))]

        return run

    return backend


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "make", [mlp, lambda: lambda x: (x - x.mean()) / x.std(), lambda: torch.relu], ids=["mlp", "norm", "exact"]
)
def test_computes_in(make, dtype):
    fn, args = make(), (torch.randn(32, 16, requires_grad=True),)
    error = failure(fn, args, backend=computing_in(dtype))
    assert error.kind == "values"
    assert f"computes_in={dtype}" in str(error)
    assert_matches_eager(fn, args, backend=computing_in(dtype), computes_in=dtype)
    assert failure(fn, args, backend=computing_in(dtype, 1.05), computes_in=dtype).kind == "values"
    assert "computes_in" not in str(failure(fn, args, backend=computing_in(dtype, 1.05)))


def test_computes_in_sets_the_tolerance_that_is_not_given():
    check = functools.partial(assert_matches_eager, torch.relu, (torch.randn(99),), atol=0)
    check(backend=computing_in(torch.bfloat16), computes_in=torch.bfloat16)
    with pytest.raises(ParityError):
        check(backend=computing_in(torch.bfloat16), computes_in=torch.float16)


def refusing(graph, inputs):
    raise NotImplementedError


def writes_and_views(x, total):
    total.add_(1)
    return (x * 2).t(), x[1:]


@pytest.mark.parametrize(
    "options, kind, advice",
    [
        ({"disable": True}, "not compiled", None),
        ({"backend": refusing}, "exception", None),
        ({"backend": rewriting(lambda out, args: out.detach()[:1])}, "values", None),
        ({"backend": drops_writes}, "writes", ["writes", "aliasing"]),
        ({"backend": rewriting(lambda out, args: out.detach())}, "gradients", ["gradients"]),
        ({"backend": rewriting(lambda out, args: out.clone())}, "aliasing", ["aliasing"]),
        ({"backend": rewriting(lambda out, args: out.contiguous()), "exact_stride": True}, "strides", None),
    ],
)
def test_kind_is_the_first_that_applies(options, kind, advice):
    args = torch.randn(3, 3, requires_grad=True), torch.zeros(3)
    assert failure(writes_and_views, args, **options).kind == kind
    if advice:
        assert_matches_eager(writes_and_views, args, **options, ignore=advice)


def test_strides_are_compared_only_on_request():
    args, contiguous = (torch.randn(3, 3),), rewriting(lambda out, args: out.contiguous())
    assert_matches_eager(lambda x: x.t() * 2, args, backend=contiguous)
    assert_matches_eager(lambda x: x.t() * 2, args, backend="aot_eager", exact_stride=True)
    assert "(3, 1), expected (1, 3)" in str(failure(lambda x: x.t() * 2, args, backend=contiguous, exact_stride=True))


@pytest.mark.parametrize(
    "options, text", [({"computes_in": "bf16"}, "computes_in must be"), ({"reference_device": "meta"}, "can compute")]
)
def test_bad_keyword(options, text):
    with pytest.raises(ValueError, match=text):
        assert_matches_eager(torch.sin, (torch.ones(2),), **options)


def test_order_of_an_ordered_dict():
    def fn(recent, x):
        recent.move_to_end("old")
        return x * 2

    def forgetful(fn):
        return lambda recent, x: fn(recent.copy(), x)

    args = collections.OrderedDict(old=1, new=2), torch.ones(2)
    assert_matches_eager(fn, args, compile_with=functools.partial, ignore="fallbacks")
    assert "args[0].keys()" in str(failure(fn, args, compile_with=forgetful))


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_tangent_of_a_dual_input():
    with forward_ad.dual_level():
        args = (forward_ad.make_dual(torch.randn(4), torch.ones(4)),)
        assert_matches_eager(torch.sin, args, compile_with=functools.partial, ignore="fallbacks")
        error = failure(torch.sin, args, compile_with=lambda fn: lambda x: fn(x).detach())
    assert "output.tangent is missing" in str(error)
