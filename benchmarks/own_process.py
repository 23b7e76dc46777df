"""Forty small tests that compile, each in a process of its own. Whole runs, with start-up and warm-up."""

import tempfile
from pathlib import Path

from .processes import timed

COUNT, SAMPLE = 40, 5
SOURCE = f"""
import os, unittest, torch
from compiler_testing import CompilerTestCase

class T(CompilerTestCase if os.environ["OURS"] else unittest.TestCase):
    own_process = True

def check(self):
    x = torch.ones(4, requires_grad=True)
    torch.compile(lambda x: x.sin() * 2, backend="aot_eager")(x).sum().backward()

for index in range({COUNT}):
    setattr(T, f"test_{{index:02}}", check)
"""


def measure():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_m.py").write_text(SOURCE)

        def seconds(*args, ours):
            return timed("-m", *args, cwd=folder, OURS="1" if ours else "")[0]

        seconds("unittest", "test_m.T.test_00", ours=True)  # fills the kernel store, as any earlier run has
        own = seconds("unittest", ours=True) / COUNT
        anew = sum(seconds("unittest", f"test_m.T.test_{index:02}", ours=False) for index in range(SAMPLE)) / SAMPLE
        pytest = "pytest", "-q", "-pno:randomly"
        under_pytest, forked = seconds(*pytest, ours=True) / COUNT, seconds(*pytest, "--forked", ours=False) / COUNT
    yield "own_process, a test, against a new interpreter", own, anew, "s", 0.1
    yield "  under pytest, against pytest-forked", under_pytest, forked, "s", 0.5
