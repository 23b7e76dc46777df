"""The ways in which a further eager run can differ from the first."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from ..._base.blocks import Manager

NO_MODE = contextlib.nullcontext()


class Variation:
    """The run as it is. A subclass may change the tensors that can be reached, which a checkpoint has to undo."""

    #: Where it runs, if not where the first eager run did.
    device: torch.device | None = None

    def __init__(self, device: torch.device | None = None) -> None:
        self.device = device

    def applied(self, roots: Any) -> Manager:
        """Make the change, and give the mode that each call is to run under."""
        return NO_MODE


class Modes:
    """Several modes as one, which can be entered again for each call. Each is made by a function."""

    def __init__(self, *makers: Callable[[], Manager]) -> None:
        self._makers = makers
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> None:
        with contextlib.ExitStack() as stack:
            for make in self._makers:
                stack.enter_context(make())
            self._stack = stack.pop_all()

    def __exit__(self, *_: object) -> None:
        self._stack.close()


@contextlib.contextmanager
def _modes(is_grad_enabled: bool, autocasts: Mapping[str, torch.dtype]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(is_grad_enabled))
        for device, dtype in autocasts.items():
            stack.enter_context(torch.autocast(device, dtype))
        yield


def present_autocasts(devices: Iterable[str]) -> dict[str, torch.dtype]:
    """Return the dtype of each of some devices for which autocast is on."""
    on = [device for device in devices if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)]
    return {device: torch.get_autocast_dtype(device) for device in on}


def present_modes(devices: Iterable[str]) -> Callable[[], Manager]:
    """Return a function that gives the present grad mode, and the present autocast of some devices, for a block."""
    return functools.partial(_modes, torch.is_grad_enabled(), present_autocasts(devices))


def _yes() -> bool:
    return True


@contextlib.contextmanager
def _answering_yes(question: Any) -> Iterator[None]:
    """Swap the function's code, as libraries import it by name."""
    own, question.__code__ = question.__code__, _yes.__code__
    try:
        yield
    finally:
        question.__code__ = own


class ToldCompiling(Variation):
    """Another variation, in which code that asks whether it is being compiled or exported is told that it is."""

    def __init__(self, inner: Variation, is_export: bool) -> None:
        self._inner, self.device = inner, inner.device
        self._question = torch.compiler.is_exporting if is_export else torch.compiler.is_dynamo_compiling

    def applied(self, roots: Any) -> Manager:
        mode = self._inner.applied(roots)
        return Modes(
            lambda: mode, lambda: _answering_yes(torch.compiler.is_compiling), lambda: _answering_yes(self._question)
        )
