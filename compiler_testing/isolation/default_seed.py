"""The default seed of a test class. Seeds that the class's own module has set take precedence.

unittest has no hook around a module's import, so the top level's seeds are read when the module defines a test class.
"""

from __future__ import annotations

import torch

from .generators import SavedGenerators
from .row import Row
from .rows.generators import DEVICES, GENERATORS, PYTHON, SEEDERS, TORCH

#: The generators that the running ``setUpModule`` has seeded.
seeded_by_set_up: list[Row] = []
_seeded_by_top_level: dict[str, SavedGenerators] = {}
_SEED_AT_IMPORT = torch.default_generator.initial_seed()
# The latest test module, the generators before its import, and the generators as of its latest class.
_module = ""
_found: SavedGenerators | None = None
_latest: SavedGenerators | None = None


def _read() -> SavedGenerators:
    return SavedGenerators(row for row in GENERATORS if row.works)


def newly_seeded(before: SavedGenerators) -> list[Row]:
    """List the generators seeded since ``before``. Only torch's can tell seeding from a draw, or see a repeat."""
    now = _read()
    seeded = [row for row in now if row not in now.unseeded()]
    if TORCH in before and TORCH in seeded and now[TORCH].seeding != before[TORCH].seeding:
        return seeded
    return [row for row in before.moved() if row in seeded and row not in (TORCH, DEVICES)]


def note_import() -> None:
    """Save the generators as the state that the next test module starts from."""
    global _module, _latest
    _module, _latest = "", _read()


def note_class(module: str) -> None:
    """Note the generators that a module has seeded by the time that it defines a test class."""
    global _module, _found, _latest
    if module != _module:
        _module, _found = module, _latest
    _latest = _read()
    if _found is not None:
        rows = newly_seeded(_found)
    elif TORCH in _latest.unseeded() or torch.default_generator.initial_seed() != _SEED_AT_IMPORT:
        rows = [row for row in _latest if row not in _latest.unseeded()]
    else:
        rows = []
    _seeded_by_top_level[module] = SavedGenerators(rows)


def apply(seed: int, module: str, owner: str) -> None:
    """Seed the generators that a module has not. ``random`` stays unseeded, so each test gets its own numbers."""
    of_top_level = _seeded_by_top_level.get(module, SavedGenerators())
    for row, seed_with in SEEDERS.items():
        if row in seeded_by_set_up or row in of_top_level:
            continue
        if row is PYTHON:
            row.reseed(f"{seed} {owner}")
        else:
            seed_with(seed)
    of_top_level.restore(set(of_top_level).difference(seeded_by_set_up))
