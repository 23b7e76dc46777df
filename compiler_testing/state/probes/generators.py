"""The random number generators on the host. Drawing from one is no leak, so none is reported."""

from __future__ import annotations

import random
import sys
from typing import Any

import torch

from ..model import Probe


def _numpy_random() -> Any:
    numpy = sys.modules.get("numpy")
    return numpy and numpy.random


def seed_all(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    if numpy_random := _numpy_random():
        numpy_random.seed(seed % 2**32)


def _set_torch(value: tuple[int, torch.Tensor]) -> None:
    seed, state = value
    if torch.default_generator.initial_seed() != seed:
        torch.manual_seed(seed)  # replaces the seed that waits for an accelerator to start
    torch.default_generator.set_state(state)


def _numpy() -> Any:
    numpy_random = _numpy_random()
    return numpy_random and (numpy_random.get_bit_generator(), numpy_random.get_state(legacy=False))


def _set_numpy(value: Any) -> None:
    if value:
        numpy_random = _numpy_random()
        if numpy_random.get_bit_generator() is not value[0]:
            numpy_random.set_bit_generator(value[0])
        numpy_random.set_state(value[1])


GENERATORS = [
    Probe(
        "torch's CPU generator",
        lambda: (torch.default_generator.initial_seed(), torch.default_generator.get_state()),
        _set_torch,
    ),
    Probe("Python's random module", random.getstate, random.setstate),
    Probe("NumPy's global generator", _numpy, _set_numpy),
]
