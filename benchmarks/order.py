"""Finding one polluter in a generated suite, against plain runs and against detect-test-pollution."""

import statistics
import tempfile
from pathlib import Path

from .processes import timed

HEADER = """
import unittest
import torch

flags = []

class T(unittest.TestCase):
"""
PROJECT = "import time, scipy.stats\nend = time.process_time() + {}\nwhile time.process_time() < end: pass"
PEER = "import detect_test_pollution as tool; raise SystemExit(tool.main())"
INNOCENT = "self.assertEqual(torch.nn.Linear(4, 4)(torch.ones(4)).shape, (4,))"
# The polluter and its victim. The state of the second kind is not torch's, so nothing points at the polluter.
TORCHS = "torch.set_default_dtype(torch.float64)", "self.assertEqual(torch.ones(1).dtype, torch.float32)"
OTHER = "flags.append(1)", "self.assertFalse(flags)"


def find(count, kind, tool):
    polluter, victim = count * 57 // 200, count * 190 // 200
    bodies = dict(zip((polluter, victim), kind, strict=True))
    tests = (f"    def test_{index:04}(self): {bodies.get(index, INNOCENT)}\n" for index in range(count))
    node = f"test_m.py::T::test_{victim:04}"
    args, status = {
        "unittest": (["-m", "compiler_testing", "order", "--test", f"test_m.T.test_{victim:04}"], 1),
        "pytest": (["-m", "compiler_testing", "order", "--pytest", "--test", node], 1),
        "peer": (["-c", PEER, "--failing-test", node, "--tests", "test_m.py"], 0),
    }[tool]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_m.py").write_text(HEADER + "".join(tests))
        seconds, output = timed(*args, cwd=folder, status=status)
    assert f"test_{polluter:04}" in output, output
    return seconds


def against_plain_runs(import_seconds):
    """Yield the seconds of ``order`` on four modules of a project, and those of a plain run, for each use."""
    tests = "".join(f"def test_{index}(): assert torch.nn.Linear(4, 4)(torch.ones(4)).numel()\n" for index in range(50))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "project.py").write_text(PROJECT.format(import_seconds))
        for module in range(4):
            Path(folder, f"test_{module}.py").write_text(f"import torch\nimport project\n{tests}")

        def seconds(*args, status):
            return statistics.median(timed("-m", *args, cwd=folder, status=status)[0] for _ in range(3))

        order = "compiler_testing", "order", "--pytest"
        yield "healthy", seconds(*order, status=0), seconds("pytest", "-q", "-pno:randomly", status=0)
        with Path(folder, "test_1.py").open("a") as culprit, Path(folder, "test_3.py").open("a") as victim:
            culprit.write(f"def test_culprit(): {TORCHS[0]}\n")
            victim.write("def test_victim(): assert torch.ones(1).dtype == torch.float32\n")
        plain = seconds("pytest", "-q", "-pno:randomly", status=1)
        yield "one victim", seconds(*order, status=1), plain
        yield "--test", seconds(*order, "--test", "test_3.py::test_victim", status=1), plain


def measure():
    for seconds, project in ((0, "order"), (5, "  with a 5 s import")):
        for case, ours, plain in against_plain_runs(seconds):
            yield f"{project}, {case}, against a plain run", ours, plain, "s", 3.5
    peer = find(200, TORCHS, "peer")
    small = {kind: find(200, kind, "unittest") for kind in (TORCHS, OTHER)}
    yield "order --test, against detect-test-pollution", small[TORCHS], peer, "s", 0.25
    yield "  with --pytest", find(200, TORCHS, "pytest"), peer, "s", 0.25
    yield "  with state that is not torch's", small[OTHER], find(200, OTHER, "peer"), "s", 0.25
    yield "order --test at 2,000 tests, against 200", find(2000, TORCHS, "unittest"), small[TORCHS], "s", 10
    yield "  with state that is not torch's", find(2000, OTHER, "unittest"), small[OTHER], "s", 10
