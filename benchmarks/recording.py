"""The cost of record_compiles(), with the eager backend so that no backend's time dilutes it."""

import contextlib
import statistics
import time

import torch

from compiler_testing import record_compiles


def model(x):
    for _ in range(5):
        x = (x @ x).relu()
    torch._dynamo.graph_break()
    return x.sum()


def one_round(block):
    torch._dynamo.reset()
    compiled, x = torch.compile(model, backend="eager"), torch.ones(2, 2)
    start = time.process_time()
    with block():
        compiled(x), compiled(x.double())
        middle = time.process_time()
        for _ in range(500):
            compiled(x)
        hits = time.process_time() - middle
    return (time.process_time() - start - hits) * 1e3, hits / 500 * 1e6


def measure():
    one_round(record_compiles)
    rounds = [(*one_round(record_compiles), *one_round(contextlib.nullcontext)) for _ in range(40)]
    compiling, hit, plain_compiling, plain_hit = map(statistics.median, zip(*rounds, strict=True))
    yield "Compiling while recorded, against unrecorded", compiling, plain_compiling, "ms", 1.05
    yield "Cache hit while recorded, against unrecorded", hit, plain_hit, "us", 1.02
