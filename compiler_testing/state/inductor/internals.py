"""The private Inductor API behind the cache folder and the kernel store."""

from __future__ import annotations

import functools
import inspect
import shlex
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ..._base.patching import Patch
from ..._torch import exists, patch_or_warn, resolve
from .inputs import Build

_DIRECTORIES = "torch._inductor.runtime.cache_dir_utils"
_BUILDING = "torch._inductor.cpp_builder"


@functools.cache
def default_cache_dir() -> str:
    return str(inspect.unwrap(resolve(f"{_DIRECTORIES}.default_cache_dir"))())


def remembers_files() -> bool:
    caches = sys.modules.get("torch._inductor.codecache")
    return caches is not None and bool(caches.CppCodeCache.cache or caches.PyCodeCache.modules)


def forget_files() -> None:
    """Drop Inductor's in-memory caches, which point into a cache directory."""
    if "torch._inductor.codecache" in sys.modules:
        sys.modules["torch._inductor.utils"].clear_caches()


def _describe(builder: Any, build: Callable[[Any], None]) -> Build:
    command = builder.get_command_line()

    def run(list_of_headers: str | None) -> None:
        if list_of_headers:
            builder.get_command_line = lambda: f"{command} -MD -MF {shlex.quote(list_of_headers)}"
        try:
            build(builder)
        finally:
            vars(builder).pop("get_command_line", None)

    version = resolve(_BUILDING).get_compiler_version_info(builder._compiler)
    precompiled = getattr(sys.modules.get("torch._inductor.codecache"), "_HEADER_DIR", None)
    return Build(command, builder.get_target_file_path(), version, precompiled, run)


def patches(
    build_through_store: Callable[[Build], None],
    check_through_store: Callable[[str, Callable[[], bool]], bool],
    current_folder: Callable[[], str | None],
) -> Iterator[Patch]:
    def stored(build: Any) -> Any:
        def stored_build(builder: Any) -> None:
            if getattr(builder, "_aot_mode", True):  # such a build reads files that its command does not name
                build(builder)
            else:
                build_through_store(_describe(builder, build))

        return stored_build

    def remembered(probe_load: Any) -> Any:
        return lambda isa, binary: check_through_store(binary, functools.partial(probe_load, isa, binary))

    def redirected(default: Any) -> Any:
        def default_dir() -> str:
            return current_folder() or str(default())

        default_dir.__wrapped__ = default  # type: ignore[attr-defined]
        return default_dir

    yield from patch_or_warn(f"{_BUILDING}.CppBuilder.build", stored, "kernels are rebuilt for every test")
    # Inductor starts a process to see if a vectorised binary loads. Only time is lost without this patch.
    if exists("torch._inductor.cpu_vec_isa.VecISA._probe_load"):
        yield resolve("torch._inductor.cpu_vec_isa.VecISA"), "_probe_load", remembered
    resolve("torch._inductor.runtime.runtime_utils")  # it passes the real default on, for precompiled headers
    loss = "a test that clears os.environ may be served the graphs of another"
    yield from patch_or_warn(f"{_DIRECTORIES}.default_cache_dir", redirected, loss)
