"""Copying a model and its inputs together, so that what they share stays shared.

What a function, a hook or a compiled region holds cannot be swapped for a copy. It is used as it is.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from . import internals, walk
from .wrappers import is_compiled

Memo = dict[int, Any]


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: How a failure refers to it. The first has no label.
    label: str = ""


@dataclasses.dataclass
class Copies:
    """One run's own callable and arguments."""

    fn: Any
    calls: Sequence[Call]
    #: The objects that are the caller's own, and have to be put back.
    shared: list[Any]
    #: By the id of each copy that is not a leaf, the leaf that collects its gradient.
    leaves: dict[int, torch.Tensor]

    @property
    def state(self) -> dict[str, Any]:
        return {_name(self.fn): self.fn}

    @property
    def roots(self) -> dict[str, Any]:
        return _roots(self.fn, self.calls)


def _name(fn: Any) -> str:
    is_model = isinstance(getattr(fn, "__self__", fn), torch.nn.Module) or isinstance(fn, functools.partial)
    return "model" if is_model else "fn"


def _roots(fn: Any, calls: Sequence[Call]) -> dict[str, Any]:
    return {"args": [call.args for call in calls], "kwargs": [call.kwargs for call in calls], _name(fn): fn}


def _shared(roots: Mapping[str, Any], everything: list[Any], keeps_regions: bool) -> list[Any]:
    def is_tied(value: Any) -> bool:
        if isinstance(value, torch.Tensor):
            return value.is_leaf and bool(internals.hooks(value))
        is_code = inspect.isfunction(value) or inspect.isbuiltin(value) or isinstance(value, type)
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


def _detached(tensor: torch.Tensor, memo: Memo) -> torch.Tensor:
    """``deepcopy`` keeps the strides and the sharing of plain tensors, but not of parameters."""
    return copy.deepcopy(tensor.detach(), memo) if internals.is_plain(tensor) else tensor.detach().clone()


def _copy_tensor(tensor: torch.Tensor, memo: Memo, leaves: dict[int, torch.Tensor]) -> torch.Tensor:
    if id(tensor) in memo:
        return memo[id(tensor)]  # type: ignore[no-any-return]
    base = _view_base(tensor)
    if base is not None:
        whole = _copy_tensor(base, memo, leaves)
        offset = tensor.storage_offset() - base.storage_offset() + whole.storage_offset()
        result = whole.as_strided(tensor.shape, tensor.stride(), offset)
        leaves[id(result)] = leaves.get(id(whole), whole)
    elif not tensor.is_leaf:
        leaf = tensor.detach().clone().requires_grad_()
        can_keep_strides = internals.is_plain(tensor) and 0 not in tensor.stride()
        result = _detached(tensor, memo).copy_(leaf) if can_keep_strides else leaf.clone()
        leaves[id(result)] = leaf
    elif type(tensor) is torch.nn.Parameter:
        result = torch.nn.Parameter(_detached(tensor, memo), tensor.requires_grad)
    elif type(tensor) is torch.Tensor or tensor.is_nested:
        result = _detached(tensor, memo).requires_grad_(tensor.requires_grad)
    else:
        result = copy.deepcopy(tensor, memo)
    memo[id(tensor)] = result
    if tensor.is_leaf and tensor.grad is not None:
        result.grad = _copy_tensor(tensor.grad, memo, leaves)
    if internals.is_plain(tensor):  # mark_dynamic and its kin are attributes
        vars(result).update(copy.deepcopy(vars(tensor), memo))
    return result


def copy_calls(fn: Any, calls: Sequence[Call], keeps_regions: bool = False) -> Copies:
    """With ``keeps_regions``, modules that are compiled on their own stay so."""
    roots = _roots(fn, calls)
    everything = walk.reachable(roots)
    shared = _shared(roots, everything, keeps_regions)
    memo: Memo = {id(value): value for value in shared}
    for call in calls:
        for argument in (*call.args, *call.kwargs.values()):
            if isinstance(argument, torch.Tensor) and not argument.is_leaf:
                memo.pop(id(argument), None)  # a run must not write to the caller's graph, or free it
    leaves: dict[int, torch.Tensor] = {}
    with torch.enable_grad():
        for value in everything:
            if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
                _copy_tensor(value, memo, leaves)
    copied = {}
    for name, value in roots.items():
        try:
            copied[name] = copy.deepcopy(value, memo)
        except RecursionError:
            raise walk.too_deep(name) from None
        except Exception as error:
            raise TypeError(
                f"The {name} cannot be copied ({error!r}), and each side needs a copy of its own. Remove the "
                "part that cannot be, such as a lock or an open file, or give its class a __deepcopy__."
            ) from error
    own_calls = list(map(Call, copied["args"], copied["kwargs"], [call.label for call in calls]))
    return Copies(copied[_name(fn)], own_calls, shared, leaves)
