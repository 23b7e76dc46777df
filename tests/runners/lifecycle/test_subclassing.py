"""Ordinary ways to write a subclass, none of which the bracket may get in the way of."""

import copy
import gc
import json
import pickle
import sys
import unittest
import weakref

import pytest
import torch

from compiler_testing import CompilerTestCase, GradModeMixin, isolated
from tests.helpers import messages, problems, run_classes, script


def test_order_of_calls():
    calls = []

    class Own(unittest.TestCase):
        def setUp(self):
            self._prior_is_grad_enabled = torch.is_grad_enabled()  # the name that torch's class uses
            calls.append("own setUp")
            super().setUp()

        def tearDown(self):
            super().tearDown()
            calls.append("own tearDown")
            torch.set_grad_enabled(self._prior_is_grad_enabled)

    for bases in ((Own, CompilerTestCase), (CompilerTestCase, Own)):

        class T(*bases):
            on_leak = "fail"

            def test(self):
                self.addCleanup(lambda: calls.append(torch._dynamo.config.verbose))
                self.addCleanup(setattr, torch._dynamo.config, "verbose", False)
                torch._dynamo.config.verbose = True
                torch.set_grad_enabled(False)

        assert problems(run_classes(T)) == []
    assert calls == ["own setUp", "own tearDown", False] * 2


def test_fixtures_take_arguments_and_are_not_rewritten():
    seen = []

    class Base(CompilerTestCase):
        @classmethod
        def setUpClass(cls, size=2):
            super().setUpClass()
            cls.size = size

        def setUp(self, dtype="default"):
            super().setUp()
            self.dtype = dtype

        def test(self):
            seen.append((self.size, self.dtype))

    class T(Base):
        @classmethod
        def setUpClass(cls):
            super().setUpClass(size=8)

        def setUp(self):
            super().setUp("given")

    set_up = Base.setUp
    assert problems(run_classes(Base, T)) == []
    assert (seen, Base.setUp) == ([(2, "default"), (8, "given")], set_up)
    (case := Base("test")).setUp(dtype="by hand")
    case.tearDown()
    assert case.dtype == "by hand"


def test_no_private_name_can_collide():
    test = CompilerTestCase()
    test.setUp()
    test.tearDown()
    ours = {
        name for name in set(dir(test)) - set(dir(type("Plain", (unittest.TestCase,), {})())) if name.startswith("_")
    }
    ours.discard("_exit_stack")  # which is documented
    assert [name for name in ours if "__" not in name and not name.startswith("_compiler_testing_")] == []


@pytest.mark.parametrize(
    "base, name, value",
    [(CompilerTestCase, "keep_state", lambda self: None), (GradModeMixin, "extra_state", {"epoch": 3})],
)
def test_own_use_of_an_options_name_is_an_error(base, name, value):
    (problem,) = problems(run_classes(type("T", (base,), {name: value, "test": lambda self: None})))
    assert f"TypeError: {name} " in problem


@pytest.mark.parametrize("with_cleanup", [False, True])
@pytest.mark.parametrize("first", [False, True])
def test_tidy_subclass_of_a_mixin_is_not_blamed(first, with_cleanup, caplog):
    class Double(GradModeMixin):
        def setUp(self):
            torch.set_default_dtype(torch.float64)
            super().setUp()
            if with_cleanup:
                self.addCleanup(torch.set_default_dtype, torch.float32)

        def tearDown(self):
            if not with_cleanup:
                torch.set_default_dtype(torch.float32)
            super().tearDown()

    bases = (Double, CompilerTestCase) if first else (CompilerTestCase, Double)
    cls = type("T", bases, {"test": lambda self: self.assertEqual(torch.get_default_dtype(), torch.float64)})
    assert (problems(run_classes(cls)), messages(caplog), torch.get_default_dtype()) == ([], [], torch.float32)


def test_skipped_first_test_does_not_upset_the_class():
    class T(CompilerTestCase):
        on_leak = "fail"

        @classmethod
        def setUpClass(cls):
            with isolated():
                pass
            cls._exit_stack.enter_context(torch.no_grad())

        @unittest.skip("needs a GPU")
        def test_1(self):
            pass

        def test_2(self):
            self.assertFalse(torch.is_grad_enabled())

        test_3 = test_2

    assert problems(run_classes(T)) == []


def test_generated_test_that_calls_its_own_tear_down(caplog):
    def body(self):
        self.tearDown()
        torch.set_grad_enabled(False)

    tests = {"test_1": body, "test_2": lambda self: self.assertTrue(torch.is_grad_enabled())}
    assert problems(run_classes(type("T", (CompilerTestCase,), tests))) == []
    assert len(messages(caplog)) == 1


@pytest.mark.parametrize("unbound", [False, True])
def test_driven_by_hand_more_than_once(unbound):
    members = {} if unbound else {"setUp": lambda self: None, "tearDown": lambda self: None}  # with no super()
    cls = type("T", (CompilerTestCase,), members | {"on_leak": "fail"})
    case = cls()
    for _ in range(2):
        cls.setUp(case) if unbound else case.setUp()
        torch.set_grad_enabled(False)
        with pytest.raises(AssertionError, match="grad mode"):
            cls.tearDown(case) if unbound else case.tearDown()
        assert torch.is_grad_enabled()


def test_set_up_that_is_assigned_on_the_instance():
    calls = []
    case = type("T", (CompilerTestCase,), {"test": lambda self: None})("test")
    own = case.setUp = lambda: calls.append(torch.set_grad_enabled(False))
    assert case.run().wasSuccessful()
    assert (len(calls), case.setUp, torch.is_grad_enabled()) == (1, own, True)


class Portable(CompilerTestCase):
    __test__ = False

    def __getstate__(self):  # as a test does that sends itself to another process
        return {name: value for name, value in vars(self).items() if name != "_outcome"}

    def check(self):
        self.twin = pickle.loads(pickle.dumps(self))
        torch.set_grad_enabled(False)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda case: pickle.loads(pickle.dumps(case))])
def test_can_be_copied_before_and_during_its_run(duplicate):
    assert problems(duplicate(Portable("check")).run()) == []
    assert torch.is_grad_enabled()


def test_instance_is_freed_without_the_collector():
    case = type("T", (CompilerTestCase,), {"test": lambda self: None})("test")
    gc.disable()
    try:
        case.run()
        reference = weakref.ref(case)
        del case
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "listing, skipped",
    [
        ({"test_a (__main__.T)": ["why", []]}, ["test_a"]),
        ({"test_a (some.module.T)": ["why", ["linux", "mac", "win"]]}, ["test_a"]),
        ({"test_a (test_x.TCPU.test_a)": ["why", []]}, ["test_a"]),
        ({"test_a (TCPU)": ["why", ""]}, ["test_a"]),
        ({"tests.test_x.TCPU.test_a": ["why", ["Linux ", "DARWIN", "win32"]]}, ["test_a"]),
        ({"tests/test_x.py::TCPU::test_a": ["why", "slow"]}, ["test_a"]),
        ({"test_a (__main__.T)": ["why", ["darwin" if sys.platform == "linux" else "linux"]]}, []),
        ({"test_a (__main__.Other)": ["why", []]}, []),
        ({"test_a (__main__.T)": ["why", ["asan"]]}, []),
        ({"test_a (__main__.T)": ["why", ["slow"]]}, ["test_a"]),
        ({"test_b (__main__.T)": ["why", []]}, ["test_b_cpu_float32"]),
    ],
)
def test_disabled_tests_file(listing, skipped, tmp_path, monkeypatch):
    (tmp_path / "list.json").write_text(json.dumps(listing))
    monkeypatch.setenv("DISABLED_TESTS_FILE", str(tmp_path / "list.json"))
    monkeypatch.setenv("PYTORCH_TEST_WITH_SLOW", "1")
    members = dict.fromkeys(("test_a", "test_b_cpu_float32", "setUp"), lambda self: None)
    result = run_classes(type("TCPU", (CompilerTestCase,), members))
    assert [test._testMethodName for test, reason in result.skipped if reason.endswith("why")] == skipped
    assert problems(result) == []


@pytest.mark.parametrize("key", ["test_x.py::test_a", "tests.test_x.T"])
def test_disabled_tests_file_names_what_it_cannot_obey(key, tmp_path, monkeypatch):
    listing = {key: ["why", []], "test (m.T)": ["why", ["solaris"]], "test (m.Other)": ["", ["aix"]]}
    (tmp_path / "list.json").write_text(json.dumps(listing))
    monkeypatch.setenv("DISABLED_TESTS_FILE", str(tmp_path / "list.json"))
    with pytest.warns(UserWarning, match=f"the key '{key}', which disables nothing"):
        (problem,) = problems(run_classes(type("T", (CompilerTestCase,), {"test": lambda self: None})))
    assert "disables this test for 'solaris'" in problem


def test_disabled_tests_file_that_is_broken_or_missing(tmp_path, monkeypatch):
    cls = type("T", (CompilerTestCase,), {"test": lambda self: None})
    (tmp_path / "list.json").write_text('["test"]')
    monkeypatch.setenv("DISABLED_TESTS_FILE", str(tmp_path / "list.json"))
    assert "It has to be JSON of the form" in problems(run_classes(cls))[0]
    monkeypatch.setenv("DISABLED_TESTS_FILE", str(tmp_path / "missing.json"))
    with pytest.warns(UserWarning, match="does not exist"):
        assert problems(run_classes(cls)) == []


@pytest.mark.spawns
def test_run_tests_with_a_missing_need_runs_no_module_fixture(tmp_path):
    source = """
        import unittest
        from compiler_testing import run_tests

        def setUpModule():
            import not_installed

        class T(unittest.TestCase):
            def test(self):
                pass

        run_tests(needs="not_installed")
    """
    assert "OK (skipped=1)" in script(tmp_path, source, fork=True)
