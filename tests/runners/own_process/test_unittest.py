import os
import re
import signal
import subprocess
import sys

import pytest

from tests.cli.test_main import default_signals, is_alive, wait_until
from tests.helpers import environment, python, write

pytestmark = pytest.mark.spawns

SUITE = """
    import atexit, ctypes, os, pathlib, random, subprocess, sys, threading, unittest, warnings
    import torch
    from compiler_testing import CompilerTestCase

    def note(text):
        with open("notes", "a") as notes:
            print(text, file=notes)

    def hidden(seen=[]):
        seen.append(1)
        return len(seen)

    class Odd(Exception):
        def __init__(self, a, b):
            super().__init__(f"{a} and {b}")
            self.lock = threading.Lock()

    class T(CompilerTestCase):
        own_process, seed = os.environ.get("OWN") != "no", None

        @classmethod
        def setUpClass(cls):
            note("class up")
            random.seed(3)
            cls.shared = torch.ones(1000, 1000).sum()  # starts OpenMP's threads
            cls.addClassCleanup(note, "class down")

        def test_a(self):
            self.assertEqual(hidden(), 1)
            self.assertEqual(torch.ones(1000, 1000).sum(), self.shared)
            note(f"drew {random.random()} {torch.rand(1).item()}")

        test_b = test_a

        def test_error(self):
            print("shown with the error")
            try:
                {}["key"]
            except KeyError as error:
                raise Odd(1, 2) from error

        @unittest.expectedFailure
        def test_expected(self):
            self.fail()

        def test_leak(self):
            warnings.warn("careful", FutureWarning)
            torch.set_grad_enabled(False)

        def test_skip(self):
            self.skipTest("not today")

        def test_subtests(self):
            for n in range(3):
                with self.subTest("step", n=n, text="x"):
                    self.assertLess(n, 2)
"""
CRASHES = """
    class Crashes(CompilerTestCase):
        own_process = True

        def test_1_segfault(self):
            note(subprocess.Popen(["sleep", "600"]).pid)
            ctypes.string_at(0)

        def test_2_exit(self):
            os._exit(0)

        def test_3_fine(self):
            atexit.register(note, "exit handler")
"""


def notes(folder):
    return (folder / "notes").read_text().splitlines()


def test_has_the_outcomes_and_tracebacks_of_one_process_but_not_its_hidden_state(tmp_path):
    write(tmp_path, test_it=SUITE)

    def report(**env):
        output = python("-m", "unittest", "-v", "-b", cwd=tmp_path, status=1, OMP_NUM_THREADS=2, **env)
        return re.sub(r"(?m)^ *[~^]+\n| in [\d.]+s", "", output)

    own = report()
    first, second = (line.split() for line in notes(tmp_path)[1:3])
    assert (notes(tmp_path)[::3], first[1] == second[1], first[2] == second[2]) == (
        ["class up", "class down"],
        True,
        False,
    )
    shared = report(OWN="no")
    assert "FAIL: test_b" in shared and "FAIL: test_b" not in own
    for heading in ("ERROR: test_error", "FAIL: test_subtests"):
        ours, usual = (re.search(rf"(?s){heading}.*?(?=\n=====|\n-+\nRan)", text)[0] for text in (own, shared))
        assert (
            re.split("Stdout:|compiler_testing undid|To draw|To learn", usual.partition("Traceback")[2])[0].strip()
            in ours
        )
    assert "failures=1, errors=1, skipped=1, expected failures=1" in own
    assert own.count("Running test changed grad mode: test_it.T.test_leak") == 1


def test_crash_fails_one_test_and_leaves_no_process(tmp_path):
    write(tmp_path, test_it=SUITE + CRASHES)
    output = python("-m", "unittest", "test_it.Crashes", "test_it.T.test_leak", cwd=tmp_path, status=1, fork=True)
    assert "killed by SIGSEGV" in output and "exit status 0" in output and "(errors=2)" in output
    assert "FutureWarning: careful" in output
    assert notes(tmp_path)[1] == "exit handler" and not is_alive(notes(tmp_path)[0])


def test_live_thread_means_a_new_interpreter_and_one_notice(tmp_path):
    more = """
    threading.Thread(target=threading.Event().wait, name="server", daemon=True).start()

    if __name__ == "__main__":
        unittest.main(argv=["", "T.test_a", "T.test_b", "T.test_leak", "T.test_subtests"])
    """
    write(tmp_path, test_it=SUITE + more)
    output = python("test_it.py", cwd=tmp_path, status=1, fork=True)
    assert output.count("new interpreter for each test") == output.count("the thread 'server' is running") == 1
    assert "FAILED (failures=1)" in output and "[step] (n=2, text='x')" in output and "changed grad mode" in output


def test_no_child_pays_for_the_first_compile_and_snapshots_and_coverage_work(tmp_path):
    source = '''
        import sys, torch
        from compiler_testing import CompilerTestCase

        class T(CompilerTestCase):
            own_process = True

            def test_a(self):
                self.assertExpectedInline("one\\ntwo\\nthree", """""")

            def test_b(self):
                self.assertExpectedInline("four", """""")

            def test_c(self):
                self.assertTrue(torch.distributions.Distribution._validate_args)
                self.assertEqual(dict(torch._dynamo.utils.counters), {})
                self.assertIn("torch._functorch._aot_autograd.graph_compile", sys.modules)
    '''
    write(tmp_path, test_it=source)
    python("-m", "unittest", cwd=tmp_path, EXPECTTEST_ACCEPT=1, fork=True)
    python("-m", "coverage", "run", "--branch", "--source=.", "-m", "unittest", cwd=tmp_path)
    python("-m", "coverage", "report", "--fail-under=100", cwd=tmp_path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_child_ends_with_its_parent(tmp_path, number):
    source = """
        import os, pathlib, subprocess, time
        from compiler_testing import CompilerTestCase

        class T(CompilerTestCase):
            own_process = True

            def test(self):
                pathlib.Path("partial").write_text(f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid}")
                os.rename("partial", "pid")
                time.sleep(600)
    """
    write(tmp_path, test_it=source)
    options = {"env": environment(TMPDIR=tmp_path), "stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([sys.executable, "-m", "unittest"], cwd=tmp_path, preexec_fn=default_signals, **options)
    wait_until((tmp_path / "pid").exists)
    os.kill(process.pid, number)
    assert process.wait() != 0
    wait_until(lambda: not any(map(is_alive, (tmp_path / "pid").read_text().split())))
