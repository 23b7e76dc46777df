"""Running the user's code from a known start, and noting all that it does."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from .._compat import patch_config
from .._decorating import Manager
from .._values import detached_copy
from ..state.probes import catalogue, kept_code
from ..state.probes.compiled import reset_dynamo
from ..state.probes.generators import SavedGenerators
from ..state.watch import Watch
from .checkpoint import Checkpoint
from .outcome import Entry, Outcome, Role, State, output_entries, pieces, sharing
from .precision import NO_MODE
from .walk import leaves

_GRAPH_IS_USED_UP = "backward through the graph a second time"


@contextlib.contextmanager
def repeatable(checkpoint: Checkpoint) -> Iterator[None]:
    """Compile from nothing, with eager's random numbers, and leave everything as it was found."""
    known = catalogue()
    generators, watch = SavedGenerators(known.generators), Watch(known.settings)
    try:
        watch.start()
        kept_code.hide(watch)
        reset_dynamo()
        with patch_config({"torch._inductor.config.fallback_random": True})[0]:
            yield
    finally:
        watch.stop()
        errors = watch.restore().errors + generators.restore(rewind=True).errors
        kept_code.show(watch)
        reset_dynamo()
        checkpoint.restore()
        if errors:
            raise errors[0]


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


class Observer:
    """Notes the calls of one run. ``leaves`` has the leaf that collects the gradient of a copy, by the copy's id."""

    def __init__(self, leaves: Mapping[int, torch.Tensor] | None = None, with_gradients: bool = True) -> None:
        self._leaves, self._with_gradients = leaves or {}, with_gradients
        self._state: State | None = None
        self._has_run_backward = False

    def observe(self, call: Callable[[], Any], roots: Mapping[str, Any], mode: Manager = NO_MODE) -> Outcome:
        """``roots`` lead to the state, and the call may add to them. ``mode`` is on during the call alone."""
        before = State(roots, self._state)
        histories = {path: tensor.grad_fn for path, tensor in before.tensors.items()}
        try:
            with mode:
                output = call()
        except Exception as error:
            return Outcome(error=error)
        after = self._state = State(roots, before)
        entries = output_entries(output, after) | after.entries(before, "after the call")
        outcome = Outcome(entries, sharing(output, before, after))
        if self._with_gradients:
            results = [leaf for _, leaf in leaves(output, "") if isinstance(leaf, torch.Tensor)]
            results += [
                before.tensors[path] for path, was in histories.items() if before.tensors[path].grad_fn is not was
            ]
            new_leaves = {path: tensor for path, tensor in after.tensors.items() if tensor.is_leaf}
            inputs = {
                path: self._leaves.get(id(tensor), tensor) for path, tensor in (new_leaves | before.tensors).items()
            }
            if self._backward(outcome, results, {path: t for path, t in inputs.items() if t.requires_grad}):
                self._state = State(roots, after)
                outcome.entries |= self._state.entries(after, "after the backward pass")
        return outcome

    def _backward(self, outcome: Outcome, results: list[torch.Tensor], inputs: dict[str, torch.Tensor]) -> bool:
        """Add the gradients to the outcome, and leave each ``.grad`` as it was."""
        unique = {id(tensor): tensor for tensor in reversed(inputs.values())}
        results = [tensor for tensor in results if tensor.requires_grad]
        if not results or not inputs:
            return False
        existing = [(tensor, _grad(tensor)) for tensor in unique.values()]
        try:
            for tensor, _ in existing:
                tensor.grad = None
            with torch.enable_grad():
                dense = [part for tensor in results for part in _dense_parts(tensor)]
            generator = torch.Generator().manual_seed(0)
            weights = [_weights(tensor, generator) for tensor in dense]
            # Naming the inputs stops short of the caller's own graphs, but re-entrant checkpointing forbids it.
            named = None if all(tensor.is_leaf for tensor in unique.values()) else list(unique.values())
            torch.autograd.backward(dense, weights, inputs=named)
            grads = {key: detached_copy(_grad(tensor)) for key, tensor in unique.items()}
        except Exception as error:
            # The code has run a backward pass of its own, whose results are state.
            if self._has_run_backward or _GRAPH_IS_USED_UP not in str(error):
                outcome.backward_error = error
            return False
        finally:
            for tensor, grad in existing:
                tensor.grad = grad
        self._has_run_backward = True
        for whole, tensor in inputs.items():
            found = pieces(f"gradient of {whole}", grads[id(tensor)])
            outcome.entries |= {path: Entry(Role.GRADIENT, piece) for path, piece in found}
        return True


def _grad(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor.grad if tensor.is_leaf or tensor.retains_grad else None
