import numpy
import pytest
import torch
from torch import tensor

from compiler_testing import CompilerTestCase

case = CompilerTestCase()


@pytest.mark.parametrize(
    "first, second, options, equal",
    [
        (tensor([1.0, 2.0]), tensor([1.0, 2.0000002]), {}, True),
        (tensor([1.0, 2.0]), tensor([1.0, 2.1]), {}, False),
        (tensor([1.0]), tensor([1.0]).double(), {}, False),
        (tensor([1.0]), tensor([1.0]).double(), {"check_dtype": False}, True),
        (tensor([1.0, 1.0]), tensor([[1.0, 1.0]]), {}, False),
        (tensor(0.1), 0.1, {}, True),
        (tensor(0.1, dtype=torch.float64), 0.1, {"atol": 0, "rtol": 0}, True),
        (tensor([2]), 2, {}, True),
        (tensor(1), 1.5, {}, False),
        (tensor(2**24 + 1), float(2**24), {}, False),
        (tensor(44, dtype=torch.uint8), 300, {}, False),
        (tensor(True), True, {}, True),
        (tensor(True), 2, {}, False),
        (tensor([1.0, 1.0]), 1, {}, False),
        (tensor([[1, 2]]), [[1, 2]], {}, True),
        (tensor([1.0, 2.0]), [tensor(1.0), tensor(2.0)], {}, True),
        (tensor([1, 2]), [1, 2, 3], {}, False),
        (torch.empty(0, dtype=torch.int64), [], {}, True),
        (tensor([1.0]), numpy.ones(1), {}, True),
        (tensor([1.0]), None, {}, False),
        (tensor([1.0]), "text", {}, False),
        ({"a": [tensor([1.0, 2.0]), "x", None, 1]}, {"a": [[1, 2], "x", None, 1.0]}, {}, True),
        ({"a": [tensor(1.0), "x"]}, {"a": [tensor(1.0), "y"]}, {}, False),
        ({"a": tensor(1)}, {"b": tensor(1)}, {}, False),
        ([tensor(1)], [tensor(1)] * 2, {}, False),
        (tensor(torch.nan), tensor(torch.nan), {}, False),
        (tensor(torch.nan), tensor(torch.nan), {"equal_nan": True}, True),
        (1.0, 1.05, {"atol": 0.1}, True),
        ([1.0], [1.05], {"rtol": 0.01}, False),
        (tensor(100.0), tensor(101.0), {"rtol": 0.1}, True),
        # With no tensor and no tolerance, unittest's exact rules hold.
        (0.1 + 0.2, 0.3, {}, False),
        ([1], (1,), {}, False),
        ({1}, {1.0}, {"atol": None}, True),
    ],
)
def test_equal_and_not_equal_are_opposites(first, second, options, equal):
    holds, fails = (case.assertEqual, case.assertNotEqual)[:: 1 if equal else -1]
    for pair in ((first, second), (second, first)):
        holds(*pair, **options)
        with pytest.raises(AssertionError, match="my message"):
            fails(*pair, "my message", **options)


def test_failure_says_where():
    with pytest.raises(AssertionError, match=r"At \['a'\]\[1\]: Tensor-likes are not close"):
        case.assertEqual({"a": [0, torch.ones(2)]}, {"a": [0, torch.zeros(2)]})


def test_unittest_keeps_its_own_messages_and_cycles():
    with pytest.raises(AssertionError, match="Lists differ"):
        case.assertEqual([1], [2])
    (cycle := []).append(cycle)
    case.assertEqual(cycle, cycle)
