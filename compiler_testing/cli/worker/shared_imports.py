"""Making, once for all trials, the imports that each trial would begin with.

The imports are read from the statements at the top of the test modules, up to the first statement that could do
anything else. A module that does not begin with those imports gets a process without them.
"""

from __future__ import annotations

import ast
import collections
import functools
import importlib.machinery
import importlib.util
import itertools
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..._base.origin import Origin, author, origin


class _Import(NamedTuple):
    module: str
    #: The name in ``from module import name``, which a package may load only on that import.
    name: str = ""

    @property
    def top(self) -> str:
        return self.module.partition(".")[0]


def _is_harmless(statement: ast.stmt) -> bool:
    """Whether a statement other than an import only defines names."""
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
        return True
    parts = list(ast.walk(statement))
    writes_into = [part for part in parts if isinstance(part, ast.Attribute | ast.Subscript)]
    return (
        isinstance(statement, ast.Expr | ast.Assign | ast.AnnAssign)
        and not any(isinstance(part, ast.Call) for part in parts)
        and all(isinstance(part.ctx, ast.Load) for part in writes_into)
    )


def _with_parents(module: str) -> list[_Import]:
    return [_Import(name) for name in itertools.accumulate(module.split("."), "{}.{}".format) if name]


def _root_and_package(file: Path) -> tuple[Path, str]:
    root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    return root, ".".join(file.parent.relative_to(root).parts)


@functools.cache
def _leading_imports(file: Path) -> list[_Import | None]:
    """List the imports that a file begins with. A final None means that other code follows the imports."""
    found: list[_Import | None] = []
    try:
        for statement in ast.parse(file.read_bytes()).body:
            if isinstance(statement, ast.Import):
                found += [step for alias in statement.names for step in _with_parents(alias.name)]
            elif isinstance(statement, ast.ImportFrom):
                relative = "." * statement.level + (statement.module or "")
                module = importlib.util.resolve_name(relative, _root_and_package(file)[1])
                found += [*_with_parents(module), *(_Import(module, alias.name) for alias in statement.names)]
            elif not _is_harmless(statement):
                return [*found, None]
    except (OSError, SyntaxError, ValueError, ImportError):  # the runner will say so
        return [None]
    return found


@functools.cache
def _file_of(top: str, beside: Path | None = None) -> str | None:
    """Find a top-level module's file without importing it, anywhere or ``beside`` a test. A namespace has a folder."""
    try:
        spec = importlib.machinery.PathFinder.find_spec(top, [str(beside)]) if beside else importlib.util.find_spec(top)
    except ValueError:  # something without a spec has been put in its place
        return None
    if spec is None:
        return None
    return spec.origin or next(iter(spec.submodule_search_locations or ()), None)


def _source_of(module: str, top: Path) -> Path:
    """Return the file of a module, given its top-level package's file or, for a namespace package, folder."""
    if "." not in module:
        return top
    path = (top.parent if top.is_file() else top).joinpath(*module.split(".")[1:])
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


class SharedImports:
    def __init__(self, files: Iterable[Path], with_conftests: bool) -> None:
        self._files = sorted(set(files))
        self._stems = {file.stem for file in self._files}
        self._members, self._done = self._files, set[_Import]()
        loaded = {vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__")}
        self._steps: dict[Path, list[_Import | None]] = {}
        for file in self._files:
            conftests = [folder / "conftest.py" for folder in reversed(file.parents) if with_conftests]
            conftests = [conftest for conftest in conftests if str(conftest) not in loaded and conftest.exists()]
            self._steps[file] = [
                step
                for source in [*conftests, file]
                for step in [*_with_parents(_root_and_package(source)[1]), *_leading_imports(source)]
            ]
        self._roots = {file: _root_and_package(file)[0] for file in self._files}

    def suits(self, module: str) -> bool | None:
        """Whether a trial that starts with this module would have made the shared imports too.

        Return None for a package, which unittest imports on its way to the tests.
        """
        stem = module.rpartition(".")[2]
        is_a_folder = any(stem in file.parent.parts for file in self._files)
        if stem not in self._stems and (is_a_folder or "test" not in stem):
            return None
        outsiders = {file.stem for file in set(self._files).difference(self._members)}
        return not self._done or stem in self._stems - outsiders

    def _next(self, steps: list[_Import | None], root: Path, is_helper: bool = False) -> Iterator[_Import]:
        """Yield the imports that may come next. Installed packages are assumed to import alike in any order."""
        own = None  # the user's package that is being imported, which may affect any later import
        for step in steps:
            if step is None or not self._stems.isdisjoint([*step.module.split("."), step.name]):
                return
            if step in self._done or step.top in sys.stdlib_module_names:
                continue
            file, local = _file_of(step.top), _file_of(step.top, root)
            if own not in (None, step.top) or not (local or file):
                return
            if local in (None, file):  # or only the test's own folder has it
                yield step
            source = _source_of(step.module, Path(local or file or ""))
            is_new = origin(str(source)) is Origin.USER and step.module not in sys.modules
            if own is None and is_new and source.is_file() and _leading_imports(source):
                own = step.top
                if not is_helper:
                    yield from self._next(_leading_imports(source), root, is_helper=True)

    def _is_of_the_project(self, step: _Import | None) -> bool:
        if step is None or step.top in sys.stdlib_module_names or not (file := _file_of(step.top)):
            return False
        return author({"__name__": step.top, "__file__": file}) is Origin.USER

    def _leave_out_strangers(self, candidates: dict[Path, list[_Import]]) -> bool:
        """Narrow the members to the files that import the project, unless it is imported. Return True if narrowed."""
        steps = {step for own in self._steps.values() for step in own if self._is_of_the_project(step)}
        counts = collections.Counter(step for own in candidates.values() for step in set(own) & steps)
        if not counts or any(step and step.top in sys.modules for step in steps):
            return False
        project = max(sorted(counts), key=counts.__getitem__)
        self._members = [file for file in self._members if project in candidates[file]]
        return True

    def load(self, may_extend_path: bool) -> None:
        """Make the imports. ``may_extend_path`` says whether the runner puts a test's folder first on the path."""
        roots = set(map(str, self._roots.values()))
        if may_extend_path and len(roots) == 1 and roots.isdisjoint(sys.path):
            sys.path[:0] = roots
        while self._members:
            candidates = {file: list(self._next(self._steps[file], self._roots[file])) for file in self._members}
            common = set.intersection(*map(set, candidates.values()))
            if not common and not self._leave_out_strangers(candidates):
                return
            for step in candidates[self._members[0]]:
                if step in common:
                    self._done.add(step)
                    __import__(step.module, fromlist=[step.name] if step.name else ())
