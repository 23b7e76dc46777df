"""Noting all that a call of the user's code does."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ..._base.blocks import Manager
from ..._base.values import same
from . import internals
from .criteria import Criteria
from .outcome import (
    Entry,
    Outcome,
    State,
    device_of,
    gradient_path,
    other_generators,
    output_entries,
    paired_outputs,
    pieces,
    sharing,
    snapshot,
)
from .variations import NO_MODE, present_autocasts
from .walk import output_nodes

_GRAPH_IS_USED_UP = "backward through the graph a second time"


def _weights(like: torch.Tensor, path: str) -> torch.Tensor:
    """Uneven, as the gradient of a plain sum is zero for softmax and the like, and the same in every precision."""
    generator = torch.Generator().manual_seed(zlib.crc32(path.encode(errors="replace")))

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


def _devices(tensors: Iterable[torch.Tensor]) -> frozenset[str]:
    return frozenset(tensor.device.type for tensor in tensors)


def _has_history(tensor: torch.Tensor) -> bool:
    return tensor.grad_fn is not None


@contextlib.contextmanager
def _outside_autocast(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Turn autocast off for a block. A training step leaves autocast before its backward pass."""
    with contextlib.ExitStack() as stack:
        for device in present_autocasts({"cpu", *_devices(tensors)}):
            torch.set_autocast_enabled(device, False)
            stack.callback(torch.set_autocast_enabled, device, True)
        yield


class CallObserver:
    """Notes the calls of one run.

    ``expected`` is the eager run, unless this is it. ``twins`` are as for ``State``. ``leaves`` has the leaf that
    collects the gradient of a copy, by the copy's id. With ``may_need_graphs``, the caller or a later call may go
    through the graphs that the state holds. A backward pass then frees nothing.
    """

    def __init__(
        self,
        criteria: Criteria,
        expected: Sequence[Outcome] = (),
        twins: Mapping[int, torch.Tensor] | None = None,
        leaves: Mapping[int, torch.Tensor] | None = None,
        may_need_graphs: bool = True,
    ) -> None:
        self._criteria, self._expected, self._leaves = criteria, iter(expected), leaves or {}
        self._twins = twins or {}
        self._may_need_graphs = may_need_graphs
        self.keeps_graphs = False
        self._state: State | None = None
        self._returned: list[torch.Tensor] = []

    def note_new_roots(self, roots: Mapping[str, Any]) -> None:
        """Read roots that the running call is adding, so that a write to them can be told."""
        assert self._state is not None
        self._state.values |= State(roots, self._twins).values

    def observe(
        self, call: Callable[[], Any], roots: Mapping[str, Any], mode: Manager = NO_MODE, with_gradients: bool = True
    ) -> Outcome:
        """Make a call, and record all that it returns and writes.

        ``roots`` lead to the state, and the call may add to them. ``mode`` is on during the call alone.
        """
        expected = next(self._expected, None)
        before = self._state = State(roots, self._twins, self._state)
        histories = {id(tensor): tensor.grad_fn for tensor in before.tensors.values()}
        random_state, others = before.random_state(), other_generators() if self._criteria.is_export else {}
        try:
            with mode:
                output = call()
        except Exception as error:
            return Outcome(error=error, devices=_devices(before.tensors.values()))
        after = self._state = State(roots, self._twins, before)
        nodes = output_nodes(output)
        outcome = Outcome(output_entries(nodes, after) | after.entries(before, is_from_backward=False))
        outcome.random_state = after.random_state()
        outcome.has_drawn = not same(random_state, outcome.random_state)
        outcome.other_draws = frozenset(path for path in others if not same(others[path], other_generators()[path]))

        returned: dict[str, torch.Tensor] = {}  # under eager's paths, so that both sides have the same loss
        for _, got, wanted in paired_outputs(outcome, expected or outcome, self._criteria.promises_output):
            if got and wanted and got.path in nodes and isinstance(nodes[got.path].value, torch.Tensor):
                returned.setdefault(wanted.path, nodes[got.path].value)
        outcome.devices = _devices([*after.tensors.values(), *returned.values()])
        untouched = {id(t) for path, t in after.tensors.items() if after.values.get(path) is before.values.get(path)}
        outcome.echoed = frozenset(path for path, tensor in returned.items() if id(tensor) in untouched)
        outcome.stored = frozenset(path for path, t in after.tensors.items() if before.tensors.get(path) is not t)
        outcome.sharing = sharing(returned, before, after, self._returned)
        self._returned += [tensor.detach() for tensor in returned.values() if internals.is_plain(tensor)]

        if with_gradients and not self._criteria.ignored.covers("gradients"):
            kept = before.tensors | after.tensors
            self.keeps_graphs |= self._may_need_graphs and any(map(_has_history, kept.values()))
            stored = {path: tensor for path, tensor in kept.items() if tensor.grad_fn is not histories.get(id(tensor))}
            terms = returned | {path: t for path, t in stored.items() if self._criteria.is_in_loss(path)}
            new_leaves = {path: tensor for path, tensor in after.tensors.items() if tensor.is_leaf}
            inputs = {path: self._leaves.get(id(t), t) for path, t in (new_leaves | before.tensors).items()}
            # A tensor that the call has written to is a result by now, and compiled code gives it no users.
            inputs = {path: t for path, t in inputs.items() if t.grad_fn is histories.get(id(t), t.grad_fn)}
            if self._backward(outcome, terms, {path: t for path, t in inputs.items() if t.requires_grad}):
                self._state = State(roots, self._twins, after)
                outcome.entries |= self._state.entries(after, is_from_backward=True)
        return outcome

    def _gradients(self, terms: dict[str, torch.Tensor], inputs: list[torch.Tensor]) -> Sequence[torch.Tensor | None]:
        dense, weights = [], []
        for path, tensor in sorted(terms.items()):
            with torch.enable_grad():
                parts = _dense_parts(tensor)
            dense += parts
            weights += [_weights(part, f"{path} {index}") for index, part in enumerate(parts)]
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

    def _backward(self, outcome: Outcome, terms: dict[str, torch.Tensor], inputs: dict[str, torch.Tensor]) -> bool:
        """Add the gradients to the outcome, and leave each ``.grad`` as it was."""
        unique = {id(tensor): tensor for tensor in inputs.values()}
        terms = {path: tensor for path, tensor in terms.items() if tensor.requires_grad}
        outcome.loss_terms = frozenset(terms)
        if not terms or not inputs:
            return False
        try:
            with _outside_autocast([*terms.values(), *inputs.values()]):
                grads = dict(zip(unique, self._gradients(terms, list(unique.values())), strict=True))
        except Exception as error:
            if _GRAPH_IS_USED_UP not in str(error):  # or the code has run its own, whose results are state
                outcome.backward_error = error
            return False
        saved: dict[int, list[tuple[str, Any, torch.device | None]]] = {}
        for whole, tensor in inputs.items():
            if id(tensor) not in saved:  # each is let go once it is copied, so that they are never all there twice
                parts = pieces("", grads.pop(id(tensor)))
                saved[id(tensor)] = [(step, snapshot(piece), device_of(piece)) for step, piece in parts]
            for step, value, device in saved[id(tensor)]:
                path = gradient_path(whole + step)
                outcome.entries[path] = Entry("gradients", path, value, is_from_backward=True, device=device)
        return True
