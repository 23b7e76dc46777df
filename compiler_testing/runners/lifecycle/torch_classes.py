"""Fitting in beside torch's own test classes, which are recognised here and never imported."""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch

from ..._base.gate import torchs_root
from ..._base.patching import Patch, Wrap, passing_through, patched
from ...isolation import journal
from ...isolation.journal import Excused, Owner

_SAVED_GRAD_MODES = ("_prev_grad_state", "_prior_is_grad_enabled")
# The methods with which torch's classes set a test up. Not every class has every method.
_FIXTURES = ("setUp", "_spawn_processes", "init_pg", "destroy_pg", "create_pg")
_RESTORE_AUTOCAST = "_restore_prior_autocast_state"

#: Held while one of torch's fixtures runs.
fixtures_turn = threading.RLock()


class RankKind(enum.Enum):
    """How a test gets its ranks, by the name of torch's class."""

    FOR_A_TEST = "MultiProcessTestCase"
    FOR_A_CLASS = "MultiProcContinuousTest"
    THREADS = "MultiThreadedTestCase"


def _is_torchs(cls: type) -> bool:
    return cls.__module__.startswith("torch.")


@functools.lru_cache(maxsize=4)
def _kind_among(bases: tuple[type, ...]) -> RankKind | None:
    names = {base.__name__ for base in bases if _is_torchs(base)}
    return next((kind for kind in RankKind if kind.value in names), None)


def kind_of_ranks(cls: type) -> RankKind | None:
    return _kind_among(cls.__mro__)


def fit_beside_torchs(cls: Any, ours: type) -> None:
    """Move torch's root class behind ours, as its fixtures call no ``super()`` and would cut off later bases.

    ``instantiate_device_type_tests`` puts the root ahead of every base that does not derive from the root.
    """
    root, order = torchs_root(cls), cls.__mro__
    if root is None or order.index(root) > order.index(ours):
        return
    if "assertExpectedInlineMunged" in vars(root):  # keep the version that wrote the existing snapshots
        cls.assertExpectedInlineMunged = cls.assertExpectedInlineMunged
    cls.__bases__ = (*(base for base in order[1:] if base not in root.__mro__), root)


def leave_grad_mode_to_us(cls: type) -> None:
    """Keep torch's ``tearDown`` from writing grad mode back before we have seen the drift."""
    if torchs_root(cls):
        for name in _SAVED_GRAD_MODES:
            setattr(cls, name, property(lambda self: torch.is_grad_enabled(), lambda self, value: None))


def _torchs_definer(cls: type, name: str) -> type | None:
    return next((base for base in cls.__mro__ if _is_torchs(base) and name in vars(base)), None)


def _excused_for(owner: Owner) -> Wrap:
    def excused(fixture: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not journal.has_own_turn():
            return fixture(*args, **kwargs)
        with fixtures_turn, journal.begin(Excused(owner.name, owner.kind, parent=owner)):
            return fixture(*args, **kwargs)

    return passing_through(excused)


def excusing_torchs_fixtures(cls: type, owner: Owner) -> contextlib.AbstractContextManager[None]:
    """Run each of torch's own fixtures among a class's bases in a turn whose changes are not reported.

    The changes are still undone, as torch's ``tearDown`` never runs after a skip. Autocast is left to the owner.
    """
    if not torchs_root(cls):
        return contextlib.nullcontext()
    patches: list[Patch] = []
    for name in _FIXTURES:
        definer = _torchs_definer(cls, name)
        if definer and inspect.isfunction(vars(definer)[name]):
            patches.append((definer, name, _excused_for(owner)))
    if definer := _torchs_definer(cls, _RESTORE_AUTOCAST):
        patches.append((definer, _RESTORE_AUTOCAST, lambda _: lambda test: None))
    return patched(patches)


def excusing_start_of_ranks(cls: type) -> contextlib.AbstractContextManager[None]:
    """Excuse the changes of the class method that starts a whole class's ranks. They last as long as the ranks."""
    owner = journal.running_owner()
    if owner is None or not _torchs_definer(cls, "_spawn_processes"):
        return contextlib.nullcontext()
    return patched([(cls, "_spawn_processes", lambda bound: staticmethod(_excused_for(owner.root)(bound)))])
