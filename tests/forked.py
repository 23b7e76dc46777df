"""A stand-in for a new interpreter: a fork of a server that has imported torch, run pytest and compiled.

Run as a script, this is the server. It reads a line for each run, and answers with the process id and the exit status.
"""

import atexit
import gc
import json
import os
import random
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import traceback

IS_AVAILABLE = sys.platform == "linux"


class Server:
    """The tests' end. The server starts on first use, in ``env``, and runs one process at a time."""

    def __init__(self, env):
        self._env, self._process, self.pid = env, None, None

    def start(self, args, cwd, env, output):
        """Start a process, which prints to the file ``output``. Its id is then ``pid``."""
        if self._process is None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self._process = subprocess.Popen([sys.executable, __file__], env=self._env, **pipes)
        print(json.dumps([args, cwd, env, output]), file=self._process.stdin, flush=True)
        self.pid = int(self._process.stdout.readline())

    def wait(self):
        """Return the exit status."""
        try:
            return int(self._process.stdout.readline())
        except BaseException:  # such as Ctrl-C, after which the answer would be taken for the next run's
            os.kill(self.pid, signal.SIGKILL)
            self.close()
            raise

    def run(self, args, cwd, env, timeout):
        """Return the exit status, and all that was printed."""
        with tempfile.NamedTemporaryFile("r") as output:
            self.start(args, cwd, env, output.name)
            killer = threading.Timer(timeout, os.kill, (self.pid, signal.SIGKILL))
            killer.start()
            try:
                return self.wait(), output.read()
            finally:
                killer.cancel()
                killer.join()

    def close(self):
        process, self._process = self._process, None
        if process:
            process.kill()
            process.communicate()


def _warm_up():
    import pytest

    with tempfile.TemporaryDirectory() as empty:  # a plugin that pytest has not imported itself gets a warning
        pytest.main(["-p", "no:randomly", "-p", "no:cacheprovider", empty])

    import torch._inductor.compile_fx  # noqa: F401

    import compiler_testing.cli.main
    import compiler_testing.runners.pytest.isolation
    import compiler_testing.test_case  # noqa: F401
    from compiler_testing._base.processes import forking
    from compiler_testing.runners import warm_up

    warm_up.warm_up()
    forking.pause_openmp()
    gc.freeze()


def _start_afresh():
    """Redo what the imports have taken from the process: entropy, the directory and the environment."""
    import torch

    from compiler_testing._base import twister
    from compiler_testing.report import runner

    twister.note_unseeded(random.getstate()[1])  # the fork has seeded it
    torch.default_generator.seed()
    runner.current_runner().__init__()


def _run_as_main(args):
    if args[0] == "-m":
        sys.argv, sys.path[0] = list(args[1:]), os.getcwd()
        runpy.run_module(args[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = list(args), os.path.dirname(os.path.abspath(args[0]))
        runpy.run_path(args[0], run_name="__main__")


def _be_the_process(args, cwd, env, output):
    os.chdir(cwd)
    sys.path[1:1] = [entry for entry in env["PYTHONPATH"].split(os.pathsep) if entry not in sys.path]
    os.environ.clear()
    os.environ.update(env)
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    _start_afresh()
    status = 0
    try:
        _run_as_main(args)
    except SystemExit as stop:
        status = stop.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    atexit._run_exitfuncs()
    sys.stdout.flush()
    return status


def _serve():
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(nowhere, 1)
    _warm_up()
    sys.stdout.flush()
    for line in requests:
        if not (pid := os.fork()):
            status = 1
            try:
                requests.close()
                answers.close()
                status = _be_the_process(*json.loads(line))
            finally:
                os._exit(status if isinstance(status, int) else 1)
        print(pid, file=answers, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
