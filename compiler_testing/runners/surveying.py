"""A process's part in the survey: which calls it notes, and checking them where no test can be affected."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import importlib
import io
import pkgutil
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._base.processes.child import Child
from .._base.processes.forking import devices, why_no_fork
from .._base.processes.open_files import redirect_output
from .._base.processes.system import describe
from .._base.secrets import shown_id
from ..checks.comparison.internals import is_transformed
from ..checks.survey import judging
from ..checks.survey.noting import CallWatcher, Target, is_in, name_of
from ..checks.survey.samples import MAX_BYTES, Sample, Unusable, has_tensor, variant_of
from ..isolation.packages import can_be_found
from ..report.events import BackendUsed
from ..report.runner import Runner, current_runner
from ..report.survey import MAX_CHECKED, UNCHECKED, Judgement, Surveyed, SurveyScope, pins_among
from .default_backend import chosen_backend
from .warm_up import warm_up, warm_up_for_checks, without_a_trace

#: So many calls of one callable are tried, to find those that show something.
MAX_TRIED = 8
SECONDS_FOR_A_CHECK = 240.0

_DEFAULT_BACKEND = "aot_eager"
_MAX_WAITING_BYTES = 8 * MAX_BYTES


@dataclasses.dataclass
class _Callable:
    """What this process has taken of one callable."""

    variants: set[str] = dataclasses.field(default_factory=set)
    #: The variants that it has taken from the very tests that the baseline names.
    pinned: set[str] = dataclasses.field(default_factory=set)
    tried: int = 0


class _Loss(NamedTuple):
    """Stands for the result of a job that has crashed or hung."""

    reason: str
    has_timed_out: bool = False


def _in_a_fork(jobs: Sequence[Callable[[], Any]]) -> Iterator[Any]:
    """Yield the result of each job. After one that is lost, a new fork goes on."""

    def work(child: Child) -> None:
        redirect_output(f"{child.stem}.output")
        for job in jobs:
            events: list[object] = []
            Runner(events.append).take_over()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                child.channel.send((job(), sum(event.graphs for event in events if isinstance(event, BackendUsed))))

    while jobs:
        child, done, deadline = Child(), 0, time.monotonic() + SECONDS_FOR_A_CHECK
        if obstacle := child.fork():
            yield from (_Loss(obstacle) for _ in jobs)
            return
        if child.is_inside:
            child.do(work)
        try:
            status = None
            while done < len(jobs) and status is None and time.monotonic() < deadline:
                time.sleep(0.005)
                status = child.poll()
                for result, graphs in child.channel.receive():
                    done, deadline = done + 1, time.monotonic() + SECONDS_FOR_A_CHECK
                    if graphs:
                        current_runner().emit(BackendUsed(graphs))
                    yield result
        finally:
            child.end()
            child.channel.remove()
            Path(f"{child.stem}.output").unlink(missing_ok=True)
        if done < len(jobs):
            cause = f"took over {SECONDS_FOR_A_CHECK:.0f} s" if status is None else f"crashed ({describe(status)})"
            yield _Loss(f"its check {cause}", has_timed_out=status is None)
        jobs = jobs[done + 1 :]


def _module_classes(packages: Sequence[str], may_import: bool) -> list[str]:
    """Name the public module classes of some packages."""
    waiting = [name for name in packages if may_import]
    for name in waiting:
        with contextlib.suppress(Exception, SystemExit):  # it may need a package that is not installed
            parts = pkgutil.iter_modules(getattr(importlib.import_module(name), "__path__", []), f"{name}.")
            waiting += [part.name for part in parts if not part.name.rpartition(".")[2].startswith(("_", "test"))]
    classes: list[Any] = [torch.nn.Module]
    for cls in classes:
        classes += cls.__subclasses__()
    public = [cls for cls in classes if not cls.__name__.startswith("_") and "<locals>" not in cls.__qualname__]
    own = [cls for cls in public if is_in(packages, cls.__module__) and cls.forward is not torch.nn.Module.forward]
    return sorted(set(map(name_of, own)))


class Surveyor:
    """Notes the calls that tests make into some packages, and checks them between the tests."""

    def __init__(self, packages: tuple[str, ...]) -> None:
        for package in packages:
            if not can_be_found(package):
                raise ValueError(
                    f"The survey cannot import {package!r}. Give the name that you import, such as 'mylib'."
                )
        self._packages, self._watcher = packages, CallWatcher(packages, self._on_call)
        self._callables: dict[str, _Callable] = collections.defaultdict(_Callable)
        self._waiting: list[tuple[Surveyed, Sample, bool]] = []
        #: The running test's id, and the same as a baseline has it.
        self._test = self._pinned_as = ""
        self._tries_in_test = collections.Counter[str]()
        self._baseline: str | None = None
        self._backend = None if chosen_backend() else _DEFAULT_BACKEND
        if not why_no_fork():
            if torch.backends.cuda.is_built() and not any(devices()):
                # After a compile has faked a GPU, a first backward pass would start a thread, which forbids forks.
                with torch.enable_grad():
                    torch.ones((), requires_grad=True, device="cpu").backward()
            warm_up(with_inductor=chosen_backend() == "inductor")
            warm_up_for_checks()

    @contextlib.contextmanager
    def noting(self, test: str, baseline: str | None) -> Iterator[None]:
        """Note the calls of a test's body."""
        self._test, self._baseline = test, baseline
        self._pinned_as = shown_id(test) if baseline else test
        self._tries_in_test.clear()
        if sys.getprofile() is not None:
            current_runner().notify("The survey has missed some tests, as a profiler was on. Turn that off.")
        with self._watcher.watching():
            yield

    def _is_wanted(self, row: Surveyed, pins: dict[str, str]) -> bool:
        """Choose calls of new variants. The baseline names those that it knows, so that each shard takes the same."""
        taken = self._callables[row.name]
        if pins.get(row.variant) == self._pinned_as:
            return row.variant not in taken.pinned
        is_new = row.variant not in {*taken.variants, *pins} and len({*taken.variants, *pins}) < MAX_CHECKED
        return taken.tried < MAX_TRIED and (is_new or not taken.variants)

    def _on_call(self, target: Target) -> Callable[[Any, set[str]], None] | None:
        taken, pins = self._callables[target.name], pins_among(current_runner().listed(self._baseline, target.name))
        has_enough = len(taken.variants) >= MAX_CHECKED or taken.tried >= MAX_TRIED
        if has_enough and self._pinned_as not in pins.values():
            return None
        row = Surveyed(target.name, self._test, variant_of(target), self._baseline)
        if not self._is_wanted(row, pins) or is_transformed() or self._tries_in_test[row.name] >= MAX_TRIED:
            return None
        taken.tried += 1
        self._tries_in_test[row.name] += 1
        is_module = isinstance(target.fn, torch.nn.Module)
        is_of_tensors = is_module or has_tensor(*target.call.args, *target.call.kwargs.values())
        try:
            sample = Sample.of(target)
            if sample.size + sum(waiting.size for _, waiting, _ in self._waiting) > _MAX_WAITING_BYTES:
                raise Unusable(f"the calls that wait for their checks take {_MAX_WAITING_BYTES // 2**20} MB already")
        except Unusable as why:
            if is_of_tensors:
                self._emit(row, Judgement(UNCHECKED, str(why)), Judgement(UNCHECKED, str(why)))
            return None

        def on_return(result: Any, inner: set[str]) -> None:
            # A call that raises has None here too, and its check finds that out.
            if has_tensor(result) or (result is None and is_of_tensors):
                is_first = result is not None and not (taken.pinned if pins else taken.variants)
                self._waiting.append((row._replace(inner=tuple(sorted(inner - {row.name}))), sample, is_first))
                taken.variants.update([row.variant] * (result is not None))
                if result is not None and pins.get(row.variant) == self._pinned_as:
                    taken.pinned.add(row.variant)
            elif is_of_tensors:
                self._emit(row, *[Judgement(UNCHECKED, "it returns no tensor")] * 2)

        return on_return

    def _emit(self, row: Surveyed, compiled: Judgement, exported: Judgement) -> None:
        row = row._replace(compile=compiled, export=exported)
        taken = self._callables[row.name]
        if row.is_conclusive:
            taken.variants.add(row.variant)
        else:
            taken.variants.discard(row.variant)
            taken.pinned.discard(row.variant)
        current_runner().emit(row)

    def _run(self, jobs: Sequence[Callable[[], Any]]) -> list[Any]:
        if not why_no_fork():
            return list(_in_a_fork(jobs))
        with without_a_trace(), contextlib.redirect_stderr(io.StringIO()):  # a failed export prints its graph
            return [job() for job in jobs]

    def check_noted(self, is_at_the_end: bool = False) -> None:
        """Check the calls that wait. Where no fork is safe, they wait until no test is left that could notice."""
        if not self._waiting:
            return
        if not is_at_the_end and (obstacle := why_no_fork()):
            current_runner().notify(f"The survey's checks wait until the run's end, and have no fork, as {obstacle}.")
            return
        waiting, self._waiting = self._waiting, []
        compiled = functools.partial(judging.check_compiled, backend=self._backend, packages=self._packages)
        sides = compiled, judging.check_exported
        jobs = [functools.partial(check, sample, is_first) for _, sample, is_first in waiting for check in sides]
        results = iter(self._run(jobs))
        for row, sample, is_first in waiting:
            own = [(check, next(results)) for check in sides]
            self._emit(row, *(self._judgement(check, sample, is_first, result) for check, result in own))
            if any(isinstance(result, _Loss) for _, result in own):
                self._callables[row.name].tried = MAX_TRIED  # each further try would take as long

    def _judgement(
        self, check: Callable[..., Judgement], sample: Sample, with_sizes: bool, result: Judgement | _Loss
    ) -> Judgement:
        """Make do without other sizes where those may be what has taken too long."""
        if isinstance(result, Judgement):
            return result
        if with_sizes and result.has_timed_out:
            (again,) = self._run([functools.partial(check, sample, False)])
            if isinstance(again, Judgement):
                return again._replace(reason=again.reason or f"with other sizes, {result.reason}")
        return Judgement(UNCHECKED, result.reason)

    def finish(self) -> None:
        self.check_noted(is_at_the_end=True)
        loaded = functools.partial(_module_classes, self._packages, may_import=False)
        (classes,) = self._run([functools.partial(loaded, may_import=not why_no_fork())])
        classes = loaded() if isinstance(classes, _Loss) else classes
        current_runner().emit(SurveyScope(self._packages, chosen_backend() or _DEFAULT_BACKEND, tuple(classes)))


def surveyor_of(packages: Sequence[str]) -> Surveyor:
    """Return the run's surveyor of some packages, which is made on first use."""
    surveyors, key = current_runner().surveyors, tuple(sorted(set(packages)))
    if key not in surveyors:
        surveyors[key] = Surveyor(key)
    return surveyors[key]  # type: ignore[no-any-return]
