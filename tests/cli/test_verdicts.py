"""Suites that once got a verdict that no run supported."""

import pytest

from tests.cli.helpers import command
from tests.helpers import write

pytestmark = pytest.mark.spawns

RUNNERS = pytest.mark.parametrize("runner", [[], ["--pytest"]])
ODD = {"PYTHONIOENCODING": "latin-1", "PYTEST_ADDOPTS": "--cov=."}
# Version 1 of the report. Keys may be added, but none of these may go or change its type.
HEADER = {"version": int, "command": str, "runner": str, "complete": bool, "tests": int}
LEAK = {"owner": str, "kind": str, "state": str, "before": str, "after": str, "restored": bool}
NOT_PASSED = {"test": str, "message": str, "outcome": str}
FINDING = {"test": str, "kind": str, "alone": str, "in_suite": str, "message": str, "command": str, "confirmed": bool}
FINDING |= {"culprits": list, "state": list}


def has_keys(entry, keys):
    return {key: type(entry[key]) for key in keys} == keys


@RUNNERS
def test_lines_and_the_tests_that_isolation_breaks(tmp_path, runner):
    source = """
        import os, unittest, torch, mylib
        torch.set_printoptions(precision=2)

        def helper():
            torch.manual_seed(0)
            torch.use_deterministic_algorithms(True, warn_only=True)

        class A(unittest.TestCase):
            @classmethod
            def setUpClass(cls):
                torch.set_grad_enabled(False)

            def test_1(self):
                helper()
                mylib.TABLE["key"] = 1
                with torch.enable_grad():
                    os.chdir("..")
                os.chdir(os.path.dirname(here := os.getcwd()))
                os.chdir(here)

            def test_2_relies_on_it(self):
                self.assertTrue(torch.are_deterministic_algorithms_enabled())

            def test_3_always_fails(self):
                self.fail("3 \\N{NOT EQUAL TO} 4")
    """
    write(tmp_path, test_it=source, mylib="TABLE = {}")
    output, report = command(tmp_path, "leaks", "--watch-packages", "mylib", *runner, **ODD)
    assert {leak["state"]: (leak["where"]["line"], leak["where"]["call"]) for leak in report["leaks"]} == {
        "print options": (3, "torch._tensor_str.set_printoptions"),
        "deterministic algorithms": (7, "torch.use_deterministic_algorithms"),
        "grad mode": (12, "torch.autograd.grad_mode.set_grad_enabled"),
        "mylib.TABLE['key']": (16, None),
        "working directory": (18, None),
    }
    assert 'at test_it.py:16: mylib.TABLE["key"] = 1\n' in output
    assert [entry["broken_by_isolation"] for entry in report["not_passed"]] == [True, False]
    assert "relies_on_it failed under isolation" in output and "always_fails fails with and without" in output
    assert has_keys(report, HEADER) and (report["version"], report["complete"], report["tests"]) == (1, True, 3)
    assert has_keys(report["leaks"][0], LEAK) and has_keys(report["not_passed"][0], NOT_PASSED)


@RUNNERS
def test_state_that_was_really_left_teardowns_and_files(tmp_path, runner):
    source = """
        import atexit, os, unittest, torch, mylib
        os.mkdir("scratch")
        atexit.register(os.rmdir, "scratch")

        class A(unittest.TestCase):
            @classmethod
            def setUpClass(cls):
                torch.set_grad_enabled(False)

            @classmethod
            def tearDownClass(cls):
                torch.set_grad_enabled(True), torch.set_warn_always(True), torch.set_default_dtype(torch.float64)

            def test(self):
                mylib.SEEN.append(1)
                open("model.pt", "w").close()

        class B(unittest.TestCase):
            def test_dtype(self):
                os.mkdir("private")
                self.addCleanup(os.rmdir, "private")
                self.assertEqual(torch.ones(1).dtype, torch.float32)

        class C(unittest.TestCase):
            @classmethod
            def tearDownClass(cls):
                assert not mylib.SEEN

            def test_1(self): pass
            def test_2(self): pass

        class D(C):
            @classmethod
            def tearDownClass(cls):
                raise OSError("always")
    """
    write(tmp_path, test_it=source, mylib="SEEN = []")
    output, report = command(tmp_path, "order", "--jobs", "2", "--watch-packages", "mylib", *runner)
    assert [(found["test"][-6:], found["state"], found["confirmed"]) for found in report["findings"]] == [
        ("_dtype", ["default dtype: torch.float32 -> torch.float64"], True),
        ("test_2", ["mylib.SEEN: [] -> [1]"], True),
    ]
    assert [entry["test"].replace("::", ".")[-8:] for entry in report["always_fail"]] == ["D.test_2"]
    assert (report["files"], "model.pt" in output, (tmp_path / "model.pt").exists()) == (["model.pt"], True, True)
    assert has_keys(report, HEADER) and has_keys(report["findings"][0], FINDING)


def test_ids_that_change_reruns_and_a_cause_that_is_not_a_test(tmp_path):
    source = """
        import uuid, pytest, shared
        tries = []

        @pytest.mark.parametrize("key", [str(uuid.uuid4())])
        def test_changing(key): pass

        @pytest.mark.flaky(reruns=1)
        def test_rerun():
            tries.append(1)
            assert len(tries) == 2

        def test_victim():
            assert not shared.SEEN
    """
    skipped = "import pytest, shared\nshared.SEEN.append(1)\npytest.importorskip('not_installed')"
    write(tmp_path, test_a=source, test_z=skipped, shared="SEEN = []")
    output, report = command(tmp_path, "order", "--pytest")
    assert [(found["kind"], found["culprits"]) for found in report["findings"]] == [("polluted", [])]
    assert (report["tests"], report["always_fail"]) == (3, [])
    assert "Cause not found" in output and "Importing all the targets does" in output and "flaky" not in output


def test_shared_ids_and_a_fake_os(tmp_path):
    source = """
        import unittest, torch
        from pyfakefs.fake_filesystem_unittest import TestCase

        class Faked(TestCase):
            @classmethod
            def setUpClass(cls): cls.setUpClassPyfakefs()
            def test(self): pass

        class T(unittest.TestCase):
            def test(self): torch.set_default_dtype(self.dtype)

        def load_tests(*_):
            tests = [T("test"), T("test")]
            tests[0].dtype, tests[1].dtype = torch.float32, torch.float64
            return unittest.TestSuite([Faked("test"), *tests])
    """
    write(tmp_path, test_it=source)
    report = command(tmp_path, "leaks")[1]
    assert ([leak["owner"] for leak in report["leaks"]], report["not_passed"]) == (["test_it.T.test #2"], [])


def test_early_exit_and_a_run_that_runs_nothing(tmp_path):
    source = """
        import pytest, torch
        def test_a(): pytest.exit("no database")
        def test_b(): torch.set_grad_enabled(False)
    """
    write(tmp_path, test_it=source)
    report = command(tmp_path, "leaks", "--pytest", "--", "-n", "2", PYTEST_ADDOPTS="-x")[1]
    assert [(entry["outcome"], "no database" in entry["message"]) for entry in report["not_passed"]] == [
        ("crashed", True)
    ]
    assert (report["tests"], len(report["leaks"])) == (2, 1)
    output, report = command(tmp_path, "leaks", "--pytest", "--", "--co", status=3, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1)
    assert (report["complete"], len(report["not_run"]), "Incomplete" in output) == (False, 2, True)


def test_shuffle_and_an_option_whose_value_looks_like_a_target(tmp_path):
    (folder := tmp_path / "tests").mkdir()
    write(folder, test_it="seen = []\ndef test_a(): assert not seen\ndef test_b(): seen.append(1)")
    options = "--shuffle", "6", "--seed", "0", "tests", "--", "-k", "tests", "-p", "no:xdist"
    output, report = command(tmp_path, "order", "--pytest", *options)
    (found,) = report["findings"]
    assert found["command"].endswith(
        "-k tests -p no:xdist -p no:randomly tests/test_it.py::test_b tests/test_it.py::test_a"
    )
    assert found["confirmed"] and "fails in shuffled order" in output and "--seed 0" in output
