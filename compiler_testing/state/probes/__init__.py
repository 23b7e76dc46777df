"""The tables of torch's state, one module a subject. Watching more state is one more row."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from ..._compat import load_dynamo
from ..model import Cache, Probe
from ..table import Table, failure
from . import (
    accelerators,
    autograd,
    backends,
    compiler,
    config,
    eager,
    generators,
    graph_rules,
    modes,
    numerics,
    torchscript,
)
from .rows import table_of, warn_skipped

# In the order of restoring: modes intercept everything else, and raw dispatch keys mirror many rows.
SETTINGS: dict[str, list[Probe]] = {
    "Modes": modes.SETTINGS,
    "Autograd and autocast": autograd.SETTINGS,
    "Defaults and numerics": numerics.SETTINGS,
    "Backends": backends.SETTINGS,
    "Hooks and other eager state": eager.SETTINGS,
    "The compiler": [*compiler.SETTINGS, *graph_rules.SETTINGS, config.CONFIG],
    "TorchScript": torchscript.SETTINGS,
    "Accelerators": accelerators.SETTINGS,
    "The dispatcher": [modes.DISPATCH_KEYS],
}
GENERATORS: list[Probe] = [*generators.GENERATORS, accelerators.GENERATORS]
CACHES: list[Cache] = [*compiler.CACHES, *autograd.CACHES, *torchscript.CACHES]


@dataclasses.dataclass
class Catalogue:
    """The rows that work on the installed torch."""

    settings: Table
    generators: Table
    caches: list[Cache]

    def save_generators(self) -> list[Any]:
        return self.generators.read(strict=True)

    def restore_generators(self, saved: list[Any], errors: list[Exception]) -> None:
        # Written without a comparison, which would cost more than the write.
        for probe, value in zip(self.generators.probes, saved, strict=True):
            try:
                probe.set(value)
            except Exception as error:
                errors.append(failure(probe.name, "setter", error))


def _works(cache: Cache) -> bool:
    try:
        cache.clear()
    except (AttributeError, ImportError) as error:
        warn_skipped(cache.name, error)
        return False
    return True


@functools.cache
def catalogue() -> Catalogue:
    load_dynamo()
    settings = table_of(probe for probes in SETTINGS.values() for probe in probes)
    return Catalogue(settings, table_of(GENERATORS), list(filter(_works, CACHES)))
