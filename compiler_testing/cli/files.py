"""Noticing the files that a run leaves in the project."""

from __future__ import annotations

import contextlib
import os

_CACHES = ("__pycache__", "node_modules", ".git", ".hg", ".tox", ".nox", ".pytest_cache", ".hypothesis")


class Files:
    """Notes the files under the working directory, less environments and caches."""

    def __init__(self) -> None:
        self._root = os.getcwd()
        self._before = self._stamps()

    def _stamps(self) -> dict[str, int]:
        found: dict[str, int] = {}
        for folder, folders, files in os.walk(self._root):
            folders[:] = [] if "pyvenv.cfg" in files else [name for name in folders if name not in _CACHES]
            found |= {os.path.join(folder, name): 0 for name in folders}
            for name in files:
                with contextlib.suppress(OSError):
                    found[os.path.join(folder, name)] = os.lstat(os.path.join(folder, name)).st_mtime_ns
        return found

    def written(self) -> list[str]:
        """List the paths that have been written since. A new folder stands for all that is in it."""
        changed = {path for path, stamp in self._stamps().items() if self._before.get(path) != stamp}
        outermost = [path for path in changed if os.path.dirname(path) not in changed]
        own_output = [os.fstat(descriptor) for descriptor in (1, 2)]  # it may be redirected to here
        kept = [path for path in outermost if not any(os.path.samestat(os.lstat(path), stat) for stat in own_output)]
        return sorted(os.path.relpath(path, self._root) for path in kept)
