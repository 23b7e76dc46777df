"""Checking each cause that ``order`` has found in two new interpreters: one with the culprits, and one without."""

from __future__ import annotations

from collections.abc import Sequence

from ..report.events import FAILED, PASSED
from .dependence import Dependence
from .inquiry import Inquiry
from .protocol import Job
from .suite import Suite, show_progress

_NO_COMMAND = "No command selects these tests as the suite has them, but a fresh interpreter agrees."


def _finding(inquiry: Inquiry) -> Dependence:
    assert inquiry.finding is not None
    return inquiry.finding


def _job(suite: Suite, victims: Sequence[Inquiry], culprits: Sequence[str], by_name: bool, waits: bool = False) -> Job:
    names = [victim.test for victim in victims]
    tests = [test for test in victims[0].whole.order if test in {*names, *culprits}]
    return suite.job(tests, until=max(names, key=tests.index), is_fresh=True, by_name=by_name, waits=waits)


def _disagreeing(suite: Suite, victims: Sequence[Inquiry], by_name: bool, overlaps: bool = False) -> list[Inquiry]:
    """Confirm the victims of one cause together, and return the victims that could not be confirmed.

    With ``overlaps``, the second interpreter starts up while the first one runs.
    """
    show_progress(f"Confirming {victims[0].test} in a fresh interpreter")
    culprits = _finding(victims[0]).culprits
    jobs = _job(suite, victims, culprits, by_name=by_name), _job(suite, victims, [], by_name=by_name, waits=overlaps)
    command = suite.command([test.label for test in jobs[0].tests or ()]) if by_name else None
    if by_name and not command:
        return list(victims)
    after, alone = suite.pool.run(jobs) if overlaps else suite.run_each(jobs)
    agreeing = [victim for victim in victims if victim.is_as_in_suite(after) and victim.is_as_in_suite(alone) is False]
    for finding in map(_finding, agreeing):
        finding.command, finding.confirmed = command, by_name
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
    """Confirm each finding. A finding that new interpreters contradict is investigated again, without forks."""
    had_forks = suite.pool.fork
    for victims in _by_cause(inquiries):
        for victim in _disagreeing(suite, victims, by_name=True, overlaps=had_forks):
            if _is_confirmed(suite, victim):
                continue
            _finding(victim).command = None
            if had_forks:
                suite.pool.stop_forking()
                victim.run()
                if victim.finding and victim.finding.culprits and not _is_confirmed(suite, victim):
                    victim.finding.command = None
