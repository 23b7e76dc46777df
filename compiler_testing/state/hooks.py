"""The patches to private torch API that isolation needs. Each lasts only while a scope is open."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch

from .._blocks import F, Patch
from .._compat import exists, resolve
from .probes import torchscript


@functools.cache
def _owner(path: str, loss: str) -> Any:
    """The object that holds a name to be patched, or None, with one warning, if the name is gone."""
    if exists(path):
        return resolve(path.rpartition(".")[0])
    warnings.warn(f"torch {torch.__version__} has no {path}, so {loss}.", RuntimeWarning, stacklevel=2)
    return None


def _patch(path: str, wrap: Callable[[Any], Any], loss: str) -> Iterator[Patch]:
    if (owner := _owner(path, loss)) is not None:
        yield owner, path.rpartition(".")[2], wrap


def untraced(fn: F) -> F:
    """Hide a function from Dynamo, and all that it calls."""
    return cast(F, torch.compiler.disable(fn))


def lazy_registrations(once_only: Callable[[Any], Any]) -> Iterator[Patch]:
    """Dynamo allows some libraries, such as einops, into graphs once: when it first meets them."""
    rules = torch._dynamo.trace_rules

    def wrap(original: Any) -> Any:
        def init_lazy_module(obj: object) -> None:
            module = getattr(obj, "__module__", None)
            if isinstance(module, str) and module.partition(".")[0] in rules._lazy_module_init:
                once_only(functools.partial(original, obj))()

        return init_lazy_module

    if hasattr(rules, "_lazy_module_init"):
        path = "torch._dynamo.trace_rules._maybe_init_lazy_module"
        yield from _patch(path, wrap, "a first compile with einops may be reported as a leak")


def _with_first_compile_patches(increment_frame: Any) -> Any:
    def before_frame() -> None:
        # A callable wrapped by an earlier test needs what torch.compile() itself would have done.
        torch._dynamo.eval_frame.TorchPatcher.patch()
        increment_frame()

    return before_frame


def scope_patches() -> Iterator[Patch]:
    if exists("torch._dynamo.eval_frame.TorchPatcher.patch"):
        loss = "a function wrapped in one test is compiled with distribution validation on in the next"
        yield from _patch("torch._dynamo.convert_frame.increment_frame", _with_first_compile_patches, loss)
    for module in ("torch._jit_internal", "torch.jit._script", "torch.jit.annotations"):
        if exists(path := f"{module}._qualified_name"):
            yield resolve(module), path.rpartition(".")[2], torchscript.with_distinct_class_names


def kernel_patches(
    build_through_store: Callable[[str, str, str, Callable[[], None]], None],
) -> Iterator[Patch]:
    """Send Inductor's C++ builds through ``build_through_store(command, target, compiler, build)``."""

    def wrap(build: Any) -> Any:
        def stored_build(builder: Any) -> None:
            # An ahead-of-time build reads files that its command line does not name.
            if getattr(builder, "_aot_mode", True):
                return cast(None, build(builder))
            compiler = torch._inductor.cpp_builder.get_compiler_version_info(builder._compiler)
            command, target = builder.get_command_line(), builder.get_target_file_path()
            return build_through_store(command, target, compiler, functools.partial(build, builder))

        return stored_build

    return _patch("torch._inductor.cpp_builder.CppBuilder.build", wrap, "kernels are rebuilt for every test")


def load_check_patches(check_through_store: Callable[[str, Callable[[], bool]], bool]) -> Iterator[Patch]:
    """Inductor starts a process to see if a vectorised binary loads. Only time is lost without this patch."""

    def wrap(probe_load: Any) -> Any:
        return lambda isa, binary: check_through_store(binary, functools.partial(probe_load, isa, binary))

    if exists("torch._inductor.cpu_vec_isa.VecISA._probe_load"):
        yield resolve("torch._inductor.cpu_vec_isa.VecISA"), "_probe_load", wrap


def inductor_cache_dir() -> str:
    return str(resolve("torch._inductor.runtime.cache_dir_utils.default_cache_dir")())


def forget_inductor_files() -> None:
    """Drop Inductor's in-memory caches, which point into a cache directory."""
    resolve("torch._inductor.utils.clear_caches")()
