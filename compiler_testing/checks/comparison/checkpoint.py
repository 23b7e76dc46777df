"""Putting the user's own objects back as they were."""

from __future__ import annotations

import contextlib
import copy
import inspect
import operator
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from ..._base.gate import patched_config
from ..._base.introspection import is_foreign
from ..._base.patching import patched
from ..._base.values import CONTAINERS, is_array, refill, same
from ...isolation.door import undoing_state
from . import internals, walk

Step = Callable[[], object]


def _restore_container(container: Any, contents: Any) -> None:
    def flat(value: Any) -> list[Any]:
        return [*value, *value.values()] if isinstance(value, dict) else list(value)

    now, before = flat(container), flat(contents)
    if len(now) != len(before) or not all(map(operator.is_, now, before)):
        refill(container, contents)


def _saved_container(container: Any) -> Step:
    return partial(_restore_container, container, copy.copy(container))


def _bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _restore_storage(storage: torch.UntypedStorage, saved: torch.Tensor) -> None:
    """Write the bytes back below the tensors, so that the caller's graphs stay valid.

    Memory that is unchanged may be read-only.
    """
    if storage.nbytes() < len(saved):
        storage.resize_(len(saved))
    now = _bytes(storage)[: len(saved)]
    if not torch.equal(now.to(saved.device), saved):
        now.copy_(saved)


def _restore_storageless(tensor: torch.Tensor, saved: torch.Tensor) -> None:
    if not same(tensor.detach().cpu(), saved):
        tensor.data = saved.to(tensor.device)


class _Memory:
    """The saved bytes of storages. They wait on the CPU, unless a twin that nothing will write to has them already."""

    def __init__(self, twins: Mapping[int, torch.Tensor]) -> None:
        self._given = twins
        self._saved: dict[int, tuple[torch.UntypedStorage, torch.Tensor]] = {}
        #: By the id of each tensor, its saved values.
        self.twins: dict[int, torch.Tensor] = {}

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        now, twin = _bytes(tensor.untyped_storage()), self._given.get(id(tensor))
        if twin is not None and internals.is_plain(twin) and same(_bytes(twin.untyped_storage()), now):
            return _bytes(twin.untyped_storage())
        return now.to("cpu", copy=True)

    def save(self, tensor: torch.Tensor) -> Iterator[Step]:
        storage = tensor.untyped_storage()
        if id(storage) not in self._saved:
            self._saved[id(storage)] = storage, self._copy(tensor)
            yield partial(_restore_storage, *self._saved[id(storage)])
        saved = self._saved[id(storage)][1]
        if tensor.numel() and len(saved):
            twin = torch.empty(0, dtype=tensor.dtype, device=saved.device)
            self.twins[id(tensor)] = twin.set_(
                saved.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
            )


def _restore_values(tensor: torch.Tensor, saved: torch.Tensor) -> None:
    with torch.no_grad():
        tensor.copy_(saved)


def _saved_tensor(tensor: torch.Tensor, memory: _Memory) -> Iterator[Step]:
    if torch.nn.parameter.is_lazy(tensor):
        raise ValueError("The model has lazy parameters. Call it once to create them, and then pass it.")
    is_leaf, requires_grad, base = tensor.is_leaf, tensor.requires_grad, internals.base_of(tensor)
    grad = tensor.grad if is_leaf or tensor.retains_grad else None

    def restore_autograd() -> None:
        if is_leaf and not tensor.is_leaf and base is None:
            tensor.detach_()
        if tensor.is_leaf and tensor.requires_grad != requires_grad:
            tensor.requires_grad = requires_grad
        if tensor.is_leaf or tensor.retains_grad:
            tensor.grad = grad

    if internals.is_plain(tensor):
        yield from memory.save(tensor)
        yield partial(setattr, tensor, "data", tensor.data)
        yield internals.saved_version(tensor)
    elif internals.is_storageless(tensor):
        yield partial(_restore_storageless, tensor, tensor.detach().cpu())
    elif inner := internals.inner_tensors(tensor):
        for part in inner.values():
            if isinstance(part, torch.Tensor):
                yield from _saved_tensor(part, memory)
    elif tensor.is_sparse or (tensor.is_nested and tensor.is_contiguous()):
        yield partial(_restore_values, tensor.data, tensor.detach().clone())
    if grad is not None:
        yield from _saved_tensor(grad, memory)
    yield restore_autograd


def _restore_array(array: Any, saved: Any) -> None:
    if not same(array, saved):
        array[...] = saved


def _restore_attributes(owner: Any, saved: dict[str, Any], read: Callable[[Any], dict[str, Any]]) -> None:
    now = read(owner)
    setter = setattr if isinstance(owner, type) else object.__setattr__  # the instance may be frozen
    for name in now.keys() - saved.keys():
        delattr(owner, name)
    for name, value in saved.items():
        if name not in now or now[name] is not value:
            setter(owner, name, value)


def _filled_slots(value: Any) -> dict[str, Any]:
    return {name: getattr(value, name) for name in walk.slots(value) if hasattr(value, name)}


def _saved_instance(value: Any) -> Iterator[Step]:
    if hasattr(value, "__dict__"):
        yield _saved_container(vars(value))
    if walk.slots(value):
        yield partial(_restore_attributes, value, _filled_slots(value), _filled_slots)
    if isinstance(value, torch.nn.Module):
        yield from map(_saved_container, internals.module_tables(value))


def _saved_function(fn: Any) -> Iterator[Step]:
    for _, namespace, name in walk.global_variables(fn):
        yield partial(operator.setitem, namespace, name, namespace[name])
    if not is_foreign(fn.__globals__.get("__name__")):
        yield _saved_container(vars(fn))
        yield from (partial(setattr, cell, "cell_contents", cell.cell_contents) for cell in walk.closure(fn).values())


def _saved(value: Any, memory: _Memory) -> Iterator[Step]:
    if isinstance(value, torch.Tensor):
        yield from _saved_tensor(value, memory)
    elif isinstance(value, torch.Generator):
        yield partial(value.set_state, value.get_state())
    elif type(value) is random.Random:
        yield partial(value.setstate, value.getstate())
    elif type(value).__module__ == "numpy.random._generator":
        yield partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif type(value).__name__ == "RandomState" and type(value).__module__.startswith("numpy."):
        yield partial(value.set_state, value.get_state())
    elif is_array(value) and hasattr(value, "flags"):
        yield partial(_restore_array, value, value.copy())
    elif type(value).__module__ in ("builtins", "collections") and isinstance(value, (*CONTAINERS, deque)):
        yield _saved_container(value)
    elif inspect.isfunction(value):
        yield from _saved_function(value)
    elif walk.is_users_class(value):
        yield partial(_restore_attributes, value, walk.class_attributes(value), walk.class_attributes)
    elif walk.has_own_attributes(value):
        yield from _saved_instance(value)
        if isinstance(value, list | dict) and walk.is_users(type(value).__module__):
            yield partial(_restore_container, value, list(value) if isinstance(value, list) else dict(value))


class Checkpoint:
    """The contents of some tensors, containers, instances and functions at one moment."""

    def __init__(self, values: Iterable[Any], twins: Mapping[int, torch.Tensor] | None = None) -> None:
        memory = _Memory(twins or {})
        self._steps = [step for value in values for step in _saved(value, memory)]
        #: By the id of each tensor, one that has its saved values.
        self.twins = memory.twins

    @classmethod
    def of_all_in(cls, roots: Mapping[str, Any], twins: Mapping[int, torch.Tensor] | None = None) -> Checkpoint:
        return cls(walk.reachable(roots), twins)

    def restore(self) -> None:
        with contextlib.ExitStack() as stack:  # so that one step that fails does not stop the others
            for step in reversed(self._steps):
                stack.callback(step)


@contextlib.contextmanager
def repeatable(
    checkpoint: Checkpoint,
    keeps_graphs: bool = False,
    on_leaks: Callable[[list[Any]], None] | None = None,
    as_shipped: bool = False,
) -> Iterator[None]:
    """Compile from nothing, with eager's random numbers, and leave torch and the user's objects as they were found."""
    config = {} if as_shipped else {"torch._inductor.config.fallback_random": True}
    if keeps_graphs:
        config["torch._functorch.config.donated_buffer"] = False
    try:
        with undoing_state(on_leaks), patched_config(config), patched(internals.UNTIMED_GUARDS.patches):
            yield
    finally:
        checkpoint.restore()
