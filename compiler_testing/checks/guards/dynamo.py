"""The private torch API behind guard control."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any

from ..._base.gate import Feature, exists, load_dynamo, resolve
from ..._base.patching import Patch
from ..recording.entries import CACHE_ENTRIES

_MANAGER = "torch._dynamo.guards.CheckFunctionManager"
_RESET_CODE = "torch._C._dynamo.eval_frame.reset_code"
_LOSS = "NpuGuardPolicy cannot work"
_FILTERING = Feature(_LOSS, [_MANAGER, _RESET_CODE, *CACHE_ENTRIES])
_DECORATOR = "torch.utils._contextlib.context_decorator"
_STEPS = Feature("NpuGuardPolicy cannot decorate a generator", [_DECORATOR])

#: Given the guards of a frame, says for each whether to keep it.
Keep = Callable[[Any], list[bool]]


def can_filter(guard_type: str) -> bool:
    load_dynamo()
    return exists(f"torch._dynamo.guards.GuardBuilder.{guard_type}")


def reset_code(code: CodeType) -> None:
    resolve(_RESET_CODE)(code)


def around_each_step(generator: Any, block: Callable[[], Any]) -> Any:
    """Run each step of a generator inside ``block()``, as torch does for ``no_grad``."""
    _STEPS.require()
    return resolve(_DECORATOR)(block, generator)


def _keep_off_disk(output: Any) -> None:
    """Keep filtered code out of the precompile cache, from which a later compile would load it."""
    package = getattr(output, "package", None)
    if hasattr(package, "bypass_current_compile"):
        output.package.bypass_current_compile()
        output.package = None  # or the code would be added to it after all
    elif package is not None:
        package.bypass_current_entry()


def supply_filter(filter_for: Callable[[CodeType], Keep | None]) -> Iterable[Patch]:
    """Ask ``filter_for(code)`` wherever guards are built, which every way of compiling goes through."""
    _FILTERING.require()
    manager = resolve(_MANAGER)
    signature = inspect.signature(manager.__init__)
    if missing := {"f_code", "output_graph", "guard_filter_fn"} - set(signature.parameters):
        Feature(_LOSS, [f"{_MANAGER}.{name}" for name in sorted(missing)]).require()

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
                decisions[:] = filtering(entries)
                return list(decisions)

            given["guard_filter_fn"] = keep
            original(*call.args, **call.kwargs)
            if not all(decisions):
                _keep_off_disk(given["output_graph"])

        return init

    return [(manager, "__init__", wrap)]
