"""Comparing a graph with itself, where one stretch of it has gone through the backend."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..._base.gate import patched_config
from ..comparison.calls import CallRunner
from ..comparison.copying import Call
from ..comparison.criteria import IGNORABLE_KINDS, Criteria, Ignored
from ..comparison.judge import Judge
from ..recording.operators import called_by
from .stretches import Lower, Stretches

Calls = Sequence[Sequence[Any]]

_ALIKE = {"values": {"values", "writes"}, "writes": {"values", "writes"}}


class Symptom(NamedTuple):
    """How a run has differed from eager."""

    kinds: frozenset[str]
    #: The type and the first line of the error, if that is what has differed.
    error: tuple[type, str] | None = None

    @classmethod
    def of(cls, kinds: Sequence[str], error: BaseException | None) -> Symptom:
        if {"exception", "not compiled"}.isdisjoint(kinds):
            return cls(frozenset(kinds))
        while getattr(error, "inner_exception", None):
            error = error.inner_exception  # type: ignore[union-attr]
        cause = None if error is None else (type(error), str(error).strip().partition("\n")[0])
        return cls(frozenset(["exception"]), cause)

    def shows_in(self, other: Symptom | None) -> bool:
        """Whether another run has failed in this way too. Cutting a graph can bring about errors of its own."""
        if other is None or (self.error and self.error != other.error):
            return False
        return any(_ALIKE.get(kind, {kind}) & other.kinds for kind in self.kinds)


class GraphProbe:
    """Judges a graph by its own results. That is quick, as Dynamo need not trace the whole code again.

    ``calls`` has the inputs of each call, of which the last is judged.
    """

    def __init__(self, stretches: Stretches, calls: Calls, criteria: Criteria, symptom: Symptom) -> None:
        self._stretches, self._symptom = stretches, symptom
        ignored = [kind for kind in IGNORABLE_KINDS if criteria.ignored.covers(kind)]
        criteria = dataclasses.replace(criteria, ignored=Ignored(ignored), raises=())
        has_gradients = not symptom.kinds.isdisjoint(["gradients", "exception"])
        own = [Call(tuple(inputs), {}, with_gradients=has_gradients) for inputs in calls]
        whole = stretches.whole()
        self._runner = CallRunner(lambda *values: whole(*values), own, criteria)  # a function is not copied
        self._judge = Judge(self._runner.run_eagerly, criteria)

    def fails(self, lower: Lower, nodes: Sequence[Node]) -> bool:
        copies = self._runner.copier.copy()
        with self._runner.undone(), patched_config({"torch._dynamo.config.suppress_errors": False}):
            *earlier, outcome = self._runner.observe(self._stretches.spliced(nodes, lower), copies, copies.state)
        kinds = [found.kind for found in self._judge.verdict(len(earlier), outcome).differences]
        return bool(kinds) and self._symptom.shows_in(Symptom.of(kinds, outcome.any_error))


def is_a_copy(nodes: Sequence[Node]) -> bool:
    return all(found.name == "aten::clone" for node in nodes for found in called_by(node))


def fails_on_a_copy(lower: Lower, calls: Calls, probe: Callable[..., GraphProbe]) -> bool:
    """Whether the backend fails even a graph that only copies a tensor, so that no operator is to blame."""
    graph = torch.fx.Graph()
    graph.output((graph.call_function(torch.clone, (graph.placeholder("x"),)),))
    stretches = Stretches(torch.fx.GraphModule({}, graph), modes=())
    floats = [
        [value for value in inputs if torch.is_tensor(value) and value.is_floating_point()][:1] for inputs in calls
    ]
    return all(floats) and probe(stretches, floats).fails(lower, stretches.nodes)
