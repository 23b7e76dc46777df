"""The seed of a class that chooses none. It yields to what the class's own module has seeded.

unittest has no hook around a module's import. So what its top level has seeded is read when it defines a test class.
"""

from __future__ import annotations

import torch

from .generators import SavedGenerators
from .row import Row
from .rows.generators import GENERATORS, PYTHON, SEEDERS, TORCH

#: The generators that the running ``setUpModule`` has seeded.
seeded_by_set_up: list[Row] = []
_seeded_by_top_level: dict[str, SavedGenerators] = {}
_SEED_AT_IMPORT = torch.default_generator.initial_seed()
# The latest test module, the generators as it found them, and the generators as of its latest class.
_module = ""
_found: SavedGenerators | None = None
_latest: SavedGenerators | None = None


def _read() -> SavedGenerators:
    return SavedGenerators(row for row in GENERATORS if row.works)


def note_import() -> None:
    """Take the generators as they are now for what the next test module finds."""
    global _module, _latest
    _module, _latest = "", _read()


def note_class(module: str) -> None:
    """Note the generators that a module has seeded by the time that it defines a test class."""
    global _module, _found, _latest
    if module != _module:
        _module, _found = module, _latest
    _latest, seeded = _read(), _read()
    seeded.forget(seeded.unseeded())
    if _found is None:
        has_seeded = TORCH not in seeded or torch.default_generator.initial_seed() != _SEED_AT_IMPORT
    else:  # one is enough, as the others may have been given the same seed as before
        has_seeded = bool(set(seeded).intersection(_found.moved()))
    _seeded_by_top_level[module] = seeded if has_seeded else SavedGenerators()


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
