"""Writing a snapshot into its file for ``EXPECTTEST_ACCEPT``.

expecttest's own writer changes every line end, reads in the locale's encoding and refuses all but ASCII.
This one takes its place, which is private API of expecttest, for the length of one of our assertions.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import io
import os
import pathlib
import re
import tokenize
from typing import Any
from unittest import mock

import expecttest

from ..._base.options import parse_switch

__unittest = True

_VARIABLE = "EXPECTTEST_ACCEPT"


def _escaped(character: str, encoding: str) -> str:
    is_encodable = character.encode(encoding, "ignore").decode(encoding) == character
    if character in "\n\t" or (character.isprintable() and is_encodable and character != "\\"):
        return character
    return character.encode("unicode_escape").decode("ascii")


def _literal(text: str, quote: str, is_raw: bool, encoding: str) -> str:
    """Return the source of a triple-quoted string, in the form that expecttest gives it."""
    body = "".join(_escaped(character, encoding) for character in text)
    has_only_backslashes = body == text.replace("\\", "\\\\")
    if is_raw and has_only_backslashes and expecttest.ok_for_raw_triple_quoted_string(text, quote[0]):
        return f"r{quote}{text}{quote}"
    body = re.sub(f"{quote}|{quote[0]}\\Z", lambda found: f"\\{quote[0]}" * len(found[0]), body)
    return quote + ("\\\n" if "\n" in body else "") + body + quote


def _offset(lines: list[str], line: int, column: int) -> int:
    """Return the index in the source of a position that ``ast`` gives, which counts a line's bytes."""
    return sum(map(len, lines[: line - 1])) + len(lines[line - 1].encode()[:column].decode())


def _find(lines: list[str], line: int, expect: str) -> slice | None:
    """Return where the snapshot is, in the statement that starts on a line."""
    source = "".join(lines)
    statements = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Expr) and node.lineno == line]
    spans = {}
    for node in (inner for statement in statements for inner in ast.walk(statement)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            end = _offset(lines, node.end_lineno or 0, node.end_col_offset or 0)
            spans[_offset(lines, node.lineno, node.col_offset), end] = node.value
    exact = [span for span in sorted(spans, reverse=True) if spans[span] == expect]
    # A helper may have changed the text on its way, as textwrap.dedent does.
    quoted = [span for span in sorted(spans) if expecttest.RE_EXPECT.fullmatch(source[slice(*span)])]
    found = [span for span in exact if span in quoted] or exact or quoted
    return slice(*found[0]) if found else None


def _accept(expect: str, pos: expecttest.PositionInfo, actual: str, debug_suffix: str) -> None:
    print(f"Accepting new output{debug_suffix} at {pos}")
    file, history = pathlib.Path(pos.filename), expecttest.EDIT_HISTORY
    old = file.read_bytes()
    encoding, _ = tokenize.detect_encoding(io.BytesIO(old).readline)
    source = old.decode(encoding)
    lines = io.StringIO(source, newline="").readlines()
    line = history.adjust_lineno(pos.filename, pos.lineno)
    span = _find(lines, line, expect)
    if span is None:
        raise AssertionError(f"Cannot accept the snapshot at {pos}. Write it in the call, as a triple-quoted string.")

    quoted = expecttest.RE_EXPECT.fullmatch(source[span])
    literal = _literal(actual, quoted["quote"] if quoted else '"""', bool(quoted and quoted["raw"]), encoding)
    line_end = "\r\n" if any(near.endswith("\r\n") for near in lines[max(line - 2, 0) : line]) else "\n"
    if not history.seen_file(pos.filename):
        file.with_name(f"{file.name}.bak").write_bytes(old)
    file.write_bytes((source[: span.start] + literal.replace("\n", line_end) + source[span.stop :]).encode(encoding))
    # record_edit would note the text under the line's new number, and expecttest looks it up by the old one.
    history.state.setdefault(pos.filename, []).append((line, literal.count("\n") - source[span].count("\n")))
    history.seen.setdefault(pos.filename, {})[pos.lineno] = actual


def accepting_faithfully(expect: str) -> contextlib.AbstractContextManager[Any]:
    """Let expecttest accept any text during a block, and change nothing else in the file."""
    text = os.environ.get(_VARIABLE)
    if not text:
        return contextlib.nullcontext()
    if not parse_switch(_VARIABLE, text):  # expecttest would take "0" for yes
        return mock.patch.dict(os.environ, {_VARIABLE: ""})
    return mock.patch.object(expecttest, "_accept_output", functools.partial(_accept, expect))
