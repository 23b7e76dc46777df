"""What real libraries do while they are compiled, and ``ignore`` for the rest."""

import ast
import functools
import re

import pytest
import torch
from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.utils import _pytree

from compiler_testing import ParityError, assert_export_matches_eager, assert_matches_eager
from compiler_testing.checks.comparison.walk import MAX_DEPTH
from tests.checks.comparison.backends import drops_writes, rewriting, scaling_gradients

pytestmark = pytest.mark.usefixtures("device")

matches = functools.partial(assert_matches_eager, backend="aot_eager")
five_percent_off = rewriting(lambda out, args: out * 1.05)


class Caching(nn.Linear):
    def __init__(self, is_compiling):
        super().__init__(3, 3)
        self._is_compiling, self._keys, self._last, self._weights = is_compiling, None, None, {}
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        y = super().forward(x)
        self.total.add_(x.sum(0))
        if not self._is_compiling():
            self._keys, self._last, self._weights = ("loss",), y, {"weight": self.weight, "row": self.weight[0]}
        return y


def data():
    return (torch.randn(4, 3),)


@pytest.mark.parametrize("question", [is_compiling, is_dynamo_compiling])
def test_cache_that_is_skipped_while_compiling(question):
    matches(Caching(question), data(), also=[data()])
    assert not question()


@pytest.mark.parametrize(
    "backend, kind", [(five_percent_off, "values"), (drops_writes, "writes"), (scaling_gradients(1.05), "gradients")]
)
def test_skipped_cache_excuses_nothing_else(backend, kind):
    with pytest.raises(ParityError) as caught:
        assert_matches_eager(Caching(is_compiling), data(), backend=backend)
    assert caught.value.kind == kind


def test_outputs_and_gradients_are_held_to_true_eager():
    x = torch.randn(3, requires_grad=True)
    with pytest.raises(ParityError, match="output values differ"):
        matches(lambda x: x * (2 if is_compiling() else 3), (x,))
    with pytest.raises(ParityError, match=r"gradient of args\[0\]"):
        matches(lambda x: x * (x.detach() if is_compiling() else x), (x,))


def test_buffer_that_an_export_is_told_to_leave():
    class Counting(nn.BatchNorm1d):
        def forward(self, x):
            if not torch.compiler.is_exporting():
                self.num_batches_tracked += 1
            return x * 2

    with pytest.raises(ParityError, match="num_batches_tracked"):
        assert_export_matches_eager(Counting(3), data())


def test_private_list_that_is_made_from_a_set():
    class Loss(nn.Module):
        def forward(self, x):
            self._in_keys = list({"action", "done", ("next", "reward"), "observation", "mask", "index"})
            return x * 2

    matches(Loss(), data())


class Batch:
    def __init__(self, loss, name="train"):
        self.loss, self.name = loss, name
        if is_compiling():
            self._last_op = None


_pytree.register_pytree_node(Batch, lambda batch: ([batch.loss], batch.name), lambda values, name: Batch(*values, name))


def test_pytree_node_is_judged_by_its_children_and_context():
    matches(lambda x: Batch(x.sum()), data())
    with pytest.raises(ParityError, match=r"output\[0\] values differ"):
        assert_matches_eager(lambda x: Batch(x.sum()), data(), backend=five_percent_off)
    with pytest.raises(ParityError, match="output:context is 'other', expected 'train'"):
        matches(lambda x: Batch(x.sum(), "other" if is_compiling() else "train"), data())


class Logging(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self._log, self._logits = [torch.zeros(3), torch.zeros(3)], torch.zeros(3)

    def forward(self, x):
        for total in (*self._log, self._logits):
            total.add_(x.sum(0))
        return {"y": super().forward(x), "debug": "compiled" if is_compiling() else "eager"}


def test_failure_prints_the_patterns_to_paste():
    with pytest.raises(ParityError) as caught:
        assert_matches_eager(Logging(), data(), backend=drops_writes, ignore="gradients")
    patterns = ast.literal_eval(re.search(r"ignore=(.*)\.$", str(caught.value))[1])
    assert patterns == ["output['debug']", "model._logits", "model._log"]
    assert_matches_eager(Logging(), data(), backend=drops_writes, ignore=patterns)


@pytest.mark.parametrize(
    "ignore, left",
    [
        (["*._log"], ["model._logits"]),
        (["model._log[0]", "model._logits (after the call)"], ["model._log[1]"]),
        (["*._log*"], []),
        (["writes"], []),
    ],
)
def test_pattern_covers_a_path_and_what_is_inside_it(ignore, left):
    try:
        assert_matches_eager(Logging(), data(), backend=drops_writes, ignore=["*['debug']", *ignore])
        listed = []
    except ParityError as error:
        listed = re.findall(r"^\d\. (\S+)", str(error), re.MULTILINE)
    assert listed == left


def test_ignoring_a_write_leaves_its_gradient_checked():
    check = functools.partial(assert_matches_eager, nn.Linear(3, 3, bias=False), data(), backend=scaling_gradients(2))
    check(ignore="gradient of model.weight")
    check(ignore="gradients")
    with pytest.raises(ParityError, match=r"gradient of model\.weight"):
        check(ignore=["model.weight", "writes"])


def test_ignoring_aliasing():
    copying = functools.partial(
        assert_matches_eager, lambda x: x[1:], data(), backend=rewriting(lambda y, _: y.clone())
    )
    with pytest.raises(ParityError, match=r"ignore=\['aliasing'\]") as caught:
        copying()
    assert caught.value.kind == "aliasing"
    copying(ignore="aliasing")


@pytest.mark.parametrize(
    "ignore, error, text",
    [
        ("gradient", ValueError, "'gradients'"),
        (["_cache"], ValueError, r"write '\*\._cache'"),
        (None, TypeError, "must list strings"),
        ("*", ParityError, "nothing to compare"),
    ],
)
def test_bad_ignore(ignore, error, text):
    with pytest.raises(error, match=text):
        matches(torch.sin, data(), ignore=ignore)


def mesh(size):
    cells = {(row, column): {"neighbours": []} for row in range(size) for column in range(size)}
    for (row, column), cell in cells.items():
        around = [(row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)]
        cell["neighbours"] += [cells[place] for place in around if place in cells]
    return cells[0, 0]


def test_each_object_is_walked_once():
    doubled = []
    for _ in range(60):
        doubled = [doubled, doubled]
    for linked in (mesh(7), doubled):
        # Dynamo itself cannot follow these on every release.
        options = {"compile_with": functools.partial, "ignore": "fallbacks"}
        assert_matches_eager(lambda x, linked: (x * 2, linked), (torch.ones(2), linked), **options)


def test_container_that_one_side_returns_twice():
    def fn(x, factor):
        first = [[x * 2]]
        return first, ([[x * factor]] if is_compiling() else first)

    x = torch.randn(3, requires_grad=True)
    matches(fn, (x, 2), ignore="aliasing")
    with pytest.raises(ParityError, match=r"output\[1\]\[0\]\[0\] values differ"):
        matches(fn, (x, 3))


def chain(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), [])


def test_nesting_past_the_limit_is_refused():
    made = torch.compiler.disable(chain)
    matches(lambda x: (x * 2, made(MAX_DEPTH - 1)), data())
    for fn, args in [(lambda x: (x * 2, made(100_000)), data()), (lambda x, deep: x * 2, (*data(), chain(100_000)))]:
        with pytest.raises(ValueError, match=f"the limit is {MAX_DEPTH} levels"):
            matches(fn, args)
    with pytest.raises(ValueError, match="recursion limit"):
        matches(lambda x, linked: x * 2, (*data(), mesh(40)))
