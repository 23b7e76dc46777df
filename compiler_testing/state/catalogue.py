"""The rows of torch's state, one module a subject.

To watch more state:

1. Add a ``Row`` to the ``SETTINGS`` of the module for its subject. ``shapes`` has the common ones. Name
   torch's functions by dotted path, so that they are looked up once, before any test can mock them.
   Give the function that users call as its ``api``.
2. If its setter writes other state too, put it ahead of that state's row, and list both in ``MIRRORS``.
3. Add a case to ``tests/state/leaks.py``, and run ``python docs/state_names.py``. Tests fail until both are done.
"""

from __future__ import annotations

import dataclasses
import functools

from .._torch import load_dynamo
from .objects import modules, monkeypatches
from .row import Cache, Row
from .rows import (
    accelerators,
    autograd,
    backends,
    caches,
    compiler,
    config,
    distributed,
    eager,
    environment,
    generators,
    graph_rules,
    inductor,
    modes,
    npu,
    numerics,
    torchscript,
)
from .rows.binding import table_of
from .table import Table

# In the order of restoring: modes intercept everything else, and raw dispatch keys mirror many rows.
SETTINGS: dict[str, list[Row]] = {
    "Modes": modes.SETTINGS,
    # Next, as other rows call what may have been replaced.
    "Patches": [*modules.SETTINGS, *monkeypatches.SETTINGS],
    "Autograd and autocast": autograd.SETTINGS,
    "Defaults and numerics": numerics.SETTINGS,
    "Backends": backends.SETTINGS,
    # Before the logs, whose set-up reads it.
    "The process": [*environment.SETTINGS, *distributed.SETTINGS],
    "Hooks and other eager state": eager.SETTINGS,
    "The compiler": [*compiler.SETTINGS, *graph_rules.SETTINGS, *inductor.SETTINGS, config.CONFIG],
    "TorchScript": torchscript.SETTINGS,
    "Accelerators": [*accelerators.SETTINGS, *npu.SETTINGS],
    "The dispatcher": [modes.DISPATCH_KEYS],
}
GENERATORS = generators.GENERATORS
CACHES = caches.CACHES
# Their names, and the API that makes each.
REGISTRATIONS = {
    "registered operator *": "torch.library.Library",
    "registered pytree node *": "torch.utils._pytree.register_pytree_node",
    "registered opaque type *": "torch._library.opaque_object.register_opaque_type",
}

_KEYS = modes.DISPATCH_KEYS.name
_GRAD_MODES = ["grad mode", "forward grad mode", "autograd multithreading"]
# A change to the row on the left shows in those on the right too, so keeping it keeps them.
MIRRORS = {
    "torch dispatch modes": ["dispatch mode flags", "lifting of CPU tensors only", _KEYS],
    "pre-dispatch modes": ["dispatch mode flags", _KEYS],
    "functorch stack depth": ["jvp nesting", "ban on saved-tensor hooks", _KEYS],
    "inference mode": [*_GRAD_MODES, _KEYS],
    "autocast (*)": ["autocast dtype (*)", "autocast nesting", "autocast caching", _KEYS],
    "deterministic algorithms": ["torch._inductor.config.deterministic"],
    "torch.utils.deterministic.fill_uninitialized_memory": ["NPU filling of uninitialized memory"],
    "compiled autograd": ["autograd multithreading"],
    "module * hooks": ["module forward hooks *", "kind of module backward hook"],
}


@dataclasses.dataclass
class Catalogue:
    """The rows that work on the installed torch."""

    settings: Table
    generators: list[generators.Generator]
    caches: list[Cache]


def all_settings() -> list[Row]:
    return [row for rows in SETTINGS.values() for row in rows]


def all_names() -> list[str]:
    """Every name but the config keys, whichever torch is installed. A ``*`` stands for the part that varies."""
    names = [row.name for rows in (all_settings(), GENERATORS, CACHES) for row in rows]
    return [*names, caches.FOLDER_NAME, *REGISTRATIONS, *(row.entry_names for row in all_settings() if row.entry_names)]


@functools.cache
def catalogue() -> Catalogue:
    load_dynamo()
    generators.load()
    return Catalogue(
        table_of(tuple(all_settings())), GENERATORS, list(filter(None, (cache.bind() for cache in CACHES)))
    )
