"""Isolation holds however a test ends or is written. Each scenario also runs on plain unittest, and fails there."""

import contextlib
import unittest
from unittest import mock

import pytest
import torch

from compiler_testing import CompilerTestCase
from compiler_testing.isolation import scope
from tests.helpers import cached, messages, problems, python, run_classes, script, write


def double(x):
    return x * 2


def state():
    return torch.is_grad_enabled(), torch._C._get_graph_executor_optimize(), cached(double)


def leak(_=None):
    torch.compile(double, backend="eager")(torch.ones(1))
    torch.set_grad_enabled(False)
    torch._C._set_graph_executor_optimize(False)


def leak_and_raise(error):
    def method(_):
        leak()
        raise error

    return method


def nothing(_):
    pass


def make(*bases, **members):
    return type("T", bases, {"test": nothing, **members})


def interrupted(base, **members):
    with contextlib.suppress(KeyboardInterrupt):
        run_classes(make(base, **members))
        pytest.fail("the interrupt was swallowed")


def debugged(base, test):
    with contextlib.suppress(ValueError):
        make(base, test=test)("test").debug()


def by_hand(base):
    cls = make(base)
    cls.setUpClass()
    (case := cls("test")).setUp()
    leak()
    case.tearDown()
    cls.tearDownClass()


def assigned_late(base):
    cls = make(base)
    cls.setUp, cls.setUpClass = leak, classmethod(nothing)
    run_classes(cls)


def early_cleanups(self):
    self.doCleanups()
    self.addCleanup(leak)


def restarting(self):
    self.tearDown()
    self.setUp()
    leak()


def with_asyncio(base, first, **members):
    async def test(self):
        leak()

    bases = [make(base), unittest.IsolatedAsyncioTestCase]
    run_classes(make(*(bases[::-1] if first else bases), **{"test": test, **members}))


async def async_failure(self):
    leak_and_raise(ValueError)(self)


def runs(**members):
    return lambda base: run_classes(make(base, **members))


class Uncooperative:
    setUp = tearDown = nothing


SCENARIOS = {
    "passes": runs(test=leak),
    "fails": runs(test=leak_and_raise(AssertionError)),
    "errors": runs(test=leak_and_raise(ValueError)),
    "skips": runs(test=leak_and_raise(unittest.SkipTest)),
    "expected failure": runs(test=unittest.expectedFailure(leak_and_raise(AssertionError))),
    "setUp raises": runs(setUp=leak_and_raise(ValueError)),
    "setUp skips": runs(setUp=leak_and_raise(unittest.SkipTest)),
    "tearDown raises": runs(tearDown=leak_and_raise(ValueError)),
    "cleanup raises": runs(test=lambda self: self.addCleanup(leak_and_raise(ValueError), None)),
    "doCleanups in the test": runs(test=early_cleanups),
    "tearDown in the test": runs(test=restarting),
    "no super": runs(setUp=nothing, tearDown=nothing, setUpClass=classmethod(nothing), test=leak),
    "setUpClass": runs(setUpClass=classmethod(leak)),
    "setUpClass raises": runs(setUpClass=classmethod(leak_and_raise(ValueError))),
    "tearDownClass raises": runs(tearDownClass=classmethod(leak_and_raise(ValueError))),
    "class cleanup": runs(setUpClass=classmethod(lambda cls: cls.addClassCleanup(leak))),
    "test interrupted": lambda base: interrupted(base, test=leak_and_raise(KeyboardInterrupt)),
    "setUp interrupted": lambda base: interrupted(base, setUp=leak_and_raise(KeyboardInterrupt)),
    "setUpClass interrupted": lambda base: interrupted(base, setUpClass=classmethod(leak_and_raise(KeyboardInterrupt))),
    "debug": lambda base: debugged(base, leak),
    "debug raises": lambda base: debugged(base, leak_and_raise(ValueError)),
    "no suite": lambda base: make(base, test=leak)("test").run(),
    "by hand": by_hand,
    "assigned late": assigned_late,
    "mixin first": lambda base: run_classes(make(Uncooperative, base, test=leak)),
    "mixin last": lambda base: run_classes(make(base, Uncooperative, test=leak)),
    "asyncio first": lambda base: with_asyncio(base, True),
    "asyncio last": lambda base: with_asyncio(base, False),
    "asyncSetUp raises": lambda base: with_asyncio(base, True, asyncSetUp=async_failure),
    "asyncTearDown raises": lambda base: with_asyncio(base, False, asyncTearDown=async_failure),
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_state_is_restored_and_named_once(name, caplog):
    before, open_scopes = state(), list(scope._open)
    SCENARIOS[name](CompilerTestCase)
    assert state() == before
    assert (scope._open, torch._dynamo.config.log_compilation_metrics) == (open_scopes, True)
    assert sorted(m.split(" changed ")[1].partition(":")[0] for m in messages(caplog)) == [
        "grad mode",
        "graph executor optimize",
    ]
    SCENARIOS[name](unittest.TestCase)
    assert state()[:2] == (False, False) and cached(double)


@pytest.mark.parametrize("where", ["test", "setUp", "tearDown"])
def test_leak_report_does_not_hide_the_own_failure(where):
    result = run_classes(make(CompilerTestCase, on_leak="fail", **{where: leak_and_raise(ValueError("mine"))}))
    own, leaked = problems(result)
    assert own.endswith("ValueError: mine")
    assert "leaked state" in leaked


@pytest.mark.parametrize(
    "members",
    [
        {"test": lambda self: (self.addCleanup(torch.set_grad_enabled, True), torch.set_grad_enabled(False))[0]},
        {
            "setUp": lambda self: torch.set_grad_enabled(False),
            "tearDown": lambda self: (CompilerTestCase.tearDown(self), torch.set_grad_enabled(True)),
        },
        {"setUpClass": classmethod(lambda cls: cls._exit_stack.enter_context(torch.no_grad()))},
        {
            "setUpClass": classmethod(
                lambda cls: (cls.addClassCleanup(torch.set_grad_enabled, True), torch.set_grad_enabled(False))
            )
        },
        {"setUpClass": classmethod(lambda cls: CompilerTestCase.setUpClass())},
    ],
)
def test_tidy_fixtures_are_not_blamed(members, caplog):
    assert problems(run_classes(make(CompilerTestCase, on_leak="fail", **members))) == []
    assert (messages(caplog), torch.is_grad_enabled()) == ([], True)


def test_what_set_up_class_sets_lasts_for_that_class_only(caplog):
    seen = []

    def look(_):
        seen.append(torch.get_default_dtype())

    set_up = classmethod(lambda cls: torch.set_default_dtype(torch.float64))
    first = make(CompilerTestCase, setUpClass=set_up, test=look, test_2=look)
    assert problems(run_classes(first, make(CompilerTestCase, test=look))) == []
    assert seen == [torch.float64, torch.float64, torch.float32]
    assert messages(caplog) == [f"Running class changed default dtype: {__name__}.T (torch.float32 -> torch.float64)"]


def test_async_tests_see_the_config_of_their_class(caplog):
    seen = []

    class T(CompilerTestCase, unittest.IsolatedAsyncioTestCase):
        async def test_1(self):
            seen.append(torch._dynamo.config.log_compilation_metrics)

    assert problems(run_classes(T)) == []
    assert (seen, messages(caplog)) == ([False], [])


def test_class_decorators():
    seen = []

    @mock.patch.dict("os.environ", TORCH_EXAMPLE="1")
    @torch._dynamo.config.patch(suppress_errors=True)
    class T(CompilerTestCase):
        on_leak = "fail"

        def test(self):
            seen.append(torch._dynamo.config.suppress_errors)

    assert problems(run_classes(T)) == []
    assert seen == [True]


@pytest.mark.spawns
@pytest.mark.parametrize("options", [[], ["--pdb"]])
def test_under_pytest(tmp_path, options):
    write(
        tmp_path,
        test_it="""
        import pytest, torch
        from compiler_testing import CompilerTestCase

        class Tidy(CompilerTestCase):
            on_leak = "fail"

            @pytest.fixture(autouse=True)
            def double_precision(self):
                torch.set_default_dtype(torch.float64)
                yield
                torch.set_default_dtype(torch.float32)

            def setUp(self):
                torch.set_grad_enabled(False)

            def tearDown(self):
                torch.set_grad_enabled(True)

            def test(self):
                self.addCleanup(lambda: None)

        class Leaky(CompilerTestCase):
            def test_1(self):
                torch.set_grad_enabled(False)

            def test_2(self):
                assert torch.is_grad_enabled() and torch.get_default_dtype() == torch.float32
        """,
    )
    output = python("-m", "pytest", "-pno:randomly", "--log-cli-level=WARNING", *options, cwd=tmp_path, fork=True)
    assert output.count("Running test changed") == output.count("changed grad mode: test_it.Leaky.test_1") == 1


@pytest.mark.spawns
def test_mixed_with_torchs_own_class(tmp_path):
    output = script(
        tmp_path,
        """
        import unittest
        import torch
        from torch._dynamo.test_case import TestCase as Torchs
        from torch.testing._internal.common_device_type import instantiate_device_type_tests
        from torch.testing._internal.common_utils import instantiate_parametrized_tests, parametrize
        from compiler_testing import CompilerTestCase, GradModeMixin

        def check_and_leak(self):
            self.assertEqual((torch.is_grad_enabled(), torch.backends.cudnn.benchmark), (True, False))
            self.assertEqual(torch.ones(2), torch.ones(2), atol=0, rtol=0)
            torch.set_grad_enabled(False)
            torch._C._set_cudnn_benchmark(True)

        orders = {"A": (CompilerTestCase, Torchs), "B": (Torchs, CompilerTestCase), "C": (CompilerTestCase,)}
        for name, bases in orders.items():
            @instantiate_parametrized_tests
            class Parametrized(*bases):
                @parametrize("n", [1, 2])
                def test(self, n):
                    check_and_leak(self)

            class OnDevice(*bases):
                @classmethod
                def setUpClass(cls):
                    cls.prepared = ["class"]

                def setUp(self):
                    super().setUp()
                    self.prepared = [*self.prepared, "test"]

                def test_1(self, device):
                    self.assertEqual(self.prepared, ["class", "test"])
                    check_and_leak(self)

                test_2 = test_1

            if name != "C":  # torch's tearDownClass needs what its setUpClass, not called here, makes
                del OnDevice.setUpClass
                OnDevice.prepared = ["class"]
            instantiate_device_type_tests(OnDevice, globals(), only_for="cpu")
            globals()[name + "1"], globals()[name + "2"] = globals().pop("Parametrized"), globals().pop("OnDeviceCPU")
            for own in (name + "1", name + "2"):
                globals()[own].__qualname__ = own

        class Alone(GradModeMixin, Torchs):
            def test(self):
                torch.set_grad_enabled(False)

        del Torchs
        unittest.main()
        """,
    )
    assert "Ran 13 tests" in output
    assert "grad mode: left by 13 owners" in output
    assert "torch.backends.cudnn.benchmark: left by 12 owners" in output
    assert "To get all 25," in output


class Flipping:
    """Changes state between two tests, which is then neither test's doing."""

    def flip(self):
        torch.set_grad_enabled(not torch.is_grad_enabled())
        torch.compile(double, backend="eager")(torch.ones(1))


class FlippingResult(Flipping, unittest.TestResult):
    def startTest(self, test):
        self.flip()


class FlippingSuite(Flipping, unittest.TestSuite):
    def __iter__(self):
        for test in super().__iter__():
            self.flip()
            yield test


class FlippingRun(Flipping, unittest.TestCase):
    def run(self, result):
        self.flip()
        return super().run(result)


@pytest.mark.parametrize(
    "bases, suite, result",
    [
        ((CompilerTestCase,), unittest.TestSuite, FlippingResult),
        ((CompilerTestCase,), FlippingSuite, unittest.TestResult),
        ((FlippingRun, CompilerTestCase), unittest.TestSuite, unittest.TestResult),
        ((CompilerTestCase, FlippingRun), unittest.TestSuite, unittest.TestResult),
    ],
)
def test_what_a_runner_does_between_tests_is_seen(bases, suite, result, caplog):
    seen = []
    cls = make(*bases, test=lambda self: seen.append((torch.is_grad_enabled(), cached(double))))
    suite([cls("test") for _ in range(4)]).run(result())
    assert seen == [(False, 0), (True, 0)] * 2
    assert not any(message.startswith("Running test") for message in messages(caplog))


def test_leak_after_tidy_tests_is_pinned_on_the_right_one(caplog):
    seen = []

    def look(_):
        seen.append((state(), torch.rand(1).item()))

    run_classes(make(CompilerTestCase, test=look, test_2=look, test_3=leak, test_4=look, test_5=look))
    assert seen == [seen[0]] * 4
    assert ["T.test_3" in message for message in messages(caplog)] == [True, True]
