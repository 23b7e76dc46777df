"""Finding a project's files, and noticing those that a run leaves there."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

_CACHES = ("__pycache__", "node_modules", ".git", ".hg", ".tox", ".nox", ".pytest_cache", ".hypothesis")


def walk(root: str | os.PathLike[str]) -> Iterator[tuple[str, list[str], list[str]]]:
    """Like ``os.walk``, but skip virtual environments and caches."""
    for folder, folders, files in os.walk(root):
        folders[:] = [] if "pyvenv.cfg" in files else [name for name in folders if name not in _CACHES]
        yield folder, folders, files


def find(targets: Iterable[Path], patterns: Sequence[str]) -> Iterator[Path]:
    """Yield the targets that are Python files, and the files that match ``patterns`` in the target folders."""
    for target in targets:
        if target.suffix == ".py" and target.is_file():
            yield target
        for folder, folders, files in walk(target):
            folders[:] = [name for name in folders if not name.startswith(".")]
            yield from (path for name in files if any(map((path := Path(folder, name)).match, patterns)))


class Files:
    """The files under a folder at one moment, for noticing later writes."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._before = self._stamps()

    def _stamps(self) -> dict[str, int]:
        found: dict[str, int] = {}
        for folder, folders, files in walk(self._root):
            found |= {os.path.join(folder, name): 0 for name in [os.curdir, *folders]}
            for name in files:
                with contextlib.suppress(OSError):
                    found[os.path.join(folder, name)] = os.lstat(os.path.join(folder, name)).st_mtime_ns
        return found

    def have_changed(self) -> bool:
        return self._stamps() != self._before

    def written(self) -> list[str]:
        """List the paths written since this object was made. A new folder stands for all its contents."""
        changed = {path for path, stamp in self._stamps().items() if self._before.get(path) != stamp}
        outermost = [path for path in changed if os.path.dirname(path) not in changed]
        own_output = [os.fstat(descriptor) for descriptor in (1, 2)]  # our output may be redirected to this folder
        kept = [path for path in outermost if not any(os.path.samestat(os.lstat(path), stat) for stat in own_output)]
        return sorted(os.path.relpath(path, self._root) for path in kept)
