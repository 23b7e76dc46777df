import pytest
import torch

from compiler_testing import operators_of
from tests.checks.operators.test_case import make, names
from tests.helpers import problems, run_classes, script

aten = torch.ops.aten


def model():
    return torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2), torch.nn.Tanh(), torch.nn.Dropout())


def wrong_kernels(graph, _):
    wrong = {aten.mm.default: lambda a, b: a.as_strided(a.shape, (a.shape[1], 1)) @ b, aten.tanh.default: torch.atan}
    for node in graph.graph.nodes:
        node.target = wrong.get(node.target, node.target)
    return torch.fx.Interpreter(graph).run


def test_one_run_lists_every_bad_kernel_at_the_models_own_strides(caplog):
    operators = operators_of(model(), (torch.randn(4, 3),))
    assert problems(run_classes(make(operators=operators))) == []
    result = run_classes(make(wrong_kernels, operators=operators))
    assert [test.id().rpartition(".")[2] for test, _ in result.failures] == [
        *("test_aten_mm_float32", "test_aten_tanh_float32")
    ]
    assert "aten.mm(float32[2, 4] strides (1, 2), float32[4, 3] strides (3, 1))" in problems(result)[0] + caplog.text


def test_model_inputs_and_random_numbers_are_left_as_they_were():
    own, x = model(), torch.randn(4, 3, requires_grad=True)
    numbers = torch.get_rng_state()
    operators_of(own, (x,))
    assert (own[1].num_batches_tracked, own[0].weight.grad, x.grad) == (0, None, None)
    assert torch.equal(numbers, torch.get_rng_state())


def test_models_names_and_op_infos_go_together():
    first, second = (operators_of(torch.sin, (torch.ones(2, dtype=dtype),)) for dtype in (torch.float64, torch.half))
    cls = make(operators=[first, second, "cos"])
    # The class has imported these, with no harm done.
    from torch.testing._internal.common_dtype import floating_types
    from torch.testing._internal.opinfo.core import OpInfo, SampleInput

    def samples(info, device, dtype, requires_grad):
        yield SampleInput(torch.randn(3, 4, requires_grad=requires_grad))

    own = OpInfo("doubled", op=lambda x: x * 2, dtypes=floating_types(), sample_inputs_func=samples)
    cls = make(operators=[cls.operators, own])
    assert names(cls) == ["test_aten_sin_float16", "test_aten_sin_float64", "test_cos_float32", "test_doubled_float32"]
    result = run_classes(cls)
    assert (problems(result), result.skipped) == ([], [])


def test_code_that_runs_no_operator_is_an_error():
    with pytest.raises(ValueError, match="saw no operator"):
        operators_of(lambda x: x, (torch.ones(2),))


@pytest.mark.spawns
def test_custom_operator_gets_opcheck(tmp_path):
    source = """
        import sys, unittest, torch
        from compiler_testing import OperatorTestCase, operators_of

        def define(name, fake):
            @torch.library.custom_op(f"mine::{name}", mutates_args=())
            def operator(x: torch.Tensor) -> torch.Tensor:
                return x * 2

            operator.register_fake(fake)
            operator.register_autograd(lambda context, gradient: gradient * 2)
            return operator

        right, wrong = define("right", torch.empty_like), define("wrong", lambda x: torch.empty_like(x).double())

        class Ops(OperatorTestCase):
            operators = operators_of(lambda x: wrong(right(x)), (torch.randn(3, requires_grad=True),))

            def check(self, fn, args, kwargs):
                self.assertMatchesEager(fn, args, kwargs, backend="eager")

        assert "torch.testing._internal.common_utils" not in sys.modules
        unittest.main()
    """
    output = script(tmp_path, source, status=1)
    assert "failed in float32 (opcheck): mine.wrong\n" in output
    assert "test_faketensor failed" in output


@pytest.mark.parametrize("namespace", ["primus", "atenx"])
def test_custom_operator_may_be_named_much_like_torchs(namespace):
    with torch.library._scoped_library(namespace, "DEF") as library:
        library.define("tagged(Tensor x, str tag) -> Tensor")
        library.impl("tagged", lambda x, tag: x + 1, "CPU")
        tagged = getattr(torch.ops, namespace).tagged
        (operator,) = operators_of(lambda x: tagged(x, "sk-abcdefghijklmnop"), (torch.ones(2),))
        assert operator.is_custom
    assert list(operator.dtypes[torch.float32]) == [f"{namespace}.tagged(float32[2], '<hidden>')"]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_model_with_nested_tensors():
    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    with torch.no_grad():
        operators = operators_of(encoder, (torch.randn(1, 2, 8), None, torch.tensor([[False, True]])))
    assert any("nested float32" in name for operator in operators for name in operator.dtypes.get(torch.float32, ()))
    assert problems(run_classes(make(operators=operators))) == []


def test_kernel_that_returns_a_workspace_only_with_gradients():
    operators = [each for each in operators_of(torch.nn.LSTM(2, 2), (torch.randn(3, 1, 2),)) if "rnn" in each.name]
    assert problems(run_classes(make(operators=[*operators, "sin"]))) == []
