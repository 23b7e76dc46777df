"""Loading a trial's tests as ``python -m unittest`` would."""

from __future__ import annotations

import importlib
import itertools
import os
import sys
import unittest
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ..protocol import Test, chosen, labelled
from .session import Session

Tests = dict[Test, unittest.TestCase]


def _flatten(suite: Any) -> Iterator[unittest.TestCase]:
    for test in suite:
        yield from _flatten(test) if isinstance(test, unittest.BaseTestSuite) else [test]


class Loader(unittest.TestLoader):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.paths: list[str] = []  # folders that a command needs on PYTHONPATH

    def _get_module_from_name(self, name: str) -> Any:
        with self.session.importing(name, name):
            return importlib.import_module(name)

    def _use_root_of(self, path: Path) -> Path:
        """Put on the path, and return, the folder that names under ``path`` are relative to."""
        start = Path(self.session.directory)
        folder = path if path.is_dir() else path.parent
        if not path.is_dir() and path.is_relative_to(start):
            return start
        while (folder / "__init__.py").exists() and folder != start:
            folder = folder.parent
        if folder != start:
            self.paths.append(str(folder.relative_to(start) if folder.is_relative_to(start) else folder))
            sys.path.insert(1, str(folder))
        return folder

    def _target(self, target: str) -> Any:
        path = Path(os.path.normpath(os.path.join(self.session.directory, target)))
        if path.is_dir():
            return self.discover(str(path), top_level_dir=str(self._use_root_of(path)))
        if path.is_file():
            target = ".".join(path.relative_to(self._use_root_of(path)).with_suffix("").parts)
        elif target.endswith(".py") or os.sep in target:
            self.errors.append(f"there is no such file or folder: {target}")  # type: ignore[arg-type]
            return []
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
        tests = [test for suite in suites for test in _flatten(suite)]
        return labelled((test, test.id(), type(test).__module__, type(test).__qualname__) for test in tests)

    def load(self) -> Tests:
        """Load the job's tests. What went wrong is in ``errors``."""
        job = self.session.job
        targets = map(self._target, job.invocation.targets or ["."])
        if job.tests is None:
            return self._labelled(targets)
        sys.path[1:1] = map(os.path.abspath, job.invocation.paths)
        if job.by_name:
            return chosen(self._labelled(self._named(test.name) for test in job.tests), job.tests)
        modules = () if job.imports_all else dict.fromkeys(test.module for test in job.tests)
        found = chosen(self._labelled(map(self._named, modules)), job.tests)
        if len(found) < len(job.tests) and not self.errors:  # such as a doctest, or one that a package loads
            return chosen(self._labelled(targets), job.tests)
        return found
