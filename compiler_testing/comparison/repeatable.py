"""Running the user's code from a known start, and leaving no trace."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch

from .._torch import patched_config
from ..state import journal
from ..state.catalogue import DYNAMO_CODE, ROWS, TORCH_STATE
from ..state.compiled import kept_code
from ..state.generators import SavedGenerators
from ..state.names import named
from ..state.restoring import restore
from ..state.row import Leak
from ..state.rows import accelerators
from ..state.scope import open_scopes, watched_tables
from ..state.table import clear
from .checkpoint import Checkpoint

# A library may set these up on first use, and nobody would be told that it was undone. An export needs the last.
_NOT_UNDONE = named(
    (
        *(row.name for row in ROWS["The interpreter"]),
        *("os.environ", "sys.modules", "monkeypatches of torch", "default process group"),
        *("lowerings", "decompositions", "added kernels", "Triton's kernel table"),
    )
)
_CONFIG = {"torch._inductor.config.fallback_random": True}
_TO_KEEP_GRAPHS = {"torch._functorch.config.donated_buffer": False}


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


@contextlib.contextmanager
def repeatable(
    checkpoint: Checkpoint,
    keeps_graphs: bool = False,
    on_leaks: Callable[[list[Leak]], None] | None = None,
) -> Iterator[None]:
    """Compile from nothing, with eager's random numbers, and leave everything as it was found.

    ``on_leaks`` is given the changes to torch's state that had to be undone.
    """
    accelerators.watch_mps()
    owner = journal.Owner()
    turn = journal.begin(owner, watched_tables())
    generators = SavedGenerators(TORCH_STATE.generators)
    try:
        generators.restore()  # setting one renews cuDNN's dropout state, as it does for each later run
        kept_code.hide(owner)
        if errors := clear(DYNAMO_CODE.caches).errors:
            raise errors[0]
        torch.clear_autocast_cache()  # or a run would use the weights that an earlier one had cast
        with patched_config(_CONFIG | (_TO_KEEP_GRAPHS if keeps_graphs else {})):
            yield
    finally:
        turn.end()
        restored = restore(turn, owner, turn.read(), _NOT_UNDONE)
        turn.journal.pass_on(owner)
        restored.add(generators.restore())
        torch.clear_autocast_cache()
        kept_code.show(owner)
        restored.add(clear(DYNAMO_CODE.caches))
        checkpoint.restore()
        if on_leaks:
            on_leaks(restored.leaks)
        if restored.errors:
            raise restored.errors[0]
