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
    "TorchStateMixin": (lambda: torch.set_default_dtype(torch.float64), torch.get_default_dtype),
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


MIXINS = {
    **{name: (*case, {}) for name, case in CASES.items()},
    "GuardPolicyMixin": (int, lambda: ct.get_installed_guard_filter() is None, {"guard_policy": ct.NpuGuardPolicy()}),
}


def without(name):
    """A CompilerTestCase that lacks one mixin."""
    bases = tuple(base for base in ct.CompilerTestCase.__bases__ if base.__name__ != name)
    return type("Base", bases, {})


def passed_over(name):
    mixin = getattr(ct, name)
    members = {"setUp": lambda self: super(mixin, self).setUp(), "tearDown": lambda self: super(mixin, self).tearDown()}
    return type("Base", (ct.CompilerTestCase, type("Override", (mixin,), members)), {})


@pytest.mark.parametrize("make_base", [without, passed_over])
@pytest.mark.parametrize("name", MIXINS)
def test_each_does_work_that_no_other_does(name, make_base):
    leak, see, members = MIXINS[name]

    def second_test_sees(base):
        seen = []
        tests = {"test_1": lambda self: [leak()].clear(), "test_2": lambda self: seen.append(see())}
        with ct.isolated("ignore"):
            assert problems(run_classes(type("T", (base,), tests | members))) == []
        return seen[0]

    assert second_test_sees(make_base(name)) != second_test_sees(ct.CompilerTestCase)
    assert second_test_sees(getattr(ct, name)) == second_test_sees(ct.CompilerTestCase)


@pytest.mark.parametrize("name", ["GradModeMixin", "ExecutorOptimizeMixin", "TorchStateMixin"])
def test_alone_it_restores_in_tear_down_and_sees_what_follows(name, caplog):
    leak, see = CASES[name]
    seen = []

    class T(getattr(ct, name)):
        def tearDown(self):
            super().tearDown()
            seen.append(see())
            leak()

        def test(self):
            leak()

    clean = see()
    assert problems(run_classes(T)) == []
    assert (seen, see(), len(messages(caplog))) == ([clean], clean, 2)


@pytest.mark.parametrize("has_cleanup", [False, True])
@pytest.mark.parametrize("body", [lambda: None, lambda: torch.set_grad_enabled(True)])
def test_alone_it_causes_no_leak_inside_a_tidy_set_up(body, has_cleanup, caplog):
    class T(ct.GradModeMixin, ct.TorchStateMixin):
        def setUp(self):
            self.generator = torch.get_rng_state()
            torch.manual_seed(3)
            torch.set_grad_enabled(False)
            super().setUp()

        def tearDown(self):
            super().tearDown()
            torch.set_grad_enabled(True)
            torch.set_rng_state(self.generator)

        def test(self):
            body()
            if has_cleanup:
                self.addCleanup(int)

    generator = torch.get_rng_state()
    assert problems(run_classes(T)) == []
    assert torch.is_grad_enabled()
    assert torch.equal(torch.get_rng_state(), generator)
    assert messages(caplog) == []


def test_the_leaks_of_all_mixins_are_one_failure():
    def leak_all(_):
        for leak, _ in CASES.values():
            leak()

    (problem,) = problems(run_classes(type("T", (ct.CompilerTestCase,), {"on_leak": "fail", "test": leak_all})))
    assert all(name in problem for name in ("grad mode", "graph executor optimize", "default dtype"))


@pytest.mark.parametrize("grad", [True, False])
def test_grad_mode_that_inference_mode_changed_is_not_a_second_leak(grad, caplog):
    seen = []

    class T(ct.CompilerTestCase):
        def test_1(self):
            self.left_open = torch.inference_mode()
            self.left_open.__enter__()

        def test_2(self):
            seen.append(torch.is_grad_enabled())

    torch.set_grad_enabled(grad)
    run_classes(T)
    assert (seen, [message.partition(":")[0] for message in messages(caplog)]) == (
        [grad],
        ["Running test changed inference mode"],
    )
