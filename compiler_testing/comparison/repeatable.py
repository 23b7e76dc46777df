"""Running the user's code from a known start, and leaving no trace."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch

from .._torch import patch_config
from ..state.catalogue import catalogue
from ..state.compiled import kept_code
from ..state.compiled.reset import reset_dynamo
from ..state.names import named
from ..state.row import Leak
from ..state.rows import accelerators
from ..state.rows.saved_generators import SavedGenerators
from ..state.scope import report_undone
from ..state.watch import Watch
from .checkpoint import Checkpoint

# A library may set these up on first use, and nobody would be told that it was undone. An export needs the last.
_NOT_UNDONE = named(
    ("os.environ", "sys.modules", "monkeypatches of torch", "default process group", "Triton's kernel table")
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
        report_undone([leak for leak in leaks if leak.name not in self._known])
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
    known = catalogue()
    accelerators.watch_mps()
    generators, watch = SavedGenerators(known.generators), Watch(known.settings)
    try:
        watch.start()
        generators.restore(rewind=True)  # setting one renews cuDNN's dropout state, as it does for each later run
        kept_code.hide(watch)
        reset_dynamo()
        torch.clear_autocast_cache()  # or a run would use the weights that an earlier one had cast
        with contextlib.ExitStack() as stack:
            for patch in patch_config(_CONFIG | (_TO_KEEP_GRAPHS if keeps_graphs else {})):
                stack.enter_context(patch)
            yield
    finally:
        watch.stop()
        restored = watch.restore(_NOT_UNDONE)
        restored.add(generators.restore(rewind=True))
        torch.clear_autocast_cache()
        kept_code.show(watch)
        reset_dynamo()
        checkpoint.restore()
        if on_leaks:
            on_leaks([leak for leak in restored.leaks if leak.restored])  # the test's scope finds the others
        if restored.errors:
            raise restored.errors[0]
