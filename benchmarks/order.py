"""Finding one polluter in a generated suite, against detect-test-pollution."""

import tempfile
from pathlib import Path

from .processes import timed

HEADER = """
import unittest
import torch

flags = []

class T(unittest.TestCase):
"""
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


def whole():
    """Seconds for ``order`` on a healthy suite, and for a plain run of it."""
    tests = "".join(f"def test_{index}(): assert torch.nn.Linear(4, 4)(torch.ones(4)).numel()\n" for index in range(50))
    with tempfile.TemporaryDirectory() as folder:
        for module in range(4):
            Path(folder, f"test_{module}.py").write_text(f"import scipy.stats, torch\n{tests}")
        plain = min(timed("-m", "pytest", "-q", "-pno:randomly", cwd=folder)[0] for _ in range(3))
        return timed("-m", "compiler_testing", "order", "--pytest", cwd=folder)[0], plain


def measure():
    yield "order --pytest of 200 tests, against a plain run", *whole(), "s", 5
    peer = find(200, TORCHS, "peer")
    small = {kind: find(200, kind, "unittest") for kind in (TORCHS, OTHER)}
    yield "order --test, against detect-test-pollution", small[TORCHS], peer, "s", 0.25
    yield "  with --pytest", find(200, TORCHS, "pytest"), peer, "s", 0.25
    yield "  with state that is not torch's", small[OTHER], find(200, OTHER, "peer"), "s", 0.25
    yield "order --test at 2,000 tests, against 200", find(2000, TORCHS, "unittest"), small[TORCHS], "s", 10
    yield "  with state that is not torch's", find(2000, OTHER, "unittest"), small[OTHER], "s", 10
