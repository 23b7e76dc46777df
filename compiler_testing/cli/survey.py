"""The ``survey`` command: a run of the suite under the survey, or the joined reports of earlier ones."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..report.events import Collected, CutShort
from ..report.operator_table import FAILED, OperatorResult, about_unchecked, table
from ..report.report import Report
from ..report.survey import SurveyScope, joined
from .protocol import Mode
from .suite import Suite, UsageError
from .trial import Trial


class SurveyRun:
    def __init__(self, suite: Suite, reports: Sequence[Path]) -> None:
        self.suite, self.report, self._reports = suite, Report(), reports
        self._trials: dict[Trial, None] = {}
        self._earlier: dict[str, list[Any]] = {"leaks": [], "not_passed": []}

    def run(self) -> None:
        for file in self._reports:
            self._join(file)
        if not self._reports:
            list(self.suite.run_through(self.suite.job(None, Mode.SURVEY), self._trials.setdefault))

    def _join(self, file: Path) -> None:
        try:
            document = json.loads(file.read_bytes())
            if "operators" not in document or "survey" in document:
                self.report.earlier_rows += joined(document["survey"])
                self.report.add(SurveyScope(tuple(document["packages"]), document["backend"], ()))
                self.report.survey_failures |= {
                    (new["name"], new["entry"]): None for new in document["survey_failures"]
                }
            for result in document.get("operators", ()):
                self.report.add(OperatorResult(**result))
            self.report.unnamed_tests += document["tests"]
            self.report.add(Collected(tuple(document["not_run"])))
            if not document["complete"]:
                self.report.add(CutShort())
            for key, entries in self._earlier.items():
                entries += document[key]
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise UsageError(
                f"--join cannot read {file} as the JSON report of a survey or of operator tests: {error!r}."
            ) from None

    def conclude(self) -> None:
        self.suite.fill(self.report, self._trials)

    def not_run(self) -> list[str]:
        return self.report.not_run()

    def has_findings(self) -> bool:
        has_failed_operator = any(result.status == FAILED for result in self.report.operators())
        return has_failed_operator or bool(self.report.why_it_fails())

    def document(self) -> dict[str, Any]:
        document = self.report.document(self.suite.invocation.runner) | {"command": "survey"}
        return document | self._earlier if self._reports else document

    def lines(self) -> Iterator[str]:
        yield from self.report.survey_summary()
        yield from table(self.report.operators())
        if failed := list(filter(self.report.has_failed, self.report.outcomes)):
            yield f"{len(failed)} test(s) did not pass, such as {failed[0]}."
        yield from (notice.text for notice in self.report.notices if not notice.fails_run)
        yield from about_unchecked(self.report.operators())
        yield from self.report.about_survey_failures()
