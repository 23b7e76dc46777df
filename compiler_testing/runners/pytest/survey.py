"""The survey under pytest: it notes the calls of a test's body, and checks them once its time limit has ended."""

from __future__ import annotations

from collections.abc import Generator, Sequence

import pytest

from ..surveying import surveyor_of
from .options import has_own_process, options_of_class_or_function
from .runner import PytestRunner


class SurveyHooks:
    def __init__(self, runner: PytestRunner, items: Sequence[pytest.Item]) -> None:
        self._runner = runner
        try:
            for packages in {options_of_class_or_function(item).survey for item in items} - {()}:
                surveyor_of(packages)
        except ValueError as error:
            raise pytest.UsageError(str(error)) from None
        if any(map(has_own_process, items)):
            runner.notify("The survey does not see the tests that have their own process.")

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        __tracebackhide__ = True
        options = options_of_class_or_function(item)
        if not options.survey or has_own_process(item):
            return (yield)
        test, baseline = self._runner.id_of(item.nodeid), options.baseline or self._runner.baseline
        with surveyor_of(options.survey).noting(test, baseline):
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        result = yield
        for surveyor in self._runner.surveyors.values():
            surveyor.check_noted()
        return result
