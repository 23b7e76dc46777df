"""The caches of graphs on disk, which have to start empty. Inductor's kernels stay where it keeps them.

While a scope is open, each cache that torch would keep in its cache directory goes to a folder of ours inside that
directory. To empty the caches, we remove the folder and choose a new name.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import re
from collections.abc import Iterator
from os import getpid, urandom
from shutil import rmtree
from typing import Any

from ..._base.gate import Feature, lazy
from ..._base.introspection import is_tests_stand_in
from ..._base.options import getenv
from ..._base.patching import OpenBlocks, Patch, passing_through
from ..row import Policy, Row
from ..rows.process import CACHE_VARIABLE, OUR_TAG, TAG_VARIABLE, default_cache_dir

_DEFAULT_OUTPUT = re.compile("c[a-z2-7]{51}")  # a hash, for a library that was given no path
_CLEAR_MEMORY = "torch._inductor.utils.clear_caches"
_PYTHON_CODE = "torch._inductor.codecache.PyCodeCache"
_clear_memory, _python_code = lazy(_CLEAR_MEMORY), lazy(_PYTHON_CODE)


def _cache_directory() -> str:
    return os.path.abspath(getenv(CACHE_VARIABLE) or default_cache_dir()())


class _Folder:
    """The folder of the graph caches until they are next emptied. torch creates it when it has something to save."""

    def __init__(self) -> None:
        self.name = f"scope-{urandom(8).hex()}"
        self._pid = getpid()
        self._used: set[str] = set()

    def take(self, path: str) -> str:
        """Return a cache path redirected into this folder, unless the test has chosen its own cache directory."""
        directory = _cache_directory()
        if directory not in [default_cache_dir()(), *_blocks]:
            _set_tag(None)  # the test's children may be meant to find the graphs there
            return path
        folder = os.path.join(directory, "compiler_testing", self.name)
        self._used.add(folder)
        _remove_at_exit(getpid())
        return folder + path.removeprefix(directory)

    def remove(self) -> None:
        if getpid() == self._pid:  # not from a child that a test has forked
            for folder in self._used:
                rmtree(folder, ignore_errors=True)


_blocks: OpenBlocks[str] = OpenBlocks(is_tests_stand_in)  # the cache directory that each open ``redirected`` found
_folder: _Folder | None = None


def _in_our_folder(original: Any, *args: Any) -> Any:
    path = original(*args)
    return type(path)(_folder.take(str(path))) if _folder and path else path


def _in_our_folder_as_a_method(original: Any) -> Any:
    """Wrap a static or class method, which is called on the class alone."""
    return functools.update_wrapper(functools.partial(_in_our_folder, original), original)


def _apart_from_earlier_libraries(original: Any, path: str) -> Any:
    """Build each AOTInductor library under a new path. Its name ignores the weights, and ``dlopen`` caches by path."""
    folder, name = original(path)
    if _folder and _DEFAULT_OUTPUT.fullmatch(path):
        folder = f"{folder}-{_folder.name}"
        _libraries.add((getpid(), os.path.join(_cache_directory(), folder)))
        _remove_at_exit(getpid())
    return folder, name


def _sharing_with_children(serialize: Any) -> Any:
    """Drop the tag when a test saves cache artifacts, so that a child which loads them computes the same keys."""
    _set_tag(None)
    return serialize()


# What AOTInductor has built lasts until the process ends, as a later test may still be given its path.
_libraries: set[tuple[int, str]] = set()


def _cache(what: str, path: str, wrap: Any, only_with: tuple[str, ...] = ()) -> Feature:
    return Feature(f"A test may be served the {what} of another", wraps={path: wrap}, only_with=only_with)


_PRECOMPILED = "torch._dynamo.package.DiskDynamoCache.path_prefix"
_CACHES = [
    Feature(
        "A process that a test starts cannot use the test's cache artifacts",
        wraps={"torch.compiler._cache.CacheArtifactManager.serialize": passing_through(_sharing_with_children)},
    ),
    _cache("Inductor graphs", "torch._inductor.codecache.FxGraphCache._get_tmp_dir", _in_our_folder_as_a_method),
    _cache(
        "AOTAutograd graphs",
        "torch._functorch._aot_autograd.autograd_cache.AOTAutogradCache._get_tmp_dir",
        _in_our_folder_as_a_method,
    ),
    _cache(
        "autotuning results", "torch._inductor.codecache.CacheBase.get_local_cache_path", _in_our_folder_as_a_method
    ),
    _cache("profile of dynamic shapes", "torch._dynamo.pgo.code_state_path", passing_through(_in_our_folder)),
    _cache("precompiled code", _PRECOMPILED, passing_through(_in_our_folder), only_with=(_PRECOMPILED,)),
    _cache(
        "AOTInductor library",
        "torch._inductor.codecache.split_aot_inductor_output_path",
        passing_through(_apart_from_earlier_libraries),
    ),
]


def patches() -> list[Patch]:
    return [patch for feature in _CACHES for patch in feature.patches]


def _set_tag(tag: str | None) -> None:
    """Set the cache tag that child processes inherit, unless the user has chosen a tag.

    Children do not have our patches, so only an unused tag keeps them from being served earlier graphs.
    """
    if not getenv(TAG_VARIABLE, OUR_TAG).startswith(OUR_TAG):
        return
    if tag is None:
        os.environ.pop(TAG_VARIABLE, None)
    else:
        os.environ[TAG_VARIABLE] = tag


def _use(folder: _Folder | None) -> None:
    global _folder
    earlier, _folder = _folder, folder
    if earlier:
        earlier.remove()
    if folder:
        _set_tag(OUR_TAG + folder.name)


@contextlib.contextmanager
def redirected() -> Iterator[None]:
    """Keep the graph caches in our folder for a block. The outermost block removes the folder."""
    directory, tag = _cache_directory(), getenv(TAG_VARIABLE, "")
    _blocks.enter(directory, patches)
    if _folder is None:
        _use(_Folder())
    try:
        yield
    finally:
        _blocks.leave(directory)
        _set_tag(tag if tag.startswith(OUR_TAG) else None)
        if not _blocks:
            _use(None)


def empty() -> None:
    """Start with empty graph caches, and drop the modules and libraries that Inductor holds in memory."""
    _use(_Folder() if _blocks else None)
    if _python_code().modules:  # or nothing has been compiled, and torch would only look at the disk
        _clear_memory()()


@functools.cache
def _remove_at_exit(pid: int) -> None:
    """At exit, remove this process's libraries, and any folder still in use, as after an interrupt between tests."""

    @atexit.register
    def remove_all() -> None:
        _use(None)
        for owner, folder in _libraries:
            if owner == getpid():
                rmtree(folder, ignore_errors=True)


FOLDER = Row(
    "Inductor's cache folder",
    None,
    empty,
    Policy.CLEAR,
    needs=[_CLEAR_MEMORY, f"{_PYTHON_CODE}.modules"],
    api="torch._inductor.config.fx_graph_cache",
)
