"""Telling people about leaks."""

from __future__ import annotations

import dataclasses
import io
import logging
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from .._base.findings import ADVICE, Finding
from .._base.runner import current_runner
from .names import is_torchs_setting
from .row import Leak, Restored, differing
from .secrets import shown

_MAX_VALUE_WIDTH = 200

log = logging.getLogger("compiler_testing")


def _show(name: str, value: Any) -> str:
    try:
        text = " ".join(shown(name, value, is_torchs_setting(name)).splitlines())
    except Exception:
        text = f"<{type(value).__name__}>"
    return text if len(text) <= _MAX_VALUE_WIDTH else text[: _MAX_VALUE_WIDTH - 3] + "..."


def as_finding(owner: str, kind: str, leak: Leak) -> Finding:
    before, after = leak.before, leak.after
    if isinstance(before, dict) and isinstance(after, dict):
        keys = differing(before, after)
        before, after = ({key: side[key] for key in keys if key in side} for side in (before, after))
    return Finding(owner, kind, leak.name, _show(leak.name, before), _show(leak.name, after), leak.restored)


def _handlers() -> Iterator[logging.Handler]:
    logger: logging.Logger | None = log
    while logger:
        yield from logger.handlers
        logger = logger.parent if logger.propagate else None


def _log_is_lost(level: int) -> bool:
    """Whether a message would reach nobody, although nobody has turned our own logger down."""
    if not log.isEnabledFor(level):
        return log.level <= level
    buffers = [stream for stream in (sys.stdout, sys.stderr) if isinstance(stream, io.StringIO)]  # as of unittest -b
    for handler in list(_handlers()) or filter(None, [logging.lastResort]):
        is_live = handler.level <= level and not isinstance(handler, logging.NullHandler)
        if is_live and getattr(handler, "stream", None) not in buffers:
            return False
    return True


def tell(level: int, message: str, *values: object, advice: str | None = None) -> None:
    """The ``advice`` goes where a stack would: handlers print it, but it is no part of the message."""
    if log.isEnabledFor(level):
        log.handle(log.makeRecord(log.name, level, __file__, 0, message, values, None, sinfo=advice))
    if not current_runner().shows_leaks and _log_is_lost(level):
        print(message % values, *filter(None, [advice]), sep="\n", file=sys.__stderr__)


def announce(findings: Sequence[Finding], on_leak: str, is_late: bool = False) -> AssertionError | None:
    """Log the findings and pass them to the runner. Return the failure to raise, if any.

    Findings that are late are about a test that has ended, and have the runner's name for it.
    """
    if not findings or on_leak == "ignore":
        return None
    for found in findings:
        values = found.kind, found.state, found.owner, found.change
        advice = f"  {ADVICE}" if found is findings[-1] and not found.where else None
        tell(logging.WARNING, "Running %s changed %s: %s (%s)", *values, advice=advice)
    renamed = [
        dataclasses.replace(found, owner=current_runner().name_of(found.owner, found.kind)) for found in findings
    ]
    current_runner().on_leaks(findings if is_late else renamed)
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
            tell(logging.ERROR, "%s: %s", owner, error)
    if raised:
        raise raised


def report(owner: str, kind: str, restored: Restored, on_leak: str, failing: bool = False) -> None:
    if restored.leaks or restored.errors:
        leaked = announce([as_finding(owner, kind, leak) for leak in restored.leaks], on_leak)
        conclude(owner, restored.errors, leaked, failing)
