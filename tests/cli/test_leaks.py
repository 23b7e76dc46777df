import pytest

from tests.cli.helpers import command
from tests.helpers import write

SUITE = """
    import os, time, unittest
    import torch
    import library
    from compiler_testing import CompilerTestCase

    torch.set_printoptions(precision=2)
    torch._dynamo.register_backend(lambda gm, inputs: gm, name="declared")

    def setUpModule():
        torch.set_default_dtype(torch.float64)

    class A(unittest.TestCase):
        @classmethod
        def setUpClass(cls):
            torch.set_warn_always(True)

        def test_1_leaks(self):
            torch.set_grad_enabled(False)

        test_2_leaks_the_same = test_1_leaks

        def test_3_tidy(self):
            self.assertTrue(torch.is_warn_always_enabled() and torch.is_grad_enabled())

    class B(unittest.TestCase):
        def test_1_crashes(self):
            os._exit(7)

        def test_2_hangs(self):
            time.sleep(600)

    class C(CompilerTestCase):
        def test_leaks(self):
            torch.backends.cudnn.benchmark = True
"""


@pytest.mark.spawns
@pytest.mark.parametrize("runner", [[], ["--pytest"]])
def test_lists_tests_classes_and_modules_and_outlives_crashes(tmp_path, runner):
    write(tmp_path, test_it=SUITE, library="import torch._dynamo; torch._dynamo.config.verbose = True")
    output, report = command(tmp_path, "leaks", "--timeout", "8", *runner)
    found = [
        (leak["kind"], leak["owner"].replace(".py", "").replace("::", "."), leak["state"]) for leak in report["leaks"]
    ]
    assert sorted(found) == [
        ("class", "test_it.A", "warn always"),
        ("import", "test_it", "print options"),
        ("module", "test_it", "default dtype"),
        ("test", "test_it.A.test_1_leaks", "grad mode"),
        ("test", "test_it.A.test_2_leaks_the_same", "grad mode"),
        ("test", "test_it.C.test_leaks", "torch.backends.cudnn.benchmark"),
    ]
    assert [entry["outcome"] for entry in report["not_passed"]] == ["crashed", "timed out"]
    assert (report["version"], report["complete"], report["tests"]) == (1, True, 6)
    assert "test_1_leaks\n    grad mode: True -> False\n" in output and "6 leaks in 6 test(s)." in output
    assert "\x1b" not in output
