"""Making an error's message fit for a snapshot."""

from __future__ import annotations

import os
import re

import torch

_FRAME = re.compile(r'(?P<indent> *)File "(?P<file>[^"]+)", line \d+, in (?P<function>.+)')
_ADVICE = ("Set TORCH_LOGS", "Set TORCHDYNAMO_VERBOSE=1", "You can suppress this exception")


def munge(message: str, test_file: str, suppress_suffix: bool) -> str:
    """An error message without what changes between machines and edits: paths, lines, foreign frames."""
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
