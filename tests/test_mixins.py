import logging
import unittest

import pytest
import torch
from torch._dynamo.utils import counters

import compiler_testing as ct
from tests.helpers import cached, messages, problems, run_classes


def double(x):
    return x * 2


def compile_double():
    torch.compile(double, backend="eager")(torch.ones(1))


CASES = {
    "DynamoResetMixin": (compile_double, lambda: cached(double)),
    "CounterClearMixin": (compile_double, lambda: len(counters)),
    "GradModeMixin": (lambda: torch.set_grad_enabled(False), torch.is_grad_enabled),
    "ExecutorOptimizeMixin": (
        lambda: torch._C._set_graph_executor_optimize(False),
        torch._C._get_graph_executor_optimize,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_each_works_alone_and_passes_the_call_on(name):
    leak, see = CASES[name]
    seen = []

    class Last(unittest.TestCase):
        def setUp(self):
            seen.append(see())

        def tearDown(self):
            seen.append("tearDown")

        def test_1(self):
            leak()

        test_2 = test_1

    clean = see()
    assert problems(run_classes(type("T", (getattr(ct, name), Last), {}))) == []
    assert [*seen, see()] == [clean, "tearDown"] * 2 + [clean]
    torch._dynamo.reset()
    run_classes(Last)
    assert see() != clean


@pytest.mark.parametrize("name", CASES)
def test_each_restores_when_set_up_raises_or_when_called_by_hand(name):
    leak, see = CASES[name]

    class T(getattr(ct, name), unittest.TestCase):
        def setUp(self):
            super().setUp()
            leak()
            raise ValueError

        def test(self):
            pass

    clean = see()
    assert len(run_classes(T).errors) == 1
    assert see() == clean
    with pytest.raises(ValueError):
        (case := T("test")).setUp()
    case.tearDown()
    assert see() == clean


@pytest.mark.parametrize("base", [ct.GradModeMixin, ct.CompilerTestCase])
def test_grad_mode_warning(base, caplog):
    class T(base, unittest.TestCase):
        def test_leaky(self):
            torch.set_grad_enabled(False)

        def test_tidy(self):
            torch.set_grad_enabled(False)
            self.addCleanup(torch.set_grad_enabled, True)

    assert problems(run_classes(T)) == []
    assert messages(caplog) == [f"Running test changed grad mode: {T('test_leaky').id()} (True -> False)"]


@pytest.mark.parametrize("base", [ct.CounterClearMixin, ct.CompilerTestCase])
def test_counters_are_logged_before_they_are_cleared(base, caplog):
    caplog.set_level(logging.DEBUG, "compiler_testing")
    run_classes(type("T", (base,), {"test": lambda self: compile_double()}))
    assert any("unique_graphs" in message for message in messages(caplog))


@pytest.mark.parametrize("base", [ct.GuardPolicyMixin, ct.CompilerTestCase])
def test_guard_policy(base, caplog):
    policy, seen = ct.NpuGuardPolicy(disable_hasattr=True), []
    test = {"test": lambda self: seen.append(ct.get_installed_guard_filter())}
    assert problems(run_classes(type("T", (base,), {"guard_policy": policy, **test}), type("U", (base,), test))) == []
    assert (seen, messages(caplog)) == ([policy.filter_fn, None], [])
    (problem,) = problems(run_classes(type("T", (base,), {"guard_policy": policy.filter_fn, **test})))
    assert "set it to None or to an NpuGuardPolicy" in problem
