"""Copying a model and its inputs together, so that what they share stays shared.

What a function, a hook or a compiled region holds cannot be swapped for a copy. It is used as it is.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from ..._base.blocks import Manager
from . import internals, walk
from .devices import is_elsewhere, moved_copy
from .walk import MODEL
from .wrappers import is_compiled

Memo = dict[int, Any]


class Further(NamedTuple):
    """How a further call differs from the one that it was made from."""

    #: Its name in ``vary``.
    name: str
    #: If not, code that has no graph for the call runs eagerly.
    may_compile: bool = False
    #: Whether a runtime outside Dynamo may raise, as one may for strides that it was not built for.
    may_be_refused: bool = False
    #: By the path of a tensor and a dimension, the size that it has been given.
    sizes: Mapping[tuple[str, int], int] = {}
    #: Is given the roots of the call's state, and surrounds the call.
    around: Callable[[Mapping[str, Any]], Manager] = contextlib.nullcontext


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: How a failure refers to it. The first has no label.
    label: str = ""
    with_gradients: bool = True
    #: None for a call that the user has given.
    further: Further | None = None


@dataclasses.dataclass
class Copies:
    """One run's own callable and arguments."""

    fn: Any
    calls: Sequence[Call]
    #: By the id of each copy that is not a leaf, the leaf that collects its gradient.
    leaves: dict[int, torch.Tensor]
    #: By the id of each copy, the caller's tensor, which has its first values.
    twins: dict[int, torch.Tensor]

    @property
    def state(self) -> dict[str, Any]:
        return {name_of_root(self.fn): self.fn}

    @property
    def roots(self) -> dict[str, Any]:
        return _roots(self.fn, self.calls)


def name_of_root(fn: Any) -> str:
    is_model = isinstance(getattr(fn, "__self__", fn), torch.nn.Module) or isinstance(fn, functools.partial)
    return MODEL if is_model else "fn"


def _roots(fn: Any, calls: Sequence[Call]) -> dict[str, Any]:
    return {"args": [call.args for call in calls], "kwargs": [call.kwargs for call in calls], name_of_root(fn): fn}


def _shared(roots: Mapping[str, Any], everything: list[Any], keeps_regions: bool) -> list[Any]:
    def is_tied(value: Any) -> bool:
        if isinstance(value, torch.Tensor):
            return value.is_leaf and bool(internals.hooks(value))
        is_code = (
            inspect.isfunction(value) or inspect.isbuiltin(value) or isinstance(value, type) or walk.is_kernel(value)
        )
        return is_code or value is roots.get("fn") or (keeps_regions and is_compiled(value))

    def storages(values: list[Any]) -> dict[int, int]:
        plain = [value for value in values if isinstance(value, torch.Tensor) and internals.is_plain(value)]
        return {
            id(tensor): tensor.untyped_storage().data_ptr() for tensor in plain if tensor.is_leaf and tensor.numel()
        }

    tied = walk.reachable({"tied": list(filter(is_tied, everything))})
    in_use, places = set(storages(tied).values()), storages(everything)
    return tied + [value for value in everything if places.get(id(value)) in in_use]


def _view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    base = internals.base_of(tensor)
    if base is None or type(tensor) is not torch.Tensor or tensor.is_conj() or tensor.is_neg():
        return None
    is_alike = (base.dtype, base.requires_grad) == (tensor.dtype, tensor.requires_grad)
    return base if is_alike and internals.is_plain(base) and internals.is_plain(tensor) else None


class _Tensors:
    """Makes one run's copies of tensors, on ``device`` if that is given."""

    def __init__(self, memo: Memo, device: torch.device | None) -> None:
        self._memo, self._device = memo, device
        self.leaves: dict[int, torch.Tensor] = {}
        self.twins: dict[int, torch.Tensor] = {}

    def _is_moved(self, tensor: torch.Tensor) -> bool:
        return self._device is not None and is_elsewhere(tensor, self._device)

    def _detached(self, tensor: torch.Tensor) -> torch.Tensor:
        """Make a detached copy.

        ``deepcopy`` keeps the strides and the sharing of plain tensors, but not of parameters.
        """
        if self._device is not None and self._is_moved(tensor):
            return moved_copy(tensor, self._device)
        return copy.deepcopy(tensor.detach(), self._memo) if internals.is_plain(tensor) else tensor.detach().clone()

    def _new(self, tensor: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor
        primal, tangent = forward_ad.unpack_dual(tensor)
        if tangent is not None:
            own = self._detached(primal).requires_grad_(tensor.requires_grad)
            result = forward_ad.make_dual(own, self._detached(tangent))
            self.leaves[id(result)] = own
        elif (base := _view_base(tensor)) is not None:
            whole = self.copy(base)
            offset = tensor.storage_offset() - base.storage_offset() + whole.storage_offset()
            result = whole.as_strided(tensor.shape, tensor.stride(), offset)
            self.leaves[id(result)] = self.leaves.get(id(whole), whole)
        elif not tensor.is_leaf:
            leaf = tensor.detach().to(self._device if self._is_moved(tensor) else None, copy=True).requires_grad_()
            can_keep_strides = internals.is_plain(tensor) and 0 not in tensor.stride()
            result = self._detached(tensor).copy_(leaf) if can_keep_strides else leaf.clone()
            self.leaves[id(result)] = leaf
        elif type(tensor) is torch.nn.Parameter:
            result = torch.nn.Parameter(self._detached(tensor), tensor.requires_grad)
        elif type(tensor) is torch.Tensor or tensor.is_nested or self._is_moved(tensor):
            result = self._detached(tensor).requires_grad_(tensor.requires_grad)
        else:
            result = copy.deepcopy(tensor, self._memo)
        return result

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in self._memo:
            return self._memo[id(tensor)]  # type: ignore[no-any-return]
        result = self._memo[id(tensor)] = self._new(tensor)
        self.twins[id(result)] = tensor.detach()
        if tensor.is_leaf and tensor.grad is not None:
            result.grad = self.copy(tensor.grad)
        if internals.is_plain(tensor):  # mark_dynamic and its kin are attributes
            vars(result).update(copy.deepcopy(vars(tensor), self._memo))
        return result


def with_tensors(call: Call, new: Memo, is_shared: Callable[[str, Any], bool]) -> Call:
    """Copy the arguments of a call, with new tensors in the place of some, which are given by their ids."""
    found = list(walk.edges({"args": call.args, "kwargs": call.kwargs}, is_leaf=is_shared))
    memo = {id(value): value for path, value in found if is_shared(path, value) or type(value) is torch.nn.Parameter}
    tensors = _Tensors(memo := memo | new, None)
    with torch.enable_grad():
        for _, value in found:
            if isinstance(value, torch.Tensor):
                tensors.copy(value)
    args, kwargs = _deep_copy("args", call.args, memo), _deep_copy("kwargs", call.kwargs, memo)
    return call._replace(args=args, kwargs=kwargs)


def _deep_copy(name: str, value: Any, memo: Memo) -> Any:
    try:
        return copy.deepcopy(value, memo)
    except RecursionError:
        raise walk.too_deep(name) from None
    except Exception as error:
        raise TypeError(
            f"The {name} cannot be copied ({error!r}), and each side needs a copy of its own. Remove the "
            "part that cannot be, such as a lock or an open file, or give its class a __deepcopy__."
        ) from error


class Copier:
    """Copies a callable and its calls. With ``keeps_regions``, modules that are compiled on their own stay so."""

    def __init__(self, fn: Any, calls: Sequence[Call], keeps_regions: bool = False) -> None:
        self._fn, self._calls = fn, calls
        roots = _roots(fn, calls)
        everything = self.everything = walk.reachable(roots)
        self._tensors = [value for value in everything if isinstance(value, torch.Tensor)]
        #: The objects that stay the caller's own, and have to be put back.
        self.shared = _shared(roots, everything, keeps_regions)
        #: The types of the devices that the tensors are on.
        self.devices = frozenset(tensor.device.type for tensor in self._tensors)

    def copy(self, device: torch.device | None = None, with_fn: bool = True) -> Copies:
        fn = self._fn if with_fn else None
        roots = _roots(fn, self._calls)
        memo: Memo = {id(value): value for value in self.shared}
        for call in self._calls:
            for argument in (*call.args, *call.kwargs.values()):
                if isinstance(argument, torch.Tensor) and not argument.is_leaf:
                    memo.pop(id(argument), None)  # a run must not write to the caller's graph, or free it
        tensors = _Tensors(memo, device)
        with torch.enable_grad():
            for tensor in self._tensors if with_fn else walk.tensors(roots):
                if not torch.nn.parameter.is_lazy(tensor):
                    tensors.copy(tensor)
        copied = {name: _deep_copy(name, value, memo) for name, value in roots.items()}
        calls = [
            call._replace(args=args, kwargs=kwargs)
            for call, args, kwargs in zip(self._calls, copied["args"], copied["kwargs"], strict=True)
        ]
        return Copies(copied[name_of_root(fn)], calls, tensors.leaves, tensors.twins)
