"""Checking each cause that ``order`` has found in two new interpreters: one with the culprits, and one without."""

from __future__ import annotations

from collections.abc import Sequence

from .dependence import Dependence
from .inquiry import Inquiry
from .protocol import FAILED, PASSED
from .suite import Suite, show_progress
from .trial import Trial

_NO_COMMAND = "No command selects these tests as the suite has them, but a fresh interpreter agrees."


def _finding(inquiry: Inquiry) -> Dependence:
    assert inquiry.finding is not None
    return inquiry.finding


def _run(suite: Suite, victims: Sequence[Inquiry], culprits: Sequence[str], by_name: bool) -> tuple[Trial, list[str]]:
    """Run the victims with some culprits, and give the trial and those tests in their order."""
    names = [victim.test for victim in victims]
    tests = [test for test in victims[0].whole.order if test in {*names, *culprits}]
    last = max(names, key=tests.index)
    (trial,) = suite.run_each([suite.job(tests, until=last, is_fresh=True, by_name=by_name)])
    return trial, tests


def _disagreeing(suite: Suite, victims: Sequence[Inquiry], by_name: bool) -> list[Inquiry]:
    """Confirm the victims of one cause together, and return those for which that fails."""
    show_progress(f"Confirming {victims[0].test} in a fresh interpreter")
    culprits = _finding(victims[0]).culprits
    if by_name and not suite.command([*culprits, *(victim.test for victim in victims)]):
        return list(victims)
    after, tests = _run(suite, victims, culprits, by_name)
    alone, _ = _run(suite, victims, [], by_name)
    agreeing = [victim for victim in victims if victim.is_as_in_suite(after) and victim.is_as_in_suite(alone) is False]
    for finding in map(_finding, agreeing):
        finding.command, finding.confirmed = suite.command(tests) if by_name else None, by_name
        finding.note = None if by_name else _NO_COMMAND
    return [victim for victim in victims if victim not in agreeing]


def _by_cause(inquiries: Sequence[Inquiry]) -> list[list[Inquiry]]:
    groups: dict[object, list[Inquiry]] = {}
    for inquiry in inquiries:
        if (found := inquiry.finding) and found.culprits:
            cause = inquiry.whole, found.kind, *found.culprits, *found.state
            ends_the_run = not {inquiry.alone.outcome, inquiry.in_suite.outcome} <= {PASSED, FAILED}
            groups.setdefault(inquiry if ends_the_run else cause, []).append(inquiry)
    return list(groups.values())


def _is_confirmed(suite: Suite, victim: Inquiry) -> bool:
    return not (_disagreeing(suite, [victim], by_name=True) and _disagreeing(suite, [victim], by_name=False))


def confirm(suite: Suite, inquiries: Sequence[Inquiry]) -> None:
    """Confirm each finding. One that new interpreters contradict is looked into again, with no forks."""
    had_forks = suite.pool.fork
    for victims in _by_cause(inquiries):
        if len(victims) > 1:
            victims = _disagreeing(suite, victims, by_name=True)
        for victim in victims:
            if _is_confirmed(suite, victim):
                continue
            _finding(victim).command = None
            if had_forks:
                suite.pool.stop_forking()
                victim.run()
                if victim.finding and victim.finding.culprits and not _is_confirmed(suite, victim):
                    victim.finding.command = None
