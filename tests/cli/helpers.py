import json
import os
import subprocess
import sys

from tests.helpers import environment, python

_PATH = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]


def command(folder, *args, status=1, fork=True, **env):
    """Run a command, and return what it printed and its JSON report."""
    words = args[0], "--json", "report.json", *args[1:]
    env = {"PATH": _PATH} | env
    output = python("-m", "compiler_testing", *words, cwd=folder, status=status, fork=fork, **env)
    report = folder / "report.json"
    return output, json.loads(report.read_text()) if report.exists() else None


def shell(folder, line):
    env = environment(PATH=_PATH)
    return subprocess.run(line, shell=True, cwd=folder, env=env, capture_output=True, text=True)
