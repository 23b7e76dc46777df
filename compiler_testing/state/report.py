"""Telling people about leaks."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

from .._findings import ON_LEAK_CHOICES, describe_change
from .model import Leak, differing

ON_LEAK_VARIABLE = "COMPILER_TESTING_ON_LEAK"
_MAX_VALUE_WIDTH = 200

log = logging.getLogger("compiler_testing")

# Test runners add to these, to hear of leaks and to choose what a test that sets no on_leak gets.
listeners: list[Callable[[str, str, Sequence[Leak]], None]] = []
default_on_leak: list[str] = []


def choose_on_leak(choice: str | None) -> str:
    source = "on_leak"
    if choice is None and default_on_leak:
        choice = default_on_leak[-1]
    elif choice is None:
        source, choice = f"${ON_LEAK_VARIABLE}", os.environ.get(ON_LEAK_VARIABLE) or "warn"
    if choice not in ON_LEAK_CHOICES:
        raise ValueError(f"{source} is {choice!r}; set it to 'warn', 'fail' or 'ignore'.")
    return choice


def _show(value: Any) -> str:
    try:
        text = " ".join(repr(value).splitlines())
    except Exception:
        text = f"<{type(value).__name__}>"
    return text if len(text) <= _MAX_VALUE_WIDTH else text[: _MAX_VALUE_WIDTH - 3] + "..."


def as_dict(leak: Leak) -> dict[str, Any]:
    """A leak as plain data, fit to print or to send to another process."""
    before, after = leak.before, leak.after
    if isinstance(before, dict) and isinstance(after, dict):
        keys = differing(before, after)
        before, after = ({key: side[key] for key in keys if key in side} for side in (before, after))
    return {"state": leak.name, "before": _show(before), "after": _show(after), "restored": leak.restored}


def as_findings(owner: str, kind: str, leaks: Sequence[Leak]) -> list[dict[str, Any]]:
    return [{"owner": owner, "kind": kind, **as_dict(leak)} for leak in leaks]


def _change(leak: Leak) -> str:
    return describe_change(as_dict(leak))


def announce(owner: str, kind: str, leaks: Sequence[Leak], on_leak: str) -> AssertionError | None:
    """Log the leaks of a test, class or other ``kind`` of owner. Return the failure to raise, if any."""
    if not leaks or on_leak == "ignore":
        return None
    for leak in leaks:
        log.warning("Running %s changed %s: %s (%s)", kind, leak.name, owner, _change(leak))
    for listener in listeners:
        listener(owner, kind, leaks)
    if on_leak != "fail":
        return None
    lines = "".join(f"\n  {leak.name}: {_change(leak)}" for leak in leaks)
    return AssertionError(
        f"{owner} leaked state:{lines}\nUndo each change before the test ends, with a context manager or a cleanup."
    )
