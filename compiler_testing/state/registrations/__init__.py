"""Registrations with torch: operators, pytree nodes and opaque types.

They are not rolled back after a test, as a library that registers on first use never would again. One is dropped
only when something else is in its way, and only if it was made by a test that has ended.
"""

from __future__ import annotations

import functools

from ..._base.patching import Patch
from . import operators, types
from .claims import OWNERS, Owner


@functools.cache
def patches() -> list[Patch]:
    return [*operators.patches(), *types.patches()]


def begin(owner: Owner) -> None:
    """Make ``owner`` answer for what is registered, until ``end`` or while a later one does."""
    OWNERS.enter(owner, patches)


def end(owner: Owner) -> None:
    OWNERS.leave(owner)
