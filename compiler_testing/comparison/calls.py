"""A callable with the arguments of its calls, run any number of times from the same start."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from .._decorating import Manager
from .checkpoint import Checkpoint
from .copying import Call, Copies, copy_calls
from .criteria import Criteria
from .outcome import Outcome
from .repeatable import BackendLeaks, repeatable
from .running import CallObserver
from .variations import NO_MODE, Variation


def check_call(fn: Any, args: Any, kwargs: Any) -> None:
    if not callable(fn):
        raise TypeError(f"fn must be a function or a module, got {fn!r}.")
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple, got {type(args).__name__}. For one argument, write (x,).")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict or None, got {type(kwargs).__name__}.")


def all_calls(args: tuple[Any, ...], kwargs: Mapping[str, Any] | None, also: Any) -> list[Call]:
    """The first call, and one for each item of ``also``, which replaces its ``args`` or its ``kwargs``."""
    first = Call(args, dict(kwargs or {}))
    advice = "also must list tuples of arguments, or dicts of keyword arguments"
    example = "For one further call, write [(x,)] or [{'x': x}]."
    if isinstance(also, torch.Tensor | Mapping) or not isinstance(also, Iterable):
        raise TypeError(f"{advice}, but is a {type(also).__name__}. {example}")
    calls = [first]
    for index, item in enumerate(also):
        if isinstance(item, tuple):
            calls.append(Call(item, first.kwargs, f"also[{index}]"))
        elif isinstance(item, Mapping):
            calls.append(Call(args, dict(item), f"also[{index}]"))
        else:
            raise TypeError(f"{advice}, got a {type(item).__name__}. {example}")
    return calls


class Runner:
    """Runs ``fn`` on some calls. With ``keeps_regions``, the parts of it that are compiled already stay so.

    The eager run has to come first, as it shows how the others are to be compiled and read.
    """

    def __init__(
        self,
        fn: Any,
        calls: Sequence[Call],
        criteria: Criteria,
        keeps_regions: bool = False,
        with_gradients: bool = True,
    ) -> None:
        self.fn, self.calls, self.criteria = fn, calls, criteria
        self.with_gradients = with_gradients
        self._keeps_regions = keeps_regions
        self._has_kept_graphs = False
        self._expected: list[Outcome] = []
        self._leaks = BackendLeaks()

    @contextlib.contextmanager
    def copied(self, is_eager: bool = False) -> Iterator[Copies]:
        """Give a run its own callable and arguments, and undo all that it does."""
        copies = copy_calls(self.fn, self.calls, self._keeps_regions)
        on_leaks = self._leaks.excuse if is_eager else self._leaks.report
        with repeatable(Checkpoint(copies.shared), self._has_kept_graphs, on_leaks):
            yield copies

    def observe(
        self, target: Any, copies: Copies, state: Mapping[str, Any], mode: Manager = NO_MODE, can_train: bool = True
    ) -> list[Outcome]:
        """Call ``target`` with the copied arguments. ``state`` leads to whatever else it may write to."""
        has_callers_graph = any(isinstance(value, torch.Tensor) and not value.is_leaf for value in copies.shared)
        observer = CallObserver(
            self.criteria,
            self._expected,
            copies.leaves,
            with_gradients=self.with_gradients and can_train,
            may_need_graphs=has_callers_graph or len(self.calls) > 1,
        )
        outcomes = []
        for args, kwargs, _ in copies.calls:
            call = functools.partial(target, *args, **kwargs)
            outcomes.append(observer.observe(call, {"args": args, "kwargs": kwargs, **state}, mode))
        self._has_kept_graphs |= observer.keeps_graphs
        return outcomes

    def run_eagerly(self, variation: Variation) -> list[Outcome]:
        with self.copied(is_eager=True) as copies, torch.compiler.set_stance("force_eager"):
            outcomes = self.observe(copies.fn, copies, copies.state, variation.applied(copies.roots))
        self._expected = self._expected or outcomes
        return outcomes
