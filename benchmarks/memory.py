"""The peak memory of a passing comparison, on top of the model and as a multiple of its size. Needs Linux.

Run: python -m benchmarks.memory
"""

import multiprocessing
import pathlib
import re
from concurrent.futures import ProcessPoolExecutor

import torch

from compiler_testing import assert_export_matches_eager, assert_matches_eager

WIDTH, LAYERS = 4096, 4
CASES = {
    "no_grad": {"is_training": False},
    "no_grad, three calls": {"is_training": False, "calls": 3},
    "no_grad, model in a closure": {"is_training": False, "is_held": True},
    "no_grad, export": {"is_training": False, "is_export": True},
    "with gradients": {},
    "with gradients, Inductor": {"backend": "inductor"},
    "with gradients, model in a closure": {"is_held": True},
    "with gradients, export": {"is_export": True},
    "with gradients, three calls": {"calls": 3},
}


def resident(key):
    return 1024 * int(re.search(rf"{key}:\s+(\d+)", pathlib.Path("/proc/self/status").read_text())[1])


def check(model, calls=1, backend="aot_eager", is_held=False, is_export=False):
    first, *others = [(torch.randn(2, model[0].in_features),) for _ in range(calls)]
    if is_export:
        assert_export_matches_eager(model, first, also=others)
    else:
        assert_matches_eager((lambda x: model(x)) if is_held else model, first, also=others, backend=backend)


def make(width):
    layers = [(torch.nn.Linear(width, width, bias=False), torch.nn.Tanh()) for _ in range(LAYERS)]
    return torch.nn.Sequential(*(module for pair in layers for module in pair))


def peak(is_training=True, **options):
    torch.set_grad_enabled(is_training)
    check(make(8), **options)  # for the imports
    model = make(WIDTH)
    before = resident("VmRSS")
    check(model, **options)
    return (resident("VmHWM") - before) / sum(parameter.nbytes for parameter in model.parameters())


if __name__ == "__main__":
    for name, options in CASES.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(f"{name:<40}{pool.submit(peak, **options).result():.1f}", flush=True)
