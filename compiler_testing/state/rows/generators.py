"""The random number generators. Drawing from one is no leak, so none is reported.

One that was seeded goes back to where it was. One that nobody seeded would start from new entropy
in a new process, so it gets new entropy.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from random import getstate, seed, setstate
from typing import Any, NamedTuple

import torch
from torch import default_generator

from ..._base import twister
from . import device_generators
from .saved_generators import Generator

_MT19937_BYTES = 4 * (624 + 1)  # the key and the position
_CHOSEN_BELOW = 2**40  # a seed from the system has 64 random bits, or in NumPy 128


class _TorchState(NamedTuple):
    seed: int
    state: torch.Tensor
    waiting: list[tuple[Any, dict[str, Any]]]  # the seeds that wait for an accelerator to start

    @property
    def is_unseeded(self) -> bool:
        calls = [entry[0] for _, fields in self.waiting for entry in fields.values() if isinstance(entry, tuple)]
        given = [cell.cell_contents for call in calls for cell in getattr(call, "__closure__", None) or ()]
        return self.seed >= _CHOSEN_BELOW and self.seed not in given


def _copy(fields: dict[str, Any]) -> dict[str, Any]:
    """A queue changes its list of calls in place."""
    return fields | {"call_order": list(fields.get("call_order", ()))}


def _get_torch() -> _TorchState:
    waiting = [(queue, _copy(vars(queue))) for queue in device_generators.seed_trackers()]
    return _TorchState(default_generator.initial_seed(), default_generator.get_state(), waiting)


def _set_torch(value: _TorchState) -> None:
    if default_generator.initial_seed() != value.seed:
        device_generators.seed_unstarted_plugin(value.seed)
    for queue, fields in value.waiting:
        if vars(queue) != fields:
            vars(queue).update(_copy(fields))
    default_generator.set_state(value.state)


def _renew_torch(value: _TorchState) -> bool:
    if not value.is_unseeded:
        return False
    _set_torch(value)
    default_generator.seed()
    return True


def _renew_devices(saved: Any) -> bool:
    device_generators.put(saved)
    if _get_torch().is_unseeded:
        device_generators.renew_unseeded()
    return True


def _renew_python(value: Any) -> bool:
    if not twister.is_unseeded(value[1]):
        return False
    seed()
    twister.note_unseeded(getstate()[1])
    return True


class _NumPyState(NamedTuple):
    bits: Any
    raw: bytes | None
    state: Any
    is_unseeded: bool


@functools.lru_cache(maxsize=1)  # which also keeps the generator, and so its memory, alive
def _raw_state(twister: Any) -> Any:
    return (ctypes.c_char * _MT19937_BYTES).from_address(twister.ctypes.state_address)


class _NumPy:
    """NumPy takes 50 us to give or take its state, so a look at the raw bytes first tells if it has moved."""

    def __init__(self, module: Any) -> None:
        self.get_bits, self.set_bits = module.get_bit_generator, module.set_bit_generator
        self.get_state, self.set_state = module.get_state, module.set_state
        self.seed, self.twister = module.seed, module.MT19937
        self._last = _NumPyState(None, None, None, False)

    def get(self) -> _NumPyState:
        bits, last = self.get_bits(), self._last
        raw = _raw_state(bits).raw if type(bits) is self.twister else None
        # A spare Gaussian is kept outside those bytes, and can be drawn without changing them.
        if raw is None or bits is not last.bits or raw != last.raw or last.state["has_gauss"]:
            entropy = getattr(bits._seed_seq, "entropy", None)  # numpy.random.seed() drops it
            is_unseeded = isinstance(entropy, int) and entropy >= _CHOSEN_BELOW
            self._last = _NumPyState(bits, raw, self.get_state(legacy=False), is_unseeded)
        return self._last

    def set(self, value: _NumPyState) -> None:
        if self.get() is value:
            return
        if value.is_unseeded and value.bits._seed_seq is None:  # only a new one can show again that it is unseeded
            value = value._replace(bits=type(value.bits)())
        if self.get_bits() is not value.bits:
            self.set_bits(value.bits)
        self.set_state(value.state)
        self._last = value

    def renew(self, value: _NumPyState) -> bool:
        if value.is_unseeded:
            self.set_bits(type(value.bits)())
        return value.is_unseeded


@functools.cache
def _numpy() -> _NumPy | None:
    """torch has imported NumPy if it is there. It is looked up once, so a stub that a test puts in is not used."""
    numpy = sys.modules.get("numpy")
    return _NumPy(numpy.random) if numpy and hasattr(vars(numpy).get("ndarray"), "__array_ufunc__") else None


def load() -> None:
    _numpy()


def seed_all(number: int) -> None:
    torch.manual_seed(number)
    seed(number)
    if numpy := _numpy():
        numpy.seed(number % 2**32)


def _if_numpy(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *value: _numpy() and method(_numpy(), *value)


GENERATORS = [
    Generator("torch's CPU generator", _get_torch, _set_torch, _renew_torch, api="torch.manual_seed"),
    Generator("Python's random module", getstate, setstate, _renew_python, api="random.seed"),
    Generator(
        "NumPy's global generator",
        _if_numpy(_NumPy.get),
        _if_numpy(_NumPy.set),
        _if_numpy(_NumPy.renew),
        api="numpy.random.seed",
    ),
    Generator(
        "each accelerator's generators",
        device_generators.get,
        device_generators.put,
        _renew_devices,
        api="torch.cuda.manual_seed_all",
    ),
]
