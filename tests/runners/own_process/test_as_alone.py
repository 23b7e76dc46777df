"""What a child must leave to its parent, and what has to come back from it."""

import os
import signal
import sqlite3
import subprocess
import sys

import pytest

from tests.cli.test_main import default_signals, wait_until
from tests.helpers import environment, python, write
from tests.runners.pytest.helpers import run

pytestmark = pytest.mark.spawns

NO_FORK = "import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()\n"
EITHER_WAY = pytest.mark.parametrize("conftest", ["", NO_FORK], ids=["fork", "new interpreter"])


def test_wider_fixtures_keep_their_blocks_files_and_processes(tmp_path):
    conftest = """
        import pytest

        @pytest.fixture(scope="session")
        def model():
            with open("builds", "a") as builds:
                builds.write("x")
            return [1]
    """
    source = """
        import multiprocessing, os, tempfile, time, pytest, torch

        @pytest.fixture(scope="session")
        def folder():
            with tempfile.TemporaryDirectory() as path, torch.no_grad():
                yield path

        @pytest.fixture(scope="module")
        def data(folder):
            with open(f"{folder}/data", "w+b", buffering=0) as file:
                file.write(b"abc")
                file.seek(1)
                yield file
                assert file.read() == b"bc"

        @pytest.fixture(scope="module", params=["w", "w+", "a"])
        def log(request):
            with open(f"log {request.param}", request.param) as file:
                file.write("start ")
                yield file
                file.write("end")

        @pytest.fixture(scope="module")
        def server():
            process = multiprocessing.Process(target=time.sleep, args=(600,), daemon=True)
            process.start()
            yield
            assert process.is_alive()
            process.kill(), process.join()

        @pytest.fixture
        def model(model):
            return list(model)

        @pytest.mark.parametrize("n", "12")
        def test(n, folder, data, log, server, model):
            assert os.path.isdir(folder) and not torch.is_grad_enabled()
            assert data.read() == b"bc"
            assert multiprocessing.active_children() == []
            assert model == [1]
            print(n, end=" ", file=log, flush=True)
    """
    write(tmp_path, test_it=source, conftest=conftest)
    assert "new interpreter" not in run(tmp_path, "--compiler-own-process")
    assert [path.read_text() for path in tmp_path.glob("log *")] == ["start 1 2 end"] * 3
    assert (tmp_path / "builds").read_text() == "x"


@EITHER_WAY
def test_faulthandler_warnings_and_groups(tmp_path, conftest):
    source = """
        import time, warnings, pytest

        class Deprecated(UserWarning):
            def __init__(self, name, since):
                self.name = name

            def __str__(self):
                return f"{self.name} is old"

        @pytest.mark.xdist_group("device")
        def test_slow_and_failing():
            warnings.warn(Deprecated("dump", 2))
            time.sleep(3)
            assert 1 == 2, "its own failure"
    """
    write(tmp_path, test_it=source, conftest=conftest)
    options = "-n1", "--dist=loadgroup", "-o", "faulthandler_timeout=2", "--timeout=100"
    output = run(tmp_path, "--compiler-own-process", *options, status=1)
    assert "its own failure" in output
    assert "Deprecated: dump is old" in output
    assert "in test_slow_and_failing" in output.partition("Timeout (0:00:02)")[2]


@EITHER_WAY
def test_coverage_has_its_configuration_contexts_and_exclusions(tmp_path, conftest):
    source = """
        import multiprocessing, pytest

        def elsewhere():
            return 1

        def test_a():
            process = multiprocessing.get_context("fork").Process(target=elsewhere)
            process.start(), process.join()

        @pytest.mark.no_cover
        def test_b():
            assert True
    """
    write(tmp_path, test_it=source, conftest=conftest)
    (tmp_path / ".coveragerc").write_text("[run]\nconcurrency = multiprocessing,thread\n")
    options = "--cov=.", "--cov-context=test", "--cov-report=term-missing"
    output = run(tmp_path, "--compiler-own-process", *options)
    assert next(line for line in output.splitlines() if line.startswith("test_it.py ")).split()[4:] == ["13"]
    database = sqlite3.connect(tmp_path / ".coverage")
    contexts = database.execute("select context from context").fetchall()
    database.close()
    assert ("test_it.py::test_a|run",) in contexts


@EITHER_WAY
def test_run_says_what_cannot_come_back(tmp_path, conftest):
    conftest += """
failed = {}

def pytest_runtest_makereport(item, call):
    if call.excinfo:
        failed[item.name] = True
"""
    write(tmp_path, test_it="def test_passes(): pass\ndef test_fails(): assert False", conftest=conftest)
    assert "What conftest.py notes" not in run(tmp_path, "--compiler-own-process", "-k", "passes")
    assert "What conftest.py notes" in run(tmp_path, "--compiler-own-process", "-k", "fails", status=1)


def test_snapshots_of_new_interpreters_and_their_parent_each_find_their_place(tmp_path):
    source = '''
from compiler_testing import CompilerTestCase

class A(CompilerTestCase):
    own_process = True

    def test_1(self):
        self.assertExpectedInline("1\\n2\\n3", """""")

    def test_2(self):
        self.assertExpectedInline("4\\n5\\n6", """""")

class B(CompilerTestCase):
    def test(self):
        self.assertExpectedInline("b", """""")
'''
    write(tmp_path, test_it=NO_FORK + source)
    python("-m", "unittest", cwd=tmp_path, EXPECTTEST_ACCEPT=1, fork=True)
    python("-m", "unittest", cwd=tmp_path, COMPILER_TESTING_OWN_PROCESS="off", fork=True)
    assert (tmp_path / "test_it.py.bak").read_text() == NO_FORK + source


def test_locals_and_nothing_of_the_warm_up(tmp_path):
    source = """
        import multiprocessing, threading, torch
        from compiler_testing import CompilerTestCase

        class T(CompilerTestCase):
            own_process = True

            def test_fails(self):
                answer = 40 + 1
                self.assertEqual(answer, 42)

            def test_is_first(self):
                multiprocessing.set_start_method("spawn")
                self.assertEqual(threading.active_count(), 1)
                self.assertEqual(next(torch._functorch.aot_autograd.AOT_COUNTER), 0)
    """
    write(tmp_path, test_it=source)
    output = python("-m", "unittest", "--locals", cwd=tmp_path, status=1)
    assert "(failures=1)" in output
    assert "answer = 41" in output


def test_started_runtime_means_a_new_interpreter(tmp_path):
    source = """
        import os, unittest, torch, torch.distributed as dist
        from compiler_testing import CompilerTestCase

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

        class T(CompilerTestCase):
            own_process = True

            def test(self):
                dist.all_reduce(torch.ones(1))
    """
    write(tmp_path, test_it=source)
    assert "new interpreter for each test" in python("-m", "unittest", cwd=tmp_path)


@EITHER_WAY
def test_timeout_reruns_expected_failures_and_a_test_that_stops_the_session(tmp_path, conftest):
    source = """
        import pytest

        @pytest.mark.timeout(1.5)
        @pytest.mark.flaky(reruns=1)
        def test_second_time(request):
            assert request.node.execution_count == 2

        @pytest.mark.xfail
        def test_stops(request):
            request.session.shouldstop = "enough"
            assert [1] == [2]

        def test_never_reached(): pass
    """
    write(tmp_path, test_it=source, conftest=conftest)
    output = run(tmp_path, "--compiler-own-process", status=2)
    assert "1 passed, 1 xfailed, 1 rerun" in output
    assert "notes about a test" not in output


def test_new_interpreter_has_the_runners_warning_filter(tmp_path):
    source = """
import unittest, warnings
from compiler_testing import CompilerTestCase

class T(CompilerTestCase):
    own_process = True

    def test(self):
        warnings.warn("fatal here")

if __name__ == "__main__":
    unittest.main(warnings="error")
"""
    write(tmp_path, test_it=NO_FORK + source)
    assert "UserWarning: fatal here" in python("test_it.py", cwd=tmp_path, status=1, fork=True)


@pytest.mark.parametrize("runner", ["unittest", "pytest"])
def test_ctrl_c_lets_the_test_clean_up(tmp_path, runner):
    source = """
        import pathlib, time, pytest
        from compiler_testing import CompilerTestCase

        class T(CompilerTestCase):
            own_process = True

            @pytest.fixture(autouse=True)
            def server(self):
                pathlib.Path("busy server").touch()
                yield
                pathlib.Path("busy server").unlink()

            def test(self):
                try:
                    pathlib.Path("busy").touch()
                    time.sleep(600)
                finally:
                    pathlib.Path("busy").unlink()
    """
    write(tmp_path, test_it=source)
    options = {"env": environment(), "stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([sys.executable, "-m", runner], cwd=tmp_path, preexec_fn=default_signals, **options)
    wait_until((tmp_path / "busy").exists)
    os.kill(process.pid, signal.SIGINT)
    assert process.wait() != 0
    assert list(tmp_path.glob("busy*")) == []
