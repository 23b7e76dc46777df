"""A stand-in for a new interpreter: a fork of one that has imported torch, which saves three seconds a run.

This module must not import torch or the package, as the fork imports it too.
"""

import atexit
import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import sys
import tempfile
import traceback
from pathlib import Path

_PRELOADED = ["torch", "torch._dynamo", "torch._dynamo.backends.common", "torch._inductor.compile_fx", "pytest"]
IS_AVAILABLE = sys.platform == "linux"


def _run_as_main(args):
    if args[0] == "-m":
        sys.argv, sys.path[0] = list(args[1:]), os.getcwd()
        runpy.run_module(args[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = list(args), os.path.dirname(os.path.abspath(args[0]))
        runpy.run_path(args[0], run_name="__main__")


def _main(args, cwd, env, output):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.path[:] = ["", *(entry for entry in sys.path if entry != str(Path(__file__).parents[1]))]
    del sys.modules["tests"], sys.modules[__name__]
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
    os._exit(status)


def start_server(env):
    """Call outside any scope, with the environment that torch is to be imported in."""
    saved = dict(os.environ)
    multiprocessing.set_forkserver_preload(_PRELOADED)
    os.environ.clear()
    os.environ.update(env)
    try:
        multiprocessing.forkserver.ensure_running()
    finally:
        os.environ.clear()
        os.environ.update(saved)


def run(args, cwd, env, timeout):
    """Returns the exit status, and all that was printed."""
    with tempfile.NamedTemporaryFile("r") as output:
        process = multiprocessing.get_context("forkserver").Process(target=_main, args=(args, cwd, env, output.name))
        process.start()
        try:
            process.join(timeout)
        finally:
            process.kill()
        return process.exitcode, output.read()
