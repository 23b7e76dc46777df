"""What the engine sees, copies and puts back."""

import collections
import contextlib
import functools
import itertools
import types

import pytest
import torch
from torch import nn

from compiler_testing import assert_matches_eager
from tests.checks.comparison.backends import drops_writes, rewriting, scaling_gradients
from tests.helpers import only_on_cpu, with_every_kernel

pytestmark = pytest.mark.usefixtures("device")

matches = functools.partial(assert_matches_eager, backend="aot_eager")
TOTAL = torch.zeros(3)


def in_a_callable_object(total):
    class Decoder:
        def __init__(self):
            self._cache = {"total": total}

        def __call__(self, x):
            self._cache["total"].add_(x)
            return x * 2

    return Decoder()


def in_a_slot(total):
    class Decoder:
        __slots__ = ("total",)

        def step(self, x):
            self.total.add_(x)
            return x * 2

    decoder = Decoder()
    decoder.total = total
    return decoder.step


def in_a_class(total):
    class Decoder(nn.Module):
        shared = total

        def forward(self, x):
            self.shared.add_(x)
            return x * 2

    return Decoder()


def in_a_hook(total):
    model = nn.ReLU()
    model.register_forward_hook(lambda module, args, output: total.add_(output) * 0 + output)
    return nn.Sequential(model)


def in_a_default(total):
    return lambda x, total=total: (total.add_(x), x * 2)[1]


def in_a_partial(total):
    return functools.partial(lambda held, x: (held.totals[0].add_(x), x * 2)[1], types.SimpleNamespace(totals=[total]))


def in_a_global(total):
    return lambda x: (TOTAL.add_(x.cpu()), x * 2)[1]


def in_a_gradient(total):
    weight = nn.Parameter(torch.ones(3))
    weight.grad = total
    return lambda x: (weight.grad.add_(x), x * 2)[1]


@pytest.mark.parametrize(
    "make",
    [in_a_callable_object, in_a_slot, in_a_class, in_a_hook, in_a_default, in_a_partial, in_a_global, in_a_gradient],
)
def test_write_is_compared_and_undone_wherever_the_state_is(make):
    total = torch.zeros(3)
    matches(make(total), (torch.ones(3),))
    with pytest.raises(AssertionError, match=r"\(after the call\) values differ"):
        assert_matches_eager(make(total), (torch.ones(3),), backend=drops_writes)
    assert not total.any() and not TOTAL.any()


def test_python_state_is_compared_and_put_back():
    history, counter = collections.deque([0]), types.SimpleNamespace(steps=0)

    def step(x):
        history.append(1)
        counter.steps += int(x.sum())
        return x + 1

    with pytest.raises(AssertionError, match=r"counter.steps \(after the call\) is 4, expected 2"):
        assert_matches_eager(step, (torch.ones(2),), backend=rewriting(lambda out, args: out * 2))
    assert (list(history), counter.steps) == ([0], 0)


def test_aliasing():
    with pytest.raises(AssertionError, match=r"output shares memory with args\[0\], but does not in eager"):
        assert_matches_eager(lambda x: x.clone(), (torch.ones(2),), backend=rewriting(lambda out, args: args[0]))
    with pytest.raises(AssertionError, match=r"output is a copy, but in eager is a view of args\[0\]"):
        assert_matches_eager(lambda x: x[1:], (torch.ones(3),), backend=rewriting(lambda out, args: out.clone()))
    matches(lambda x: (x[1:], x.t(), x.contiguous(), (y := x + 1), y[0]), (torch.ones(3, 2),))


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(4, 6)[:, ::2],
        lambda: torch.randn(4, 6, requires_grad=True)[1:, ::2],
        lambda: torch.randn(4, 6, requires_grad=True).t() * 2,
        lambda: nn.Parameter(torch.randn(4, 6).t()),
        lambda: torch.randn(1, 6).expand(4, 6),
    ],
)
def test_copies_keep_strides(make):
    x, seen = make(), []
    assert_matches_eager(torch.sin, (x,), backend=lambda graph, inputs: seen.append(inputs[0].stride()) or graph)
    assert seen == [x.stride()]


def test_copies_keep_mark_dynamic():
    x, seen = torch.ones(4), []
    torch._dynamo.mark_dynamic(x, 0)
    assert_matches_eager(torch.sin, (x,), also=[(torch.ones(5),)], backend=lambda gm, _: seen.append(gm) or gm)
    assert len(seen) == 1


@with_every_kernel
def test_complex_gradients():
    x = torch.randn(3, dtype=torch.complex64, requires_grad=True)
    matches(torch.sin, (x,))

    def conjugating(out, args):
        out.register_hook(lambda grad: grad.conj())
        return out

    with pytest.raises(AssertionError, match=r"gradient of args\[0\] values differ"):
        assert_matches_eager(torch.sin, (x,), backend=rewriting(conjugating))


@with_every_kernel
def test_no_gradient_equals_zeros_only():
    x = torch.ones(2, requires_grad=True)
    matches(lambda x, unused: x + unused.detach(), (x, x.detach().clone().requires_grad_()))
    with pytest.raises(AssertionError, match=r"gradient of args\[1\] is not zero, but there is none in eager"):
        matches(
            lambda x, y: x + (y if torch.compiler.is_compiling() else y.detach()),
            (x, x.detach().clone().requires_grad_()),
        )
    with pytest.raises(AssertionError, match=r"gradient of model\.weight"):
        assert_matches_eager(nn.Embedding(4, 2, sparse=True), (torch.tensor([1]),), backend=scaling_gradients(2))


class Cache:
    def __init__(self, keys):
        self.layers = [{"keys": keys}]


@pytest.mark.filterwarnings("ignore:Sparse", "ignore:The PyTorch API of nested")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda y: torch.distributions.Normal(y, 1.0),
        lambda y: torch.distributions.Categorical(logits=y),
        lambda y: torch.distributions.Independent(torch.distributions.Bernoulli(logits=y), 1),
        Cache,
        lambda y: y.to_sparse(),
        lambda y: y.to_sparse_csr(),
        lambda y: y.to(torch.float8_e4m3fn),
        lambda y: torch.nested.as_nested_tensor([y, y[:1]], layout=torch.jagged),
        lambda y: torch.nested.as_nested_tensor([y, y[:1]]),
        lambda y: y.detach().numpy(),
        lambda y: y.sum().item(),
        lambda y: lambda: y,
    ],
)
@only_on_cpu
def test_kinds_of_output(wrap):
    x, eager_wrap = torch.randn(2, 3, requires_grad=True), torch.compiler.disable(wrap)
    matches(lambda x: eager_wrap(x * 2), (x,))
    with pytest.raises(AssertionError, match=r"output\S* values differ"):
        assert_matches_eager(lambda x: eager_wrap(x * 2), (x,), backend=rewriting(lambda out, args: out * 2 + 1))


def test_state_out_of_reach_does_not_pass_for_rounding():
    numbers = itertools.count()
    draw = torch.compiler.disable(lambda: next(numbers))
    with pytest.raises(AssertionError, match="eager itself differs from run to run"):
        matches(lambda x: x + draw(), (torch.full((2,), 100.5),))


@pytest.mark.parametrize("error, is_right", [(0, True), (0.2, False)])
def test_sum_in_another_order_each_time_is_rounding(error, is_right):
    orders = itertools.count()

    def add_atomically(rows):
        total = torch.zeros_like(rows[0])
        for row in rows.roll(61 * next(orders), 0):
            total += row
        return total

    def backend(graph, inputs):
        return lambda rows: [rows.float().sum(0).mul(1 + error).bfloat16()]

    rows = torch.randn(1024, 64, generator=torch.Generator().manual_seed(0), device="cpu").bfloat16()
    fn = lambda rows: rows.sum(0) if torch.compiler.is_compiling() else add_atomically(rows)  # noqa: E731
    with contextlib.nullcontext() if is_right else pytest.raises(AssertionError, match="against a float64 run"):
        assert_matches_eager(fn, (rows,), backend=backend)


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.gain, self.hidden = nn.Parameter(torch.randn(3)), nn.Parameter(torch.randn(3)), torch.zeros(3)

    def forward(self, x):
        self.hidden = torch.tanh(x + self.hidden * self.weight)
        self.penalty = (self.gain * x).sum()
        return self.hidden


def test_gradients_through_carried_and_stored_tensors():
    call = functools.partial(assert_matches_eager, Cell(), (torch.randn(3),), also=[(torch.randn(3),)])
    call(backend="aot_eager")
    with pytest.raises(AssertionError, match=r"(?s)gradient of model\.gain.*also\[0\]: gradient of model\.weight"):
        call(backend=scaling_gradients(2))


def test_callers_graphs_stay_usable():
    weight, norm = torch.randn(3, requires_grad=True), nn.BatchNorm1d(3)
    hidden = weight.exp()
    pending = norm(torch.randn(4, 3)).sum() + hidden.sum()
    matches(lambda x: norm(x) * hidden * weight, (torch.randn(4, 3),))
    pending.backward()
    assert torch.equal(weight.grad, hidden)


def test_output_buffer_that_the_next_call_overwrites():
    buffer = torch.zeros(3)
    with pytest.raises(AssertionError, match="shares memory with what an earlier call returned"):
        reusing = rewriting(lambda out, args: buffer.copy_(out))
        assert_matches_eager(torch.sin, (torch.ones(3),), also=[(torch.zeros(3),)], backend=reusing)
