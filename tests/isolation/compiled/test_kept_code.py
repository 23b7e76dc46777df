"""Each test of a fixture finds Dynamo as the fixture left it, and no other test finds a trace of it."""

import inspect

import pytest
import torch

from compiler_testing import assert_matches_eager, isolated, record_compiles
from compiler_testing._base.options import Options
from compiler_testing.isolation.compiled.kept_code import KeptCode
from compiler_testing.isolation.rows.accelerators import started_kinds
from compiler_testing.isolation.scope import OwnerScope
from tests.helpers import Counting, cached


def broken_in_two(x):
    y = x.sin()
    torch._dynamo.graph_break()
    return y.cos()


def scale(x, name):
    return x * len(name)


class Fixture:
    def __init__(self, fn, *calls):
        self.backend, self.is_wanted = Counting(), True
        self.fn = torch.compile(fn, backend=self.backend)
        self.code = KeptCode(lambda: self.is_wanted)
        for args in calls:
            self.fn(*args)
        self.code.keep()

    def compiles_in_a_test(self, *calls, is_wanted=True):
        """The graphs and the recompiles."""
        self.is_wanted = is_wanted
        with OwnerScope("test", Options("fail")), record_compiles() as record:
            for args in calls:
                self.fn(*args)
        assert record.fallbacks == []
        return len(record.graphs), len(record.recompiles)


@pytest.fixture
def make():
    made = []
    yield lambda *args: made.append(Fixture(*args)) or made[-1]
    for fixture in made:
        fixture.code.release()


def test_stays_warm_and_what_a_test_adds_goes(make):
    fixture = make(broken_in_two, [torch.ones(3)])
    for _ in range(3):
        assert fixture.compiles_in_a_test([torch.ones(3)]) == (0, 0)
        assert fixture.compiles_in_a_test([torch.ones(4)], [torch.ones(5)], [torch.ones(3)]) == (2, 2)
        assert fixture.compiles_in_a_test([torch.ones(3).double()], [torch.ones(4).double()]) == (4, 4)


def test_no_test_uses_up_the_recompile_limit_of_another(make):
    fixture = make(scale, [torch.ones(1), ""])
    calls = [[torch.ones(1), "a" * length] for length in range(1, 12)]
    with OwnerScope("test", Options()), record_compiles() as record:
        for args in calls:
            fixture.fn(*args)
    assert record.fallbacks
    torch._dynamo.config.accumulated_recompile_limit = 10
    for _ in range(3):
        assert fixture.compiles_in_a_test([torch.ones(1), ""], *calls[:7]) == (7, 7)


def test_hidden_from_a_test_that_does_not_use_the_fixture(make):
    fixture = make(broken_in_two, [torch.ones(3)], [torch.ones(4)])
    for _ in range(2):
        assert fixture.compiles_in_a_test([torch.ones(4)], is_wanted=False) == (2, 0)
        assert fixture.compiles_in_a_test([torch.ones(4)], [torch.ones(5)], is_wanted=False) == (4, 2)
        assert fixture.compiles_in_a_test([torch.ones(9)]) == (0, 0)


def test_hidden_inside_isolated_and_parity_and_warm_after(make):
    fixture = make(broken_in_two, [torch.ones(3)])
    with OwnerScope("test", Options()):
        with isolated():
            fixture.fn(torch.ones(3))
        assert_matches_eager(broken_in_two, (torch.ones(3),), backend=fixture.backend)
        assert fixture.backend.count == 6
        fixture.fn(torch.ones(3))
        assert fixture.backend.count == 6


def test_two_fixtures_of_one_function(make):
    first = make(scale, [torch.ones(1), "a"])
    second = make(scale, [torch.ones(1), "bb"])
    assert first.compiles_in_a_test([torch.ones(1), "a"]) == second.compiles_in_a_test([torch.ones(1), "bb"]) == (0, 0)
    first.code.release()
    assert second.compiles_in_a_test([torch.ones(1), "bb"]) == (0, 0)
    assert first.compiles_in_a_test([torch.ones(1), "a"])[0] == 1
    second.code.release()
    assert cached(scale) == 0


@pytest.mark.parametrize("reset", [torch._dynamo.reset, torch.compiler.reset])
def test_a_tests_own_reset_holds_for_that_test(make, reset):
    fixture = make(broken_in_two, [torch.ones(3)])
    for _ in range(2):
        with OwnerScope("test", Options()), record_compiles() as record:
            for _ in range(2):
                reset()
                assert cached(broken_in_two) == 0
                fixture.fn(torch.ones(3))
                fixture.fn(torch.ones(4))
        assert (len(record.graphs), len(record.recompiles), cached(broken_in_two)) == (8, 4, not started_kinds())
        assert fixture.compiles_in_a_test([torch.ones(3)]) == ((2, 0) if started_kinds() else (0, 0))


def test_fixture_that_hits_the_code_of_another_keeps_it_too(make):
    first = make(broken_in_two, [torch.ones(3)])
    second = KeptCode(lambda: True)
    first.fn(torch.ones(3))
    second.keep()
    try:
        assert first.compiles_in_a_test([torch.ones(3)], is_wanted=False) == (0, 0)
        first.code.release()
        assert first.compiles_in_a_test([torch.ones(3)], [torch.ones(4)], [torch.ones(5)]) == (2, 2)
    finally:
        second.release()
    assert cached(broken_in_two) == 0


def test_inductors_code_trains_in_every_test(make):
    model = torch.compile(torch.nn.Linear(2, 1))
    code = KeptCode(lambda: True)
    model(torch.ones(2))  # the backward graph is compiled later, by the first test
    code.keep()
    try:
        for step in (1, 2):
            with OwnerScope("test", Options("fail")), torch.compiler.set_stance("fail_on_recompile"):
                model(torch.ones(2)).sum().backward()
            assert model.weight.grad.tolist() == [[step, step]]
    finally:
        code.release()


def test_one_tests_backward_pass_does_not_keep_the_next_from_retaining_its_graph(make):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4), torch.nn.GELU(), torch.nn.Linear(4, 1))
    compiled, code = torch.compile(model, backend="aot_eager"), KeptCode(lambda: True)
    compiled(torch.ones(2, 4))
    code.keep()
    try:
        for retain_graph in (False, True):
            with OwnerScope("test", Options("fail")):
                (grad,) = torch.autograd.grad(
                    compiled(torch.ones(2, 4)).sum(), model[3].bias, retain_graph=retain_graph
                )
            assert grad == 2
    finally:
        code.release()


@pytest.mark.skipif("isolate_recompiles" not in inspect.signature(torch.compile).parameters, reason="it has no regions")
def test_hidden_code_does_not_hide_a_recompile_in_a_region(make):
    make(scale, [torch.ones(1), ""]).is_wanted = False
    with OwnerScope("test", Options()), record_compiles() as record:
        compiled = torch.compile(scale, backend="eager", isolate_recompiles=True)
        compiled(torch.ones(1), "a")
        compiled(torch.ones(1), "bb")
    assert len(record.recompiles) == 1
