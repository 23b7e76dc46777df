import os
import subprocess
import sys
import textwrap
import unittest
from pathlib import Path

import pytest
import torch
import torch._dynamo.guards

ROOT = Path(__file__).parent.parent
WITH_THIS_PYTHON = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
_TIMEOUT = 900
# conftest.py sets these.
may_spawn = takes_shortcuts = False
server = None

FILTERS_GLOBAL_STATE = hasattr(torch._dynamo.guards.GuardBuilder, "GLOBAL_STATE")
needs_global_state_filter = pytest.mark.skipif(not FILTERS_GLOBAL_STATE, reason="this torch cannot filter it")
only_on_cpu = pytest.mark.only_on("cpu")
with_inductor = pytest.mark.only_on("cpu", "cuda", "xpu", "mps", "npu")
#: For complex numbers, float64, sparse tensors and the like.
with_every_kernel = pytest.mark.only_on("cpu", "cuda")
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no torch.jit.script")


class Counting:
    """A backend that keeps each graph, and runs it with another backend."""

    def __init__(self, backend="eager"):
        self.graphs = []
        self.backend = torch._dynamo.lookup_backend(backend)

    def __call__(self, graph, inputs):
        self.graphs.append(graph)
        return self.backend(graph, inputs)

    @property
    def count(self):
        return len(self.graphs)


def cached(fn):
    return len(torch._dynamo.eval_frame._debug_get_cache_entry_list(fn.__code__))


def run_classes(*classes):
    result = unittest.TestResult()
    unittest.TestSuite(map(unittest.defaultTestLoader.loadTestsFromTestCase, classes)).run(result)
    return result


def problems(result):
    return [text.strip() for _, text in result.errors + result.failures]


def messages(caplog):
    """What the package has logged, without the advice that follows a report."""
    logged = [record.getMessage() for record in caplog.records if record.name == "compiler_testing"]
    return [message.partition("\n  To find the line")[0] for message in logged if not message.startswith("To learn")]


def write(folder, **files):
    for name, source in files.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(source))


def clean_environment():
    dropped = ("TORCH_COMPILE_CACHE_KEY_TAG", "PYTEST_", "PYTHONDONTWRITEBYTECODE")
    return {name: value for name, value in os.environ.items() if not name.startswith(dropped)}


def with_startup(env):
    """Add the folder of our ``sitecustomize`` to the end of the path."""
    folders = [env.get("PYTHONPATH"), takes_shortcuts and str(ROOT / "tests" / "startup")]
    return env | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


def environment(**extra):
    """For an interpreter that a test starts."""
    assert may_spawn, "This test starts an interpreter, so mark it with pytest.mark.spawns."
    return with_startup(clean_environment() | {name: str(value) for name, value in extra.items()})


def python(*args, cwd=None, status=0, stdin=None, fork=False, **env):
    """Run an interpreter, check its exit status unless that is None, and return all that it printed.

    With ``fork``, it may have imported torch and compiled already. That is for tests in which neither plays a part.
    """
    args = list(map(str, args))
    is_read_on_start = any(name.startswith(("PYTHON", "TORCH", "OMP")) for name in env.keys() - {"PYTHONPATH"})
    if fork and server and not is_read_on_start:
        code, output = server.run(args, str(cwd or os.getcwd()), environment(**env), _TIMEOUT)
    else:
        done = subprocess.run(
            [sys.executable, *args],
            cwd=cwd,
            env=environment(**env),
            input=stdin or "",
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=_TIMEOUT,
        )
        code, output = done.returncode, done.stdout
    assert status in (code, None), output
    return output


def script(folder, source, *args, **options):
    write(folder, script=source)
    return python("script.py", *args, cwd=folder, **options)


def names(scope):
    return [leak.name for leak in scope.leaks]
