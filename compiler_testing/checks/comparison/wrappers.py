"""What ``torch.compile`` has wrapped, and with which options. This is private API of torch."""

from __future__ import annotations

import functools
import inspect
import types
from typing import Any

import torch

from ..._base.gate import load_dynamo, resolve
from .internals import FREEZING
from .walk import closure, reachable


def _context(fn: Any) -> Any:
    """Return the object that ``torch.compile`` made to wrap a callable, or None if it is not compiled."""
    frames = load_dynamo().eval_frame
    context = None
    if isinstance(fn, frames.OptimizedModule):
        context = fn.dynamo_ctx
    elif isinstance(fn, torch.nn.Module):
        return _context(fn._compiled_call_impl) or _context(getattr(fn, "forward", None))
    elif isinstance(fn, functools.partial):
        return _context(fn.func)
    elif inspect.ismethod(fn):
        is_call = isinstance(fn.__self__, torch.nn.Module) and fn == fn.__self__.__call__
        return _context(fn.__self__ if is_call else fn.__func__)
    elif inspect.isfunction(fn) and fn.__globals__ is vars(frames) and "self" in closure(fn):
        context = closure(fn)["self"].cell_contents
    return context if isinstance(context, frames.OptimizeContext) else None


def is_compiled(fn: Any) -> bool:
    return _context(fn) is not None


def has_compiled_regions(fn: Any) -> bool:
    """Whether this is a module, or a method of one, with parts that are compiled on their own."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    module = getattr(fn, "__self__", fn)
    return isinstance(module, torch.nn.Module) and any(map(is_compiled, module.modules()))


def reaches_compiled(fn: Any) -> bool:
    return any(map(is_compiled, reachable({"fn": fn})))


def uncompiled(fn: Any) -> Any:
    """Return the function or module behind a ``torch.compile`` wrapper."""
    frames = load_dynamo().eval_frame
    if isinstance(fn, frames.OptimizedModule):
        return fn._orig_mod
    if isinstance(fn, types.MethodType):
        return types.MethodType(uncompiled(fn.__func__), fn.__self__)
    is_wrapper = inspect.isfunction(fn) and fn.__globals__ is vars(frames) and is_compiled(fn)
    return frames.innermost_fn(fn) if is_wrapper else fn


def compile_anew(fn: Any, options: dict[str, Any]) -> Any:
    """Call ``torch.compile`` afresh. It would otherwise leave a module's own compiled call in charge."""
    if isinstance(fn, torch.nn.Module) and fn._compiled_call_impl is not None:
        fn = fn._call_impl
    given = options | {"options": dict(options["options"])} if options.get("options") else options  # torch pops keys
    return torch.compile(fn, **given)


def backend_behind(wrapped: Any) -> tuple[Any, dict[str, Any]]:
    """Return the backend that ``torch.compile`` has wrapped, and the keywords that tune it."""
    while hasattr(wrapped, "_torchdynamo_orig_backend"):
        wrapped = wrapped._torchdynamo_orig_backend
    if isinstance(wrapped, torch._TorchCompileInductorWrapper):
        return "inductor", {"options": dict(wrapped.config)}
    if isinstance(wrapped, torch._TorchCompileWrapper):
        return wrapped.compiler_fn, dict(wrapped.kwargs)
    return wrapped, {}


def with_own_options(fn: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Return the options that ``fn`` was compiled with, if it was, under those that are given."""
    context = _context(fn)
    if context is None:
        return given
    own: dict[str, Any] = {"fullgraph": context.fullgraph, "dynamic": context._dynamic}
    backend, tuning = backend_behind(context.callback)
    if keep := getattr(getattr(context.callback, "hooks", None), "guard_filter_fn", None):
        tuning = {"options": tuning.get("options", {}) | {"guard_filter_fn": keep}}
    if not given.keys() & {"backend", "mode", "options"}:  # these mean nothing to another backend
        own |= tuning
    return own | {"backend": backend} | given


def freezes(options: dict[str, Any]) -> bool:
    """Whether ``torch.compile`` with some keywords is allowed to take the parameters for constants."""
    return bool((options.get("options") or {}).get("freezing", resolve(FREEZING)))
