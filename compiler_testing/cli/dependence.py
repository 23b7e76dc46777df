"""One test whose result depends on others, and how it prints."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

POLLUTED, DEPENDENT, FLAKY = "polluted", "dependent", "flaky"

_HEADLINES = {
    POLLUTED: "passes alone and fails in {}",
    DEPENDENT: "fails alone and passes in {}",
    FLAKY: "is flaky: the same tests in the same order gave different results",
}


@dataclasses.dataclass
class Dependence:
    """The fields are the keys of a finding in the JSON report."""

    test: str
    kind: str
    alone: str
    in_suite: str
    message: str
    culprits: list[str] = dataclasses.field(default_factory=list)
    state: list[str] = dataclasses.field(default_factory=list)
    command: str | None = None
    confirmed: bool = False
    #: What the culprits left behind, if restoring that does not bring back the test's own result.
    left: list[str] = dataclasses.field(default_factory=list)
    #: The number of the shuffled order that showed it, or None for the suite's own.
    shuffle: int | None = None
    note: str | None = None

    def _state_lines(self) -> Iterator[str]:
        if self.state:
            yield "  State involved (restoring it cures the test):"
        else:
            yield "  State involved: not known; it may not be torch's. --watch-packages widens the search"
            if self.left:
                yield "  Left behind, but not the cause:"
        yield from (f"    {line}" for line in self.state or self.left)

    def lines(self) -> Iterator[str]:
        order = "the suite" if self.shuffle is None else f"shuffled order {self.shuffle}"
        yield f"{self.test} {_HEADLINES[self.kind].format(order)}"
        if self.message:
            yield f"  Failure: {self.message}"
        if self.note:
            yield f"  {self.note}"
        if self.culprits:
            yield "  Fails after:" if self.kind == POLLUTED else "  Passes after:"
            yield from (f"    {culprit}" for culprit in self.culprits)
            yield from self._state_lines()
        if self.command and self.culprits:
            yield f"  Reproduce ({'confirmed in a fresh interpreter' if self.confirmed else 'not confirmed'}):"
            yield f"    {self.command}"
        yield ""
