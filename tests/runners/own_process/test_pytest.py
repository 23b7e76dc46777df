import re

import pytest

from tests.helpers import write
from tests.runners.own_process.test_unittest import notes
from tests.runners.pytest.helpers import run, summary

pytestmark = pytest.mark.spawns

SUITE = """
    import ctypes, os, pathlib, time, unittest, warnings
    import pytest, torch
    from compiler_testing import CompilerTestCase

    def note(text):
        with open("notes", "a") as notes:
            print(text, file=notes)

    @pytest.fixture(scope="module")
    def wide(tmp_path_factory):
        note("wide up")
        (folder := tmp_path_factory.mktemp("wide")).joinpath("file").touch()
        yield [folder]
        note("wide down")

    @pytest.fixture
    def narrow(wide):
        yield wide
        note("narrow down")

    @pytest.mark.parametrize("n", range(2))
    def test_memory(n, narrow, tmp_path):
        narrow.append(n)
        assert len(narrow) == 2 and (narrow[0] / "file").exists()

    def test_fails():
        print("printed by the test")
        assert 1 + 1 == 3

    def test_leaks():
        warnings.warn("careful", FutureWarning)
        torch.set_grad_enabled(False)

    @pytest.mark.xfail(strict=True)
    def test_expected():
        raise ValueError

    @pytest.fixture(scope="session")
    def never():
        note("never")

    @pytest.mark.skip
    def test_skipped(never):
        pass

    def test_crashes():
        print("last words", flush=True)
        ctypes.string_at(0)

    @pytest.mark.timeout(3)
    def test_hangs():
        time.sleep(600)

    @pytest.mark.flaky(reruns=1)
    def test_second_time(wide):
        was_here = os.path.exists("tried")
        pathlib.Path("tried").touch()
        assert was_here

    class T(CompilerTestCase):
        def test_ours(self):
            torch.set_warn_always(True)
"""


@pytest.mark.parametrize("options", [[], ["-n", "1", "--cov=."]])
def test_outcomes_fixtures_output_and_leaks(tmp_path, options):
    write(tmp_path, test_it=SUITE)
    output = run(tmp_path, "--compiler-own-process", "--junitxml=report.xml", *options, status=1)
    assert re.search(r"3 failed, 5 passed, 1 skipped, 1 xfailed, \d+ warnings?, 1 rerun", output), output
    for text in ("assert (1 + 1) == 3", "printed by the test", "killed by SIGSEGV", "last words", "Timeout", "careful"):
        assert text in output
    assert "new interpreter" not in output and re.search(r"line \d+ in test_hangs", output)
    assert notes(tmp_path) == ["wide up", "narrow down", "narrow down", "wide down"]
    assert [line.split(": ")[0].strip() for line in summary(output)] == [
        *("grad mode", "test_it.py::test_leaks", "warn always", "test_it.py::T::test_ours")
    ]
    if options:
        assert int(re.search(r"test_it.py .* (\d+)%", output)[1]) > 85


def test_without_it_the_memory_is_shared(tmp_path):
    write(tmp_path, test_it=SUITE)
    assert "1 failed, 1 passed" in run(tmp_path, "--compiler-isolate", "-k", "memory", status=1)


def test_new_interpreter(tmp_path):
    write(
        tmp_path,
        test_it=SUITE,
        conftest="import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()",
    )
    output = run(tmp_path, "-o", "compiler_own_process=true", "-k", "memory or fails or leaks", status=1)
    assert "1 failed, 3 passed, 6 deselected, 1 warning" in output and "printed by the test" in output, output
    assert output.count("new interpreter for each test") == 1 and summary(output)[0] == "grad mode"


def test_marker_class_attribute_subtests_and_exit(tmp_path):
    source = """
        import os, pytest
        from compiler_testing import CompilerTestCase

        PARENT = os.getpid()

        def test_plain():
            assert os.getpid() == PARENT

        @pytest.fixture(scope="class")
        def broken():
            yield
            raise OSError("wide teardown")

        @pytest.mark.usefixtures("broken")
        class T(CompilerTestCase):
            own_process = True

            def test(self):
                assert os.getppid() == PARENT
                with self.subTest(n=1):
                    self.fail("in the subtest")

        @pytest.mark.compiler_isolate(own_process=True)
        def test_marked():
            pytest.exit(f"in a child: {os.getppid() == PARENT}", 4)

        def test_never_reached():
            raise AssertionError
    """
    write(tmp_path, test_it=source)
    output = run(tmp_path, status=4)
    assert all(text in output for text in ("in the subtest", "wide teardown", "in a child: True")), output
    assert "never_reached" not in output


@pytest.mark.skipif(not hasattr(pytest, "Subtests"), reason="this pytest has no subtests fixture")
def test_subtests_fixture(tmp_path):
    write(tmp_path, test_it="def test(subtests):\n    with subtests.test():\n        assert False")
    assert "contains 1 failed subtest" in run(tmp_path, "--compiler-own-process", status=1)


def test_class_fixture_that_raises_or_skips_reads_as_it_does_in_one_process(tmp_path):
    source = """
        import unittest

        class Broken(unittest.TestCase):
            @classmethod
            def setUpClass(cls):
                raise OSError("no model")

            def test_1(self):
                pass

            test_2 = test_1

        class Absent(Broken):
            @classmethod
            def setUpClass(cls):
                raise unittest.SkipTest("no device")
    """
    write(tmp_path, test_it=source)
    for options in ([], ["--compiler-own-process"]):
        output = run(tmp_path, *options, status=1)
        assert "2 skipped, 2 errors in" in output and "OSError: no model" in output, output
