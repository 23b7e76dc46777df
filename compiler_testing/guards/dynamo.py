"""The private torch API behind guard control."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any

from .._compat import exists, load_dynamo, require, resolve
from .._patching import Patch

_MANAGER = "torch._dynamo.guards.CheckFunctionManager"
_RESET_CODE = "torch._C._dynamo.eval_frame.reset_code"


def can_filter(guard_type: str) -> bool:
    load_dynamo()
    return exists(f"torch._dynamo.guards.GuardBuilder.{guard_type}")


def reset_code(code: CodeType) -> None:
    resolve(_RESET_CODE)(code)


def supply_filter(filter_for: Callable[[CodeType], Any]) -> Iterable[Patch]:
    """Ask ``filter_for(code)`` wherever guards are built, which every way of compiling goes through."""
    require("NpuGuardPolicy", _MANAGER, _RESET_CODE)
    manager = resolve(_MANAGER)
    signature = inspect.signature(manager.__init__)
    if missing := {"f_code", "output_graph", "guard_filter_fn"} - set(signature.parameters):
        require("NpuGuardPolicy", *(f"{_MANAGER}.{name}" for name in sorted(missing)))

    def wrap(original: Any) -> Any:
        @functools.wraps(original)
        def init(*args: Any, **kwargs: Any) -> None:
            call = signature.bind(*args, **kwargs)
            given = call.arguments
            # An export caches nothing, and checks its constraints while it builds the guards.
            if given.get("guard_filter_fn") is None and not getattr(given["output_graph"], "export", False):
                given["guard_filter_fn"] = filter_for(given["f_code"])
            original(*call.args, **call.kwargs)

        return init

    return [(manager, "__init__", wrap)]
