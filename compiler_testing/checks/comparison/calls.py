"""A callable with the arguments of its calls, run any number of times from the same start."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ..._base.blocks import Manager
from ...isolation.door import BackendLeaks
from .checkpoint import Checkpoint, repeatable
from .copying import Call, Copier, Copies
from .criteria import Criteria
from .devices import Moved, move_in_place
from .internals import eagerly
from .outcome import Outcome
from .running import CallObserver
from .variations import NO_MODE, Modes, Variation

#: Gives the mode that a call is to run under.
ModeOf = Callable[[Call], Manager]


def check_call(fn: Any, args: Any, kwargs: Any) -> None:
    if not callable(fn):
        raise TypeError(f"fn must be a function or a module, got {fn!r}.")
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple, got {type(args).__name__}. For one argument, write (x,).")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict or None, got {type(kwargs).__name__}.")


def all_calls(args: tuple[Any, ...], kwargs: Mapping[str, Any] | None, also: Any) -> list[Call]:
    """Return the first call, and one for each item of ``also``, which replaces its ``args`` or its ``kwargs``."""
    first = Call(args, dict(kwargs or {}))
    advice = "also must list tuples of arguments, or dicts of keyword arguments"
    example = "For one further call, write [(x,)] or [{'x': x}]."
    if isinstance(also, torch.Tensor | Mapping) or not isinstance(also, Iterable):
        raise TypeError(f"{advice}, but is a {type(also).__name__}. {example}")
    calls = [first]
    for index, item in enumerate(also):
        if isinstance(item, Call):
            calls.append(item._replace(label=f"also[{index}]"))
        elif isinstance(item, tuple):
            calls.append(Call(item, first.kwargs, f"also[{index}]"))
        elif isinstance(item, Mapping):
            calls.append(Call(args, dict(item), f"also[{index}]"))
        else:
            raise TypeError(f"{advice}, got a {type(item).__name__}. {example}")
    return calls


def _no_mode(call: Call) -> Manager:
    return NO_MODE


class CallRunner:
    """Runs ``fn`` on some calls. With ``keeps_regions``, the parts of it that are compiled already stay so.

    The eager run has to come first, as it shows how the others are to be compiled and read.
    """

    def __init__(self, fn: Any, calls: Sequence[Call], criteria: Criteria, keeps_regions: bool = False) -> None:
        self.fn, self.calls, self.criteria = fn, calls, criteria
        self.copier = Copier(fn, calls, keeps_regions)
        self._checkpoint = Checkpoint(self.copier.shared)
        self._has_kept_graphs = False
        self._expected: list[Outcome] = []
        self._leaks = BackendLeaks()

    @contextlib.contextmanager
    def undone(self, is_eager: bool = False, as_shipped: bool = False) -> Iterator[None]:
        """Open a block that starts as the first run did, and leaves nothing changed.

        With ``as_shipped``, Inductor has its own random numbers in place of eager's.
        """
        on_leaks = self._leaks.excuse if is_eager else self._leaks.report
        with repeatable(self._checkpoint, self._has_kept_graphs, on_leaks, as_shipped):
            yield

    def observe(
        self, target: Any, copies: Copies, state: Mapping[str, Any], modes: ModeOf = _no_mode, can_train: bool = True
    ) -> list[Outcome]:
        """Call ``target`` with the copied arguments. ``state`` leads to whatever else it may write to."""
        has_callers_graph = any(isinstance(value, torch.Tensor) and not value.is_leaf for value in self.copier.shared)
        observer = CallObserver(
            self.criteria,
            self._expected,
            copies.twins | self._checkpoint.twins,
            copies.leaves,
            may_need_graphs=has_callers_graph or len(self.calls) > 1,
        )
        outcomes = []
        for call in copies.calls:
            bound = functools.partial(target, *call.args, **call.kwargs)
            roots = {"args": call.args, "kwargs": call.kwargs, **state}
            with call.further.around(roots) if call.further else NO_MODE:
                outcomes.append(observer.observe(bound, roots, modes(call), call.with_gradients and can_train))
        self._has_kept_graphs |= observer.keeps_graphs
        return outcomes

    def run_eagerly(self, variation: Variation, count: int | None = None) -> list[Outcome]:
        """Make the first ``count`` calls, or all."""
        device = variation.device or self.criteria.reference_device
        if device and not self._expected and self.copier.devices - {device.type}:
            self._run_on(None, Variation(), count)  # or a cache out of our reach would get the other device's tensors
        outcomes = self._run_on(device, variation, count)
        self._expected = self._expected or outcomes
        return outcomes

    def _run_on(self, device: torch.device | None, variation: Variation, count: int | None) -> list[Outcome]:
        devices = self.copier.devices.union(*(outcome.devices for outcome in self._expected))
        copies = self.copier.copy(device)
        copies.calls = copies.calls[:count]
        with self.undone(is_eager=True), eagerly():
            if device is None:
                mode = variation.applied(copies.roots)
            else:
                move_in_place(self.copier.shared, device)
                moved, varied = Moved(device, devices), variation.applied(copies.roots)
                mode = Modes(moved.autocast, lambda: varied, lambda: moved)
            outcomes = self.observe(copies.fn, copies, copies.state, lambda _: mode)
        for outcome in outcomes if device else ():
            outcome.devices = devices
        return outcomes
