"""A noted call: a copy of its callable and arguments as they were on entry, and what tells it from other calls."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import types
import warnings
import zlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import NonCallableMock

import torch

from ..._base.blocks import Manager
from ...isolation.door import saved_generators
from ..comparison import internals, walk
from ..comparison.copying import Call, Copier
from ..comparison.variations import present_modes
from .noting import Target

MAX_BYTES = 2**26

_MAX_ITEMS = 4


class Unusable(Exception):
    """A call cannot be checked. The message says why."""


def _trait(value: Any) -> Any:
    """Reduce a value to what may lead the code another way. Sizes and numbers are left to ``vary``."""
    if isinstance(value, torch.Tensor):
        return str(value.dtype), value.device.type, value.requires_grad
    if type(value) in (list, tuple):
        return sorted({repr(_trait(item)) for item in value[:_MAX_ITEMS]})
    is_option = type(value) in (bool, type(None), torch.dtype) or isinstance(value, enum.Enum)
    return repr(value) if is_option or (type(value) is str and value.isidentifier()) else type(value).__name__


def variant_of(target: Target) -> str:
    """Return a short code for the dtypes, the gradients, the training mode and the options of a call."""
    owner = getattr(target.fn, "__self__", target.fn)
    attributes = {} if isinstance(owner, type) else getattr(owner, "__dict__", {})
    options = {name: value for name, value in attributes.items() if type(value) in (bool, str) and name[0] != "_"}
    traits = [(name, _trait(value)) for name, value in [*enumerate(target.call.args), *target.call.kwargs.items()]]
    traits += [(name, _trait(options[name])) for name in sorted(options)]
    traits.append(("gradients", torch.is_grad_enabled()))
    return f"{zlib.crc32(repr(traits).encode()):08x}"


def has_tensor(*values: Any) -> bool:
    return bool(walk.tensors({"": [value for value in values if not callable(value)]}))


@dataclasses.dataclass
class Sample:
    fn: Any
    call: Call
    #: Gives the grad mode and the autocast that the call had.
    modes: Callable[[], Manager]
    default_dtype: torch.dtype
    size: int

    @classmethod
    def of(cls, target: Target) -> Sample:
        """Copy a call that is starting, in a way that its test cannot notice."""
        generators, owner = saved_generators(), getattr(target.fn, "__self__", None)
        is_method = not isinstance(owner, torch.nn.Module | type | None)  # whose object a comparison would not copy
        try:
            with warnings.catch_warnings(), torch.inference_mode(False):
                warnings.simplefilter("ignore")
                copier = Copier(None if is_method else target.fn, [target.call, Call((owner,) * is_method, {})])
                size = _size_of(copier)
                copies = copier.copy()
        except (TypeError, ValueError) as error:
            raise Unusable(str(error)) from None
        finally:
            generators.restore()
        fn = types.MethodType(target.fn.__func__, *copies.calls[1].args) if is_method else copies.fn
        return cls(fn, copies.calls[0], present_modes(copier.devices), torch.get_default_dtype(), size)

    @contextlib.contextmanager
    def surroundings(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self.default_dtype)
            stack.enter_context(self.modes())
            yield


def _size_of(copier: Copier) -> int:
    """Count the bytes that a copy would take, and refuse a call that is too large or no real one."""
    if any(issubclass(type(value), NonCallableMock) for value in copier.everything):
        raise Unusable("its calls use mocks")
    shared = set(map(id, copier.shared))
    own = [value for value in copier.everything if isinstance(value, torch.Tensor) and id(value) not in shared]
    if any(map(internals.has_no_values, own)):
        raise Unusable("its tensors have no values")
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in own if internals.is_plain(t)}
    size = sum(storages.values())
    if size > MAX_BYTES:
        raise Unusable(f"a copy would take {size / 2**20:.0f} MB, and the limit is {MAX_BYTES // 2**20} MB")
    return size
