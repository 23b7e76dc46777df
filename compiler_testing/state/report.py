"""Turning leaks into findings, and findings into a warning or a failure."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

from .._base.findings import ADVICE, Finding
from .._base.runner import current_runner
from .names import is_torchs_setting
from .row import Leak, differing
from .secrets import shown

_MAX_VALUE_WIDTH = 200


def _show(name: str, value: Any) -> str:
    try:
        text = " ".join(shown(name, value, is_torchs_setting(name)).splitlines())
    except Exception:
        text = f"<{type(value).__name__}>"
    return text if len(text) <= _MAX_VALUE_WIDTH else text[: _MAX_VALUE_WIDTH - 3] + "..."


def as_finding(owner: str, kind: str, leak: Leak) -> Finding:
    """Give a leak as text. Of two dicts, only the entries that differ are shown."""
    before, after = leak.before, leak.after
    if isinstance(before, dict) and isinstance(after, dict):
        keys = differing(before, after)
        before, after = ({key: side[key] for key in keys if key in side} for side in (before, after))
    return Finding(owner, kind, leak.name, _show(leak.name, before), _show(leak.name, after), leak.restored)


def announce(findings: Sequence[Finding], on_leak: str) -> AssertionError | None:
    """Pass findings to the runner, and return the failure to raise, if any."""
    if not findings or on_leak == "ignore":
        return None
    current_runner().on_leaks(findings)
    if on_leak != "fail":
        return None
    lines = []
    for owner in dict.fromkeys(found.owner for found in findings):
        lines.append(f"{owner} leaked state:")
        lines += [f"  {found.state}: {found.change}" for found in findings if found.owner == owner]
    lines.append(
        "Undo each change, with a context manager or a cleanup. Or name the state in allowed_leaks, to have it "
        "restored in silence, or in keep_state, if it is set up once and has to stay."
    )
    leaked = AssertionError("\n".join([*lines, ADVICE]))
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
