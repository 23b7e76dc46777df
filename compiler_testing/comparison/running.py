"""Noting all that a call of the user's code does."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .._decorating import Manager
from .._values import detached_copy
from . import internals
from .outcome import Entry, Outcome, Role, State, output_entries, pieces, sharing
from .precision import NO_MODE
from .walk import leaves

_GRAPH_IS_USED_UP = "backward through the graph a second time"


def _weights(like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Uneven, as the gradient of a plain sum is zero for softmax and the like, and the same in every precision."""

    def draw(shape: Any) -> torch.Tensor:
        return (torch.rand(shape, generator=generator, device="cpu", dtype=torch.float32) + 0.5).bfloat16().float()

    drawn = torch.complex(draw(like.shape), draw(like.shape)) if like.is_complex() else draw(like.shape)
    drawn = drawn.to(like.device, like.dtype)
    return torch.zeros_like(like).copy_(drawn) if type(like) is not torch.Tensor else drawn


def _dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    if tensor.is_nested:
        return [tensor.values()] if tensor.layout == torch.jagged else list(tensor.unbind())
    if tensor.layout == torch.strided:
        return [tensor]
    if tensor.is_mkldnn:
        return [tensor.to_dense()]
    return [tensor.coalesce().values() if tensor.is_sparse else tensor.values()]


def _has_history(tensor: torch.Tensor) -> bool:
    return tensor.grad_fn is not None


class CallObserver:
    """Notes the calls of one run. ``leaves`` has the leaf that collects the gradient of a copy, by the copy's id.

    With ``may_need_graphs``, the caller or a later call may go through the graphs that the state holds.
    A backward pass then frees nothing.
    """

    def __init__(
        self,
        leaves: Mapping[int, torch.Tensor] | None = None,
        with_gradients: bool = True,
        may_need_graphs: bool = True,
    ) -> None:
        self._leaves, self._with_gradients, self._may_need_graphs = leaves or {}, with_gradients, may_need_graphs
        self.keeps_graphs = False
        self._state: State | None = None
        self._returned: list[torch.Tensor] = []

    def observe(self, call: Callable[[], Any], roots: Mapping[str, Any], mode: Manager = NO_MODE) -> Outcome:
        """``roots`` lead to the state, and the call may add to them. ``mode`` is on during the call alone."""
        before = State(roots, self._state)
        histories = {id(tensor): tensor.grad_fn for tensor in before.tensors.values()}
        try:
            with mode:
                output = call()
        except Exception as error:
            return Outcome(error=error)
        after = self._state = State(roots, before)
        entries = output_entries(output, after) | after.entries(before, "after the call")
        outcome = Outcome(entries, sharing(output, before, after, self._returned))
        results = [leaf for _, leaf in leaves(output, "") if isinstance(leaf, torch.Tensor)]
        self._returned += [tensor.detach() for tensor in results if internals.is_plain(tensor)]
        if self._with_gradients:
            kept = [tensor for _, tensor in sorted((before.tensors | after.tensors).items())]
            results += [tensor for tensor in kept if tensor.grad_fn is not histories.get(id(tensor))]
            self.keeps_graphs |= self._may_need_graphs and any(map(_has_history, kept))
            new_leaves = {path: tensor for path, tensor in after.tensors.items() if tensor.is_leaf}
            inputs = {path: self._leaves.get(id(t), t) for path, t in (new_leaves | before.tensors).items()}
            if self._backward(outcome, results, {path: t for path, t in inputs.items() if t.requires_grad}):
                self._state = State(roots, after)
                outcome.entries |= self._state.entries(after, "after the backward pass")
        return outcome

    def _gradients(self, results: list[torch.Tensor], inputs: list[torch.Tensor]) -> Sequence[torch.Tensor | None]:
        with torch.enable_grad():
            dense = [part for tensor in results for part in _dense_parts(tensor)]
        generator = torch.Generator().manual_seed(0)
        weights = [_weights(tensor, generator) for tensor in dense]
        if any(map(_has_history, inputs)):
            return torch.autograd.grad(dense, inputs, weights, retain_graph=self.keeps_graphs, allow_unused=True)
        existing = [tensor.grad for tensor in inputs]  # re-entrant checkpointing and some hooks work only this way
        try:
            for tensor in inputs:
                tensor.grad = None
            torch.autograd.backward(dense, weights, retain_graph=self.keeps_graphs)
            return [tensor.grad for tensor in inputs]
        finally:
            for tensor, grad in zip(inputs, existing, strict=True):
                tensor.grad = grad

    def _backward(self, outcome: Outcome, results: list[torch.Tensor], inputs: dict[str, torch.Tensor]) -> bool:
        """Add the gradients to the outcome, and leave each ``.grad`` as it was."""
        unique = {id(tensor): tensor for tensor in inputs.values()}
        results = [tensor for tensor in results if tensor.requires_grad]
        if not results or not inputs:
            return False
        try:
            grads = dict(zip(unique, map(detached_copy, self._gradients(results, list(unique.values()))), strict=True))
        except Exception as error:
            if _GRAPH_IS_USED_UP not in str(error):  # or the code has run its own, whose results are state
                outcome.backward_error = error
            return False
        for whole, tensor in inputs.items():
            found = pieces(f"gradient of {whole}", grads[id(tensor)])
            outcome.entries |= {path: Entry(Role.GRADIENT, piece) for path, piece in found}
        return True
