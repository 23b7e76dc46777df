"""The site of a failed comparison. The stage comes from runs with other backends, and the operator from stretches."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ..comparison.checkpoint import Checkpoint
from ..comparison.copying import Call
from ..comparison.criteria import IGNORABLE_KINDS, Criteria
from ..comparison.repeatable import repeatable
from ..recording import kernels
from ..recording.events import CompileRecord
from ..sites import site
from ..sites.capturing import SWAPPING, GraphRun, noting_runs, with_backend
from ..sites.site import Search, Site
from ..sites.stretches import Stretches, name_operators
from .verdicts import ParityError

__unittest = True

#: One of the two assertions, which takes a module, its arguments and the keywords that both have.
Compare = Callable[..., object]

_COPY_IS_WRONG = "No operator is named, as even a graph that only copies its input fails."
_NO_STRETCH = "No operator is named, as no part of the graph fails by itself."


@contextlib.contextmanager
def locating(is_wanted: bool, find: Callable[[ParityError, Search], None], started: float) -> Iterator[None]:
    """Have a failure of the block look for its site. ``started`` is when the comparison began."""
    __tracebackhide__ = True
    try:
        yield
    except ParityError as error:
        if is_wanted and error._differs and not site.is_paused():
            search = Search(time.monotonic() - started)
            with repeatable(Checkpoint([])), kernels.in_comparisons(is_on=False):
                search.run(functools.partial(find, error))
            error.site, error.args = search.site, ("\n".join([str(error), *search.lines()]),)
        raise


def _failure_of(check: Callable[[], object]) -> ParityError | None:
    try:
        check()
    except ParityError as error:
        return error if error._differs else None
    return None


def _is_like(other: ParityError | None, error: ParityError) -> bool:
    """Whether two failures have a kind of difference in common. Two errors have to be of one type."""
    if other is None or _error_type(other) is not _error_type(error):
        return False
    return error.kind in other._differs or (error.kind == "writes" and "values" in other._differs)


def _error_type(error: ParityError) -> type | None:
    if error.kind not in ("exception", "not compiled"):
        return None
    return type(getattr(error.__cause__, "inner_exception", error.__cause__))


def _keywords(criteria: Criteria, error: ParityError) -> dict[str, Any]:
    """Give the keywords with which a stretch is held to what the whole has failed, and to no more."""
    is_an_error = error.kind in ("exception", "not compiled")
    ignored = [kind for kind in IGNORABLE_KINDS if criteria.ignored.covers(kind)]  # type: ignore[arg-type]
    if error.kind != "gradients" and not is_an_error:
        ignored.append("gradients")
    names = "reference_device", "computes_in", "exact_stride"
    return {name: getattr(criteria, name) for name in names} | vars(criteria.tolerances) | {"ignore": ignored}


class _Copying(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor]:
        return (x.clone(),)


def _find_stretch(
    search: Search, error: ParityError, stretches: Stretches, compare: Compare, control: Compare
) -> list[Node] | None:
    """Find the stretch that fails ``compare`` and passes ``control``. It is None if there is no use in going on."""

    def fails(graph: torch.nn.Module, inputs: tuple[Any, ...], check: Compare = compare) -> bool:
        return _is_like(_failure_of(functools.partial(check, graph, inputs)), error)

    nodes = stretches.shortest_failing(fails, search)
    if not nodes:
        return []
    graph, inputs = stretches.cut(nodes)
    floats = [value for value in inputs if isinstance(value, torch.Tensor) and value.is_floating_point()]
    if floats and fails(_Copying(), (floats[0],)):
        search.notes.append(_COPY_IS_WRONG)
        return None
    return [] if fails(graph, inputs, control) else nodes


class CompiledRun(Protocol):
    record: CompileRecord

    def check(self, names: dict[torch.nn.Module, str] | None = None, stance: str | None = None) -> None: ...


@dataclasses.dataclass
class CompiledSearch:
    """Makes a comparison of compiled code again, with less and less of the compiler."""

    criteria: Criteria
    run: CompiledRun
    compare: Compare

    def _fails_with(self, error: ParityError, choose: Callable[[Any], Any], **options: Any) -> bool:
        with with_backend(choose):
            return _is_like(_failure_of(functools.partial(self.run.check, **options)), error)

    def find(self, error: ParityError, search: Search) -> None:
        if not (self.run.record._attempts and SWAPPING.works):  # such as TorchScript
            return
        runs: list[GraphRun] = []
        names: dict[torch.nn.Module, str] = {}
        has_aot_autograd = bool(self.run.record._lowered)
        if not self._fails_with(error, functools.partial(noting_runs, runs), names=names):
            if not runs:  # it has not got as far as running a graph, which clears Dynamo of nothing
                return
            is_aots = has_aot_autograd and self._fails_with(error, lambda _: "aot_eager")
            search.site = Site("aot_autograd" if is_aots else "backend")
            self._find_operator(error, search, runs, names, "aot_eager" if is_aots else None)
        elif self.criteria.reference_device and self._fails_with(error, lambda own: own, stance="force_eager"):
            search.site = Site("backend")
            search.notes.append("The device's own kernels fail with no compiler too.")
            self._find_operator(error, search, runs, names, "eager")
        else:
            search.site = Site("dynamo")

    def _find_operator(
        self, error: ParityError, search: Search, runs: Sequence[GraphRun], names: dict[Any, str], backend: str | None
    ) -> None:
        keywords = _keywords(self.criteria, error)
        for run in runs:
            compare = functools.partial(self.compare, dynamic=run.is_dynamic, **keywords)
            control = functools.partial(compare, backend="eager", reference_device=None)
            with run.modes():
                compare = functools.partial(compare, backend=backend or run.backend)
                nodes = _find_stretch(search, error, Stretches(run.graph, run.inputs), compare, control)
            if nodes:
                name_operators(search, nodes, names.get(run.modules.get(nodes[-1])), error.kind)
            if nodes != []:
                return
        search.notes.append(_NO_STRETCH)


class ExportedRun(Protocol):
    program: ExportedProgram | None

    @property
    def calls(self) -> Sequence[Call]: ...

    def check(self, through: Any) -> object: ...


@dataclasses.dataclass
class ExportSearch:
    """Makes a comparison of an export again, without its ``through`` and then in stretches."""

    criteria: Criteria
    through: Any
    run: ExportedRun
    compare: Compare

    def find(self, error: ParityError, search: Search) -> None:
        is_exports = self.through is None or self.run.program is None
        if is_exports or _is_like(_failure_of(functools.partial(self.run.check, None)), error):
            search.site = Site("export")
            return
        assert self.run.program is not None  # a new one, which no lowering has edited
        search.site = Site("through")
        keywords = _keywords(self.criteria, error)

        def compare(graph: torch.nn.Module, inputs: tuple[Any, ...], through: Any = self.through) -> None:
            self.compare(graph.train(error.kind == "gradients"), inputs, through=through, **keywords)

        control = functools.partial(compare, through=None)
        for call in self.run.calls:
            graph = self.run.program.module()
            inputs = graph.graph.process_inputs(*call.args, *call.kwargs.values())
            nodes = _find_stretch(search, error, Stretches(graph, inputs), compare, control)
            if nodes:
                stack = list(nodes[-1].meta.get("nn_module_stack", {}).values())
                name_operators(search, nodes, stack[-1][0] if stack else None, error.kind)
            if nodes != []:
                return
        search.notes.append(_NO_STRETCH)
