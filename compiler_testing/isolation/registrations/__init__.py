"""Registrations with torch: operators, pytree nodes, opaque types and a library's backends.

They are not rolled back after a test, as a library that registers on first use would never register again. A
registration is dropped only when it blocks a new one, and only if the test that made it has ended.
"""

from __future__ import annotations

from ..._base.patching import Patch
from . import backends, operators, types


def patches() -> list[Patch]:
    return [*operators.OPERATORS.patches, *types.patches(), *backends.BACKENDS.patches]
