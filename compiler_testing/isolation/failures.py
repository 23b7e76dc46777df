"""Notes for a failing test on the changes undone or left before it. They are hints, not a proven cause."""

from __future__ import annotations

import re
import traceback
import types
from collections.abc import Sequence

from .._base.origin import Origin, author
from ..report.findings import Finding, summed_up
from ..report.runner import current_runner
from .journal import Owner, lasting_changes
from .reporting import as_findings
from .table import Snapshot, apply, leaks

_MAX_LISTED, _MAX_REMEMBERED = 5, 500
_UNDONE = "compiler_testing undid these changes before this test:"
_LEFT = "These changes were left in place before this test:"


def remember(findings: Sequence[Finding], is_undone: bool) -> None:
    """Keep changes for the notes of later failures."""
    known = current_runner().undone if is_undone else current_runner().left
    for found in findings:
        if is_undone or found.state not in known or known[found.state].after != found.after:  # or it has been passed on
            known.pop(found.state, None)
            known[found.state] = found
    while len(known) > _MAX_REMEMBERED:
        del known[next(iter(known))]


def lasting_findings(owner: Owner, now: Snapshot) -> list[Finding]:
    """List the lasting changes that imports and libraries have made during an owner's turns."""
    findings = []
    for (part, module), undoing in lasting_changes(owner, now).items():
        changed = {change.row: now[change.row] for change in undoing}
        found = [leak for _, leak in leaks(apply(changed, undoing), changed)]
        found = [leak for leak in found if leak.name not in current_runner().own_state]
        found = [leak for leak in found if type(leak.after) is not types.ModuleType]  # C extensions add aliases
        findings += summed_up(as_findings(part.name, f"importing {module}" if module else "in a library", found))
    return findings


def _text_of(error: BaseException) -> str:
    """Join an error's message with the names and strings of the functions in its traceback."""
    texts = traceback.format_exception_only(error)
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if author(frame.f_globals) in (Origin.TESTS, Origin.USER, Origin.INSTALLED):
            texts += [*frame.f_code.co_names, *(text for text in frame.f_code.co_consts if isinstance(text, str))]
    return "\n".join(texts)


def _is_mentioned(state: str, text: str) -> bool:
    """Whether a text mentions a state by its key, by the last part of its dotted name, or else by its whole name."""
    keys = re.findall(r"'([^']+)'", state)
    term = keys[-1] if keys else state.partition(" (")[0].rpartition(".")[2]
    pattern = "[ _]".join(map(re.escape, term.split()))
    return len(term) > 2 and bool(re.search(rf"(?<![A-Za-z0-9]){pattern}(?![A-Za-z0-9])", text))


def _listing(findings: Sequence[Finding]) -> list[str]:
    lines = [f"  {found.state}: {found.change}, by {found.label}" for found in findings[:_MAX_LISTED]]
    return lines + ([f"  and {len(findings) - _MAX_LISTED} more"] if len(findings) > _MAX_LISTED else [])


def about_earlier_state(error: BaseException, test: str) -> str | None:
    """Return the note on earlier changes for a test's error, or None if nothing ran before the test."""
    runner = current_runner()
    sections = {
        _UNDONE: [*reversed(runner.undone.values()), *runner.undone_for_others],
        _LEFT: [*reversed(runner.left.values()), *runner.left_by_others],
    }
    if hasattr(error, "compiler_leaks") or not (runner.has_run_a_test or any(sections.values())):
        return None
    text = _text_of(error)
    mentioned = {heading: [f for f in found if _is_mentioned(f.state, text)] for heading, found in sections.items()}
    lines = []
    for heading in sorted(sections, key=lambda heading: not mentioned[heading]):
        if sections[heading]:
            lines += [heading, *_listing(list(dict.fromkeys(mentioned[heading] + sections[heading])))]
        if heading == _UNDONE and mentioned[heading]:
            lines.append(
                "If the test relies on the first, as on set-up that runs once, make that change in a fixture, or keep "
                f"it with keep_state=[{mentioned[heading][0].state!r}] (in pytest's ini file, compiler_keep_state)."
            )
    return "\n".join([*lines, f"To learn whether other tests are the cause, run: {runner.order_command(test)}"])


def about_fixtures(findings: Sequence[Finding]) -> str:
    """Return the note for a test that has failed under the settings of wider fixtures which it does not use."""
    heading = "This test ran under these settings of fixtures that it does not use:"
    return "\n".join([heading, *_listing(findings), "Give such a fixture a narrower scope, or set them in each test."])
