"""The one door from the checks into isolation: a block that undoes torch's state, and what they read of devices."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch

from . import journal
from .catalogue import DYNAMO_CODE, ROWS, TORCH_STATE
from .compiled import kept_code
from .generators import SavedGenerators
from .names import named
from .restoring import restore
from .row import Leak
from .rows import accelerators, device_generators, npu
from .scope import open_scopes, watched_tables
from .table import clear

# A library may set these up on first use, and nobody would be told that it was undone. An export needs the last.
_NOT_UNDONE = named(
    (
        *(row.name for row in ROWS["The interpreter"]),
        *("os.environ", "sys.modules", "monkeypatches of torch", "default process group"),
        *("lowerings", "decompositions", "added kernels", "Triton's kernel table"),
    )
)

started_devices, device_random_state, npu_allows_hf32 = (
    accelerators.started_kinds,
    device_generators.get,
    npu.allows_hf32,
)


class BackendLeaks:
    """Reports, once each, the changes that compiled runs leave and that the eager run did not."""

    def __init__(self) -> None:
        self._known: set[str] = set()

    def excuse(self, leaks: list[Leak]) -> None:
        self._known.update(leak.name for leak in leaks)

    def report(self, leaks: list[Leak]) -> None:
        for leak in leaks:
            if open_scopes() and leak.name not in self._known:
                open_scopes()[-1].note(leak)
        self.excuse(leaks)


def saved_generators() -> SavedGenerators:
    return SavedGenerators(TORCH_STATE.generators)


@contextlib.contextmanager
def undoing_state(on_leaks: Callable[[list[Leak]], None] | None = None) -> Iterator[None]:
    """Run a block with empty compile caches, and then put torch's state and random numbers back.

    ``on_leaks`` is given the changes that had to be undone.
    """
    accelerators.watch_mps()
    owner = journal.Owner()
    turn = journal.begin(owner, watched_tables())
    generators = saved_generators()
    try:
        generators.restore()  # setting one renews cuDNN's dropout state, as it does for each later run
        kept_code.hide(owner)
        if errors := clear(DYNAMO_CODE.caches).errors:
            raise errors[0]
        torch.clear_autocast_cache()  # or a run would use the weights that an earlier one had cast
        yield
    finally:
        turn.end()
        restored = restore(turn, owner, turn.read(), _NOT_UNDONE)
        turn.journal.pass_on(owner)
        restored.add(generators.restore())
        torch.clear_autocast_cache()
        kept_code.show(owner)
        restored.add(clear(DYNAMO_CODE.caches))
        if on_leaks:
            on_leaks(restored.leaks)
        if restored.errors:
            raise restored.errors[0]
