"""The site of a failed comparison.

The stage comes from runs with other backends. The operator comes from runs in which only one stretch of a graph goes
through the backend, and all else is eager.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from ..._base.blocks import Manager
from ..._base.processes.last_words import last_words
from ...report.runner import REPRODUCERS_VARIABLE, current_runner
from ..comparison.checkpoint import Checkpoint, repeatable
from ..comparison.copying import Call
from ..comparison.criteria import Criteria
from ..comparison.eager_side import EagerSide
from ..comparison.internals import eagerly
from ..comparison.variations import NO_MODE, Modes, ToldCompiling, Variation
from ..comparison.watching import watched_by
from ..recording.events import CompileRecord
from ..sites import site
from ..sites.capturing import SWAPPING, GraphRun, noting_runs, splicing, with_backend
from ..sites.kernel import name_kernel
from ..sites.probes import GraphProbe, Symptom, fails_on_a_copy, is_a_copy
from ..sites.reproducer import Lowering, Reproducer
from ..sites.site import Search, Site, users_lines
from ..sites.stretches import Lower, Stretches, name_operators, unlowered
from .verdicts import ParityError

__unittest = True

#: Says whether the comparison itself fails as it did, with only some nodes lowered.
Fails = Callable[[Lower, Sequence[Node]], bool]

_COPY_IS_WRONG = "No operator is named, as even a graph that only copies its input fails."
_DIED = "The process died in the search for the site of that failure. locate=False turns the search off."
_WITH_NO_COMPILER = (
    "It shows with no compiler too. So the code branches on is_compiling(), compile_with changes the code, or eager "
    "differs from run to run."
)
_NO_STRETCH = "No operator is named, as no part of the graph brings the failure about by itself."


@contextlib.contextmanager
def locating(is_wanted: bool, find: Callable[[ParityError, Search], None], started: float) -> Iterator[None]:
    """Have a failure of the block look for its site. ``started`` is when the comparison began."""
    __tracebackhide__ = True
    try:
        yield
    except ParityError as error:
        if is_wanted and error._differs and not site.is_paused():
            search = Search(time.monotonic() - started)
            with (
                last_words(f"\n{error}\n{_DIED}", current_runner().real_stderr()),
                repeatable(Checkpoint([])),
                watched_by(None),
            ):
                search.run(functools.partial(find, error))
            error.site, error._reproducer = search.site, search.reproducer
            error.args = ("\n".join([str(error), *search.lines(), *_write_reproducer_if_asked(error)]),)
        raise


def _write_reproducer_if_asked(error: ParityError) -> list[str]:
    """Return the line that says where it is, or why there is none."""
    runner = current_runner()
    if not (folder := runner.variable(REPRODUCERS_VARIABLE)):
        return []
    try:
        return [f"Reproducer: {error.write_reproducer(Path(runner.directory, os.path.expanduser(folder)))}"]
    except Exception as problem:
        return [f"No reproducer was written to {folder}. {problem}"]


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
    #: The inputs of that call, after those of the earlier calls that may bring its fault about.
    calls: Sequence[Sequence[Any]]
    lower: Lower
    in_full: Fails
    module_of: Callable[[Node], str | None]
    #: What ``lower`` does, for a script.
    lowering: Lowering
    modes: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    #: Whether the graph's results are all that the comparison judges, so that the graph's own verdict is final.
    is_whole: bool = False
    #: Is given the failing stretch, and a way to try that with another backend.
    on_found: Callable[[Callable[[Lower], bool]], None] = lambda fails_with: None

    def _is_the_cause(self, nodes: Sequence[Node], quick: GraphProbe) -> bool:
        """Whether a stretch fails the comparison itself, and does so because of the backend and not of the cut."""
        with self.modes():
            is_the_cuts = quick.fails(unlowered, nodes)
        return not is_the_cuts and (self.is_whole or self.in_full(self.lower, nodes))

    def blame(self, criteria: Criteria, symptom: Symptom, search: Search) -> bool:
        """Look for the operator in this graph, and say whether the search is over."""
        probe = functools.partial(GraphProbe, criteria=criteria, symptom=symptom)
        with self.modes():
            quick = probe(self.stretches, self.calls)
            nodes = self.stretches.shortest_failing(functools.partial(quick.fails, self.lower), search)
            if nodes and not is_a_copy(nodes) and fails_on_a_copy(self.lower, self.calls, probe):
                search.notes.append(_COPY_IS_WRONG)
                return True
        # What it spoils may be ignored. Or it needs the very tensors of an earlier call, which a probe has not.
        fails_alone = bool(nodes) and self._is_the_cause(nodes, quick)
        if not fails_alone and (nodes or len(self.calls) > 1):
            nodes = self.stretches.shortest_failing(functools.partial(self.in_full, self.lower), search)
            nodes = nodes if nodes and self._is_the_cause(nodes, quick) else []
        if nodes:
            with self.modes():
                self.on_found(lambda lower: quick.fails(lower, nodes))
            name_operators(search, nodes, self.module_of(nodes[-1]), "gradients" in symptom.kinds)
        if nodes and (fails_alone or self._fails_alone(quick, nodes)):
            with self.modes():
                self._narrow_down(nodes, criteria, symptom, search)
        return bool(nodes)

    def _fails_alone(self, quick: GraphProbe, nodes: Sequence[Node]) -> bool:
        with self.modes():
            return quick.fails(self.lower, nodes)

    def _narrow_down(self, nodes: Sequence[Node], criteria: Criteria, symptom: Symptom, search: Search) -> None:
        """Keep a failing stretch for a reproducer, and look for the kernel in it."""
        cuts = [self.stretches.cut(nodes, inputs) for inputs in self.calls]
        alone, calls = cuts[0][0], [inputs for _, inputs in cuts]
        search.reproducer = Reproducer.of(alone.whole(), calls, self.lowering, criteria, symptom.kinds)
        if search.site and search.site.stage == "backend":
            name_kernel(alone, calls, self.lower, self.lowering, criteria, symptom, search)


def _blame_one(suspects: Iterator[_Suspect], criteria: Criteria, symptom: Symptom, search: Search) -> None:
    if not any(suspect.blame(criteria, symptom, search) for suspect in suspects):
        search.notes.append(_NO_STRETCH)


def _symptom(error: ParityError) -> Symptom:
    return Symptom.of([error.kind], error.__cause__)


class CompiledRun(Protocol):
    record: CompileRecord
    eager: EagerSide
    index: int

    def check(self, count: int | None = ..., mode: Manager = ..., names: dict[Any, str] | None = ...) -> None: ...


@dataclasses.dataclass
class CompiledSearch:
    """Makes a comparison of compiled code again, as far as the call that has failed, with less of the compiler."""

    criteria: Criteria
    run: CompiledRun

    def _recurs_with(self, symptom: Symptom, choose: Callable[[Any], Any], mode: Manager = NO_MODE) -> bool:
        with with_backend(choose):
            return _recurs(symptom, functools.partial(self.run.check, self._count, mode))

    def _recurs_with_no_compiler(self, symptom: Symptom, variation: Variation) -> bool:
        mode = Modes(eagerly, lambda: variation.applied({}))
        return self._recurs_with(symptom, lambda own: own, mode)

    def find(self, error: ParityError, search: Search) -> None:
        if not (self.run.record._attempts and SWAPPING.works):  # such as TorchScript
            return
        symptom, names = _symptom(error), dict[torch.nn.Module, str]()
        self._count = error._index + 1 if error.call else len(self.run.eager.given)
        self._has_aot_autograd = bool(self.run.record._lowered)
        runs: list[GraphRun] = []
        with with_backend(functools.partial(noting_runs, runs, lambda: self.run.index)):
            with_dynamo_alone = _symptom_of(functools.partial(self.run.check, self._count, names=names))
        if not symptom.shows_in(with_dynamo_alone):
            if runs and not (with_dynamo_alone and with_dynamo_alone.error):  # a run that has not ended clears no stage
                self._blame_an_operator(symptom, search, runs, error._index, names)
        elif self.criteria.reference_device and self._recurs_with_no_compiler(symptom, Variation()):
            search.site = Site("backend")
            search.notes.append("The device's own kernels fail with no compiler too.")
            self._blame_a_kernel(symptom, search, runs, names)
        elif self._recurs_with_no_compiler(symptom, ToldCompiling(Variation(), is_export=False)):
            search.notes.append(_WITH_NO_COMPILER)
        else:
            search.site = Site("dynamo")

    def _blame_an_operator(
        self, symptom: Symptom, search: Search, runs: list[GraphRun], call: int, names: dict[Any, str]
    ) -> None:
        """Search the graphs of the call that has failed, and then the others, which may have spoilt its state."""
        search.site = None if self._has_aot_autograd else Site("backend")
        numbers = sorted(range(len(runs)), key=lambda number: runs[number].call != call)
        _blame_one((self._suspect(symptom, search, runs, n, names) for n in numbers), self.criteria, symptom, search)
        if search.site is None:
            search.site = Site("aot_autograd" if self._recurs_with(symptom, lambda _: "aot_eager") else "backend")

    def _blame_a_kernel(self, symptom: Symptom, search: Search, runs: list[GraphRun], names: dict[Any, str]) -> None:
        """Compare stretches by themselves, as the rest of the graph has no other kernels to run on."""
        for run in runs:
            stretches = Stretches(run.graph)

            def fails(nodes: Sequence[Node], stretches: Stretches = stretches, run: GraphRun = run) -> bool:
                alone, inputs = stretches.cut(nodes, run.inputs)
                return GraphProbe(alone, [inputs], self.criteria, symptom).fails(unlowered, alone.nodes)

            with run.modes():
                nodes = stretches.shortest_failing(fails, search)
            if nodes:
                return name_operators(search, nodes, run.module_of(names, nodes[-1]), "gradients" in symptom.kinds)
        return search.notes.append(_NO_STRETCH)

    def _suspect(
        self, symptom: Symptom, search: Search, runs: list[GraphRun], number: int, names: dict[Any, str]
    ) -> _Suspect:
        run = runs[number]
        earlier = [index for index in range(number) if runs[index].graph is run.graph and runs[index].call < run.call]
        numbers = list(dict.fromkeys([*earlier[:1], *earlier[-1:], number]))  # it was compiled for the first

        def in_full(lower: Lower, nodes: Sequence[Node]) -> bool:
            return self._recurs_with(symptom, splicing(numbers, nodes, lower))

        def on_found(fails_with: Callable[[Lower], bool]) -> None:
            may_be_aot_autograds = self._has_aot_autograd or symptom.error  # which may have come before any graph
            is_aot_autograds = may_be_aot_autograds and fails_with(functools.partial(lower, backend="aot_eager"))
            search.site = Site("aot_autograd" if is_aot_autograds else "backend")

        lower = functools.partial(torch.compile, backend=run.backend, dynamic=run.is_dynamic)
        is_whole = len({other.call for other in runs}) == len(runs) and not self.criteria.ignored.has_paths
        calls, module_of = [runs[index].inputs for index in numbers], functools.partial(run.module_of, names)
        lowering = Lowering.by_backend(run.backend, run.is_dynamic)
        return _Suspect(Stretches(run.graph), calls, lower, in_full, module_of, lowering, run.modes, is_whole, on_found)


class ExportedRun(Protocol):
    program: ExportedProgram | None
    eager: EagerSide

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

    def find(self, error: ParityError, search: Search) -> None:
        symptom = _symptom(error)
        if self.run.program is None and error.__cause__:  # the export itself has raised
            file, line = next(reversed(users_lines(error.__cause__)), (None, None))
            search.site = Site("export", file=file, line=line)
            return
        if self.through is None or _recurs(symptom, functools.partial(self.run.check, None)):
            search.site = Site("export")
            return
        program = self.run.program  # a new one, which no lowering has edited
        assert program is not None
        search.site = Site("through")
        calls = [self.run.eager.runner.calls[error._index]] if error.call else self.run.eager.given
        suspects = (self._suspect(symptom, program, call) for call in calls)
        _blame_one(suspects, self.criteria, symptom, search)

    def _flat(self, graph: GraphModule, call: Call) -> list[Any]:
        keywords = [call.kwargs[name] for name in self.run.eager.given[0].kwargs]
        return list(graph.graph.process_inputs(*call.args, *keywords))

    def _lower(self, is_dynamic: bool, needs_gradients: bool, stretch: GraphModule) -> Callable[..., Any]:
        lowered: list[Any] = []

        def run(*inputs: Any) -> Any:
            if not needs_gradients:  # which a runtime may refuse
                inputs = tuple(x.detach() if isinstance(x, torch.Tensor) else x for x in inputs)
            if not lowered:
                sizes = [[torch.export.Dim.AUTO] * x.dim() if isinstance(x, torch.Tensor) else None for x in inputs]
                program = torch.export.export(stretch, inputs, dynamic_shapes=sizes if is_dynamic else None)
                assert self.through is not None
                target = self.through(program)
                lowered.append(target.module() if isinstance(target, ExportedProgram) else target)
            results = lowered[0](*inputs)
            return results if isinstance(results, list | tuple) else [results]

        return run

    def _suspect(self, symptom: Symptom, program: ExportedProgram, call: Call) -> _Suspect:
        def in_full(lower: Lower, nodes: Sequence[Node]) -> bool:
            def through(again: ExportedProgram) -> Any:
                return Stretches(again.module()).with_stretch_lowered(nodes, lower)

            return _recurs(symptom, functools.partial(self.run.check, through))

        graph = program.module()
        lower = functools.partial(self._lower, bool(program.range_constraints), "gradients" in symptom.kinds)
        first = self.run.eager.given[0]  # which it is lowered for
        calls = [self._flat(graph, other) for other in ([call] if call is first else [first, call])]
        lowering = Lowering.by_export(self.through, bool(program.range_constraints))
        return _Suspect(Stretches(graph), calls, lower, in_full, _exported_module, lowering)
