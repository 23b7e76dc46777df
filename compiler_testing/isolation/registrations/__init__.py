"""Registrations with torch: operators, pytree nodes, opaque types and a library's backends.

They are not rolled back after a test, as a library that registers on first use never would again. One is dropped
only when something else is in its way, and only if it was made by a test that has ended.
"""

from __future__ import annotations

from ..._base.patching import Patch
from . import backends, operators, types


def patches() -> list[Patch]:
    return [*operators.OPERATORS.patches, *types.patches(), *backends.BACKENDS.patches]
