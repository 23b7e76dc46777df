"""A block whose comparisons say what they have seen, and take some defaults, however its code calls them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from ..._base.blocks import Manager
from ..recording import kernels
from .closeness import relative_error
from .floats import flat_values
from .outcome import Outcome


@dataclasses.dataclass
class Watch:
    #: For a comparison that is given no ``vary``.
    vary: Sequence[str] | None = None
    #: Whether the given inputs are of our making, so that numbers for which eager has no one answer are excused.
    has_our_inputs: bool = False
    #: The kernels of torch's that the compiled or exported side has run.
    eager_kernels: kernels.Kernels = dataclasses.field(default_factory=kernels.Kernels)
    has_compared: bool = False
    #: The largest relative error of an output of floats in a given call.
    worst_error: float | None = None

    def note(self, actual: Outcome, eager: Outcome) -> None:
        self.has_compared = True
        for path, entry in eager.entries.items():
            if entry.kind == "values" and path in actual.entries:
                got, wanted = flat_values(actual.entries[path].value), flat_values(entry.value)
                if got is not None and wanted is not None and got.shape == wanted.shape:
                    self.worst_error = max(self.worst_error or 0.0, relative_error(got, wanted))


_watches: list[Watch | None] = [None]


@contextlib.contextmanager
def watched_by(watch: Watch | None) -> Iterator[None]:
    _watches.append(watch)
    try:
        yield
    finally:
        _watches.pop()


def current_watch() -> Watch | None:
    return _watches[-1]


def around_compared_call() -> Manager:
    watch = current_watch()
    if watch and kernels.PROFILING.works and not kernels.is_profiling():
        return watch.eager_kernels
    return contextlib.nullcontext()
