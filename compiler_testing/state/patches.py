"""The patches to private torch API that isolation needs. Each lasts only while a scope is open."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from .._base.patching import Patch
from .._torch import exists, patch_or_warn, resolve
from .compiled import reset
from .inductor.folder import reclaim_variables
from .rows import inductor, torchscript
from .watch import once_only


def _crediting_lazy_registrations(init_lazy_module: Any) -> Any:
    """Dynamo allows some libraries, such as einops, into graphs once: when it first meets them."""
    waiting = resolve("torch._dynamo.trace_rules._lazy_module_init")

    def init(obj: object) -> None:
        module = getattr(obj, "__module__", None)
        if isinstance(module, str) and module.partition(".")[0] in waiting:
            once_only(functools.partial(init_lazy_module, obj))

    return init


def _preparing_each_frame(increment_frame: Any) -> Any:
    def before_frame() -> None:
        reset.finish_wrapping()
        reclaim_variables()
        increment_frame()

    return before_frame


@functools.cache
def scope_patches() -> list[Patch]:
    return list(_find_patches())


def _find_patches() -> Iterator[Patch]:
    if exists("torch._dynamo.trace_rules._lazy_module_init"):
        path, loss = "torch._dynamo.trace_rules._maybe_init_lazy_module", "a first use of einops may be called a leak"
        yield from patch_or_warn(path, _crediting_lazy_registrations, loss)
    loss = "a function wrapped in one test is compiled with distribution validation on in the next"
    yield from patch_or_warn("torch._dynamo.convert_frame.increment_frame", _preparing_each_frame, loss)
    yield from inductor.patches()
    for module in ("torch._jit_internal", "torch.jit._script", "torch.jit.annotations"):
        if exists(f"{module}._qualified_name"):
            yield resolve(module), "_qualified_name", torchscript.with_distinct_class_names
