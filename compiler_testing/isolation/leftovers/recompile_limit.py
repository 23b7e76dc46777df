"""Naming the code that has hit Dynamo's recompile limit, after which its calls run eagerly and still pass."""

from __future__ import annotations

import types
from typing import Any

from ..._base.gate import LIMIT_REACHED, Feature
from ..._base.patching import RECORDINGS, passing_through
from ...report.findings import RECOMPILE_LIMIT
from ..journal import running_owner
from ..row import Described, Leak


def _giving_up(original: Any, error: Exception, code: types.CodeType, *args: Any) -> Any:
    """Note a hit of the recompile limit, whose error Dynamo formats as it swallows it. A recording reports its own."""
    owner = running_owner()
    if owner and owner.kind and not RECORDINGS and LIMIT_REACHED.search(str(error)):
        place = f"{code.co_name} at {code.co_filename}:{code.co_firstlineno}"
        owner.note(Leak(RECOMPILE_LIMIT, None, Described(f"later calls ran eagerly: {place}"), restored=False))
    return original(error, code, *args)


HITS = Feature(
    "A test that hits the recompile limit is not named",
    wraps={"torch._dynamo.convert_frame.format_error_msg": passing_through(_giving_up)},
)
