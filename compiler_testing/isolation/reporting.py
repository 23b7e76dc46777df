"""Turning leaks into findings, and findings into a warning or a failure."""

from __future__ import annotations

import dataclasses
import logging
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from .._base.options import Options
from .._base.secrets import HIDDEN, shown_key
from .._base.showing import shown
from .._base.values import same
from ..report.baseline import ACCEPT_VARIABLE, Observation
from ..report.findings import ADVICE, MAX_OF_ONE_OWNER, Finding, object_of, summed_up
from ..report.runner import choose_on_leak, current_runner
from .names import is_torchs_setting
from .row import Described, Leak, differing

__unittest = __tracebackhide__ = True  # a leak's failure shows none of these frames

_MAX_VALUE_WIDTH, _MAX_SAME_ITEMS = 200, 3
_HOW_TO_FIX = (
    "Undo each change, with a context manager or a cleanup. Or name the state in allowed_leaks, to have it "
    f"restored in silence, or in keep_state, if it is set up once and has to stay.\n{ADVICE}"
)
_FLAG = re.compile(r"[\w. ()-]+")
_DOTS = [Described("...")]


def _show(name: str, value: Any) -> str:
    try:
        text = " ".join(shown(name, value, is_torchs_setting(name)).splitlines())
    except Exception:
        text = f"<{type(value).__name__}>"
    return text if len(text) <= _MAX_VALUE_WIDTH else text[: _MAX_VALUE_WIDTH - 3] + "..."


def _middles(*lists: list[Any]) -> list[list[Any]]:
    """Return two lists with their common start and end replaced by dots."""
    shorter = min(map(len, lists))
    start = next((n for n, pair in enumerate(zip(*lists, strict=False)) if not same(*pair)), shorter)
    ends = zip(*(reversed(items[start:]) for items in lists), strict=False)
    end = next((n for n, pair in enumerate(ends) if not same(*pair)), shorter - start)
    return [_DOTS[:start] + items[start : len(items) - end] + _DOTS[:end] for items in lists]


def as_finding(owner: str, kind: str, leak: Leak) -> Finding:
    """Turn a leak into text. Of two dicts or two long lists, only the entries that differ are shown."""
    before, after, flags = leak.before, leak.after, []
    if isinstance(before, dict) and isinstance(after, dict):
        keys = differing(before, after)
        before, after = ({key: side[key] for key in keys if key in side} for side in (before, after))
        if all(type(key) is str and _FLAG.fullmatch(key) and shown_key(leak.name, key) != HIDDEN for key in keys):
            flags = sorted(keys)
    if type(before) is type(after) is list and min(len(before), len(after)) > _MAX_SAME_ITEMS:
        before, after = _middles(before, after)
    texts = _show(leak.name, before), _show(leak.name, after)
    return Finding(owner, kind, leak.name, *texts, leak.restored, flags=tuple(flags))


def as_findings(owner: str, kind: str, leaks: Sequence[Leak]) -> list[Finding]:
    return [as_finding(owner, kind, leak) for leak in leaks]


@dataclasses.dataclass(frozen=True)
class Reporting:
    """What becomes of one owner's leaks: a warning, a failure, or an entry in a baseline."""

    on_leak: str
    baseline: str | None
    #: The owner under which the baseline lists the leaks.
    owner: str
    #: How many runs of the owner it takes to show all its leaks.
    runs_needed: int = 1
    #: True if the leaks go to the baseline unreported. They have harmed no test, but might in another order.
    is_harmless: bool = False

    @classmethod
    def of(cls, owner: str, options: Options) -> Reporting:
        """Make the reporting of an owner. The baseline is read now, as a test may fake the file system."""
        runner = current_runner()
        baseline = options.baseline or runner.baseline
        if baseline:
            runner.report.comparison(baseline)
        elif runner.is_accepting:
            runner.notify(
                f"${ACCEPT_VARIABLE} is set, but some tests have no baseline, so their leaks are not accepted."
            )
        return cls(choose_on_leak(options.on_leak), baseline, owner)

    def to_report(self, findings: list[Finding], run: str | None = None) -> list[Finding]:
        """Tell the baseline of the owner's findings, and return the new ones. ``run`` is as in ``Observation``."""
        if self.on_leak == "ignore":
            return []
        if self.baseline:
            runner, names = current_runner(), [name for found in findings for name in found.entries]
            seen = Observation(self.baseline, runner.id_of(self.owner, self.baseline), names, run, self.runs_needed)
            new = runner.unlisted(seen)
            findings = [found for found in findings if not new.isdisjoint(found.entries)]
        return [] if self.is_harmless else summed_up(findings)

    def for_part(self, owner: str) -> Reporting:
        """Return the same reporting for another owner, such as a test's fixture."""
        return dataclasses.replace(self, owner=owner, runs_needed=1)

    def announce(self, findings: Sequence[Finding], may_hold_back: bool = False) -> AssertionError | None:
        """Pass findings to the runner, and return the failure to raise, if any."""
        if not findings:
            return None
        current_runner().on_leaks(findings, may_hold_back)
        if self.on_leak != "fail" and not (self.baseline and current_runner().enforces_baseline):
            return None
        leaked = AssertionError("\n".join(self._failure(findings)))
        leaked.compiler_leaks = list(findings)  # type: ignore[attr-defined]  # so that no xfail mistakes it for its own
        return leaked

    def _failure(self, findings: Sequence[Finding]) -> Iterator[str]:
        listed = findings[:MAX_OF_ONE_OWNER]
        for owner in dict.fromkeys(found.culprit for found in listed):
            yield f"{owner} leaked state:"
            yield from (f"  {found.state}: {found.change}" for found in listed if found.culprit == owner)
        if len(findings) > len(listed):
            yield f"  and {len(findings) - len(listed)} more"
        if self.baseline:
            state = "does not list this" if os.path.exists(self.baseline) else "does not exist"
            yield f"The baseline {self.baseline} {state}. To add to it, run with {ACCEPT_VARIABLE}=1."
            if wildcard := next((name for found in findings if (name := object_of(found.state)).endswith("[*]")), None):
                yield f"If the keys differ from run to run, write the entry {wildcard} there."
        yield from dict.fromkeys(found.leftover[1] if found.leftover else _HOW_TO_FIX for found in findings)
        if any(found.leftover for found in findings):
            yield "If it is meant to be so, name it in allowed_leaks."


def conclude(owner: str, errors: Sequence[Exception], leaked: BaseException | None, failing: bool) -> None:
    """Raise the first error, or else ``leaked``, and log the other errors. If the code is ``failing``, only log."""
    raised = None if failing else next(iter(errors), leaked)
    for error in errors:
        if error is not raised:
            current_runner().tell(logging.ERROR, f"{owner}: {error}")
    if raised:
        raise raised
