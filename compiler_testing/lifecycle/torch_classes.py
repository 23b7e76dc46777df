"""Fitting in beside torch's own test classes, which are recognised here and never imported."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._base.patching import Patch

_ROOT = "torch.testing._internal.common_utils", "TestCase"
# torch's tearDown writes these back, before we could see the drift.
_SAVED_GRAD_MODES = ("_prev_grad_state", "_prior_is_grad_enabled")


def _is_torchs(cls: type) -> bool:
    return cls.__module__.startswith("torch.")


@functools.lru_cache(maxsize=4)
def _root_among(bases: tuple[type, ...]) -> Any:
    return next((base for base in bases if (base.__module__, base.__name__) == _ROOT), None)


def torchs_root(cls: type) -> Any:
    """The class that all of torch's derive from, if it is among the bases."""
    return _root_among(cls.__mro__)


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
    if torchs_root(cls):
        for name in _SAVED_GRAD_MODES:
            setattr(cls, name, property(lambda self: torch.is_grad_enabled(), lambda self, value: None))


def around_torchs_fixtures(
    cls: type, around_set_up: Callable[[Callable[[], Any]], Any], after_tear_down: Callable[[], object]
) -> Iterator[Patch]:
    """Patches that show what torch's ``setUp`` does, and whether its ``tearDown`` got to undo it."""

    def wrap_set_up(set_up: Any) -> Any:
        return functools.wraps(set_up)(lambda *args, **kwargs: around_set_up(lambda: set_up(*args, **kwargs)))

    def wrap_tear_down(tear_down: Any) -> Any:
        def observed(test: Any) -> None:
            tear_down(test)
            after_tear_down()

        return observed

    if root := torchs_root(cls):
        first = next(base for base in cls.__mro__ if _is_torchs(base) and "setUp" in vars(base))
        yield first, "setUp", wrap_set_up
        yield root, "tearDown", wrap_tear_down
