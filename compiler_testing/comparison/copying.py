"""Copying a model and its inputs together, so that what they share stays shared."""

from __future__ import annotations

import copy
import functools
from collections import Counter
from typing import Any

import torch

from .walk import tensors


def _base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a plain view of, or else itself."""
    base = tensor._base
    alike = base is not None and (base.dtype, base.requires_grad) == (tensor.dtype, tensor.requires_grad)
    return base if base is not None and alike and type(tensor) is torch.Tensor else tensor


def _copy_tensors(originals: dict[str, torch.Tensor], memo: dict[int, Any]) -> dict[str, torch.Tensor]:
    """Put in ``memo`` the copies that ``deepcopy`` would refuse or get wrong: non-leaves, and related views."""
    sharers = Counter(id(_base(tensor)) for tensor in originals.values())
    roots: dict[int, torch.Tensor] = {}
    sources = {}
    for path, tensor in originals.items():
        base = _base(tensor) if sharers[id(_base(tensor))] > 1 else tensor
        if base is tensor and tensor.is_leaf:
            continue
        if id(base) not in roots:
            roots[id(base)] = copy.deepcopy(base, memo) if base.is_leaf else base.detach().clone().requires_grad_()
            memo[id(base)] = roots[id(base)] if base.is_leaf else roots[id(base)].clone()
        if base is not tensor:
            offset = tensor.storage_offset() - base.storage_offset() + memo[id(base)].storage_offset()
            memo[id(tensor)] = memo[id(base)].as_strided(tensor.shape, tensor.stride(), offset)
        sources[path] = roots[id(base)]
    return sources


def copy_call(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return copies under "args", "kwargs" and "model"; a plain function comes back as it is, under "fn".

    Also returns, by path, the leaf that collects the gradient of each input that is not a leaf itself.
    """
    is_model = isinstance(getattr(fn, "__self__", fn), torch.nn.Module) or isinstance(fn, functools.partial)
    call = {"args": args, "kwargs": kwargs} | ({"model": fn} if is_model else {})
    memo: dict[int, Any] = {}
    with torch.enable_grad():
        sources = _copy_tensors(tensors(call, captures=False), memo)
    for name, value in call.items():
        try:
            call[name] = copy.deepcopy(value, memo)
        except Exception as error:
            raise TypeError(
                f"The {name} cannot be copied ({error!r}), and each side needs a copy of its own. Remove the "
                "part that cannot be, such as a lock or an open file, or give its class a __deepcopy__."
            ) from error
    return call if is_model else call | {"fn": fn}, sources
