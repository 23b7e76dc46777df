"""The end of a unittest run: its summary, its JSON report and its baselines."""

from __future__ import annotations

import functools
import logging
import os
import re
import sys
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...report.events import FAILED, CutShort, Ended, first_line
from ...report.report import REPORT_VARIABLE, Report
from ...report.runner import MAX_REPEATS, Runner, current_runner
from ...report.summary import leaks_by_object
from ..default_backend import about_backend

__unittest = True

_BETWEEN_CHAINED_ERRORS = re.compile(r"\n\n(?:During handling of|The above exception) .*\n\n")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


class _WholeRun(unittest.TestCase):
    """Stands for the run in the list of errors."""

    def __str__(self) -> str:
        return "compiler_testing (the run as a whole)"


def follow(result: Any) -> None:
    """Have a run end with our summary. A text runner tells its result of that end, so the result is hooked."""
    runner = current_runner()
    if isinstance(result, unittest.TextTestResult) and runner.repeats is None and runner.sink is None:
        runner.repeats = {}
        vars(result)["stopTestRun"] = functools.partial(_stop, runner, result, result.stopTestRun)


def _message_of(traceback: str) -> str:
    """Find the first line of the error's own message in unittest's text of a failure."""
    last = _BETWEEN_CHAINED_ERRORS.split(_COLOUR.sub("", traceback))[-1]
    return first_line(next((line for line in last.splitlines() if not line.startswith((" ", "Traceback"))), ""))


def _add_outcomes(report: Report, result: Any) -> None:
    for test, traceback in result.errors + result.failures:
        report.add(Ended(getattr(test, "test_case", test).id(), FAILED, _message_of(traceback)))  # or a subtest's test
    for test in result.unexpectedSuccesses:
        report.add(Ended(test.id(), FAILED, "unexpected success"))
    report.unnamed_tests = result.testsRun - len(report.outcomes)
    if result.shouldStop or isinstance(sys.exc_info()[1], KeyboardInterrupt):
        report.add(CutShort())


def _stop(runner: Runner, result: Any, stop_test_run: Callable[[], None]) -> None:
    del vars(result)["stopTestRun"]
    runner.finish_survey()
    report, repeats, runner.repeats = runner.report, runner.repeats or {}, None
    _add_outcomes(report, result)
    file = runner.variable(REPORT_VARIABLE)
    if file:
        report.judge_survey(runner.is_accepting)
        report.write(Path(runner.directory, os.path.expanduser(file)), report.document("unittest"))
    if any(len(owners) > MAX_REPEATS for owners in repeats.values()):
        count = len(report.findings)
        where = f"All {count} are in {file}" if file else f"To get all {count}, set {REPORT_VARIABLE}=FILE"
        runner.tell(logging.WARNING, "\n".join(["", "Compiler state leaks:", *leaks_by_object(report.findings), where]))
    if notice := about_backend(report):
        runner.emit(notice)
    try:
        runner.conclude()
    except RuntimeError as error:
        result.addError(_WholeRun(), (RuntimeError, error.with_traceback(None), None))
    runner.report = Report()
    stop_test_run()
