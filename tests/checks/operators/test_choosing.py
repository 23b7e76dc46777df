"""The samples that an operator gets by default find each kind of bug."""

import functools
import math

import pytest
import torch
from functorch.compile import make_boxed_func, nop
from torch._dynamo.backends.common import aot_autograd

from compiler_testing.checks.operators import database
from compiler_testing.checks.operators.choosing import SampleChooser
from compiler_testing.checks.operators.tested import moved
from tests.checks.operators.test_case import make
from tests.helpers import problems, run_classes


def chooser(name, dtype=torch.float32):
    return SampleChooser(database.matching(name, "")[0], dtype, requires_grad=True)


def chosen(name, dtype=torch.float32):
    found = chooser(name, dtype)
    return {found.name_of(choice[0]): choice[0] for choice in found.covering}


def differs(sample, right, wrong):
    first, second = moved(sample.call, None), moved(sample.call, None)
    got, wanted = wrong(*first.args, **first.kwargs), right(*second.args, **second.kwargs)
    return got.shape != wanted.shape or not got.to(wanted).isclose(wanted, 1e-3, 1e-3, equal_nan=True).all()


def without_the_tail(name, x, dim=(), **options):
    for each in range(x.dim()) if dim == () else [dim] if isinstance(dim, int) else dim:
        x = x.narrow(each, 0, min(128, x.shape[each])) if x.dim() else x
    return getattr(torch, name)(x, dim, **options)


def naive_softmax(x, dim):
    return x.exp() / x.exp().sum(dim, keepdim=True)


@pytest.mark.parametrize(
    "name, wrong",
    [
        ("tanh", lambda x: x.t().tanh() if x.dim() == 2 and x.t().is_contiguous() else x.tanh()),
        ("tanh", lambda x: x.tanh() * (0 not in x.stride())),
        ("tanh", lambda x: x.tanh() * (x.dim() == 0 or x.stride(-1) != 2)),
        ("tanh", lambda x: x.tanh() * x.requires_grad),
        ("tanh", lambda x: x.nan_to_num(0, math.inf, -math.inf).tanh()),
        ("maximum", lambda a, b: torch.fmax(*map(torch.as_tensor, (a, b)))),
        ("softmax", naive_softmax),
        ("softmax", lambda x, dim: x.softmax(-1 if dim < 0 else dim)),
        ("ge", torch.gt),
        ("argmax", lambda x, **options: torch.argmax(x + 1e-6 * torch.arange(x.numel()).view(x.shape), **options)),
        *[(name, functools.partial(without_the_tail, name)) for name in ("amax", "amin")],
        ("mm", lambda a, b: a[:, :128] @ b[:128]),
        ("mm", lambda a, b: a @ b * (a.shape[1] != 1)),
        ("mm", lambda a, b: a @ b + (a.shape[1] == 0)),
        ("mul", lambda a, b: torch.mul(a, b.to(a.dtype) if torch.is_tensor(a) and torch.is_tensor(b) else b)),
        ("mul", lambda a, b: torch.mul(a, b) * torch.is_tensor(b)),
    ],
)
def test_some_sample_shows_a_wrong_kernel(name, wrong):
    assert any(differs(sample, getattr(torch, name), wrong) for sample in chosen(name).values())


@pytest.mark.parametrize("name", ["abs", "maximum", "amax"])
@pytest.mark.parametrize("dtype, narrower", [(torch.int64, torch.int32), (torch.int32, torch.float32)])
def test_some_sample_shows_integers_that_are_computed_in_a_narrower_type(name, dtype, narrower):
    results = [getattr(torch, name)(*sample.call.args, **sample.call.kwargs) for sample in chosen(name, dtype).values()]
    assert any(not torch.equal(y, y.to(narrower).to(dtype)) for y in results if y.dtype == dtype)


@pytest.mark.parametrize("name", ["nn.functional.layer_norm", "nn.functional.rms_norm"])
def test_option_that_repeats_the_shape_is_resized_with_it(name):
    samples = chosen(name)
    assert any(max(sample.call.args[1]) > 128 for sample in samples.values())
    assert any(sample.how == "with dynamic sizes" for sample in samples.values())


def test_samples_that_torch_keeps_from_its_numerical_gradients_get_gradients_here():
    calls = [sample.call for sample in chosen("nn.functional.embedding").values()]
    assert any("padding_idx" in call.kwargs and call.args[0].requires_grad for call in calls)


def test_indices_to_write_at_stay_distinct():
    assert database.matching("index_copy", "")[0].vary == ()
    assert all(len(sample.call.args[2].view(-1)) < 128 for sample in chosen("index_copy").values())
    assert [database.matching(name, "")[0].vary for name in ("scatter_add", "slice_scatter")] == [None, None]


def test_no_sample_has_a_huge_result():
    assert 128 < max(sample.call.args[0].numel() for sample in chosen("diagflat").values()) < 2**10


def test_no_large_integer_where_it_may_be_a_size():
    assert not any("large integer" in name for name in chosen("bincount", torch.int64))


def test_few_are_chosen_whatever_order_the_database_has_and_all_stay_available(monkeypatch):
    names, every = list(chosen("nn.functional.max_pool1d")), chooser("nn.functional.max_pool1d")
    assert len(names) < 20 < 50 < len(every.others())
    samples = database.DatabaseOperator.samples
    monkeypatch.setattr(database.DatabaseOperator, "samples", lambda *args: samples(*args)[::-1])
    assert list(chosen("nn.functional.max_pool1d")) == names


def in_place_is_lost(graph, _):
    for node in graph.graph.find_nodes(op="call_method", target="sin_"):
        node.target = "sin"
    for node in graph.graph.find_nodes(op="call_function", target=torch.Tensor.sin_):
        node.target = torch.sin
    graph.recompile()
    return graph


def bakes_the_size(graph, _):
    seen = []

    def run(*args):
        seen.append(args[-1].shape)
        return [y * (seen[0] == seen[-1]) for y in graph(*args)]

    return run


def wrong_for_inference(graph, _):
    return make_boxed_func(lambda *args: [y + 1 for y in graph(*args)])


@pytest.mark.parametrize(
    "backend, sample",
    [
        (in_place_is_lost, "sin_(float32"),
        (bakes_the_size, "with dynamic sizes"),
        (aot_autograd(fw_compiler=nop, inference_compiler=wrong_for_inference), "without gradients"),
    ],
)
def test_kinds_that_need_a_compiler(backend, sample, caplog):
    (text,) = problems(run_classes(make(backend, operators="sin", max_samples="covering")))
    assert sample in text + caplog.text


def test_check_of_the_users_own_gets_a_second_call():
    def replays(graph, _):
        results = []
        return lambda *args: (results.append(graph(*args)), results[0])[1]

    def check(self, fn, args, kwargs):
        torch.testing.assert_close(torch.compile(fn, backend=replays)(*args), fn(*args))

    assert "Mismatched" in problems(run_classes(make(operators="sin", check=check, max_samples=1)))[0]


def test_sample_that_shows_nothing_gives_way():
    def check(self, fn, args, kwargs):
        seen.append(args)
        if len(seen) == 1:
            self.skipTest("not this one")
        self.assertMatchesEager(fn, args, kwargs, backend="eager")

    seen = []
    assert run_classes(make(operators="add", check=check, max_samples=1)).skipped == []
    assert len(seen) == 2


def test_argument_that_torch_wants_on_the_host_stays_there():
    (operator,) = database.matching("tensor_split", "")
    (call, *_) = [call for call in operator.samples(torch.float32, False) if torch.is_tensor(call.args[1])]
    own = moved(call, torch.device("meta"), operator.paths_on_host(torch.float32))
    assert [tensor.device.type for tensor in own.args[:2]] == ["meta", "cpu"]


def test_operator_that_addresses_the_storage_gets_no_input_at_an_offset():
    result = run_classes(make(operators="as_strided_copy", max_samples="covering"))
    assert (problems(result), result.skipped) == ([], [])


def test_layout_that_eagers_own_backward_pass_refuses_shows_nothing():
    result = run_classes(make(operators=[database.matching("*.max_unpool2d", "")[0]._info], max_samples="covering"))
    assert (result.testsRun, problems(result), result.skipped) == (1, [], [])
