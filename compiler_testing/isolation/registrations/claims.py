"""Who has registered something, and whether it may be dropped to make room."""

from __future__ import annotations

import linecache
import sys
from typing import NamedTuple

from ..._base.origin import user_frame
from ...report.findings import Line
from ...report.runner import current_runner
from ..imports import Import
from ..journal import Owner, running_owner, running_turns
from ..row import UNSET, Described, Leak
from ..set_up import is_called_by_library

_IN_THE_WAY = Described("left registered, in the way of a later test")
_reported: set[tuple[str, str]] = set()


class Claim(NamedTuple):
    """A registration that a test, or one of its function fixtures, has made."""

    owner: Owner
    cause: Import | None
    runners_name: str
    file: str
    line: int
    is_librarys: bool

    def owner_has_ended(self, name: str) -> bool:
        """Whether nothing needs the registration any longer."""
        return self.owner.root.may_drop(name) and not (self.cause and self.cause.stays)

    def blame(self, name: str) -> None:
        """Report that the registration blocked another. A fixture is named only once, and a library never."""
        owner = self.owner
        if self.is_librarys:
            return
        if owner.parent is None or (owner.name, name) not in _reported:
            _reported.add((owner.name, name))
            where = Line(self.file, self.line, linecache.getline(self.file, self.line).strip())
            owner.root.report_late(self.runners_name, owner.kind, Leak(name, UNSET, _IN_THE_WAY), where)


def claim() -> Claim | None:
    """Return a claim on the registration being made, or None if that registration must never be dropped."""
    owner, frame = running_owner(), user_frame() or sys._getframe()
    if owner is None or not owner.root.is_test:
        return None
    owner.has_acted = True
    name = current_runner().name_of(owner.name, owner.kind)
    return Claim(
        owner, running_turns()[-1].cause, name, frame.f_code.co_filename, frame.f_lineno, is_called_by_library()
    )
