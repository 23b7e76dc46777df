"""Inline snapshots of graphs."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

import expecttest
import torch

from ..comparison.calls import check_call
from ..comparison.checkpoint import Checkpoint, repeatable
from ..comparison.internals import COMPARING
from ..comparison.wrappers import compile_anew, uncompiled
from ..recording.recorder import recording
from .accepting import accepting_faithfully
from .counts import NOTHING_COMPILED, listing

__unittest = True


def _readable(graph: Any) -> str:
    lines = (line.rstrip() for line in graph.print_readable(print_output=False).splitlines())
    text = "".join(f"{line}\n" for line in lines if line and not line.lstrip().startswith("#"))
    text = re.sub(r" at 0x[0-9a-fA-F]+", "", text)
    return re.sub(r"(?<=_)\d{10,}(?:_c\d+)?", "ID", text)  # names that are made from id()


def graph_text(fn: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None, **options: Any) -> str:
    """Return the graphs that Dynamo captures for one call, from empty caches."""
    COMPARING.require()
    check_call(fn, args, kwargs)
    fn = uncompiled(fn)
    with repeatable(Checkpoint.of_all_in({"fn": fn, "args": args, "kwargs": kwargs})), recording() as record:
        compiled = compile_anew(fn, {"backend": "eager"} | options) if options else torch.compile(fn, backend="eager")
        compiled(*args, **kwargs or {})
    if not record.graphs:
        raise AssertionError(listing(NOTHING_COMPILED, record.fallbacks))
    return "\n".join(map(_readable, record.graphs))


def assert_expected_graph(
    fn: Any,
    args: tuple[Any, ...],
    expect: str,
    *,
    kwargs: Mapping[str, Any] | None = None,
    skip: int = 0,
    **compile_kwargs: Any,
) -> None:
    """Assert that the graph captured for ``fn(*args, **kwargs)`` equals ``expect``, so that a change shows in review.

    Running with ``EXPECTTEST_ACCEPT=1`` rewrites ``expect``, which has to be a triple-quoted string for that.
    ``skip`` counts the helper functions between that string and this call.

    >>> assert_expected_graph(lambda x: x.sin(), (torch.ones(2),), "")
    Traceback (most recent call last):
    AssertionError: ...l_x_.sin()...
    """
    check_snapshot(expect)
    text = graph_text(fn, args, kwargs, **compile_kwargs)
    with accepting_faithfully(expect):
        expecttest.assert_expected_inline(text, expect, skip=skip + 1)


def check_snapshot(expect: Any) -> None:
    if not isinstance(expect, str):
        raise TypeError(f"expect must be the snapshot, a string; got {type(expect).__name__}. Pass kwargs= by keyword.")


_FRAME = re.compile(r'(?P<indent> *)File "(?P<file>[^"]+)", line \d+, in (?P<function>.+)')
_ADVICE = ("Set TORCH_LOGS", "Set TORCHDYNAMO_VERBOSE=1", "You can suppress this exception")


def munge(message: str, test_file: str, suppress_suffix: bool) -> str:
    """Return an error message without what changes between machines and edits: paths, lines, foreign frames."""
    kept: list[str] = []
    skipped_indent: str | None = None
    for line in message.split("\n"):
        if frame := _FRAME.fullmatch(line):
            foreign = frame["file"] != test_file or frame["function"] == "<module>"
            skipped_indent = frame["indent"] + "  " if foreign else None
        elif skipped_indent is not None and not line.startswith(skipped_indent):
            skipped_indent = None
        is_marker = bool(line.strip()) and not line.strip(" ~^")
        if skipped_indent is None and not is_marker:
            kept.append(line.rstrip(" "))
    text = "\n".join(kept)
    text = re.sub(r"(line |\.py:)\d+", r"\1N", text)
    text = text.replace(test_file, os.path.basename(test_file))
    text = text.replace(os.path.dirname(torch.__file__) + os.sep, "")
    text = re.sub(r"[\w.\\]+\.py\b", lambda path: path[0].replace(os.sep, "/"), text)  # the same on Windows
    heading, found, rest = text.partition("\nStack variable source attribution:\n")
    if found and "\n\n" in rest:
        text = heading + found + rest[rest.index("\n\n") + 1 :]
    for advice in _ADVICE if suppress_suffix else ():
        if advice in text:
            text = text[: text.index(advice)].rstrip("\n")
    return text
