"""Everything that a C++ build depends on. A build with an input that cannot be accounted for gets no key."""

from __future__ import annotations

import functools
import hashlib
import os
import platform
import re
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import torch

# Flags that name no file and read none.
_PLAIN_FLAG = re.compile(
    r"-(c|shared|pedantic|pthread|O\w*|g\w*|std=\S+|[DU].+|m[\w.+=-]+|W[\w=+-]+"
    r"|f(?!plugin|profile|auto-profile|branch-prob|module|sanitize|use-ld|preprocessed|pch)[\w=+-]+"
    r"|l(torch\w*|c10\w*|gomp|omp|iomp5|m|python[\d.]+))"  # shared libraries, which are found again on loading
)
_SEARCH_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH", "C_INCLUDE_PATH", "GCC_EXEC_PREFIX", "COMPILER_PATH")
_KEYED_VARIABLES = ("LIBRARY_PATH", "LD_RUN_PATH", "SDKROOT", "MACOSX_DEPLOYMENT_TARGET")
# Text by which a source depends on the clock, or on files that the compiler does not list.
_UNLISTED = re.compile(rb"incbin|\.include|__has_include|__DATE__|__TIME|#\s*(embed|include\s*[^<\s])")


class Build(NamedTuple):
    command: str
    target: str
    compiler_version: str
    # Where Inductor keeps precompiled headers, each under a hash of all that went into it.
    precompiled_dir: str | None
    # Runs the build. Given a path, the compiler lists there the files that it read.
    run: Callable[[str | None], None]


class Inputs(NamedTuple):
    key: str  # covers the machine, the compiler, the command and the sources
    covered: list[str]  # the files whose contents are in the key
    searched: list[str]  # directories in which a new header could take the place of another


@functools.cache
def machine() -> str:
    """What a binary depends on beyond its command: ``-march=native`` means another thing on each CPU."""
    features = ""
    if os.path.exists("/proc/cpuinfo"):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return f"{torch.version.git_version} {sys.version} {platform.machine()} {features or platform.node()}"


def _is_in(path: str, *folders: str | None) -> bool:
    return any(folder and Path(os.path.normpath(path)).is_relative_to(folder) for folder in folders)


def _is_installed(path: str) -> bool:
    python = sysconfig.get_path("include"), sysconfig.get_config_var("LIBDIR")
    return _is_in(path, os.path.dirname(torch.__file__), *python)


def stamp(paths: Iterable[str]) -> str:
    """Changes when any of the files is written, replaced, added or removed."""
    digest = hashlib.sha256()
    for path in paths:
        try:
            status = os.stat(path)
            digest.update(f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}\0".encode())
        except FileNotFoundError:
            digest.update(f"{path} missing\0".encode())
    return digest.hexdigest()


def inputs_of(build: Build, workdir: str) -> Inputs | None:
    compiler, *arguments = shlex.split(build.command)
    sources, precompiled, searched = [], [], ["/usr/local/include"]
    words = iter(arguments)
    for word in words:
        if word in ("-D", "-o"):
            next(words, None)
        elif word == "-include" and _is_in(header := next(words, ""), build.precompiled_dir):
            precompiled.append(header)
        elif word.startswith(("-I", "-L")) and _is_installed(word[2:]):
            if word.startswith("-I"):
                searched.append(word[2:])
        elif _is_in(word, workdir) and word.endswith((".cpp", ".o")) and os.path.isfile(word):
            sources.append(word)
        elif not _PLAIN_FLAG.fullmatch(word):
            return None
    contents = {source: Path(source).read_bytes() for source in sources}
    texts = [content for source, content in contents.items() if source.endswith(".cpp")]
    # The compiler lists the headers of one source only.
    if len(texts) > 1 or any(map(_UNLISTED.search, texts)) or any(map(os.environ.get, _SEARCH_VARIABLES)):
        return None
    described = [
        machine(),
        build.compiler_version,
        stamp([shutil.which(compiler) or compiler]),
        build.command.replace(workdir, ""),
        *map(os.environ.get, _KEYED_VARIABLES),
        *(hashlib.sha256(content).hexdigest() for content in contents.values()),
    ]
    return Inputs(hashlib.sha256(repr(described).encode()).hexdigest(), sources + precompiled, searched)


def files_read(listing: Path, inputs: Inputs, workdir: str, started_ns: int) -> list[str] | None:
    """What else a finished build depends on, from the compiler's ``listing``; None if that cannot be checked later."""
    listed = shlex.split(listing.read_text().replace("\\\n", " "))[1:]
    if not listed and any(source.endswith(".cpp") for source in inputs.covered):
        return None
    headers = sorted({path for path in listed if path.removesuffix(".gch") not in inputs.covered})
    for header in headers:
        if not os.path.isabs(header) or _is_in(header, workdir) or os.stat(header).st_ctime_ns >= started_ns:
            return None
    return [*headers, *sorted({*map(os.path.dirname, headers), *inputs.searched})]
