"""Relaying a child's side effects to the parent's runner: warnings, snapshot edits and coverage."""

from __future__ import annotations

import dataclasses
import sys
import warnings
from collections.abc import Callable
from typing import Any

import expecttest

from .coverage import CoverageSettings, Covered


@dataclasses.dataclass(frozen=True)
class Warned:
    text: str
    module: str
    category: str
    file: str
    line: int

    def replay(self) -> None:
        """Show the warning as text, as an instance of its class may need more than that."""
        known = vars(sys.modules[self.module]).get(self.category) if self.module in sys.modules else None
        category: Any = known or UserWarning
        warnings.showwarning(self.text if known else f"{self.category}: {self.text}", category, self.file, self.line)


@dataclasses.dataclass(frozen=True)
class Edited:
    """A child's snapshot edits. expecttest finds a literal by its old line number and the edits made since."""

    #: By file, the line of each new edit, and the number of lines that it has added.
    edits: dict[str, list[tuple[int, int]]]
    #: By file and old line number, the text that has been accepted.
    seen: dict[str, dict[int, str]]

    def replay(self) -> None:
        for file, edits in self.edits.items():
            expecttest.EDIT_HISTORY.state.setdefault(file, []).extend(edits)
        expecttest.EDIT_HISTORY.seen.update(self.seen)


@dataclasses.dataclass(frozen=True)
class Inheritance:
    """What a child's relay has to know of the parent."""

    coverage: CoverageSettings | None
    #: The files whose snapshots have been edited, and which therefore have a backup already.
    edited: list[str]

    @classmethod
    def of_this_process(cls, directory: str) -> Inheritance:
        return cls(CoverageSettings.of_this_process(directory), list(expecttest.EDIT_HISTORY.state))


class Relay:
    """The child's end of the relay."""

    def __init__(self, send: Callable[[object], None], inheritance: Inheritance, is_fork: bool) -> None:
        self._send, self._is_fork = send, is_fork
        edits = expecttest.EDIT_HISTORY.state
        self._earlier_edits = {file: len(edits.setdefault(file, [])) for file in inheritance.edited}
        self.coverage: Any = inheritance.coverage and inheritance.coverage.start()
        warnings.showwarning = self.warn  # type: ignore[assignment]

    def warn(self, message: Any, category: type[Warning], filename: str, lineno: int, *_: Any) -> None:
        self._send(Warned(str(message), category.__module__, category.__qualname__, filename, lineno))

    def finish(self) -> None:
        history = expecttest.EDIT_HISTORY
        if edits := {file: own[self._earlier_edits.get(file, 0) :] for file, own in history.state.items()}:
            self._send(Edited(edits, history.seen if self._is_fork else {}))  # a new interpreter has other line numbers
        if self.coverage:
            self.coverage.stop()
            self._send(Covered(self.coverage.get_data().dumps()))
