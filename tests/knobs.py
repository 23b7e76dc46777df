"""The state that a random suite changes and logs. This file is copied into each suite."""

import contextlib
import json
import logging
import os
import sys
import threading
from unittest import mock

import pytest
import torch
import torch._dynamo
import torch._inductor.config as inductor

dynamo, log, relu = torch._dynamo.config, logging.getLogger("app.part"), torch.nn.functional.relu


@contextlib.contextmanager
def swap(get, put, value):
    old = get()
    put(value)
    try:
        yield
    finally:
        put(old)


@contextlib.contextmanager
def closing(start, stop):
    thing = start()
    try:
        yield
    finally:
        stop(thing)


@contextlib.contextmanager
def monkey(method, *args):
    with pytest.MonkeyPatch.context() as patch:
        getattr(patch, method)(*args)
        yield


def start_thread():
    stop = threading.Event()
    thread = threading.Thread(target=stop.wait, daemon=True, name="knob")
    thread.start()
    return stop, thread


def numbered(n):
    def fake(*args, **kwargs):
        return relu(*args, **kwargs)

    fake.n = n
    return fake


hooks = torch.nn.modules.module
KNOBS = {  # name: (read, a context manager that sets it from a number)
    "dtype": (
        torch.get_default_dtype,
        lambda n: swap(torch.get_default_dtype, torch.set_default_dtype, [torch.float64, torch.float32][n % 2]),
    ),
    "grad": (torch.is_grad_enabled, lambda n: [torch.no_grad, torch.enable_grad][n % 2]()),
    "deterministic": (
        torch.are_deterministic_algorithms_enabled,
        lambda n: swap(torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, n % 2 == 0),
    ),
    "benchmark": (
        lambda: torch.backends.cudnn.benchmark,
        lambda n: swap(
            lambda: torch.backends.cudnn.benchmark,
            lambda on: setattr(torch.backends.cudnn, "benchmark", on),
            n % 2 == 0,
        ),
    ),
    "anomaly": (torch.is_anomaly_enabled, lambda n: torch.autograd.set_detect_anomaly(n % 2 == 0)),
    "autocast": (lambda: torch.is_autocast_enabled("cpu"), lambda n: torch.autocast("cpu", enabled=n % 2 == 0)),
    "device": (torch.get_default_device, lambda n: torch.device(["meta", "cpu"][n % 2])),
    "limit": (lambda: dynamo.recompile_limit, lambda n: dynamo.patch(recompile_limit=20 + n)),
    "scalars": (lambda: dynamo.capture_scalar_outputs, lambda n: dynamo.patch(capture_scalar_outputs=n % 2 == 0)),
    "verbose": (lambda: dynamo.verbose, lambda n: mock.patch.object(dynamo, "verbose", n % 2 == 0)),
    "fusion": (lambda: inductor.max_fusion_size, lambda n: inductor.patch(max_fusion_size=100 + n)),
    "unroll": (
        lambda: inductor.unroll_reductions_threshold,
        lambda n: inductor.patch({"unroll_reductions_threshold": 20 + n}),
    ),
    "variable": (lambda: os.environ.get("APP_A"), lambda n: monkey("setenv", "APP_A", str(n))),
    "relu": (
        lambda: getattr(torch.nn.functional.relu, "n", None),
        lambda n: mock.patch("torch.nn.functional.relu", numbered(n)),
    ),
    "level": (lambda: log.level, lambda n: swap(lambda: log.level, log.setLevel, 1 + n)),
    "recursion": (sys.getrecursionlimit, lambda n: swap(sys.getrecursionlimit, sys.setrecursionlimit, 3000 + n)),
    "module": (
        lambda: getattr(sys.modules.get("app_fake"), "n", None),
        lambda n: monkey("setitem", sys.modules, "app_fake", mock.Mock(n=n)),
    ),
    "hook": (lambda: len(hooks._global_forward_hooks), lambda n: hooks.register_module_forward_hook(lambda *_: None)),
    "path": (
        lambda: [part for part in sys.path if part.startswith("/app")],
        lambda n: closing(
            lambda: sys.path.append(f"/app{n}"), lambda _: sys.path.pop(-1 - sys.path[::-1].index(f"/app{n}"))
        ),
    ),
    "thread": (
        lambda: sum(thread.name == "knob" for thread in threading.enumerate()),
        lambda n: closing(start_thread, lambda pair: (pair[0].set(), pair[1].join())),
    ),
}
abandoned = []


def use(name, n):
    return KNOBS[name][1](n)


def enter(name, n):
    stack = contextlib.ExitStack()
    stack.enter_context(use(name, n))
    return stack.close


def leak(name):
    see("leak")
    abandoned.append(enter(name, 50))


def see(label):
    with open(os.path.join(os.path.dirname(__file__), "seen.log"), "a") as file:
        print(label, json.dumps({name: str(read()) for name, (read, _) in KNOBS.items()}), file=file)
