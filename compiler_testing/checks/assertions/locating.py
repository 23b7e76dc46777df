"""The site of a failed comparison.

The stage comes from runs with other backends. The operator comes from runs in which only one stretch of a graph goes
through the backend, and all else is eager.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from ..comparison.checkpoint import Checkpoint, repeatable
from ..comparison.copying import Call
from ..comparison.criteria import Criteria
from ..recording import kernels
from ..recording.events import CompileRecord
from ..sites import site
from ..sites.capturing import SWAPPING, GraphRun, noting_runs, splicing, with_backend
from ..sites.probes import GraphProbe, Symptom, fails_on_a_copy
from ..sites.site import Search, Site
from ..sites.stretches import Lower, Stretches, name_operators, unlowered
from .verdicts import ParityError

__unittest = True

#: Says whether the comparison itself fails as it did, with only some nodes lowered.
Fails = Callable[[Lower, Sequence[Node]], bool]

_COPY_IS_WRONG = "No operator is named, as even a graph that only copies its input fails."
_NO_STRETCH = "No operator is named, as no part of the graph brings the failure about by itself."


@contextlib.contextmanager
def locating(is_wanted: bool, find: Callable[[Symptom, Search], None], started: float) -> Iterator[None]:
    """Have a failure of the block look for its site. ``started`` is when the comparison began."""
    __tracebackhide__ = True
    try:
        yield
    except ParityError as error:
        if is_wanted and error._differs and not site.is_paused():
            search = Search(time.monotonic() - started)
            with repeatable(Checkpoint([])), kernels.in_comparisons(is_on=False):
                search.run(functools.partial(find, Symptom.of([error.kind], error.__cause__)))
            error.site, error.args = search.site, ("\n".join([str(error), *search.lines()]),)
        raise


def _symptom_of(check: Callable[[], object]) -> Symptom | None:
    try:
        check()
    except ParityError as error:
        return Symptom.of(list(error._differs), error.__cause__)
    return None


def _recurs(symptom: Symptom, check: Callable[[], object]) -> bool:
    return symptom.shows_in(_symptom_of(check))


@dataclasses.dataclass
class _Suspect:
    """One call of one graph."""

    stretches: Stretches
    inputs: Sequence[Any]
    lower: Lower
    in_full: Fails
    module_of: Callable[[Node], str | None]
    modes: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext

    def _is_the_cause(self, nodes: Sequence[Node], quick: GraphProbe) -> bool:
        """Whether a stretch fails the comparison itself, and does so because of the backend and not of the cut."""
        with self.modes():
            is_the_cuts = quick.fails(unlowered, nodes)
        return not is_the_cuts and self.in_full(self.lower, nodes)

    def blame(self, criteria: Criteria, symptom: Symptom, search: Search) -> bool:
        """Look for the operator in this graph, and say whether the search is over."""
        probe = functools.partial(GraphProbe, criteria=criteria, symptom=symptom)
        with self.modes():
            quick = probe(self.stretches, self.inputs)
            nodes = self.stretches.shortest_failing(functools.partial(quick.fails, self.lower), search)
            if nodes and fails_on_a_copy(self.lower, self.inputs, probe):
                search.notes.append(_COPY_IS_WRONG)
                return True
        if nodes and not self._is_the_cause(nodes, quick):  # what it spoils is ignored, or comes to nothing
            nodes = self.stretches.shortest_failing(functools.partial(self.in_full, self.lower), search)
            nodes = nodes if nodes and self._is_the_cause(nodes, quick) else []
        if nodes:
            name_operators(search, nodes, self.module_of(nodes[-1]), "gradients" in symptom.kinds)
        return bool(nodes)


def _blame_one(suspects: Iterator[_Suspect], criteria: Criteria, symptom: Symptom, search: Search) -> None:
    if not any(suspect.blame(criteria, symptom, search) for suspect in suspects):
        search.notes.append(_NO_STRETCH)


class CompiledRun(Protocol):
    record: CompileRecord

    def check(self, names: dict[torch.nn.Module, str] | None = None, stance: str | None = None) -> None: ...


@dataclasses.dataclass
class CompiledSearch:
    """Makes a comparison of compiled code again, with less and less of the compiler."""

    criteria: Criteria
    run: CompiledRun

    def _recurs_with(self, symptom: Symptom, choose: Callable[[Any], Any], **options: Any) -> bool:
        with with_backend(choose):
            return _recurs(symptom, functools.partial(self.run.check, **options))

    def find(self, symptom: Symptom, search: Search) -> None:
        if not (self.run.record._attempts and SWAPPING.works):  # such as TorchScript
            return
        runs: list[GraphRun] = []
        names: dict[torch.nn.Module, str] = {}
        has_aot_autograd, backend = bool(self.run.record._lowered), None
        with with_backend(functools.partial(noting_runs, runs)):
            with_dynamo_alone = _symptom_of(functools.partial(self.run.check, names))
        if symptom.shows_in(with_dynamo_alone):
            if self.criteria.reference_device and self._recurs_with(symptom, lambda own: own, stance="force_eager"):
                search.site = Site("backend")
                search.notes.append("The device's own kernels fail with no compiler too.")
                self._blame_a_kernel(symptom, search, runs, names)
            else:
                search.site = Site("dynamo")
            return
        if not runs or (with_dynamo_alone and with_dynamo_alone.error):  # a run that has not ended clears no stage
            return
        if has_aot_autograd and self._recurs_with(symptom, lambda _: "aot_eager"):
            backend = "aot_eager"
        search.site = Site("aot_autograd" if backend else "backend")
        suspects = (self._suspect(symptom, runs, index, backend, names) for index in range(len(runs)))
        _blame_one(suspects, self.criteria, symptom, search)

    def _blame_a_kernel(self, symptom: Symptom, search: Search, runs: list[GraphRun], names: dict[Any, str]) -> None:
        """Compare stretches by themselves, as the rest of the graph has no other kernels to run on."""
        for run in runs:
            stretches = Stretches(run.graph)

            def fails(nodes: Sequence[Node], stretches: Stretches = stretches, run: GraphRun = run) -> bool:
                alone, inputs = stretches.cut(nodes, run.inputs)
                return GraphProbe(alone, inputs, self.criteria, symptom).fails(unlowered, alone.nodes)

            with run.modes():
                nodes = stretches.shortest_failing(fails, search)
            if nodes:
                return name_operators(search, nodes, run.module_of(names, nodes[-1]), "gradients" in symptom.kinds)
        return search.notes.append(_NO_STRETCH)

    def _suspect(
        self, symptom: Symptom, runs: list[GraphRun], index: int, backend: str | None, names: dict[Any, str]
    ) -> _Suspect:
        run = runs[index]

        def in_full(lower: Lower, nodes: Sequence[Node]) -> bool:
            return self._recurs_with(symptom, splicing(index, nodes, lower))

        module_of = functools.partial(run.module_of, names)
        lower = functools.partial(torch.compile, backend=backend or run.backend, dynamic=run.is_dynamic)
        return _Suspect(Stretches(run.graph), run.inputs, lower, in_full, module_of, run.modes)


class ExportedRun(Protocol):
    program: ExportedProgram | None

    @property
    def calls(self) -> Sequence[Call]: ...

    def check(self, through: Any) -> object: ...


def _exported_module(node: Node) -> str | None:
    stack = list(node.meta.get("nn_module_stack", {}).values())
    return str(stack[-1][0]) if stack else None


@dataclasses.dataclass
class ExportSearch:
    """Makes a comparison of an export again, without its ``through`` and then in stretches."""

    criteria: Criteria
    #: None if the program itself was compared.
    through: Callable[[ExportedProgram], Any] | None
    run: ExportedRun

    def find(self, symptom: Symptom, search: Search) -> None:
        is_exports = self.through is None or self.run.program is None
        if is_exports or _recurs(symptom, functools.partial(self.run.check, None)):
            search.site = Site("export")
            return
        program = self.run.program  # a new one, which no lowering has edited
        assert program is not None
        search.site = Site("through")
        suspects = (self._suspect(symptom, program, call) for call in self.run.calls)
        _blame_one(suspects, self.criteria, symptom, search)

    def _flat(self, graph: GraphModule, call: Call) -> list[Any]:
        keywords = [call.kwargs[name] for name in self.run.calls[0].kwargs]
        return list(graph.graph.process_inputs(*call.args, *keywords))

    def _lower(self, is_dynamic: bool, needs_gradients: bool, stretch: GraphModule) -> Callable[..., Any]:
        def run(*inputs: Any) -> Any:
            if not needs_gradients:  # which a runtime may refuse
                inputs = tuple(x.detach() if isinstance(x, torch.Tensor) else x for x in inputs)
            sizes = [[torch.export.Dim.AUTO] * x.dim() if isinstance(x, torch.Tensor) else None for x in inputs]
            program = torch.export.export(stretch, inputs, dynamic_shapes=sizes if is_dynamic else None)
            assert self.through is not None
            target = self.through(program)
            results = (target.module() if isinstance(target, ExportedProgram) else target)(*inputs)
            return results if isinstance(results, list | tuple) else [results]

        return run

    def _suspect(self, symptom: Symptom, program: ExportedProgram, call: Call) -> _Suspect:
        def in_full(lower: Lower, nodes: Sequence[Node]) -> bool:
            def through(again: ExportedProgram) -> Any:
                return Stretches(again.module()).with_stretch_lowered(nodes, lower)

            return _recurs(symptom, functools.partial(self.run.check, through))

        graph = program.module()
        lower = functools.partial(self._lower, bool(program.range_constraints), "gradients" in symptom.kinds)
        return _Suspect(Stretches(graph), self._flat(graph, call), lower, in_full, _exported_module)
