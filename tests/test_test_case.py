import random

import numpy
import pytest
import torch

from compiler_testing import Cache, CompilerTestCase, NpuGuardPolicy, Setting, get_installed_guard_filter
from tests.helpers import messages, problems, python, run_classes, script, write


def leaky(**members):
    return type("T", (CompilerTestCase,), {"test": lambda self: torch.set_grad_enabled(False) and None, **members})


@pytest.mark.parametrize(
    "attribute, variable, failures, logged",
    [(None, "", 0, 1), (None, "fail", 1, 1), (None, "ignore", 0, 0), ("fail", "ignore", 1, 1), ("warn", "fail", 0, 1)],
)
def test_on_leak(attribute, variable, failures, logged, monkeypatch, caplog):
    monkeypatch.setenv("COMPILER_TESTING_ON_LEAK", variable)
    result = run_classes(leaky(on_leak=attribute))
    assert (len(result.failures), len(messages(caplog)), result.errors) == (failures, logged, [])
    assert torch.is_grad_enabled()


@pytest.mark.parametrize(
    "members, variable, text",
    [
        ({"on_leak": "error"}, "", "on_leak is 'error'; set it to"),
        ({}, "1", "$COMPILER_TESTING_ON_LEAK is '1'; set it to"),
        ({"seed": "7"}, "", "T.seed is '7'; set it to an int"),
        ({"reuse_compiled": "yes"}, "", "reuse_compiled is 'yes'; set it to True or False"),
        ({"keep_state": [torch.is_grad_enabled]}, "", "set it to a list of names"),
        ({"allowed_leaks": "grad_mode"}, "", "Did you mean 'grad mode'?"),
        ({"extra_state": [print]}, "", "wrap it as Setting"),
    ],
)
def test_bad_class_attributes(members, variable, text, monkeypatch):
    monkeypatch.setenv("COMPILER_TESTING_ON_LEAK", variable)
    (problem,) = problems(run_classes(leaky(**members)))
    assert text in problem
    assert torch.is_grad_enabled() and torch._dynamo.config.log_compilation_metrics


def draw():
    return torch.rand(1).item(), random.random(), numpy.random.rand()


@pytest.mark.parametrize("seed", [1234, 7])
def test_seed(seed):
    draws = []

    def record(_):
        draws.append(draw())

    members = {"setUpClass": classmethod(record), "test_1": record, "test_2": record}
    run_classes(type("T", (CompilerTestCase,), members | {"seed": seed}))
    for generator in (torch.manual_seed, random.seed, numpy.random.seed):
        generator(seed)
    assert draws == [draw(), second := draw(), second]


def test_default_seed_gives_each_test_the_same_tensors_and_its_own_names():
    draws = []
    members = dict.fromkeys(["test_1", "test_2"], lambda _: draws.append((torch.rand(1).item(), random.random())))
    for _ in range(2):
        random.seed(5)  # as an earlier test might, with no isolation
        run_classes(type("T", (CompilerTestCase,), members | {"__qualname__": "f.<locals>.T"}))
    torch.manual_seed(1234)
    assert {number for number, _ in draws} == {torch.rand(1).item()}
    assert draws[0] != draws[1]
    assert draws[:2] == draws[2:]


SEEDED_MODULE = """
    import random, numpy, torch
    from compiler_testing import CompilerTestCase

    def seed(number):
        torch.manual_seed(number), random.seed(number), numpy.random.seed(number)

    {}

    class T(CompilerTestCase):
        def test(self):
            drawn = torch.rand(1).item(), random.random(), numpy.random.rand()
            seed({})
            self.assertEqual(drawn[::{step}], (torch.rand(1).item(), random.random(), numpy.random.rand())[::{step}])
"""


@pytest.mark.spawns
@pytest.mark.parametrize("runner", [["unittest"], ["pytest"], ["pytest", "--compiler-isolate"]])
def test_default_seed_yields_to_the_modules_own_and_to_no_other(tmp_path, runner):
    modules = [("seed(1)", 1), ("seed(1)", 1), ("torch.rand(1)", 1234), ("def setUpModule(): seed(1)", 1), ("", 1234)]
    for index, (line, seed) in enumerate(modules):
        write(tmp_path, **{f"test_{index}": SEEDED_MODULE.format(line, seed, step=2 if seed == 1234 else 1)})
    output = python("-m", *runner, cwd=tmp_path, fork=True, PYTEST_ADDOPTS="-p no:randomly")
    assert "5 passed" in output or "Ran 5 tests" in output


def test_class_config_patch_changes_three_keys_and_is_undone():
    config, seen = torch._dynamo.config, {}
    config.suppress_errors, config.raise_on_ctx_manager_usage = True, False
    before = config.get_config_copy()
    run_classes(leaky(test=lambda self: seen.update(config.get_config_copy())))
    changed = {key: value for key, value in seen.items() if value != before[key]}
    assert changed == {"suppress_errors": False, "raise_on_ctx_manager_usage": True, "log_compilation_metrics": False}
    assert config.get_config_copy() == before


def test_extra_state(caplog):
    mode, cache, seen = ["fast"], {}, []

    class T(CompilerTestCase):
        extra_state = [Setting("mode", lambda: mode[0], lambda v: mode.__setitem__(0, v)), Cache("c", cache.clear)]

        def test_1(self):
            seen.append((mode[0], len(cache)))
            mode[0] = cache["key"] = "slow"

        test_2 = test_1

    assert problems(run_classes(T)) == []
    assert (seen, len(messages(caplog))) == ([("fast", 0)] * 2, 2)


def test_guard_policy_for_one_test_only(caplog):
    class T(CompilerTestCase):
        guard_policy = property(lambda self: NpuGuardPolicy() if self.id().endswith("1") else None)

        def test_1(self):
            self.assertEqual(get_installed_guard_filter() is None, self.id().endswith("2"))

        test_2 = test_1

    assert (problems(run_classes(T)), messages(caplog)) == ([], [])


def test_inline_snapshots():
    case = CompilerTestCase()
    case.assertExpectedInline("a", """a""")
    with pytest.raises(AssertionError, match="EXPECTTEST_ACCEPT"):
        case.assertExpectedInline("a", """b""")


@pytest.mark.spawns
@pytest.mark.parametrize(
    "needs, status, text",
    [("'json'", 1, "FAILED (failures=1)"), ("('json', 'no_such_module', 'npu')", 0, "OK (skipped=1)")],
)
def test_run_tests(tmp_path, needs, status, text):
    source = f"""
        from compiler_testing import CompilerTestCase, run_tests

        class T(CompilerTestCase):
            def test(self):
                self.fail()

        run_tests(needs={needs})
    """
    output = script(tmp_path, source, status=status, fork=True)
    assert text in output
    assert ("needs no_such_module" in output and "needs npu" in output) == (status == 0)
