"""Two ranks that compile one Inductor kernel, on a repeat run. Whole process."""

import statistics
import tempfile
from pathlib import Path

from .processes import timed

SOURCE = """
import os, torch
from torch.testing._internal.common_distributed import MultiProcessTestCase
from compiler_testing import CompilerTestCase

class T(*([CompilerTestCase] if os.environ["OURS"] else []), MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def test(self):
        self.assertEqual(torch.compile(lambda x: x * 2 + 1)(torch.ones(4)), torch.full((4,), 3.0))
"""


def measure():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_m.py").write_text(SOURCE)
        options = {"cwd": folder, "TORCHINDUCTOR_CACHE_DIR": f"{folder}/cache"}
        rounds = [[timed("-m", "unittest", "test_m.T", OURS=on, **options)[0] for on in ("1", "")] for _ in range(4)]
    ours, plain = map(statistics.median, zip(*rounds[1:], strict=True))
    yield "Two ranks, repeat run, against torch's class alone", ours, plain, "s", 1.5
