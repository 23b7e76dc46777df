"""Bugs that a backend has only for some inputs: how many are found from one call on ``randn(4, 8)``."""

import math
import time

import pytest_torch
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from compiler_testing import assert_matches_eager

aten = torch.ops.aten


def in_memory_order(x):
    return x.as_strided(x.shape, x.contiguous().stride()) if 0 not in x.stride() else x


def first_count(node):
    return int(node.args[0].meta["val"].shape[0].node.hint if is_dynamic(node) else node.args[0].meta["val"].shape[0])


def is_dynamic(node):
    return isinstance(node.args[0].meta["val"].shape[0], torch.SymInt)


def packed(node, weight):
    return node.meta.setdefault("packed", {}).setdefault(weight.data_ptr(), (weight, weight.clone()))[1]


def naive_softmax(node, x, dim, _):
    return x.exp() / x.exp().sum(dim, keepdim=True)


# The name in vary, the function, and the ATen operator with its wrong kernel, which takes the node first.
WEIGHT = torch.randn(8, 3, generator=torch.Generator().manual_seed(0))
BUGS = {
    "tanh ignores strides": ("layouts", torch.tanh, aten.tanh, lambda node, x: in_memory_order(x).tanh()),
    "mm ignores strides": ("layouts", lambda x: x @ WEIGHT, aten.mm, lambda node, a, b: in_memory_order(a) @ b),
    "sin ignores the offset": (
        *("values", torch.sin, aten.sin),
        lambda node, x: x.as_strided(x.shape, x.stride(), 0).sin(),
    ),
    "mean bakes its count": ("sizes", lambda x: x.mean(0), aten.mean, lambda node, x, _: x.sum(0) / first_count(node)),
    "squeeze drops all": ("sizes", lambda x: x[None].squeeze(0) + 1, aten.squeeze, lambda node, x, _: x.squeeze()),
    "bmm of inner size 1": (
        *("sizes", lambda x: torch.bmm(x[None], x.t()[None]), aten.bmm),
        lambda node, a, b: a @ b * (a.shape[-1] != 1),
    ),
    "sum drops a tile's tail": ("sizes", lambda x: x.sum(1), aten.sum, lambda node, x, _: x[:, :128].sum(1)),
    "relu drops NaN": ("special values", torch.relu, aten.relu, lambda node, x: x.nan_to_num(0, math.inf).relu()),
    "softmax overflows": ("special values", lambda x: x.softmax(-1), aten._softmax, naive_softmax),
    "stale packed weight": ("values", lambda x: x @ x.t(), aten.mm, lambda node, a, b: a @ packed(node, b)),
}


def backend_with(operator, kernel):
    def plant(graph, example_inputs):
        for node in graph.graph.nodes:
            if kernel and getattr(node.target, "overloadpacket", None) is operator:
                node.target = lambda *args, _node=node: kernel(_node, *args)
        return make_boxed_func(torch.fx.Interpreter(graph).run)

    return aot_autograd(fw_compiler=plant)


def fails(check, *args, **options):
    torch.compiler.reset()
    try:
        check(*args, **options)
    except AssertionError:
        return True
    return False


def blocks():
    layers = [torch.nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True) for _ in range(20)]
    return torch.nn.Sequential(*layers, torch.nn.Tanh())


def by_hand(model, x, backend):
    """Compare the outputs and the gradients, as a user would."""
    results = []
    for fn in (model, torch.compile(model, backend=backend)):
        output = fn(x)
        results.append([output, *torch.autograd.grad(output.sum(), list(model.parameters()))])
    torch.testing.assert_close(*results)


def seconds(check, *args, **options):
    start = time.process_time()
    return fails(check, *args, **options), time.process_time() - start


def measure():
    torch.manual_seed(0)
    ours = theirs = 0
    for name, (vary, fn, operator, kernel) in BUGS.items():
        x, wrong, right = torch.randn(4, 8), backend_with(operator, kernel), backend_with(operator, None)
        assert not fails(assert_matches_eager, fn, (x,), backend=right, vary=vary), name
        ours += fails(assert_matches_eager, fn, (x,), backend=wrong, vary=vary, locate=False)
        theirs += fails(pytest_torch.assert_compile_parity, fn, x, backend=wrong)
    yield "Planted bugs missed, against pytest-torch", len(BUGS) - ours, len(BUGS) - theirs, "", 0.5

    model, x = blocks(), torch.randn(2, 8, 32)
    assert_matches_eager(model[-2:], (x,), backend="aot_eager")  # for the imports
    _, plain = seconds(assert_matches_eager, model, (x,), backend="aot_eager", vary=())
    _, varied = seconds(assert_matches_eager, model, (x,), backend="aot_eager")
    yield "Default check of 20 blocks, against vary=()", varied, plain, "s", 1.3
    wrong = backend_with(aten.tanh, lambda node, x: x.atan())
    (has_failed, located), (_, hand) = (
        seconds(assert_matches_eager, model, (x,), backend=wrong),
        seconds(by_hand, model, x, wrong),
    )
    assert has_failed
    yield "Failing check with its site, against one by hand", located, hand, "s", 5
