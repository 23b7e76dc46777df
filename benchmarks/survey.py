"""What the survey costs a suite: for tests that make no new call, for its checks, and in memory."""

import re
import tempfile
from pathlib import Path

from .processes import timed

FUNCTIONS = 12
LIBRARY = "import torch\n" + "".join(
    f"def layer{n}(x):\n    return torch.nn.functional.layer_norm((x @ x.t() + {n}).tanh() @ x, x.shape[1:])\n"
    for n in range(FUNCTIONS)
)
TESTS = f"""
import os, resource, time, pytest, torch, mylib
from compiler_testing import assert_export_matches_eager, assert_matches_eager
from compiler_testing.checks.comparison.further import Frugal

@pytest.mark.parametrize("n", range({FUNCTIONS}))
def test_first(n):
    fn, args = getattr(mylib, f"layer{{n}}"), (torch.randn(4, 8),)
    fn(*args)
    if os.environ["BY_HAND"]:
        assert_matches_eager(fn, args, vary=Frugal(["values", "sizes"]), backend="aot_eager")
        assert_export_matches_eager(fn, args)
        shapes, other = [{{0: torch.export.Dim.AUTO}}], (torch.randn(7, 8),)
        assert_export_matches_eager(fn, (torch.randn(5, 8),), also=[other], dynamic_shapes=shapes, vary=())

@pytest.mark.parametrize("n", range(3001))
def test_again(n):
    x = torch.randn(4, 8)
    torch.testing.assert_close(*(getattr(mylib, f"layer{{n % {FUNCTIONS}}}")(x) for _ in range(2)))
    if n in (0, 1000, 3000):
        print("MARK", time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)

def test_start():
    print("MARK", time.perf_counter(), 0)
"""


def marks(*options, by_hand=""):
    """The clock and the peak memory at the start, after the first calls, and after 1,000 and 3,000 more tests."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "mylib.py").write_text(LIBRARY)
        Path(folder, "test_it.py").write_text(TESTS)
        tests = [f"test_it.py::test_{name}" for name in ("start", "first", "again")]
        _, output = timed("-m", "pytest", "-qs", "-pno:randomly", *tests, *options, cwd=folder, BY_HAND=by_hand)
    return zip(*(map(float, found) for found in re.findall(r"MARK (\S+) (\d+)", output)), strict=True)


def measure():
    (ours, memory), (peer, _) = marks("--compiler-survey=mylib"), marks(by_hand="1")
    yield "Survey, tests with no new call, against none", ours[3] - ours[1], peer[3] - peer[1], "s", 1.15
    yield "  its checks, against the same by hand", ours[1] - ours[0], peer[1] - peer[0], "s", 1.2
    yield "  memory after 3,000 tests, against 1,000", memory[3] / 1024, memory[2] / 1024, "MB", 1.05
