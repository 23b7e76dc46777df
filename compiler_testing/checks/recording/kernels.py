"""Which of torch's own kernels run during a block. The profiler sees them, whichever backend calls them."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import sys
from collections.abc import Collection, Iterator
from typing import Any

import torch

from ..._base.gate import Feature, resolve
from .operators import Operator

_TORCHS = ("aten::", "prims::", "mkldnn::", "mkl::", "onednn::", "quantized::", "_quantized::")
# Besides views, these only allocate, fill, copy, cast or describe a tensor.
_COMPUTE_NOTHING = {
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    *("resize_", "resize_as_", "set_", "zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones"),
    *("full", "full_like", "new_full", "fill_", "zero_", "scalar_tensor", "lift_fresh_copy", "_unsafe_view"),
    *("copy_", "_copy_from", "_copy_from_and_resize", "clone", "to", "_to_copy", "type_as", "contiguous"),
    *("item", "_local_scalar_dense", "is_nonzero", "result_type", "is_same_size", "record_stream"),
    *("_has_compatible_shallow_copy_type", "is_pinned", "pin_memory", "_pin_memory"),
}
_COMPILING = "(dynamo_timed)"
_IS_PROFILING = "torch._C._autograd._profiler_enabled"


_IS_DISPATCHED, _HAS_KERNEL = "torch._C._dispatch_has_kernel", "torch._C._dispatch_has_kernel_for_dispatch_key"
_CONFIG = "torch._C._profiler._ExperimentalConfig"
PROFILING = Feature("assert_no_eager_ops cannot work", [_IS_PROFILING, _IS_DISPATCHED, _HAS_KERNEL, _CONFIG])


def _is_view(overload: Any) -> bool:
    aliases = [given.alias_info for given in overload._schema.arguments[:1] if isinstance(given.type, torch.TensorType)]
    return torch.Tag.inplace_view in overload.tags or any(alias and not alias.is_write for alias in aliases)


def _is_composite(overload: Any) -> bool:
    """Whether an overload has no kernel, but only calls other operators. Rare ones count as such."""
    name, has_kernel = overload.name(), resolve(_HAS_KERNEL)
    has_out = any(given.is_out for given in overload._schema.arguments)
    if has_out or not resolve(_IS_DISPATCHED)(name):  # the second is for TorchScript alone
        return True
    return bool(has_kernel(name, "CompositeImplicitAutograd") and not has_kernel(name, "CPU"))


@functools.cache
def _has_own_kernel(name: str) -> bool:
    if not name.startswith(_TORCHS) or name.removeprefix("aten::") in _COMPUTE_NOTHING:
        return False
    namespace, _, short = name.partition("::")
    packet = getattr(getattr(torch.ops, namespace), short, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return not (any(map(_is_view, overloads)) or (overloads and all(map(_is_composite, overloads))))


def _computing(events: list[Any], allowed: Collection[str]) -> Iterator[str]:
    """Yield the outermost kernels that compute, less those that are allowed or that an allowed operator calls."""
    for event in events:
        names = event.name, Operator(event.name, None, None).plain_name
        if any(name in allowed for name in names) or event.name.endswith(_COMPILING):
            continue
        if _has_own_kernel(event.name):
            yield event.name
        else:
            yield from _computing(event.cpu_children, allowed)


@contextlib.contextmanager
def _without_stderr() -> Iterator[None]:
    """Drop what the profiler prints whenever it starts or stops."""
    sys.stderr.flush()
    saved, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(nowhere, 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
        os.close(nowhere)


def is_profiling() -> bool:
    return bool(resolve(_IS_PROFILING)())


class Kernels:
    """A context manager, which may be entered several times."""

    def __init__(self, allowed: Collection[str] = ()) -> None:
        self._allowed = allowed
        #: How often each operator has computed, by a name such as ``aten::sin``.
        self.counts = collections.Counter[str]()
        #: Whether anything at all has happened in torch.
        self.has_seen_any = False

    def __enter__(self) -> Kernels:
        self._profile = torch.autograd.profiler.profile(experimental_config=resolve(_CONFIG)(profile_all_threads=True))
        with _without_stderr():
            self._profile.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        with _without_stderr():
            self._profile.__exit__(*error)
        events = self._profile.function_events
        self.has_seen_any |= bool(events)
        self.counts.update(_computing([event for event in events if event.cpu_parent is None], self._allowed))
