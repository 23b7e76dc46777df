"""The private torch API behind guard control."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any, NamedTuple

from .._base.patching import Patch
from .._torch import add_guard, exists, load_dynamo, require, resolve

_MANAGER = "torch._dynamo.guards.CheckFunctionManager"
_RESET_CODE = "torch._C._dynamo.eval_frame.reset_code"


class Filtering(NamedTuple):
    keep: Callable[[Any], list[bool]]
    # A further guard for code that has lost some, where the policy can be paused.
    is_active: Callable[[Any], bool] | None


def can_filter(guard_type: str) -> bool:
    load_dynamo()
    return exists(f"torch._dynamo.guards.GuardBuilder.{guard_type}")


def reset_code(code: CodeType) -> None:
    resolve(_RESET_CODE)(code)


def _keep_off_disk(output: Any) -> None:
    package = getattr(output, "package", None)
    if hasattr(package, "bypass_current_compile"):
        output.package.bypass_current_compile()
        output.package = None  # or the code would be added to it after all
    elif package is not None:
        package.bypass_current_entry()


def _confine(manager: Any, output: Any, filtering: Filtering) -> None:
    """Keep filtered code off the disk, and away from callers that are outside the policy."""
    _keep_off_disk(output)
    if filtering.is_active:
        add_guard(manager.guard_manager, filtering.is_active, "it was compiled under a guard policy that is paused")


def supply_filter(filter_for: Callable[[CodeType], Filtering | None]) -> Iterable[Patch]:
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
            is_ours = given.get("guard_filter_fn") is None and not getattr(given["output_graph"], "export", False)
            filtering = filter_for(given["f_code"]) if is_ours else None
            if filtering is None:
                return original(*args, **kwargs)  # type: ignore[no-any-return]
            decisions: list[bool] = []

            def keep(entries: Any) -> list[bool]:
                decisions[:] = filtering.keep(entries)
                return list(decisions)

            given["guard_filter_fn"] = keep
            original(*call.args, **call.kwargs)
            if not all(decisions):
                _confine(given["self"], given["output_graph"], filtering)

        return init

    return [(manager, "__init__", wrap)]
