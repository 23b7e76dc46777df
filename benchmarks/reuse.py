"""Twenty tests of one compiled model that a module fixture makes, whole process, first run and repeat."""

import statistics
import tempfile
from pathlib import Path

from .processes import timed

SOURCE = """
import pytest, torch

@pytest.fixture(scope="module")
def model():
    return torch.compile(torch.nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True))

@pytest.mark.parametrize("seed", range(20))
def test_model(model, seed):
    x = torch.randn(2, 8, 32, generator=torch.Generator().manual_seed(seed))
    torch.testing.assert_close(model(x), model._orig_mod(x), atol=1e-4, rtol=1e-4)
"""
ISOLATED = ["--compiler-isolate"]
MODES = [[*ISOLATED, "-o", "compiler_reuse_compiled=true"], ISOLATED, []]


def seconds(options):
    """The time of a run from empty caches, and that of the next."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_model.py").write_text(SOURCE)
        env = {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/cache"}
        return [timed("-m", "pytest", "-q", "-pno:randomly", *options, cwd=folder, **env)[0] for _ in range(2)]


def measure():
    seconds([])  # Inductor's precompiled header is made once for the machine
    rounds = [[time for options in MODES for time in seconds(options)] for _ in range(3)]
    shared, shared_again, unshared, unshared_again, plain, plain_again = map(
        statistics.median, zip(*rounds, strict=True)
    )
    yield "One model, reuse_compiled, against no isolation", shared, plain, "s", 1.15
    yield "  without reuse_compiled", unshared, plain, "s", None
    yield "  repeat run, reuse_compiled", shared_again, plain_again, "s", None
    yield "  repeat run, without reuse_compiled", unshared_again, plain_again, "s", None
