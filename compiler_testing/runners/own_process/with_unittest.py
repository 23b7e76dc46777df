"""Running one ``TestCase`` in a child, for any runner that calls its ``run``."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.util
import pickle
import sys
import unittest
from collections.abc import Callable
from typing import Any

from ...isolation.rows.interpreter import set_warning_filters, warning_filters
from ...report.events import CRASHED, Ended
from ...report.runner import current_runner
from ..lifecycle.bracket import method_name
from ..unittest.results import follow
from .child import OwnProcess, Stopped
from .output import streams_in_memory
from .results import ChildResult, ResultCall, RunnerSettings

__unittest = True


class ProcessError(Exception):
    """A test's own process could not run it to its end."""


def _run_inside(process: OwnProcess, run: Callable[[ChildResult], object], settings: RunnerSettings) -> None:
    try:
        run(ChildResult(process.send, settings))
        process.send(Stopped())
    except BaseException as error:
        process.send(Stopped.by(error))
    finally:
        process.leave()


@dataclasses.dataclass(frozen=True)
class _Anew:
    """Loads a test in a new interpreter, and runs it with its fixtures."""

    #: A pickled function that returns the test. It can be unpickled only after ``main`` has been imported.
    maker: bytes
    main: tuple[str, str | None] | None
    settings: RunnerSettings
    #: The parent's warning filters, pickled one by one, as a filter's class may come with the test's module.
    filters: list[bytes]

    def _import_main(self, file: str, package: str | None) -> None:
        spec: Any = importlib.util.spec_from_file_location("__mp_main__", file)  # as multiprocessing calls it
        module = sys.modules["__main__"] = sys.modules["__mp_main__"] = importlib.util.module_from_spec(spec)
        module.__package__ = package
        spec.loader.exec_module(module)

    def _run(self, result: ChildResult) -> None:
        if self.main:
            self._import_main(*self.main)
        test = pickle.loads(self.maker)()
        filters = []
        for pickled in self.filters:
            with contextlib.suppress(Exception):
                filters.append(pickle.loads(pickled))
        set_warning_filters(filters)
        unittest.TestSuite([test]).run(result)

    def __call__(self, process: OwnProcess) -> None:
        _run_inside(process, self._run, self.settings)


def _itself(test: Any) -> Any:
    return test


def _anew(test: Any, settings: RunnerSettings, obstacle: str) -> _Anew:
    main = vars(sys.modules["__main__"])
    is_in_main = type(test).__module__ == "__main__"
    cls: Any = test.__class__
    filters = []
    for entry in warning_filters():
        with contextlib.suppress(Exception):  # the filter's class may be local to a function
            filters.append(pickle.dumps(entry))
    makers = [functools.partial(cls, method_name(test))]
    if method_name(test) not in vars(test):  # pickling would lose the wrapper that torch's classes put there
        makers.insert(0, functools.partial(_itself, test))
    for maker in makers:
        with contextlib.suppress(Exception):  # such as the context of an async test
            script = (main["__file__"], main["__package__"]) if is_in_main else None
            return _Anew(pickle.dumps(maker), script, settings, filters)
    raise ProcessError(
        f"own_process needs a new interpreter, because {obstacle}, but that could not import {cls.__name__}. "
        "Define the class at the top level of a module, or turn own_process off for it."
    )


def _run(test: Any, result: Any, run_here: Callable[[Any], object]) -> None:
    process = OwnProcess()
    switches = getattr(result, "failfast", False), getattr(result, "tb_locals", False)
    settings = RunnerSettings(*switches, streams_in_memory(), current_runner().inheritance())
    try:
        process.run(functools.partial(_anew, test, settings), {})
        if process.is_inside:
            _run_inside(process, run_here, settings)
    finally:
        calls: list[ResultCall] = process.events(ResultCall)
    for call in calls:
        call.tell(result, test)
    if process.stop and process.stop.is_interrupt:
        raise KeyboardInterrupt
    if process.stop is None and hasattr(test, "_compiler_testing_on_crash"):
        test._compiler_testing_on_crash(ProcessError(process.ending))
    if process.stop is None:
        current_runner().emit(Ended(test.id(), CRASHED, process.ending))
    if process.stop != Stopped():
        raise ProcessError(process.ending)


def run_in_own_process(test: unittest.TestCase, result: Any, run_here: Callable[[Any], object]) -> Any:
    result = test.defaultTestResult() if result is None else result
    follow(result)
    result.startTest(test)
    try:
        _run(test, result, run_here)
    except unittest.SkipTest as skip:
        result.addSkip(test, str(skip))
    except Exception:
        result.addError(test, sys.exc_info())
    finally:
        result.stopTest(test)
    return result
