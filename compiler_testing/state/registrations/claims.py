"""Who has registered something, and whether it may be dropped to make room."""

from __future__ import annotations

import ast
import linecache
import re
import sys
from typing import NamedTuple

from ..._base.findings import Line
from ..._base.origin import Origin, author, is_library_file, user_frame
from ..._base.runner import current_runner
from ..imports import Import
from ..journal import Owner, running_owner, running_turns
from ..row import UNSET, Described, Leak

_IN_THE_WAY = Described("left registered, in the way of a later test")
_reported: set[tuple[str, str]] = set()


class Claim(NamedTuple):
    """A registration that a test, or one of its function fixtures, has made."""

    owner: Owner
    cause: Import | None
    runners_name: str
    file: str
    line: int

    def owner_has_ended(self, name: str) -> bool:
        """Whether nothing needs the registration any longer."""
        return self.owner.root.may_drop(name) and not (self.cause and self.cause.stays)

    def blame(self, name: str) -> None:
        """Report that it was in the way. A fixture is named only once."""
        owner = self.owner
        if owner.parent is None or (owner.name, name) not in _reported:
            _reported.add((owner.name, name))
            where = Line(self.file, self.line, linecache.getline(self.file, self.line).strip())
            owner.root.report_late(self.runners_name, owner.kind, Leak(name, UNSET, _IN_THE_WAY), where)


def claim() -> Claim | None:
    """Make the claim on what is being registered now, or give None if that is to stay whatever happens."""
    owner, frame = running_owner(), user_frame() or sys._getframe()
    if owner is None or not owner.root.is_test:
        return None
    name = current_runner().name_of(owner.name, owner.kind)
    return Claim(owner, running_turns()[-1].cause, name, frame.f_code.co_filename, frame.f_lineno)


_CATCHES = re.compile(r"\b(RuntimeError|ValueError|Exception|BaseException)\b")
_EXPECTS = re.compile(r"(suppress|raises|assertRaises\w*)\(")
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
    """Whether the caller catches the error. Such code works as it is, and may go on using the earlier registration."""
    frame = user_frame()
    for _ in range(_FRAMES):
        if frame is None or is_library_file(frame.f_code.co_filename):
            break
        if author(frame.f_globals) is Origin.RUNNER or frame.f_globals.get("__package__") == "asyncio":
            break
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
        if any(_catches(node, frame.f_lineno) for node in ast.walk(tree)):
            return True
        frame = frame.f_back
    return False
