"""Beside torch's own classes, in a process of its own, as importing them freezes torch.backends."""

import pytest

from tests.helpers import needs_torchscript, script

pytestmark = pytest.mark.spawns

HEADER = """
    import unittest
    import torch
    from torch._dynamo.test_case import TestCase as Torchs
    from compiler_testing import CompilerTestCase, GradModeMixin

    def run(cls):
        result = unittest.TestResult()
        unittest.defaultTestLoader.loadTestsFromTestCase(cls).run(result)
        assert result.testsRun and result.wasSuccessful(), (cls.__mro__, result.errors, result.failures)
        return result
"""


def test_device_type_tests_keep_every_fixture_and_override(tmp_path):
    source = """
    from torch.testing._internal.common_device_type import instantiate_device_type_tests, precisionOverride, dtypes

    def calls_under(*roots):
        calls = []

        class Project(*roots):
            @classmethod
            def setUpClass(cls):
                super().setUpClass()
                calls.append("setUpClass")

            def setUp(self):
                super().setUp()
                calls.append(("setUp", torch.sparse.check_sparse_tensor_invariants.is_enabled()))

            def tearDown(self):
                calls.append("tearDown")
                super().tearDown()

            def assertEqual(self, *args):
                calls.append("assertEqual")
                super().assertEqual(*args)

        class Ops(Project):
            on_leak = "fail"

            @precisionOverride({torch.float32: 0.1})
            @dtypes(torch.float32)
            def test_op(self, device, dtype):
                self.assertEqual(torch.ones(1), torch.ones(1) + 0.01)
                calls.append(self.assertExpectedInlineMunged.__module__)

        made = {"Ops": Ops}
        instantiate_device_type_tests(Ops, made, only_for="cpu")
        run(made["OpsCPU"])
        return calls

    expected = calls_under(Torchs)
    assert len(expected) == 5
    for roots in ([CompilerTestCase], [GradModeMixin], [Torchs, CompilerTestCase]):
        assert calls_under(*roots) == expected, roots
    """
    assert "Running" not in script(tmp_path, HEADER + source, fork=True)


def test_torchs_rules_hold_and_its_set_up_is_not_blamed_on_the_test(tmp_path):
    source = """
    from torch._inductor.test_case import TestCase as Inductors

    class Checks:
        on_leak = "fail"

        def setUp(self):
            super().setUp()
            if "skips" in self.id():
                self.skipTest("no accelerator")

        def test_rules(self):
            nan = torch.tensor([torch.nan])
            self.assertEqual((nan, [1], torch.eye(2).to_sparse()), (nan, (1,), torch.eye(2)))
            self.assertRaises(AssertionError, self.assertNotEqual, nan, nan)
            self.precision = 1e-2
            self.assertEqual(torch.tensor([1.0]), torch.tensor([1.001]))
            self.assertTrue(torch._dynamo.config.nested_graph_breaks or "_prior_nested_graph_breaks" not in vars(self))

        def test_what_only_ours_takes(self):
            self.assertEqual(torch.ones(1), torch.ones(1).double(), exact_dtype=False)
            self.assertEqual(torch.ones(1), torch.ones(1) + 0.01, atol=0.1)
            self.assertRaises(AssertionError, self.assertEqual, torch.ones(1), torch.zeros(1), atol=0.1)

        def test_skips(self):
            pass

    for theirs in (Torchs, Inductors):
        for bases in ((CompilerTestCase, theirs), (theirs, CompilerTestCase)):
            assert len(run(type("T", (Checks, *bases), {})).skipped) == 1
            assert not torch.sparse.check_sparse_tensor_invariants.is_enabled()

    class Leaky(CompilerTestCase, Torchs):
        def setUp(self):
            super().setUp()
            torch.set_default_dtype(torch.float64)
            self.skipTest("too late")

        def test(self):
            pass

    class Lone(Torchs, GradModeMixin):
        def test(self):
            torch.set_grad_enabled(False)

    class Casting(CompilerTestCase, Torchs):
        def test(self):
            torch.set_autocast_enabled("cpu", True)

    run(Leaky), run(Lone), run(Casting)
    """
    reports = [line for line in script(tmp_path, HEADER + source, fork=True).splitlines() if line.startswith("Running")]
    assert [report.partition(":")[0] for report in reports] == [
        "Running test changed default dtype",
        "Running test changed grad mode",
        "Running test changed autocast (cpu)",
    ]


@needs_torchscript
def test_jit_test_case_keeps_its_class_names(tmp_path):
    source = """
    import enum, typing
    from torch.testing._internal.jit_utils import JitTestCase, make_global

    class Checks:
        on_leak = "fail"

        def setUp(self):
            super().setUp()
            if "skips" in self.id():
                self.skipTest("no accelerator")

        def test_1(self):
            @torch.jit.script
            class Box:
                def __init__(self, size: int):
                    self.size = size

            class Colour(enum.Enum):
                RED = 1

            make_global(Colour)

            def red(colour: Colour):
                return colour == Colour.RED

            self.assertEqual(torch.jit._state._script_classes[Box].qualified_name(), "__torch__.Box")
            self.assertIn("__torch__.Colour", str(torch.jit.script(red).graph))

        test_2 = test_skips = test_1

    for bases in ((CompilerTestCase, JitTestCase), (JitTestCase, CompilerTestCase)):
        run(type("T", (Checks, *bases), {}))
    """
    assert "Running" not in script(tmp_path, HEADER + source, fork=True)
