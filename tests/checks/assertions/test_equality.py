import dataclasses
import types

import numpy
import pytest
import torch
from torch import tensor

from compiler_testing import CompilerTestCase, record_compiles

case = CompilerTestCase()
UNCOALESCED = torch.sparse_coo_tensor([[0, 1]], [1.0, 1.0], (2,), check_invariants=True)


def nested(last, **options):
    return torch.nested.nested_tensor([torch.ones(2), torch.full((1,), float(last))], **options)


class Cache:
    def __init__(self, value):
        self.keys, self.owner = torch.full((2,), value), self


@dataclasses.dataclass
class Result:
    logits: torch.Tensor
    note: str = dataclasses.field(default="", compare=False)


@pytest.mark.parametrize(
    "first, second, options, equal",
    [
        (tensor([1.0, 2.0]), tensor([1.0, 2.0000002]), {}, True),
        (tensor([1.0, 2.0]), tensor([1.0, 2.1]), {}, False),
        (tensor([1.0]), tensor([1.0]).double(), {}, False),
        (tensor([1.0, 1.0]), tensor([[1.0, 1.0]]), {}, False),
        (tensor(0.1), 0.1, {}, True),
        (tensor(0.1, dtype=torch.float64), 0.1, {"atol": 0, "rtol": 0}, True),
        (tensor(torch.inf, dtype=torch.float16), 70000.0, {}, False),
        (tensor(0.0, dtype=torch.float16), 1e-9, {"atol": 0}, False),
        (tensor(2048, dtype=torch.float16), 2049, {"atol": 0, "rtol": 0}, False),
        (tensor([256], dtype=torch.bfloat16), numpy.array([257.0]), {"atol": 0.5, "rtol": 0}, False),
        (tensor([0.1], dtype=torch.bfloat16), [0.1], {}, True),
        (numpy.full(2, 100.1, dtype="float32"), numpy.full(2, 100.1), {}, True),
        ([tensor(1), Cache(1)], [tensor(1), Cache(1)], {}, True),
        ([tensor(1), Cache(1)], [tensor(1), Cache(2)], {}, False),
        (Result(torch.ones(2), "a"), Result(torch.ones(2), "b"), {}, True),
        (Result(torch.ones(2)), Result(torch.zeros(2)), {}, False),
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
        (tensor(torch.nan), tensor(torch.nan), {"equal_nan": True}, True),
        (1.0, 1.05, {"atol": 0.1}, True),
        ([1.0], [1.05], {"rtol": 0.01}, False),
        (tensor(100.0), tensor(101.0), {"rtol": 0.1}, True),
        (tensor([1.0]), tensor([1.0]).double(), {"exact_dtype": False}, True),
        (torch.eye(2), torch.eye(2).t(), {"exact_stride": True}, False),
        (torch.eye(2), torch.eye(2).to_sparse(), {"exact_layout": False}, True),
        (torch.eye(2), torch.eye(2).to_sparse(), {"exact_layout": True}, False),
        (torch.eye(2), torch.eye(2), {"exact_device": True, "exact_is_coalesced": True}, True),
        (UNCOALESCED, UNCOALESCED.coalesce(), {}, True),
        (UNCOALESCED, UNCOALESCED.coalesce(), {"exact_is_coalesced": True}, False),
        (numpy.ones(3), numpy.ones(3) + 1e-9, {}, True),
        (numpy.ones(3), numpy.ones(3) + 1e-3, {}, False),
        (numpy.arange(3)[::-1], [2, 1, 0], {}, True),
        (numpy.arange(3), numpy.arange(3.0), {}, True),
        (numpy.arange(3), numpy.arange(3.0), {"exact_dtype": True}, False),
        (numpy.arange(3), numpy.arange(4), {}, False),
        (tensor([1.0]), numpy.ones(1), {"exact_dtype": True}, False),
        ({"a": numpy.array(["x", "y"])}, {"a": numpy.array(["x", "y"])}, {}, True),
        (numpy.array(["x", "y"]), ["x", "z"], {}, False),
        (numpy.array([3, 4], dtype="uint32"), numpy.array([3, 4]), {}, True),
        (numpy.array([3, 4], dtype="uint64"), [3, 5], {}, False),
        (numpy.array([2**63, 4], dtype="uint64"), [2**63, 4], {}, True),
        (tensor([0.1j], dtype=torch.complex128), [0.1j], {"atol": 0, "rtol": 0}, True),
        (nested(1), nested(1), {}, True),
        (nested(1), nested(2), {}, False),
        (nested(1, layout=torch.jagged), nested(1, layout=torch.jagged), {}, True),
        (nested(1, layout=torch.jagged), nested(2, layout=torch.jagged), {}, False),
        (torch.Size([2, 3]), [2, 3], {}, True),
        ({"a": [torch.Size([2, 3])]}, {"a": [[2, 3]]}, {}, True),
        (torch.Size([2, 3]), [3, 2], {}, False),
        (numpy.float32(0.1), 0.1 + 1e-7, {}, False),
        # A plain number gets no absolute tolerance, unless one is given.
        (tensor(1e-6), tensor(1e-5), {}, True),
        (tensor([1e-6]), [tensor(1e-5)], {}, True),
        (tensor(1e-6), 1e-5, {}, False),
        (tensor(1e-6), 1e-5, {"rtol": 0.1}, False),
        (tensor(1e-6), 1e-5, {"atol": 1e-4}, True),
        (tensor([1e-6, 1.0]), [1e-5, 1.0], {}, False),
        (tensor(0), 1e-9, {}, False),
        (tensor(1e-6), numpy.float64(1e-5), {}, False),
        (numpy.array([1e-9, 1.0]), [1e-8, 1.0], {}, False),
        ({"w": tensor(1.0), "eps": 1e-8}, {"w": tensor(1.0), "eps": 1e-7}, {}, False),
        ([tensor(1.0), 0.1 + 0.2], [tensor(1.0), 0.3], {}, True),
        ([tensor(1.0), 1700000000.0], [tensor(1.0), 1700000100.0], {}, False),
        (types.SimpleNamespace(a=torch.ones(2)), types.SimpleNamespace(a=torch.ones(2)), {}, True),
        (1e-8, 1e-7, {"rtol": 0.1}, False),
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
        with pytest.raises(AssertionError, match=r"^in layer 3: \S"):
            fails(*pair, lambda text: f"in layer 3: {text}", **options)


def test_nan_is_evidence_neither_way():
    diverged = tensor([1.0, torch.nan])
    for assertion in (case.assertEqual, case.assertNotEqual):
        with pytest.raises(AssertionError):
            assertion(diverged, diverged.clone())
    case.assertNotEqual(diverged, tensor([1.0, 2.0]))


def test_objects_are_compared_by_their_parts_but_remain_distinct():
    case.assertEqual(Cache(1), Cache(1))
    case.assertNotEqual(Cache(1), Cache(1))
    with pytest.raises(AssertionError, match=r"At \['cache'\]\.keys: "):
        case.assertEqual({"cache": Cache(1)}, {"cache": Cache(2)})
    with pytest.raises(AssertionError):
        case.assertEqual(torch.nn.ReLU(), torch.nn.ReLU())


def test_failure_says_where():
    with pytest.raises(AssertionError, match=r"At \['a'\]\[1\]: Tensor-likes are not close"):
        case.assertEqual({"a": [0, torch.ones(2)]}, {"a": [0, torch.zeros(2)]})


def test_unittest_keeps_its_own_messages_and_cycles():
    with pytest.raises(AssertionError, match="Lists differ"):
        case.assertEqual([1], [2])
    (cycle := []).append(cycle)
    case.assertEqual(cycle, cycle)


@pytest.mark.parametrize(
    "attributes, equal",
    [({}, False), ({"precision": 1e-2}, True), ({"rel_tol": 1e-2}, True), ({"precision": 1e-4}, False)]
    + [({"precision": own}, False) for own in (16, "bf16", None)],
)
def test_precision(attributes, equal):
    test = CompilerTestCase()
    vars(test).update(attributes)
    (test.assertEqual if equal else test.assertNotEqual)(tensor(1.0), tensor(1.001))
    with pytest.raises(AssertionError):
        (test.assertNotEqual if equal else test.assertEqual)(tensor(1.0), tensor(1.001))


@pytest.mark.parametrize(
    "name, first, second",
    [
        ("precision", 0.25, 0.9),
        ("precision", [tensor(1), 0.25], [tensor(1), 0.9]),
        ("precision", tensor(0.25), 0.9),
        ("rel_tol", 0.25, 0.9),
        ("rel_tol", {"x": tensor(1), "recall": 0.25}, {"x": tensor(1), "recall": 0.9}),
    ],
)
def test_attribute_of_the_test_is_no_tolerance_for_plain_numbers(name, first, second):
    test = CompilerTestCase()
    setattr(test, name, 0.75)
    test.assertNotEqual(first, second)
    with pytest.raises(AssertionError):
        test.assertEqual(first, second)


@pytest.mark.parametrize(
    "array, other",
    [
        (numpy.array([3], dtype="uint16"), 3),
        (numpy.array([[1]]), numpy.array([1])),
        (numpy.array(["a"]), "a"),
        (numpy.array([1.0, 2.0]), pytest.approx([1.0, 2.0])),
    ],
)
def test_what_unittest_passes_for_arrays_still_passes(array, other):
    case.assertEqual(array, other)
    case.assertNotEqual(numpy.array([1e-8]), 0)


def test_torchs_names_for_the_values():
    case.assertEqual(x=tensor(1), y=1)
    with pytest.raises(AssertionError):
        case.assertEqual(1, y=2)
    with pytest.raises(TypeError, match="two values"):
        case.assertEqual(1)


def test_unknown_keyword_is_refused():
    with pytest.raises(TypeError, match="exact_dtpye"):
        case.assertEqual(tensor(1), tensor(1), exact_dtpye=False)


@pytest.mark.parametrize("dynamic", [False, True])
def test_checking_constants_in_a_compiled_function_breaks_no_graph(dynamic):
    def fn(x, ndim):
        case.assertEqual(x.ndim, ndim)
        case.assertEqual((x.shape, x.dtype), ([2, 3], torch.float32))
        return x + 1

    torch.compile(fn, backend="eager", fullgraph=True, dynamic=dynamic)(torch.ones(2, 3), 2)
    with pytest.raises(AssertionError, match="2 != 1"):
        torch.compile(fn, backend="eager", dynamic=dynamic)(torch.ones(2, 3), 1)


def test_dynamo_compiles_no_frame_of_an_assertion():
    def fn(x, expected):
        y = x + 1
        case.assertEqual([y], [expected])
        case.assertNotEqual(y, [7.0])
        return y * 2

    with record_compiles() as record:
        torch.compile(fn, backend="eager")(torch.ones(1), [2.0])
    assert all("fn" in attempt.function for attempt in record._attempts) and len(record.graphs) == 2
    with pytest.raises(AssertionError, match="not close"):
        torch.compile(fn, backend="eager")(torch.ones(1), [3.0])
