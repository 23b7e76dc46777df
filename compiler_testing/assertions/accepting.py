"""Writing a snapshot into its file for ``EXPECTTEST_ACCEPT``.

expecttest's own writer changes every line end, reads in the locale's encoding and refuses all but ASCII.
This one takes its place, which is private API of expecttest, for the length of one of our assertions.
"""

from __future__ import annotations

import ast
import contextlib
import io
import os
import pathlib
import re
import tokenize
from typing import Any
from unittest import mock

import expecttest

__unittest = True


def _escaped(character: str, encoding: str) -> str:
    is_encodable = character.encode(encoding, "ignore").decode(encoding) == character
    if character in "\n\t" or (character.isprintable() and is_encodable and character != "\\"):
        return character
    return character.encode("unicode_escape").decode("ascii")


def _literal(text: str, quote: str, is_raw: bool, encoding: str) -> str:
    """The source of a triple-quoted string, in the form that expecttest gives it."""
    body = "".join(_escaped(character, encoding) for character in text)
    has_only_backslashes = body == text.replace("\\", "\\\\")
    if is_raw and has_only_backslashes and expecttest.ok_for_raw_triple_quoted_string(text, quote[0]):
        return f"r{quote}{text}{quote}"
    body = re.sub(f"{quote}|{quote[0]}\\Z", lambda found: f"\\{quote[0]}" * len(found[0]), body)
    return quote + ("\\\n" if "\n" in body else "") + body + quote


def _last_line(source: str, first: int) -> int:
    """Where the statement that starts on a line ends."""
    statements = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Expr)]
    return max([node.end_lineno or first for node in statements if node.lineno == first], default=first)


def _accept(pos: expecttest.PositionInfo, actual: str, debug_suffix: str) -> None:
    print(f"Accepting new output{debug_suffix} at {pos}")
    file, history = pathlib.Path(pos.filename), expecttest.EDIT_HISTORY
    old = file.read_bytes()
    encoding, _ = tokenize.detect_encoding(io.BytesIO(old).readline)
    lines = io.StringIO(old.decode(encoding), newline="").readlines()
    first = history.adjust_lineno(pos.filename, pos.lineno)
    last = _last_line("".join(lines), first)
    statement = "".join(lines[first - 1 : last])
    found = expecttest.RE_EXPECT.search(statement)
    if not found:
        raise AssertionError(f"Cannot accept the snapshot at {pos}. Write it in the call, as a triple-quoted string.")

    literal = _literal(actual, found["quote"], bool(found["raw"]), encoding)
    added_lines = literal.count("\n") - found[0].count("\n")
    line_end = "\r\n" if any(line.endswith("\r\n") for line in lines[max(first - 2, 0) : first]) else "\n"
    statement = statement[: found.start()] + literal.replace("\n", line_end) + statement[found.end() :]
    if not history.seen_file(pos.filename):
        file.with_name(f"{file.name}.bak").write_bytes(old)
    file.write_bytes("".join([*lines[: first - 1], statement, *lines[last:]]).encode(encoding))
    history.record_edit(pos.filename, first, added_lines, actual)


def accepting_faithfully() -> contextlib.AbstractContextManager[Any]:
    """A block in which expecttest accepts any text, and changes nothing else in the file."""
    if not os.environ.get("EXPECTTEST_ACCEPT"):
        return contextlib.nullcontext()
    return mock.patch.object(expecttest, "_accept_output", _accept)
