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
def test_lists_tests_classes_and_modules_and_outlives_crashes(tmp_path, runner, thorough):
    write(tmp_path, test_it=SUITE, library="import torch._dynamo; torch._dynamo.config.verbose = True")
    output, report = command(tmp_path, "leaks", "--timeout", "8" if thorough else "4", *runner)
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


@pytest.mark.spawns
@pytest.mark.parametrize("runner", [[], ["--pytest"]])
def test_gives_the_tests_line_and_that_of_an_import_which_configures_torch(tmp_path, runner):
    project = """
        import functools, torch

        def fix_seeds():
            torch.backends.cudnn.deterministic = True

        def slow(test):
            return functools.wraps(test)(lambda self: test(self))
    """
    source = """
        import os, unittest
        os.environ["TORCHDYNAMO_VERBOSE"] = "1"
        import torch, project
        torch.set_warn_always(True)

        class T(unittest.TestCase):
            @project.slow
            def test(self):
                project.fix_seeds()
    """
    write(tmp_path, project=project, test_it=source)
    output, report = command(tmp_path, "leaks", *runner)
    leaks = {leak["state"]: leak for leak in report["leaks"]}
    assert "at project.py:5: torch.backends.cudnn.deterministic = True" in output
    assert "from test_it.py:10: project.fix_seeds()" in output
    assert leaks["torch.backends.cudnn.deterministic"]["called_from"]["line"] == 10
    assert (leaks["warn always"]["where"]["line"], leaks["warn always"]["called_from"]) == (5, None)
    assert not leaks["warn always"]["restored"]


@pytest.mark.spawns
def test_findings_are_printed_if_the_report_cannot_be_written(tmp_path):
    source = """
        import os, unittest, torch

        class T(unittest.TestCase):
            def test(self):
                os.makedirs("out.json", exist_ok=True)
                torch.set_grad_enabled(False)
    """
    write(tmp_path, test_it=source)
    output = command(tmp_path, "leaks", "--json", "out.json", status=2)[0]
    assert "grad mode: True -> False" in output
    assert "The report out.json could not be written" in output


@pytest.mark.spawns
def test_gives_the_line_when_only_another_module_makes_a_watched_package_importable(tmp_path):
    (tmp_path / "src").mkdir()
    write(tmp_path / "src", mylib="MODE = 1")
    case = "import sys, unittest, torch\n{}\nclass T(unittest.TestCase):\n    def test(self):\n        {}"
    write(
        tmp_path,
        test_clean=case.format("sys.path.insert(0, 'src'); import mylib", "pass"),
        test_leaky=case.format("", "torch.set_grad_enabled(False)"),
    )
    assert "test_leaky.py:5" in command(tmp_path, "leaks", "--watch-packages", "mylib")[0]
