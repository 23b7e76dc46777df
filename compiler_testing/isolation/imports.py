"""First imports, whose changes stay.

A module that stays imported will not run again, so what it did has to stay too. One that fails, or is dropped from
``sys.modules``, will run again, and its changes count as those of the code that imported it.
"""

from __future__ import annotations

import dataclasses
import sys

from .objects.modules import is_second_import
from .row import Change


@dataclasses.dataclass(eq=False)
class Import:
    """The import of a module and of the others in its package that it brings, or with no name some one-time set-up."""

    name: str = ""
    #: Whether another thread was running a test meanwhile.
    is_concurrent: bool = False
    #: Whether a test module's top level has made it. Little is undone there, so all nested imports are part of it.
    is_at_top_level: bool = False
    #: Each module that has run, by name.
    modules: dict[str, object] = dataclasses.field(default_factory=dict)

    @property
    def is_torchs(self) -> bool:
        """torch does not survive a second run of its modules, so their work stays whatever becomes of them."""
        return self.name.partition(".")[0] in ("", "torch")

    def includes(self, name: str) -> bool:
        """Whether a nested import counts as part of this one. Reading the state around each module would be slow."""
        return self.is_torchs or self.is_at_top_level or name.partition(".")[0] == self.name.partition(".")[0]

    def _is_loaded(self, name: str) -> bool:
        return name in self.modules and sys.modules.get(name) is self.modules[name]

    @property
    def stays(self) -> bool:
        """Whether any of it is still imported."""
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
            # It may be the work of other code. Keep what a library relies on, and undo torch's plain settings.
            return change.row.keyed or change.row.declaration
        return True
