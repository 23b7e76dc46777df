"""Putting the user's own objects back as they were."""

from __future__ import annotations

import contextlib
import copy
import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from .._values import CONTAINERS, refill, same
from .walk import global_names, has_own_attributes, is_users_function, reachable


def _restore_container(container: Any, contents: Any) -> None:
    def flat(value: Any) -> list[Any]:
        return [*value, *value.values()] if isinstance(value, dict) else list(value)

    now, before = flat(container), flat(contents)
    if len(now) != len(before) or not all(map(operator.is_, now, before)):
        refill(container, contents)


def _restore_tensor(tensor: torch.Tensor, alias: torch.Tensor, values: torch.Tensor, grad: Any, needs: bool) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if (tensor.shape, tensor.dtype, tensor.device) != (alias.shape, alias.dtype, alias.device):
            tensor.data = alias
        if tensor.layout == torch.strided and not tensor.is_meta and not same(tensor.data, values):
            tensor.data.copy_(values)  # through .data, so that the caller's graphs stay valid
    if tensor.is_leaf:
        tensor.requires_grad, tensor.grad = needs, None if grad is None else grad[0].copy_(grad[1])


class Checkpoint:
    """The tensors, containers, attributes and variables that can be reached from some roots."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._steps: list[Callable[[], object]] = []
        for _, value in reachable(roots):
            if isinstance(value, torch.Tensor):
                self._save_tensor(value)
            elif isinstance(value, torch.Generator):
                self._steps.append(partial(value.set_state, value.get_state()))
            elif type(value).__module__ in ("builtins", "collections") and isinstance(value, CONTAINERS):
                self._save_container(value)
            elif is_users_function(value):
                self._save_variables(value)
            elif has_own_attributes(value):
                self._save_container(vars(value))
                if isinstance(value, torch.nn.Module):
                    for table in (value._parameters, value._buffers, value._modules):
                        self._save_container(table)

    def _save_tensor(self, tensor: torch.Tensor) -> None:
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError("The model has lazy parameters. Call it once to create them, and then pass it.")
        grad = (tensor.grad, tensor.grad.detach().clone()) if tensor.is_leaf and tensor.grad is not None else None
        values = tensor.detach().clone()
        self._steps.append(partial(_restore_tensor, tensor, tensor.data, values, grad, tensor.requires_grad))

    def _save_container(self, container: Any) -> None:
        self._steps.append(partial(_restore_container, container, copy.copy(container)))

    def _save_variables(self, fn: Any) -> None:
        self._steps.append(partial(fn.__globals__.update, {name: fn.__globals__[name] for name in global_names(fn)}))
        for cell in fn.__closure__ or ():
            with contextlib.suppress(ValueError):  # not assigned yet
                self._steps.append(partial(setattr, cell, "cell_contents", cell.cell_contents))

    def restore(self) -> None:
        for step in self._steps:
            step()
