"""Compiling one architecture once, running it with and without each fault, and asking each rule for a verdict."""

import copy
import functools
import sys
from typing import NamedTuple

import torch
import torch._dynamo

from compiler_testing.checks.comparison.calls import CallRunner, all_calls
from compiler_testing.checks.comparison.checkpoint import Checkpoint, repeatable
from compiler_testing.checks.comparison.criteria import Criteria
from compiler_testing.checks.comparison.judge import Judge
from compiler_testing.checks.comparison.outcome import is_identical
from compiler_testing.checks.comparison.precision import Widened

from .architectures import build
from .faults import FAULTS, Run, healthy

RULES = ["ours", "assert_close", "same"]


class Trial(NamedTuple):
    architecture: str
    dtype: torch.dtype
    backend: str
    seed: int
    fault: str | None
    #: For each rule, its first complaint or None.
    complaints: list


class Backend:
    """A real backend, with a fault that can be changed after compiling."""

    def __init__(self, name):
        self.inner, self.runs, self.fault, self.seed = torch._dynamo.lookup_backend(name), [], healthy, 0

    def __call__(self, graph, inputs):
        pristine = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
        run = Run(pristine, self.inner(graph, inputs), self.seed)
        self.runs.append(run)
        return lambda *args: self.fault(run, args)

    def switch(self, fault, seed):
        self.fault, self.seed = FAULTS.get(fault, healthy), seed
        for run in self.runs:
            run.seed, run.earlier, run.is_immune = seed, None, False


def _tensors(outcomes):
    entries = {(n, path): entry.value for n, outcome in enumerate(outcomes) for path, entry in outcome.entries.items()}
    return {key: value for key, value in entries.items() if isinstance(value, torch.Tensor)}


def _by_assert_close(got, eager, _):
    try:
        torch.testing.assert_close(got, eager)
    except AssertionError:
        return False
    return True


def _by_same(got, eager, precise):
    return torch._dynamo.utils.same(eager, got, precise, log_error=lambda *_, **__: None)


def _complaints(judge, precise, outcomes):
    ours = [found.text for index, outcome in enumerate(outcomes) for found in judge.verdict(index, outcome).differences]
    got, eager = _tensors(outcomes), _tensors(judge.expected)
    peers = [
        next((key[1] for key in eager if not rule(got.get(key, eager[key] * 0), eager[key], precise[key])), None)
        for rule in (_by_assert_close, _by_same)
    ]
    return [ours[0] if ours else None, *peers]


def _compiled_outcomes(subjects, backend_name):
    backend, found = Backend(backend_name), {}
    compiled = torch.compile(lambda model, x: model(x), backend=backend)
    with repeatable(Checkpoint([])):
        for seed, runner in subjects.items():
            for fault in (None, *FAULTS):
                backend.switch(fault, seed)
                copies = runner.copier.copy()
                torch.manual_seed(seed)
                found[seed, fault] = runner.observe(functools.partial(compiled, copies.fn), copies, copies.state)
                for outcome in found[seed, fault]:
                    if outcome.any_error:  # which is no test of a tolerance
                        raise outcome.any_error
                if all(run.is_immune for run in backend.runs):
                    del found[seed, fault]
    assert backend.runs, "nothing was compiled"
    return found


def _has_effect(faulty, correct):
    """Rounding to bfloat16 swallows some faults whole."""
    got, wanted = _tensors(faulty), _tensors(correct)
    return not all(is_identical(got.get(key), value) for key, value in wanted.items())


def _runner(model, arguments):
    return CallRunner(model, all_calls(arguments[0], None, arguments[1:]), Criteria())


def trials(name, dtype, backends, seeds, device):
    subjects = {seed: _runner(*build(name, dtype, seed, device)) for seed in seeds}
    outcomes = {}
    for backend in backends:
        try:
            outcomes[backend] = _compiled_outcomes(subjects, backend)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            print(
                f"Left out: {backend} cannot compile {name} in {dtype}: {str(error).splitlines()[0]}", file=sys.stderr
            )
    for seed, runner in subjects.items():
        torch.manual_seed(seed)
        judge, precise = Judge(runner.run_eagerly, runner.criteria), _tensors(runner.run_eagerly(Widened()))
        for backend, found in outcomes.items():
            for fault in (None, *FAULTS):
                if fault is None or ((seed, fault) in found and _has_effect(found[seed, fault], found[seed, None])):
                    yield Trial(name, dtype, backend, seed, fault, _complaints(judge, precise, found[seed, fault]))
