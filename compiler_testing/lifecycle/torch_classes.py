"""Fitting in beside torch's own test classes, which are recognised here and never imported."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._base.patching import Patch, passing_through
from .._torch import torchs_root

_SAVED_GRAD_MODES = ("_prev_grad_state", "_prior_is_grad_enabled")


def _is_torchs(cls: type) -> bool:
    return cls.__module__.startswith("torch.")


def fit_beside_torchs(cls: Any, ours: type) -> None:
    """Put torch's root class behind ours, as its fixtures call no ``super()`` and would cut off all that follow.

    ``instantiate_device_type_tests`` puts it ahead of every base that does not derive from it.
    """
    root, order = torchs_root(cls), cls.__mro__
    if root is None or order.index(root) > order.index(ours):
        return
    if "assertExpectedInlineMunged" in vars(root):  # snapshots were written by whichever came first
        cls.assertExpectedInlineMunged = cls.assertExpectedInlineMunged
    cls.__bases__ = (*(base for base in order[1:] if base not in root.__mro__), root)


def leave_grad_mode_to_us(cls: type) -> None:
    """Keep torch's ``tearDown`` from writing grad mode back before we have seen the drift."""
    if torchs_root(cls):
        for name in _SAVED_GRAD_MODES:
            setattr(cls, name, property(lambda self: torch.is_grad_enabled(), lambda self, value: None))


def around_torchs_set_up(cls: type, around: Callable[..., Any]) -> Iterator[Patch]:
    """Yield the patch that calls ``around`` with torch's ``setUp`` and its arguments, if the class has that."""
    if torchs_root(cls):
        first = next(base for base in cls.__mro__ if _is_torchs(base) and "setUp" in vars(base))
        yield first, "setUp", passing_through(around)
