"""A callable with the arguments of its calls, run any number of times from the same start."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from .checkpoint import Checkpoint
from .copying import Copies, copy_calls
from .outcome import Outcome
from .precision import NO_MODE, Variation
from .repeatable import repeatable
from .running import CallObserver


def check_call(fn: Any, args: Any, kwargs: Any) -> None:
    if not callable(fn):
        raise TypeError(f"fn must be a function or a module, got {fn!r}.")
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple, got {type(args).__name__}. For one argument, write (x,).")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict or None, got {type(kwargs).__name__}.")


def all_calls(args: tuple[Any, ...], also: Any) -> list[tuple[Any, ...]]:
    calls = [args, *also] if hasattr(also, "__iter__") and not isinstance(also, torch.Tensor) else [also]
    if wrong := [call for call in calls if not isinstance(call, tuple)]:
        kind = type(wrong[0]).__name__
        raise TypeError(f"also must list tuples of arguments, got a {kind}. For one further call, write [(x,)].")
    return calls


@dataclasses.dataclass
class Calls:
    fn: Any
    args: Sequence[tuple[Any, ...]]
    kwargs: dict[str, Any]
    #: Whether the parts that are compiled already have to stay so.
    keeps_regions: bool = False
    with_gradients: bool = True
    # The eager run comes first, and shows how the others have to be compiled.
    _has_kept_graphs: bool = False

    @contextlib.contextmanager
    def copied(self) -> Iterator[Copies]:
        copies = copy_calls(self.fn, self.args, self.kwargs, self.keeps_regions)
        with repeatable(Checkpoint({"shared": copies.shared}), self._has_kept_graphs):
            yield copies

    def observe(self, target: Any, copies: Copies, state: Mapping[str, Any], mode: Any = NO_MODE) -> list[Outcome]:
        """Call ``target`` with the copied arguments. ``state`` leads to whatever else it may write to."""
        has_callers_graph = any(isinstance(value, torch.Tensor) and not value.is_leaf for value in copies.shared)
        observer = CallObserver(
            copies.leaves, self.with_gradients, may_need_graphs=has_callers_graph or len(self.args) > 1
        )
        outcomes = []
        for args in copies.calls:
            call = functools.partial(target, *args, **copies.kwargs)
            outcomes.append(observer.observe(call, {"args": args, "kwargs": copies.kwargs, **state}, mode))
        self._has_kept_graphs |= observer.keeps_graphs
        return outcomes

    def run_eagerly(self, variation: Variation) -> list[Outcome]:
        with self.copied() as copies, torch.compiler.set_stance("force_eager"):
            mode = variation.applied({"args": copies.calls, "kwargs": copies.kwargs, **copies.state})
            return self.observe(copies.fn, copies, copies.state, mode)
