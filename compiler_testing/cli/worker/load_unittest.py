"""Loading a trial's tests as ``python -m unittest`` would. unittest's private API for suites is used here."""

from __future__ import annotations

import importlib
import itertools
import math
import os
import sys
import unittest
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from .. import files
from ..protocol import Test, chosen, labelled, selection
from .session import Session

Tests = dict[Test, unittest.TestCase]


def _flatten(suite: Any, is_wrapped: bool = False) -> Iterator[tuple[unittest.TestCase, bool]]:
    """Yield each test, and whether it is inside a suite of the user's own class."""
    is_wrapped |= type(suite) is not unittest.TestSuite
    for test in suite:
        yield from _flatten(test, is_wrapped) if isinstance(test, unittest.BaseTestSuite) else [(test, is_wrapped)]


def keep_only(suite: unittest.TestSuite, tests: Iterable[unittest.TestCase]) -> None:
    """Prune a suite to the given tests, and put them in the given order as far as the nested suites allow."""
    places: dict[int, list[int]] = {}
    for place, test in enumerate(tests):
        places.setdefault(id(test), []).append(place)
    _prune(suite, places)


def _prune(suite: Any, places: dict[int, list[int]]) -> float:
    """Keep the tests whose ids are in ``places``, and return the earliest of their places."""
    kept = []
    for test in suite._tests:
        if isinstance(test, unittest.BaseTestSuite):
            kept.append((_prune(test, places), test))
        elif places.get(id(test)):
            kept.append((places[id(test)].pop(0), test))
    if type(suite).__iter__ is unittest.BaseTestSuite.__iter__:  # else the suite chooses its own order
        kept.sort(key=lambda pair: pair[0])
    suite._tests = [test for place, test in kept if place < math.inf]
    return min((place for place, _ in kept), default=math.inf)


def _with_naming(test: Test, case: Any, is_wrapped: bool) -> Test:
    """Note how a command line can select a test."""
    method = test.name.removeprefix(f"{test.module}.{test.cls}.")
    is_found = getattr(sys.modules.get(test.module), test.cls, None) is type(case) and hasattr(type(case), method)
    return test._replace(
        has_name=test.has_name and is_found, needs_pattern=is_wrapped or "." in method, is_wrapped=is_wrapped
    )


class TargetLoader(unittest.TestLoader):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.paths: list[str] = []  # folders that a command needs on PYTHONPATH
        #: The tests as they were last loaded, in the suites that they came in.
        self.suite = unittest.TestSuite()

    def use_known_paths(self) -> None:
        sys.path[1:1] = map(os.path.abspath, self.session.job.invocation.paths)

    def _get_module_from_name(self, name: str) -> Any:
        with self.session.importing(name, name):
            return importlib.import_module(name)

    def _use_root_of(self, path: Path) -> Path:
        """Add to ``sys.path``, and return, the folder that module names under ``path`` are relative to."""
        start = Path(self.session.directory)
        folder = path if path.is_dir() else path.parent
        if not path.is_dir() and path.is_relative_to(start):
            return start
        while (folder / "__init__.py").exists() and folder != start:
            folder = folder.parent
        shown = str(folder.relative_to(start) if folder.is_relative_to(start) else folder)
        if folder != start and shown not in self.paths:
            self.paths.append(shown)
            sys.path.insert(1, str(folder))
        return folder

    def files(self, targets: Iterable[str]) -> Iterator[Path]:
        """Yield the files that some targets are likely to load, without importing any."""
        folders = [self.session.directory, *self.session.job.invocation.paths]
        for target in targets:
            modules = [f"{path}.py" for path in itertools.accumulate(target.split("."), os.path.join)]
            names = [target, *modules, target.replace(".", os.sep)]
            paths = [Path(os.path.abspath(os.path.join(folder, name))) for folder in folders for name in names]
            for path in [path for path in paths if path.exists()][:1]:
                self._use_root_of(path)
                yield from files.find([path], ["test*.py"])

    def _target(self, target: str) -> Any:
        path = Path(os.path.normpath(os.path.join(self.session.directory, target)))
        if path.is_dir():
            return self.discover(str(path), top_level_dir=str(self._use_root_of(path)))
        if path.is_file():
            target = ".".join(path.relative_to(self._use_root_of(path)).with_suffix("").parts)
        elif target.endswith(".py") or os.sep in target:
            self.errors.append(f"there is no such file or folder: {target}")  # type: ignore[arg-type]
            return unittest.TestSuite()
        return self._named(target)

    def _named(self, name: str) -> Any:
        for module in itertools.accumulate(name.split("."), lambda a, b: f"{a}.{b}"):
            if not self._import_if_new(module):
                break
        return self.loadTestsFromName(name)

    def _import_if_new(self, module: str) -> bool:
        try:
            return module in sys.modules or bool(self._get_module_from_name(module))
        except ImportError:  # loadTestsFromName tells a broken module from a class's name
            return False

    def _labelled(self, suites: Iterable[Any]) -> Tests:
        self.suite = unittest.TestSuite(suites)
        found = list(_flatten(self.suite))
        tests = labelled((pair, pair[0].id(), type(pair[0]).__module__, type(pair[0]).__qualname__) for pair in found)
        return {_with_naming(test, *pair): pair[0] for test, pair in tests.items()}

    def load(self) -> Tests:
        """Load the job's tests, and record any problems in ``errors``."""
        job = self.session.job
        targets = map(self._target, job.invocation.targets or ["."])
        if job.tests is None:
            return self._labelled(targets)
        if job.by_name:  # a printed command is run to the letter
            names, patterns = selection(job.tests)
            self.testNamePatterns = patterns or None
            return self._labelled(map(self._named, names))
        modules = () if job.imports_all else dict.fromkeys(test.module for test in job.tests)
        loaded = self._labelled(map(self._named, modules))
        found = chosen(loaded, job.tests)
        wrapped = {test.label for test in loaded if test.is_wrapped}
        is_complete = len(found) == len(job.tests) and all(test.label in wrapped for test in found if test.is_wrapped)
        if is_complete or self.errors:
            return found
        return chosen(self._labelled(targets), job.tests)  # such as a doctest, or one that a package loads
