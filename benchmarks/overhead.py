"""CPU time of an empty test after a first compile, and how time and memory grow with the suite."""

import gc
import json
import pkgutil
import statistics
import sys
import tempfile
import time
import tracemalloc
import unittest
from pathlib import Path

from .processes import timed

OURS, TORCHS = "compiler_testing:CompilerTestCase", "torch._dynamo.test_case:TestCase"


def run(base, count, at_last_test=lambda: None):
    """CPU milliseconds per test."""
    tests = {f"test_{index:05}": lambda self: None for index in range(count - 1)}
    cls = type("Empty", (base,), tests | {"test_last": lambda self: at_last_test() and None})
    suite, result = unittest.defaultTestLoader.loadTestsFromTestCase(cls), unittest.TestResult()
    gc.collect()
    start = time.process_time()
    suite.run(result)
    elapsed = time.process_time() - start
    assert result.wasSuccessful() and result.testsRun == count
    return elapsed / count * 1000


def held(base, count):
    """Kilobytes that were allocated on the package's behalf and are alive at the last test."""
    sizes = []

    def look():
        gc.collect()
        ours = tracemalloc.Filter(True, "*/compiler_testing/*.py", all_frames=True)
        sizes.extend(trace.size for trace in tracemalloc.take_snapshot().filter_traces([ours]).traces)

    class Untraced(base):
        @classmethod
        def setUpClass(cls):
            tracemalloc.start(3)
            cls.addClassCleanup(tracemalloc.stop)

    run(Untraced, count, look)
    return sum(sizes) / 1000


def fastest(rounds):
    """The least of each column, which is from the round that the machine disturbed least."""
    return map(min, zip(*rounds, strict=True))


def child():
    import torch

    torch.compile(lambda x: x + 1)(torch.ones(1))
    ours, torchs = pkgutil.resolve_name(OURS), pkgutil.resolve_name(TORCHS)
    run(ours, 10), run(torchs, 10)

    class Leaking(ours):
        allowed_leaks = "torch.backends.cudnn.deterministic"

        def setUp(self):
            torch._C._set_cudnn_deterministic(True)  # torch's class has frozen the public flag

    against_torch = [(run(ours, 1000), run(torchs, 1000), run(Leaking, 1000)) for _ in range(9)]
    # A short round is more often undisturbed, so a suite of 10,000 is compared with ten of 1,000.
    at_scale = [(run(ours, 10_000), statistics.mean(run(ours, 1000) for _ in range(10))) for _ in range(5)]
    print(json.dumps([*fastest(against_torch), *fastest(at_scale), held(ours, 1000), held(ours, 10_000)]))


PYTEST_FILES = {
    "conftest.py": """
import time, pytest, torch

@pytest.hookimpl(wrapper=True)
def pytest_runtestloop():
    torch.compile(lambda x: x + 1)(torch.ones(1))
    start = time.process_time()
    yield
    print(f"\\n<{time.process_time() - start}>")
""",
    "test_empty.py": """
import os, pkgutil
Empty = type("Empty", (pkgutil.resolve_name(os.environ["BASE"]),), {f"test_{n}": lambda _: None for n in range(1000)})
""",
}


def pytests_loop(folder, *options, **env):
    """CPU seconds for 1,000 tests, and so milliseconds for one."""
    output = timed("-m", "pytest", "-q", "-pno:randomly", *options, cwd=folder, **env)[1]
    return float(output.rpartition("<")[2].partition(">")[0])


def under_pytest():
    with tempfile.TemporaryDirectory() as folder:
        for name, text in PYTEST_FILES.items():
            Path(folder, name).write_text(text)
        rounds = [[pytests_loop(folder, BASE=base) for base in (OURS, TORCHS)] for _ in range(3)]
        return fastest(rounds)


IDLE_FIXTURES = """
import pytest
for n in range(8):
    exec(f"@pytest.fixture\\ndef f{n}():\\n    yield")
for n in range(1000):
    exec(f"def test_{n}(f0, f1, f2, f3, f4, f5, f6, f7): pass")
"""


def idle_fixtures():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "conftest.py").write_text(PYTEST_FILES["conftest.py"])
        Path(folder, "test_idle.py").write_text(IDLE_FIXTURES)
        options = "--compiler-isolate", "-pno:compiler_testing.pytest_plugin"
        return fastest([[pytests_loop(folder, option) for option in options] for _ in range(3)])


def watching():
    import torch
    import transformers

    config = transformers.LlamaConfig(vocab_size=64, hidden_size=16, intermediate_size=16, num_attention_heads=2)
    transformers.LlamaForCausalLM(config)(torch.ones(1, 2, dtype=torch.int64))
    plain = pkgutil.resolve_name(OURS)
    watched = type("Watched", (plain,), {"watch_packages": ["transformers"]})
    print(json.dumps([min(run(base, 200) for _ in range(5)) for base in (watched, plain)]))


def measure():
    ours, torchs, leaking, in_one_suite, in_ten_suites, small, large = json.loads(timed("-m", __name__)[1])
    yield "Empty test, against torch._dynamo's class", ours, torchs, "ms", None
    yield "  under pytest, with its own time", *under_pytest(), "ms", None
    yield "Leaking test, against a clean one", leaking, ours, "ms", 2
    yield "Eight idle fixtures, against no plugin", *idle_fixtures(), "ms", 3.5
    watched, plain = json.loads(timed("-m", __name__, "watching")[1])
    yield "Added by watching transformers, against 10 ms", watched - plain, 10, "ms", 1.0
    yield "Time per test at 10,000 tests, against 1,000", in_one_suite, in_ten_suites, "ms", 1.1
    yield "Our memory at 10,000 tests, against 1,000", large, small, "kB", 1.1


if __name__ == "__main__":
    watching() if sys.argv[1:] else child()
