"""The tests whose results depend on others, and how they print."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

POLLUTED, DEPENDENT, FLAKY = "polluted", "dependent", "flaky"

_HEADLINES = {
    POLLUTED: "passes alone and fails in {}",
    DEPENDENT: "fails alone and passes in {}",
    FLAKY: "is flaky: the same tests in the same order gave different results",
}
_HEADLINES_OF_SEVERAL = {POLLUTED: "pass alone and fail in {}", DEPENDENT: "fail alone and pass in {}"}
_AFTER = {POLLUTED: ("Fails", "They fail"), DEPENDENT: ("Passes", "They pass")}


@dataclasses.dataclass
class Dependence:
    """A test whose result depends on other tests. The fields are the keys of a finding in the JSON report."""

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
    #: The number of the shuffled order that showed the dependence, or None for the suite's own order.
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

    def cause_lines(self) -> Iterator[str]:
        yield from (f"    {culprit}" for culprit in self.culprits)
        yield from self._state_lines()
        if self.command:
            yield f"  Reproduce ({'confirmed in a fresh interpreter' if self.confirmed else 'not confirmed'}):"
            yield f"    {self.command}"

    @property
    def order(self) -> str:
        return "the suite" if self.shuffle is None else f"shuffled order {self.shuffle}"


def _lines(victims: Sequence[Dependence]) -> Iterator[str]:
    first = victims[0]
    if len(victims) == 1:
        yield f"{first.test} {_HEADLINES[first.kind].format(first.order)}"
        if first.message:
            yield f"  Failure: {first.message}"
    else:
        yield f"{len(victims)} tests {_HEADLINES_OF_SEVERAL[first.kind].format(first.order)}, for one cause:"
        yield from (f"    {victim.test}: {victim.message}" for victim in victims)
    if first.note:
        yield f"  {first.note}"
    if first.culprits:
        yield f"  {_AFTER[first.kind][len(victims) > 1]} after:"
        yield from first.cause_lines()
    yield ""


def lines_by_cause(findings: Iterable[Dependence]) -> Iterator[str]:
    """Yield the report of each cause, with the tests that it reaches."""
    groups: dict[object, list[Dependence]] = {}
    for found in findings:
        cause = found.kind, found.shuffle, *found.culprits, *found.state, found.command, found.confirmed, found.note
        groups.setdefault(cause if found.culprits else found.test, []).append(found)
    for victims in groups.values():
        yield from _lines(victims)
