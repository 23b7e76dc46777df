import json
import os
import signal
import subprocess
import sys
import time

import pytest

from tests.cli.helpers import command
from tests.helpers import environment, python, write

pytestmark = pytest.mark.spawns

CLEAN = """
    import unittest

    class T(unittest.TestCase):
        def test(self):
            pass
"""


@pytest.mark.parametrize(
    "args, text", [(["leaks", "test_it"], "No leaks in 1 test"), (["order", "test_it.T.test"], "0 depend")]
)
def test_clean_suite(tmp_path, args, text):
    write(tmp_path, test_it=CLEAN)
    assert text in command(tmp_path, *args, status=0, fork=False)[0]


@pytest.mark.parametrize(
    "args, cause",
    [
        ([], "required: command"),
        (["order", "--jobs", "0"], "must be greater than 0"),
        (["leaks", "--json", "."], "cannot write to ."),
        (["leaks", "missing.py"], "no such file or folder: missing.py"),
        (["leaks", "broken"], "No module named 'no_such_dependency'"),
        (["order", "invalid.py"], "SyntaxError"),
        (["leaks", "--pytest", "broken.py"], "No module named 'no_such_dependency'"),
        (["leaks", "--pytest", "--", "--no-such-option"], "unrecognized arguments: --no-such-option"),
        (["leaks", "empty"], "no tests were found in empty. For pytest functions, add --pytest."),
        (["order", "--seed", "1"], "so it needs that too"),
        (["leaks", "test_it", "--watch-packages", "no_such_package"], "cannot be imported"),
        (["order", "--test", "test_it.T.tets"], "Ids look like test_it.T.test"),
    ],
)
def test_usage_and_import_errors(tmp_path, args, cause):
    write(tmp_path, test_it=CLEAN, broken="import no_such_dependency", invalid="def (", empty="")
    assert cause in python("-m", "compiler_testing", *args, cwd=tmp_path, status=2, fork=True)


def default_signals():
    """A run in the background passes on that it ignores these."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def is_alive(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.skipif(sys.platform != "linux", reason="uses /proc and a pseudo-terminal")
@pytest.mark.parametrize("name, known", [("leaks", "grad mode: True -> False"), ("order", "passes alone and fails")])
def test_ctrl_c_prints_what_is_known_and_leaves_no_child(tmp_path, name, known):
    source = """
        import os, pathlib, subprocess, time, unittest, torch

        class T(unittest.TestCase):
            def test_1(self): torch.set_grad_enabled(False)
            def test_2(self): self.assertTrue(torch.is_grad_enabled())

            def test_3_hangs_without_the_leak(self):
                if torch.is_grad_enabled():
                    time.sleep(2)
                    pathlib.Path("partial").write_text(f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid}")
                    os.rename("partial", "pids")
                    time.sleep(600)
    """
    write(tmp_path, test_it=source)
    screen, terminal = os.openpty()
    args = [sys.executable, "-m", "compiler_testing", name, "--json", "report.json"]
    process = subprocess.Popen(
        args,
        cwd=tmp_path,
        env=environment(),
        stdout=subprocess.PIPE,
        stderr=terminal,
        text=True,
        preexec_fn=default_signals,
    )
    os.set_blocking(screen, False)
    shown = bytearray()

    def ready():
        try:
            shown.extend(os.read(screen, 1 << 16))
        except BlockingIOError:
            return (tmp_path / "pids").exists()

    wait_until(ready)
    process.send_signal(signal.SIGINT)
    output = process.communicate(timeout=60)[0]
    os.close(screen), os.close(terminal)
    assert (process.returncode, "Interrupted" in output, known in output) == (130, True, True)
    assert b"Running the suite: " in shown
    assert json.loads((tmp_path / "report.json").read_text())["complete"] is False
    wait_until(lambda: not any(map(is_alive, (tmp_path / "pids").read_text().split())))


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGKILL])
def test_trials_and_their_folder_go_when_the_parent_dies(tmp_path, number):
    source = """
        import os, pathlib, subprocess, time, unittest

        class T(unittest.TestCase):
            def test(self):
                pathlib.Path("partial").write_text(f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid}")
                os.rename("partial", "pids")
                time.sleep(600)
    """
    write(tmp_path, test_it=source)
    process = subprocess.Popen(
        [sys.executable, "-m", "compiler_testing", "leaks"],
        cwd=tmp_path,
        env=environment(TMPDIR=tmp_path),
        preexec_fn=default_signals,
    )
    wait_until((tmp_path / "pids").exists)
    process.send_signal(number)
    assert process.wait() != 0
    wait_until(lambda: not any(map(is_alive, (tmp_path / "pids").read_text().split())))
    wait_until(lambda: not list(tmp_path.glob("compiler_testing-*")))
