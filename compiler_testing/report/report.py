"""The report, which adds up the events of a run, and writes the JSON report and the baselines."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from .._base.secrets import masked
from . import survey
from .baseline import ACCEPT_VARIABLE, UNLESS_CUT_SHORT, BaselineError, Comparison, Observation
from .events import CRASHED, PASSED, SKIPPED, BackendUsed, Collected, CutShort, Ended, FailingOwner, Notice
from .files import replace_file
from .findings import Finding
from .operator_table import FAILED, OperatorResult, about_unchecked, support_tables
from .summary import first_of
from .survey import Row, Surveyed, SurveyScope
from .survey_text import summary, support_table

VERSION = 1
REPORT_VARIABLE = "COMPILER_TESTING_REPORT"

_MAX_LISTED = 10
_UNGUARDED = (
    "Only a wrong result counts for {} callable(s), such as {}, as the tests that the baseline names for them have not "
    "run. That is usual in a shard. If you have renamed tests, delete the baseline and accept a whole run again."
)


def why_unwritable(file: Path) -> str | None:
    """Check a report's file before the run, and return the end of a sentence that begins with the option's name."""
    folder = next(parent for parent in file.absolute().parents if parent.exists())
    if file.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        return f"cannot write to {file}. Give a file in a folder that can be written."
    return None


class Report:
    """All that is known of a run. Dicts serve as sets that keep their order."""

    def __init__(self) -> None:
        self.findings: dict[Finding, None] = {}
        self.notices: dict[Notice, None] = {}
        self.failing: dict[str, None] = {}
        #: By class, operator and dtype, the latest result.
        self._operators: dict[tuple[str, ...], OperatorResult] = {}
        self.outcomes: dict[str, Ended] = {}
        #: How many graphs the chosen backend has been given, or None if no process has found that backend.
        self.graphs: int | None = None
        #: The tests that have run, and that are not among ``outcomes``.
        self.unnamed_tests = 0
        self.surveyed: list[Surveyed] = []
        self.survey_scopes: list[SurveyScope] = []
        #: The survey's rows from other reports.
        self.earlier_rows: list[Row] = []
        #: What fails the survey, each with its callable. It is known once the baselines are settled.
        self.survey_failures: dict[tuple[str, str], None] = {}
        self._collected: dict[str, None] = {}
        self._is_cut_short = False
        self._comparisons: dict[str, Comparison] = {}
        self._unless_cut_short: list[Observation] = []

    def add(self, event: object) -> None:
        match event:
            case Finding():
                self.findings[event] = None
            case Observation() if event.runs_needed == UNLESS_CUT_SHORT:
                self._unless_cut_short.append(event)
                self.comparison(event.baseline).add(event._replace(run=None))
            case Observation():
                self.comparison(event.baseline).add(event)
            case Collected(tests):
                self._collected |= dict.fromkeys(tests)
            case Ended(test) if not self.has_failed(test):
                self.outcomes[test] = event
            case CutShort():
                self._is_cut_short = True
            case Notice():
                self.notices[event] = None
            case FailingOwner(label):
                self.failing[label] = None
            case OperatorResult(_, cls, operator, dtype):
                self._operators[cls, operator, dtype] = event
            case Surveyed():
                self.surveyed.append(event)
            case SurveyScope():
                self.survey_scopes.append(event)
            case BackendUsed(graphs):
                self.graphs = (self.graphs or 0) + graphs

    def has_failed(self, test: str) -> bool:
        return test in self.outcomes and self.outcomes[test].outcome not in (PASSED, SKIPPED)

    def not_run(self) -> list[str]:
        return [test for test in self._collected if test not in self.outcomes]

    @property
    def is_complete(self) -> bool:
        return not (self._is_cut_short or self.not_run())

    @property
    def errors(self) -> list[str]:
        """The notices that fail the run."""
        return [notice.text for notice in self.notices if notice.fails_run]

    def comparison(self, baseline: str) -> Comparison:
        """Return the run's comparison with a baseline, which is read on first use."""
        if baseline not in self._comparisons:
            self._comparisons[baseline] = Comparison(baseline)
        return self._comparisons[baseline]

    def operators(self) -> list[OperatorResult]:
        """List the operator tests. One that has failed outside its samples, as in ``setUp``, has not said so itself."""
        return [
            result._replace(status=FAILED, failures=(*result.failures, "error"), reason=None)
            if result.status != FAILED and self.has_failed(result.test)
            else result
            for result in self._operators.values()
        ]

    def take_operators(self) -> list[OperatorResult]:
        """List the operator tests, and forget them."""
        results = self.operators()
        self._operators.clear()
        return results

    def survey_rows(self) -> list[Row]:
        return survey.joined([*survey.rows_of(self.surveyed, self.survey_scopes), *self.earlier_rows])

    def survey_summary(self) -> list[str]:
        """Return the lines for the terminal, where what fails the run comes before what a baseline has accepted."""
        failing = {name for name, _ in self.survey_failures}
        rows = sorted(self.survey_rows(), key=lambda row: row["name"] not in failing)
        return summary(rows, self.survey_scopes) if self.survey_scopes else []

    def judge_survey(self, is_accepting: bool) -> list[str]:
        """Give the baselines the survey's evidence, and note what they do not list. Return the lines to show."""
        groups: dict[tuple[str, str | None], list[Surveyed]] = {}
        for call in self.surveyed if self.survey_scopes else ():  # or the survey has yet to finish
            groups.setdefault((call.name, call.baseline), []).append(call)
        unguarded = []
        for (name, baseline), calls in groups.items():
            if baseline is None:
                new = [entry for call in calls for entry in call.entries() if entry.endswith(f": {survey.WRONG}")]
            else:
                listed = self.comparison(baseline).listed.get(name, set())
                evidence = list(survey.observations(calls, listed))
                new = [entry for seen in evidence for entry in seen.names if entry not in listed and not is_accepting]
                for seen in evidence:
                    self.add(seen)
                if any(map(survey.is_pin, listed)) and listed.isdisjoint(call.pin for call in calls):
                    unguarded.append(name)
            self.survey_failures |= {(name, entry): None for entry in new if not survey.is_pin(entry)}
        return [_UNGUARDED.format(len(unguarded), name) for name in unguarded[:1]]

    def about_survey_failures(self) -> list[str]:
        lines = first_of([f"{name}: {entry}" for name, entry in self.survey_failures], _MAX_LISTED)
        has_baseline = any(call.baseline for call in self.surveyed)
        advice = f"To accept that, {'' if has_baseline else 'name a baseline and '}run with {ACCEPT_VARIABLE}=1."
        return lines and ["The survey fails the run for:", *lines, advice]

    def why_it_fails(self) -> list[str]:
        """Return the lines on all that fails the run, apart from its tests and their leaks."""
        return [*self.errors, *about_unchecked(self.operators()), *self.about_survey_failures()]

    def support_tables(self) -> str:
        of_survey = [support_table(self.survey_rows(), self.survey_scopes)] if self.survey_scopes else []
        return "\n".join([*of_survey, *support_tables(self.operators())])

    def settle_baselines(self, is_accepting: bool) -> list[str]:
        """Accept what has been observed, or else name what is fixed. Return the lines to show."""
        lines = self.judge_survey(is_accepting)
        # A crash loses the teardown of the fixtures that its process had.
        if self.is_complete and all(ended.outcome != CRASHED for ended in self.outcomes.values()):
            for seen in self._unless_cut_short:
                self.comparison(seen.baseline).add(seen)
        while self._comparisons:
            _, comparison = self._comparisons.popitem()
            try:
                lines += comparison.accept() if is_accepting else comparison.about_fixed()
            except BaselineError as error:
                self.add(Notice(str(error), fails_run=True))
        return lines

    def document(self, runner: str) -> dict[str, Any]:
        """Return the JSON report of ``leaks``, as far as one run can know it."""
        not_passed = [
            {"test": test, "outcome": outcome, "message": masked(message), "broken_by_isolation": None}
            for test, outcome, message in self.outcomes.values()
            if self.has_failed(test)
        ]
        backends = " and ".join(sorted({scope.backend for scope in self.survey_scopes}))
        more: dict[str, Any] = {}
        if backends:
            packages = sorted({package for scope in self.survey_scopes for package in scope.packages})
            failures = [{"name": name, "entry": entry} for name, entry in self.survey_failures]
            more |= {
                "backend": backends,
                "packages": packages,
                "survey": self.survey_rows(),
                "survey_failures": failures,
            }
        if self._operators:
            more["operators"] = [result._asdict() for result in self.operators()]
        return {
            "version": VERSION,
            "command": "leaks",
            "runner": runner,
            "complete": self.is_complete,
            "not_run": self.not_run(),
            "files": [],
            "tests": len(self.outcomes) + self.unnamed_tests,
            "leaks": [found.plain() for found in self.findings],
            "not_passed": not_passed,
            **more,
        }

    def write(self, file: Path, document: dict[str, Any] | str) -> None:
        """Write a JSON report, or some text. If that fails, so does the run."""
        try:
            replace_file(file, document if isinstance(document, str) else json.dumps(document, indent=2) + "\n")
        except OSError as error:
            self.add(Notice(f"The report {file} could not be written: {error}. Give another file.", fails_run=True))
