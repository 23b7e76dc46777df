"""First imports, whose changes stay.

A module that stays imported will not run again, so its changes have to stay too. A module that fails, or is dropped
from ``sys.modules``, will run again, so its changes count as those of the code that imported it.
"""

from __future__ import annotations

import dataclasses
import sys

from .objects.modules import is_second_import
from .row import Change


@dataclasses.dataclass(eq=False)
class Import:
    """A module's import, including nested imports from its package. With no name, it is some one-time set-up."""

    name: str = ""
    #: Whether another thread was running a test meanwhile.
    is_concurrent: bool = False
    #: Whether a test module's top level made the import. Little is undone there, so it includes all nested imports.
    is_at_top_level: bool = False
    #: Each module that has run, by name.
    modules: dict[str, object] = dataclasses.field(default_factory=dict)

    @property
    def is_torchs(self) -> bool:
        """Whether the import is torch's. torch's modules cannot run twice, so their changes always stay."""
        return self.name.partition(".")[0] in ("", "torch")

    def includes(self, name: str) -> bool:
        """Whether a nested import counts as part of this import. Reading the state around each module is slow."""
        return self.is_torchs or self.is_at_top_level or name.partition(".")[0] == self.name.partition(".")[0]

    def _is_loaded(self, name: str) -> bool:
        return name in self.modules and sys.modules.get(name) is self.modules[name]

    @property
    def stays(self) -> bool:
        """Whether any of the import's modules is still imported."""
        return self.is_torchs or any(map(self._is_loaded, self.modules))

    def _hangs_on_its_package(self) -> bool:
        """Whether "from package import name" still finds the module, although ``sys.modules`` has dropped it."""
        package, _, name = self.name.rpartition(".")
        members = getattr(sys.modules.get(package), "__dict__", {})
        return self.name in self.modules and members.get(name) is self.modules[self.name]

    def keeps(self, change: Change) -> bool:
        """Whether a change that was made during the import has to stay."""
        if not self.stays:
            return change.row.declaration and self._hangs_on_its_package()
        if is_second_import(change):
            return False
        if self.is_concurrent or not (self.is_torchs or self._is_loaded(self.name)):
            # The change may be other code's work. Keep what a library relies on, and undo torch's plain settings.
            return change.row.keyed or change.row.declaration
        return True
