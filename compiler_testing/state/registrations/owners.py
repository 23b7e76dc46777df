"""Who has registered something, whether it may be dropped, and how they are named for it."""

from __future__ import annotations

import dataclasses
import linecache
import sys
from typing import NamedTuple

from ..._audience import audience
from ..._compat import user_frame
from ..._findings import Line
from ..._patching import OpenBlocks
from .. import imports
from ..model import UNSET, Leak
from ..names import NOTHING, Names
from ..report import announce, as_finding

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

    def has_lapsed(self, name: str) -> bool:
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
    name = audience().name_of(owner.name, owner.kind)
    return Claim(owner, imports.running(), name, frame.f_code.co_filename, frame.f_lineno)
