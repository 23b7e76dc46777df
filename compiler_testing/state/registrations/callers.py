"""Whether the code that is registering something is ready for it to be there already."""

from __future__ import annotations

import ast
import linecache
import re

from ..._compat import is_library_file, user_frame

_CATCHES = re.compile(r"\b(RuntimeError|ValueError|Exception|BaseException)\b")
_EXPECTS = re.compile(r"(suppress|raises|assertRaises\w*)\(")
_RUNNERS = ("unittest", "_pytest", "pluggy", "asyncio", "runpy")
_FRAMES = 3  # further out, a handler is a runner's or a decorator's


def _spans(body: list[ast.stmt], line: int) -> bool:
    return body[0].lineno <= line <= (body[-1].end_lineno or 0)


def _catches(node: ast.AST, line: int) -> bool:
    if isinstance(node, ast.With) and _spans(node.body, line):
        managers = [ast.unparse(item.context_expr) for item in node.items]
        return any(_EXPECTS.search(text) and _CATCHES.search(text) for text in managers)
    if isinstance(node, ast.Try) and _spans(node.body, line):
        handlers = [handler for handler in node.handlers if not isinstance(handler.body[-1], ast.Raise)]
        return any(handler.type is None or _CATCHES.search(ast.unparse(handler.type)) for handler in handlers)
    return False


def expects_a_collision() -> bool:
    """Such code works as it is, and may go on using the earlier registration."""
    frame = user_frame()
    for _ in range(_FRAMES):
        if frame is None or is_library_file(frame.f_code.co_filename):
            break
        if str(frame.f_globals.get("__name__")).partition(".")[0] in _RUNNERS:
            break
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
        if any(_catches(node, frame.f_lineno) for node in ast.walk(tree)):
            return True
        frame = frame.f_back
    return False
