"""The random number generators on the host. Drawing from one is no leak, so none is reported."""

from __future__ import annotations

import ctypes
import random
import sys
from typing import Any

import torch

from ..model import Probe

_MT19937_BYTES = 4 * (624 + 1)  # the key and the position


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


class _NumPy:
    """NumPy takes 50 us to give or take its state, so a look at the raw bytes first tells if it has moved."""

    def __init__(self) -> None:
        self._last: tuple[Any, bytes | None, Any] = (None, None, None)

    def get(self) -> Any:
        if not (numpy_random := _numpy_random()):
            return None
        bits = numpy_random.get_bit_generator()
        known = type(bits) is numpy_random.MT19937
        raw = ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES) if known else None
        last_bits, last_raw, last_state = self._last
        # A spare Gaussian is kept outside those bytes, and can be drawn without changing them.
        if raw is None or bits is not last_bits or raw != last_raw or last_state["has_gauss"]:
            self._last = bits, raw, numpy_random.get_state(legacy=False)
        return self._last

    def set(self, value: Any) -> None:
        if value and self.get() is not value:
            bits, _, state = self._last = value
            if _numpy_random().get_bit_generator() is not bits:
                _numpy_random().set_bit_generator(bits)
            _numpy_random().set_state(state)


_numpy = _NumPy()

GENERATORS = [
    Probe(
        "torch's CPU generator",
        lambda: (torch.default_generator.initial_seed(), torch.default_generator.get_state()),
        _set_torch,
    ),
    Probe("Python's random module", random.getstate, random.setstate),
    Probe("NumPy's global generator", _numpy.get, _numpy.set),
]
