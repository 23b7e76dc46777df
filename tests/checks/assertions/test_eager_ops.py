import concurrent.futures

import pytest
import torch

from compiler_testing import assert_no_eager_ops

aten = torch.ops.aten


def listed(block, **options):
    with pytest.raises(AssertionError, match="own kernels computed") as caught, assert_no_eager_ops(**options):
        block()
    return [line.split(",")[0].strip() for line in str(caught.value).splitlines()[1:-1]]


def with_numpy(graph, inputs):
    return lambda x: [torch.from_numpy(x.numpy() * 2).reshape(-1).to(torch.float64).clone()]


def test_backend_of_its_own_passes_in_silence_and_one_that_hands_back_fails(capfd):
    x = torch.ones(2, 2)
    with assert_no_eager_ops():
        torch.compile(lambda x: (x * 2).flatten().double(), backend=with_numpy)(x)
    assert capfd.readouterr().err == ""
    assert listed(lambda: torch.compile(lambda x: x.sin().cos(), backend="aot_eager")(x)) == ["aten.sin", "aten.cos"]


def test_inductor_is_blamed_only_for_what_it_leaves_to_torch():
    x, compiled = torch.ones(4), torch.compile(lambda x: x.sin().relu().cummax(0)[0])
    assert listed(lambda: compiled(x)) == ["aten.cummax"]
    with assert_no_eager_ops(allow=[aten.cummax]):
        compiled(x)


def test_code_between_graphs_and_the_backward_pass_count():
    x = torch.ones(2, requires_grad=True)
    total = x.sin().sum()
    assert listed(total.backward) == ["aten.cos", "aten.mul"]
    assert listed(lambda: torch.compile(lambda x: torch.compiler.disable(lambda: x.exp())())(x)) == ["aten.exp"]


@pytest.mark.parametrize(
    "allow", [aten.addmm, [aten.addmm.default], "aten.linear", ["linear"], torch.nn.functional.linear]
)
def test_operator_is_allowed_by_its_name_or_by_its_kernels(allow):
    x, layer = torch.ones(2, 2), torch.nn.Linear(2, 2)
    assert listed(lambda: layer(x).tanh(), allow=allow) == ["aten.tanh"]


def test_kernel_is_not_excused_by_its_helper_and_views_compute_nothing():
    x = torch.ones(2, 2)
    assert listed(x.sort, allow=[aten.arange]) == ["aten.sort"]
    with assert_no_eager_ops(allow=[torch.softmax]):
        torch.broadcast_tensors(x, torch.nn.functional.dropout(x, training=False))
        aten._softmax(x, 0, False)


def test_other_threads_count():
    def on_a_thread():
        with concurrent.futures.ThreadPoolExecutor() as pool:
            pool.submit(torch.sin, torch.ones(2)).result()

    assert listed(on_a_thread) == ["aten.sin"]


def test_block_that_does_nothing_and_bad_input():
    with pytest.raises(AssertionError, match="checked nothing"), assert_no_eager_ops():
        pass
    with pytest.raises(TypeError, match="allow takes operators"):
        assert_no_eager_ops(allow=[3])
    with torch.profiler.profile(), pytest.raises(RuntimeError, match="on already"), assert_no_eager_ops():
        pass


def test_error_of_the_block_comes_through_with_the_profiler_off():
    with pytest.raises(KeyError), assert_no_eager_ops():
        {}[torch.ones(1).sin().item()]
    assert not torch.autograd._profiler_enabled()
