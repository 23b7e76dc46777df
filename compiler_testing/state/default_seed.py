"""The seed of a class that chooses none. It yields to what the class's own module has seeded.

unittest has no hook around a module's import. So what its top level has seeded is read when it defines a test class.
"""

from __future__ import annotations

from .generators import SavedGenerators
from .row import Row
from .rows.generators import GENERATORS, PYTHON, SEEDERS

#: The generators that the running ``setUpModule`` has seeded.
seeded_by_set_up: list[Row] = []
_seeded_by_top_level: dict[str, SavedGenerators] = {}


def _read() -> SavedGenerators:
    return SavedGenerators(row for row in GENERATORS if row.works)


class _Imports:
    """The generators as the module that is being imported found them, and as of its latest class."""

    def __init__(self) -> None:
        self.module = ""
        self.before = self.latest = _read()


_imports = _Imports()


def note_import() -> None:
    """Take the generators as they are now for what the next test module finds."""
    _imports.module, _imports.latest = "", _read()


def note_class(module: str) -> None:
    """Note the generators that a module has seeded by the time that it defines a test class."""
    if module != _imports.module:
        _imports.module, _imports.before = module, _imports.latest
    _imports.latest, seeded = _read(), _read()
    seeded.forget(seeded.unseeded())
    if set(seeded).intersection(_imports.before.moved()):  # the others may have been given the same seed as before
        _seeded_by_top_level[module] = seeded
    else:
        _seeded_by_top_level.pop(module, None)


def apply(seed: int, module: str, owner: str) -> None:
    """Seed what a module has not. Python's ``random`` still counts as unseeded, so each test gets its own numbers."""
    of_top_level = _seeded_by_top_level.get(module, SavedGenerators())
    for row, seed_with in SEEDERS.items():
        if row in seeded_by_set_up or row in of_top_level:
            continue
        if row is PYTHON:
            row.reseed(f"{seed} {owner}")
        else:
            seed_with(seed)
    of_top_level.restore(set(of_top_level).difference(seeded_by_set_up))
