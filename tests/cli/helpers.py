import json
import subprocess

from tests.helpers import WITH_THIS_PYTHON, environment, python


def command(folder, *args, status=1, fork=True, **env):
    """Run a command, and return what it printed and its JSON report."""
    words = args[0], "--json", "report.json", *args[1:]
    env = {"PATH": WITH_THIS_PYTHON} | env
    output = python("-m", "compiler_testing", *words, cwd=folder, status=status, fork=fork, **env)
    report = folder / "report.json"
    return output, json.loads(report.read_text()) if report.exists() else None


def shell(folder, line):
    env = environment(PATH=WITH_THIS_PYTHON)
    return subprocess.run(line, shell=True, cwd=folder, env=env, capture_output=True, text=True)
