"""Who has registered something, whether it may be dropped, and how they are named for it."""

from __future__ import annotations

import ast
import dataclasses
import linecache
import re
import sys
from typing import NamedTuple

from ..._base.findings import Line
from ..._base.patching import OpenBlocks
from ..._base.runner import current_runner
from ..._torch import is_library_file, user_frame
from .. import imports
from ..names import NOTHING, Names
from ..report import announce, as_finding
from ..row import UNSET, Leak

_named: set[tuple[str, str]] = set()


@dataclasses.dataclass(eq=False)
class Owner:
    """With no name, this stands for a fixture that is wider than a test, whose registrations are never dropped."""

    name: str = ""
    kind: str = "test"
    on_leak: str = "warn"
    kept: Names = NOTHING
    allowed: Names = NOTHING
    leaks: list[Leak] = dataclasses.field(default_factory=list)
    #: For a function fixture, the test that it ends with.
    test: Owner | None = None


OWNERS: OpenBlocks[Owner] = OpenBlocks()


class _Registered:
    def __repr__(self) -> str:
        return "left registered, in the way of a later test"


class Claim(NamedTuple):
    owner: Owner
    cause: imports.Import | None
    runners_name: str
    file: str
    line: int

    def owner_has_ended(self, name: str) -> bool:
        has_ended = (self.owner.test or self.owner) not in OWNERS
        return has_ended and name not in self.owner.kept and not (self.cause and self.cause.stays)

    def blame(self, name: str) -> None:
        """The test has ended, and the one that is running is not at fault, so nothing fails."""
        owner, leak = self.owner, Leak(name, UNSET, _Registered())
        if name in owner.allowed:
            return
        owner.leaks.append(leak)
        if owner.test is None or (owner.name, name) not in _named:  # a fixture is named once
            _named.add((owner.name, name))
            where = Line(self.file, self.line, linecache.getline(self.file, self.line).strip())
            finding = dataclasses.replace(as_finding(self.runners_name, owner.kind, leak), where=where)
            announce([finding], "ignore" if owner.on_leak == "ignore" else "warn", is_late=True)


def claim() -> Claim | None:
    """The claim on what is being registered now, or None if that is to stay whatever happens."""
    owner = OWNERS[-1] if OWNERS else None
    if owner is None or not owner.name:
        return None
    frame = user_frame() or sys._getframe()
    name = current_runner().name_of(owner.name, owner.kind)
    return Claim(owner, imports.running(), name, frame.f_code.co_filename, frame.f_lineno)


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
