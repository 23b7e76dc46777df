"""Turning leaks into findings, and findings into a warning or a failure."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from typing import Any

from .._base.secrets import shown
from .._base.values import same
from ..report.baseline import ACCEPT_VARIABLE, Observation
from ..report.findings import ADVICE, MAX_OF_ONE_OWNER, Finding, object_of
from ..report.runner import current_runner
from .names import is_torchs_setting
from .row import Described, Leak, differing

__unittest = __tracebackhide__ = True  # a leak's failure shows none of these frames

_MAX_VALUE_WIDTH, _MAX_SAME_ITEMS = 200, 3
_HOW_TO_FIX = (
    "Undo each change, with a context manager or a cleanup. Or name the state in allowed_leaks, to have it "
    f"restored in silence, or in keep_state, if it is set up once and has to stay.\n{ADVICE}"
)
_DOTS = [Described("...")]


def _show(name: str, value: Any) -> str:
    try:
        text = " ".join(shown(name, value, is_torchs_setting(name)).splitlines())
    except Exception:
        text = f"<{type(value).__name__}>"
    return text if len(text) <= _MAX_VALUE_WIDTH else text[: _MAX_VALUE_WIDTH - 3] + "..."


def _middles(*lists: list[Any]) -> list[list[Any]]:
    """Give two lists with dots in the place of the start and the end that they have in common."""
    shorter = min(map(len, lists))
    start = next((n for n, pair in enumerate(zip(*lists, strict=False)) if not same(*pair)), shorter)
    ends = zip(*(reversed(items[start:]) for items in lists), strict=False)
    end = next((n for n, pair in enumerate(ends) if not same(*pair)), shorter - start)
    return [_DOTS[:start] + items[start : len(items) - end] + _DOTS[:end] for items in lists]


def as_finding(owner: str, kind: str, leak: Leak) -> Finding:
    """Give a leak as text. Of two dicts or two long lists, only the entries that differ are shown."""
    before, after = leak.before, leak.after
    if isinstance(before, dict) and isinstance(after, dict):
        keys = differing(before, after)
        before, after = ({key: side[key] for key in keys if key in side} for side in (before, after))
    if type(before) is type(after) is list and min(len(before), len(after)) > _MAX_SAME_ITEMS:
        before, after = _middles(before, after)
    return Finding(owner, kind, leak.name, _show(leak.name, before), _show(leak.name, after), leak.restored)


def as_findings(owner: str, kind: str, leaks: Sequence[Leak]) -> list[Finding]:
    """Give one owner's leaks as text. Many in one object, as when it has filled a dict, become one."""
    groups: dict[str, list[Leak]] = {}
    for leak in leaks:
        groups.setdefault(object_of(leak.name), []).append(leak)
    findings = []
    for name, group in groups.items():
        if len(group) <= MAX_OF_ONE_OWNER:
            findings += [as_finding(owner, kind, leak) for leak in group]
        else:
            after = f"{len(group)} entries changed, such as {group[0].name}"
            findings.append(Finding(owner, kind, name, "...", after, all(leak.restored for leak in group)))
    return findings


def unlisted(
    findings: list[Finding], baseline: str, owner: str, run: str | None = None, runs_needed: int = 1
) -> list[Finding]:
    """Compare one owner's findings with a baseline, and keep those that are new. The rest is as in ``Observation``."""
    runner, names = current_runner(), [found.state for found in findings]
    new = runner.unlisted(Observation(baseline, runner.id_of(owner, baseline), names, run, runs_needed))
    return [found for found in findings if found.state in new]


def _about_baseline(path: str) -> str:
    state = "does not list this" if os.path.exists(path) else "does not exist"
    return f"The baseline {path} {state}. To add to it, run with {ACCEPT_VARIABLE}=1."


def announce(findings: Sequence[Finding], on_leak: str, baseline: str | None) -> AssertionError | None:
    """Pass findings to the runner, and return the failure to raise, if any."""
    if not findings:
        return None
    current_runner().on_leaks(findings)
    if on_leak != "fail" and not (baseline and current_runner().enforces_baseline):
        return None
    lines, listed = [], findings[:MAX_OF_ONE_OWNER]
    for owner in dict.fromkeys(found.culprit for found in listed):
        lines.append(f"{owner} leaked state:")
        lines += [f"  {found.state}: {found.change}" for found in listed if found.culprit == owner]
    if len(findings) > len(listed):
        lines.append(f"  and {len(findings) - len(listed)} more")
    if baseline:
        lines.append(_about_baseline(baseline))
    advice = [found.leftover[1] if found.leftover else _HOW_TO_FIX for found in findings]
    if any(found.leftover for found in findings):
        advice.append("If it is meant to be so, name it in allowed_leaks.")
    leaked = AssertionError("\n".join([*lines, *dict.fromkeys(advice)]))
    leaked.compiler_leaks = list(findings)  # type: ignore[attr-defined]  # so that no xfail passes it off as its own
    return leaked


def conclude(owner: str, errors: Sequence[Exception], leaked: BaseException | None, failing: bool) -> None:
    """Raise the first error, or else the leaks, and log the rest. Over code that is ``failing``, only log."""
    raised = None if failing else next(iter(errors), leaked)
    for error in errors:
        if error is not raised:
            current_runner().tell(logging.ERROR, f"{owner}: {error}")
    if raised:
        raise raised
