"""The random number generators. Drawing numbers is no leak, so generators are never reported.

An unseeded generator would start from new entropy in a new process. It gets a seed that is derived from the run's
seed and is as long as a seed from the system, so that the generator still counts as unseeded.
"""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable
from random import getstate, seed, setstate
from typing import Any, NamedTuple

import torch
from torch import default_generator

from ..._base import twister
from ..._base.values import same
from ..row import Policy, Row
from . import device_generators

_CHOSEN_BELOW = 2**40  # a seed from the system has 64 random bits, or in NumPy 128


class _TorchState(NamedTuple):
    seed: int
    state: torch.Tensor
    waiting: list[tuple[Any, dict[str, Any]]]  # the seeds that wait for an accelerator to start

    @property
    def seeding(self) -> object:
        """A value that each ``torch.manual_seed`` changes, for as long as no accelerator has started."""
        return self.seed, self.waiting

    @property
    def is_unseeded(self) -> bool:
        calls = [entry[0] for _, fields in self.waiting for entry in fields.values() if isinstance(entry, tuple)]
        given = [cell.cell_contents for call in calls for cell in getattr(call, "__closure__", None) or ()]
        return self.seed >= _CHOSEN_BELOW and self.seed not in given


def _copy(fields: dict[str, Any]) -> dict[str, Any]:
    """Copy the fields of a queue, which changes its list of calls in place."""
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


def _reseed_torch(text: str) -> None:
    default_generator.manual_seed(twister.derive(text, bits=64))


def _reseed_python(text: str) -> None:
    seed(twister.derive(text, twister.KEY_BITS))
    twister.note_unseeded(getstate()[1])


class _NumPyState(NamedTuple):
    #: The bit generator, which a test may replace. None before NumPy 1.24, which does not expose it.
    bits: Any
    state: Any
    is_unseeded: bool


class _NumPy:
    """NumPy's global generator, accessed through the original functions, so that a test's mocks are not called."""

    def __init__(self, module: Any) -> None:
        self._get_state, self._set_state, self.seed = module.get_state, module.set_state, module.seed
        self._get_bits = getattr(module, "get_bit_generator", lambda: None)
        self._set_bits: Any = getattr(module, "set_bit_generator", None)
        self._has_guessed = self._has_warned = False

    def get(self) -> _NumPyState:
        bits = self._get_bits()
        entropy = getattr(getattr(bits, "_seed_seq", None), "entropy", None)  # numpy.random.seed() drops it
        return _NumPyState(bits, self._get_state(legacy=False), isinstance(entropy, int) and entropy >= _CHOSEN_BELOW)

    def set(self, value: _NumPyState) -> None:
        bits = value.bits
        if value.is_unseeded and bits._seed_seq is None:  # only a new bit generator looks unseeded again
            bits = type(bits)()
        if self._get_bits() is not bits:
            self._set_bits(bits)
        elif self._has_guessed and not self._has_warned and not same(self.get(), value):
            self._has_warned = True
            message = (
                "compiler_testing: this NumPy has no get_bit_generator, so its generator is taken for seeded, and "
                "each test gets the same numbers from it. Install NumPy 1.24 or later."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        self._set_state(value.state)

    def is_unseeded(self, value: _NumPyState) -> bool:
        self._has_guessed = value.bits is None
        return value.is_unseeded

    def reseed(self, text: str) -> None:
        kind: Any = type(self._get_bits())
        if kind.__name__ == "MT19937":  # making a new one would take a tenth of an empty test's time
            self._set_state(("MT19937", twister.words_for(text), 624))
        else:
            self._set_bits(kind(twister.derive(text, bits=128)))


@functools.cache
def _numpy() -> _NumPy | None:
    """Find NumPy, which torch has imported if it is there. It is looked up once, so a test's stub is not used."""
    numpy = sys.modules.get("numpy")
    return _NumPy(numpy.random) if numpy and hasattr(vars(numpy).get("ndarray"), "__array_ufunc__") else None


def _if_numpy(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *value: _numpy() and method(_numpy(), *value)


def _generator(name: str, get: Any, put: Any, is_unseeded: Any, reseed: Any, api: str) -> Row:
    return Row(name, get, put, Policy.RESEED, is_unseeded=is_unseeded, reseed=reseed, api=api)


TORCH = _generator(
    "torch's CPU generator", _get_torch, _set_torch, lambda value: value.is_unseeded, _reseed_torch, "torch.manual_seed"
)
PYTHON = _generator(
    "Python's random module",
    getstate,
    setstate,
    lambda value: twister.is_unseeded(value[1]),
    _reseed_python,
    "random.seed",
)
NUMPY = _generator(
    "NumPy's global generator",
    _if_numpy(_NumPy.get),
    _if_numpy(_NumPy.set),
    _if_numpy(_NumPy.is_unseeded),
    _if_numpy(_NumPy.reseed),
    "numpy.random.seed",
)
DEVICES = _generator(
    "each accelerator's generators",
    device_generators.get,
    device_generators.put,
    lambda _: _get_torch().is_unseeded,
    device_generators.reseed,
    "torch.cuda.manual_seed_all",
)
GENERATORS = [TORCH, PYTHON, NUMPY, DEVICES]
#: The function that gives each generator a chosen seed. torch's function seeds the accelerators too.
SEEDERS: dict[Row, Callable[[int], object]] = {
    TORCH: lambda number: torch.manual_seed(number),
    PYTHON: seed,
    NUMPY: _if_numpy(lambda numpy, number: numpy.seed(number % 2**32)),
}
