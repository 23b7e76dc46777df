"""Ten one-kernel Inductor tests, whole process. Each class starts with an empty temporary directory."""

import statistics
import tempfile
from pathlib import Path

from .processes import timed

SOURCE = """
import torch
from {module} import {name} as Base

class Kernels(Base):
    pass

for op in "sin cos tanh exp sigmoid relu abs neg erf atan".split():
    def test(self, op=getattr(torch, op)):
        x = torch.randn(64)
        torch.testing.assert_close(torch.compile(lambda x: op(x) + 1)(x), op(x) + 1)

    setattr(Kernels, "test_" + op, test)
del Base
"""


def two_runs(module, name):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_kernels.py").write_text(SOURCE.format(module=module, name=name))
        env = {"TMPDIR": folder, "TORCHINDUCTOR_CACHE_DIR": f"{folder}/cache"}
        return [timed("-m", "unittest", "test_kernels", cwd=folder, **env)[0] for _ in range(2)]


def measure():
    classes = ("compiler_testing", "InductorTestCase"), ("torch._inductor.test_case", "TestCase")
    rounds = [[seconds for cls in classes for seconds in two_runs(*cls)] for _ in range(3)]
    first, second, torchs_first, torchs_second = map(statistics.median, zip(*rounds, strict=True))
    yield "Inductor file, first run, against torch's class", first, torchs_first, "s", 1.1
    yield "Inductor file, second run, against torch's class", second, torchs_second, "s", 0.45
