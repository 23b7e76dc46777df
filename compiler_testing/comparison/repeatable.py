"""Running the user's code from a known start, and leaving no trace."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from .._compat import patch_config
from ..state.names import named
from ..state.probes import catalogue, kept_code
from ..state.probes.compiled import reset_dynamo
from ..state.probes.saved_generators import SavedGenerators
from ..state.watch import Watch
from .checkpoint import Checkpoint

# A library may set these up on first use, and nobody would be told that it was undone. An export needs the last.
_NOT_UNDONE = named(
    ("os.environ", "sys.modules", "monkeypatches of torch", "default process group", "Triton's kernel table")
)
_CONFIG = {"torch._inductor.config.fallback_random": True}
_TO_KEEP_GRAPHS = {"torch._functorch.config.donated_buffer": False}


@contextlib.contextmanager
def repeatable(checkpoint: Checkpoint, keeps_graphs: bool = False) -> Iterator[None]:
    """Compile from nothing, with eager's random numbers, and leave everything as it was found."""
    known = catalogue()
    generators, watch = SavedGenerators(known.generators), Watch(known.settings)
    try:
        watch.start()
        kept_code.hide(watch)
        reset_dynamo()
        with contextlib.ExitStack() as stack:
            for patch in patch_config(_CONFIG | (_TO_KEEP_GRAPHS if keeps_graphs else {})):
                stack.enter_context(patch)
            yield
    finally:
        watch.stop()
        errors = watch.restore(_NOT_UNDONE).errors + generators.restore(rewind=True).errors
        kept_code.show(watch)
        reset_dynamo()
        checkpoint.restore()
        if errors:
            raise errors[0]
