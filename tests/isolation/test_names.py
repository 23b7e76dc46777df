import os
import random
import re
import unittest

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.codecache import FxGraphCache

from compiler_testing import (
    Cache,
    CompilerTestCase,
    DynamoResetMixin,
    GradModeMixin,
    Setting,
    TorchStateMixin,
    isolated,
)
from tests.helpers import Counting, cached, messages, problems, run_classes
from tests.isolation.leaks import CASES


def double(x):
    return x * 2


def names(scope):
    return [leak.name for leak in scope.leaks]


def reported_as(case):
    with isolated("ignore") as scope:
        case.leak()
    return [re.sub(r"\[\d+\]", "[*]", name) for name in names(scope)]  # each hook has a new id


@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.row)
def test_every_reported_name_can_be_kept_or_allowed(case, by_row):
    chosen = [case.row] if by_row else reported_as(case)
    before = case.see()
    with isolated("ignore", allowed_leaks=[*chosen, "autograd multithreading"]) as scope:
        case.leak()
    assert (names(scope), case.see()) == ([], before)
    with isolated("ignore", keep_state=chosen) as scope:
        case.leak()
        during = case.see()
    assert (names(scope), case.see()) == ([], during)


def test_only_the_named_entries_are_kept_or_allowed():
    config = torch._dynamo.config
    with isolated("ignore", keep_state="*.recompile_limit", allowed_leaks="os.environ['TORCH_A*']") as scope:
        config.recompile_limit, config.verbose = 3, True
        os.environ.update(TORCH_AB="1", TORCH_B="1")
    assert names(scope) == ["os.environ['TORCH_B']", "torch._dynamo.config.verbose"]
    assert (config.recompile_limit, config.verbose, "TORCH_AB" in os.environ) == (3, False, False)


def test_caches_generators_and_own_state_can_be_kept():
    store, mode = {"warm": 1}, [0]
    extra = [Cache("my.store", store.clear), Setting("my.mode", lambda: mode[0], pytest.fail)]
    folder, random_state = FxGraphCache._get_tmp_dir(), random.getstate()
    with isolated(
        "fail", extra, keep_state=["my.*", "Dynamo's co*", "Python's random module", "Inductor's cache folder"]
    ):
        assert FxGraphCache._get_tmp_dir() == folder
        torch.compile(double, backend="eager")(torch.ones(1))
        mode[0] = random.random()
    assert store and mode[0] and cached(double) and counters and random.getstate() != random_state


@pytest.mark.parametrize(
    "name, suggestion",
    [
        ("grad_mode", "grad mode"),
        ("Default dtype", "default dtype"),
        ("grad mod?", "grad mode"),
        ("torch._dynamo.config.recompile_limt", "torch._dynamo.config.recompile_limit"),
        ("torch._dynamo.confg.verbose", "torch._dynamo.config.verbose"),
        ("torch.backends.cudnn.benchmrk", "torch.backends.cudnn.benchmark"),
        ("torch.backends.cudn.*", "torch.backends.cudnn"),
        ('os.environ["TORCH_LOGS"]', "os.environ['*']"),
        ("*no such thing*", ""),
        ("no_such_package.config.level", ""),
        ("", ""),
    ],
)
@pytest.mark.parametrize("option", ["keep_state", "allowed_leaks"])
def test_name_that_can_match_nothing(option, name, suggestion):
    with pytest.raises(ValueError, match=f"{option} names .* matches no watched state") as caught:
        isolated(**{option: name})
    assert suggestion in str(caught.value).partition("Did you mean")[2]


@pytest.mark.parametrize(
    "name",
    [
        *("*", "autocast", "*hooks*", "os.environ*", "registered backends['mine']", "allow_in_graph(mylib.*)"),
        *(
            "current npu device",
            "torch._inductor.config.triton.*",
            "torch._functorch.config.*",
            "docutils.examples.level",
        ),
    ],
)
def test_name_that_may_match_later(name):
    with isolated(keep_state=name) as scope:
        pass
    assert scope.leaks == []


@pytest.mark.parametrize("bases", [(CompilerTestCase,), (GradModeMixin, TorchStateMixin)])
def test_class_attributes(bases, caplog):
    seen = []

    class T(*bases):
        on_leak = "fail"
        keep_state = ["grad mode", "default dtype"]
        allowed_leaks = "torch.backends.*"

        def test_1(self):
            seen.append((torch.is_grad_enabled(), torch.get_default_dtype(), torch.backends.cudnn.benchmark))
            torch.set_grad_enabled(False)
            torch.set_default_dtype(torch.float64)
            torch.backends.cudnn.benchmark = True

        test_2 = test_1

    assert (problems(run_classes(T)), messages(caplog)) == ([], [])
    assert seen == [(True, torch.float32, False), (False, torch.float64, False)]
    assert (torch.is_grad_enabled(), torch.get_default_dtype()) == (False, torch.float64)


def test_keeping_inference_mode_keeps_the_grad_mode_that_goes_with_it(caplog):
    class T(CompilerTestCase):
        keep_state = property(lambda self: "inference mode")

        def test(self):
            T.left_open = torch.inference_mode()
            T.left_open.__enter__()

    assert (problems(run_classes(T)), messages(caplog)) == ([], [])
    assert (torch.is_inference_mode_enabled(), torch.is_grad_enabled()) == (True, False)
    T.left_open.__exit__(None, None, None)


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize("bases", [(CompilerTestCase,), (DynamoResetMixin, TorchStateMixin)])
def test_reuse_compiled(bases, reuse):
    backend, seen, folders = Counting(), [], set()

    class T(*bases):
        reuse_compiled = reuse

        def test_1(self):
            seen.append(torch.get_default_dtype())
            folders.add(FxGraphCache._get_tmp_dir())
            os.makedirs(FxGraphCache._get_tmp_dir(), exist_ok=True)
            torch.compile(double, backend=backend)(torch.ones(1))
            torch.set_default_dtype(torch.float64)

        test_2 = test_3 = test_1

    torch.compile(double, backend=backend)(torch.ones(1))  # not the class's to share
    assert problems(run_classes(T)) == []
    assert (backend.count - 1, len(folders)) == ((1, 1) if reuse else (3, 3))
    assert (seen, cached(double), any(map(os.path.exists, folders))) == ([torch.float32] * 3, 0, False)


def test_reuse_compiled_covers_set_up_class_and_a_callable_that_a_test_wraps():
    backend, wrapped = Counting(), {}

    def log_prob(x):
        return torch.distributions.Normal(x, x + 1).log_prob(x)

    class Early(CompilerTestCase):
        reuse_compiled = True

        @classmethod
        def setUpClass(cls):
            torch.compile(double, backend=backend)(torch.ones(1))

        def test(self):
            self.assertEqual(cached(double), 1)

    class Lazy(CompilerTestCase):
        reuse_compiled = True

        def test_1(self):
            if not wrapped:
                wrapped["fn"] = torch.compile(log_prob, backend=backend)
            wrapped["fn"](torch.ones(2))

        test_2 = test_3 = test_4 = test_1

    assert problems(run_classes(Early, Lazy)) == []
    assert backend.count <= 3  # at most one more, if the code had a guard on distribution validation


@pytest.mark.parametrize("isolate", [False, True])
def test_isolate_subtests(isolate):
    seen = []

    class T(CompilerTestCase):
        on_leak = "fail"
        isolate_subtests = isolate

        def test(self):
            for index in range(2):
                with self.subTest(index=index):
                    seen.append((torch.is_grad_enabled(), cached(double), torch.rand(1).item()))
                    torch.compile(double, backend="eager")(torch.ones(1))
                    torch.set_grad_enabled(False)

    result = run_classes(T)
    assert (seen[0][:2] == seen[1][:2]) == isolate
    assert seen[0][2] != seen[1][2]
    owners = [text.partition(" leaked state")[0].rpartition(".")[2] for text in problems(result)]
    assert owners == (["test (index=0)", "test (index=1)"] if isolate else ["test"])
    assert all(isinstance(test, unittest.TestCase) for test, _ in result.failures)
