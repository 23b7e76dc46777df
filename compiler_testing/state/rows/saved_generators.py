"""Saving and restoring random number generators."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from ..row import Restored, failure
from ..values import same


class Generator(NamedTuple):
    name: str
    get: Callable[[], Any]
    set: Callable[[Any], object]
    # Given a value from ``get``, reseeds from entropy if nobody had seeded that, and says whether it did.
    renew: Callable[[Any], bool]
    api: str


class SavedGenerators:
    def __init__(self, generators: Iterable[Generator]) -> None:
        self._saved = {generator: generator.get() for generator in generators}

    def moved(self) -> list[Generator]:
        return [generator for generator, value in self._saved.items() if not same(value, generator.get())]

    def renew(self, generators: Iterable[Generator]) -> None:
        """Save these again, as they are now."""
        self._saved |= {generator: generator.get() for generator in generators}

    def only(self, names: Collection[str]) -> SavedGenerators:
        chosen = SavedGenerators(())
        chosen._saved = {generator: value for generator, value in self._saved.items() if generator.name in names}
        return chosen

    def hand_over(self, generators: Iterable[Generator], heir: SavedGenerators) -> None:
        """Leave it to ``heir``, which was saved later and ends later, to restore these."""
        for generator in self._saved.keys() & set(generators):
            heir._saved[generator] = self._saved.pop(generator)

    def restore(self, rewind: bool) -> Restored:
        """With ``rewind``, even a generator that nobody seeded goes back to where it was."""
        restored = Restored()
        for generator, value in self._saved.items():
            try:
                if rewind or not generator.renew(value):
                    generator.set(value)  # without a comparison, which would cost more than the write
            except Exception as error:
                restored.errors.append(failure(generator.name, "setter", error))
        return restored
