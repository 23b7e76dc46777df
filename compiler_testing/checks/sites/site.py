"""What a search has established, and the limit on its time."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import signal
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator

from ..._base.origin import LIBRARIES, Origin, origin
from .reproducer import Reproducer

#: A search may take this many seconds, or this many times as long as the check that failed, whichever is more.
SECONDS, TIMES_THE_CHECK = 60.0, 10.0

_STAGES = {
    "dynamo": "in Dynamo",
    "aot_autograd": "in AOTAutograd",
    "backend": "in the backend",
    "export": "in the export",
    "through": "in what through= made of the export",
}
_ALARM = getattr(signal, "SIGRTMIN", None)  # SIGALRM may be pytest-timeout's
_pauses: list[None] = []


@dataclasses.dataclass(frozen=True)
class Site:
    """Where a comparison with eager has gone wrong. Each attribute is None unless a run has shown it.

    >>> def wrong_cos(graph, example_inputs):
    ...     for node in graph.graph.find_nodes(op="call_method", target="cos"):
    ...         node.target = "cosh"
    ...     graph.recompile()
    ...     return graph
    >>> try:
    ...     assert_matches_eager(lambda x: x.sin().cos().exp(), (torch.ones(2),), backend=wrong_cos)
    ... except ParityError as error:
    ...     print(error.site.stage, error.site.op)
    backend cos
    """

    #: ``"dynamo"``, ``"aot_autograd"`` or ``"backend"``, and for an export ``"export"`` or ``"through"``.
    stage: str | None = None
    #: The operator. If it goes wrong only when compiled with others, this lists them all, with commas between.
    op: str | None = None
    #: The module that calls the operator, or the last of several, as ``named_modules()`` names it.
    module: str | None = None
    #: The innermost file that calls it and is not torch's.
    file: str | None = None
    #: The line in that file.
    line: int | None = None
    #: For a backend behind AOTAutograd, the ATen operator that it gets wrong, with its inputs' dtypes, shapes and
    #: strides. It may be one of the backward pass. Several that go wrong only together have semicolons between.
    kernel: str | None = dataclasses.field(default=None, compare=False)

    def __str__(self) -> str:
        parts = [f"It goes wrong {_STAGES[self.stage]}" if self.stage else "It goes wrong"]
        parts += [f"at {self.op}"] if self.op else []
        parts += [f"in module {self.module}"] if self.module else []
        parts += [f"on {self.file}:{self.line}"] if self.file else []
        return ", ".join(parts) + "."


class OutOfTime(BaseException):
    """Not an ``Exception``, or it would pass for an error of the code that is being compared."""


class Search:
    """One search. It keeps what it has established so far, as it may be cut short."""

    def __init__(self, seconds_of_check: float) -> None:
        self.site: Site | None = None
        #: Further lines for the failure's message.
        self.notes: list[str] = []
        #: The smallest graph that has been shown to fail by itself.
        self.reproducer: Reproducer | None = None
        self._seconds = max(SECONDS, TIMES_THE_CHECK * seconds_of_check)
        self._deadline = time.monotonic() + self._seconds

    def check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise OutOfTime

    @contextlib.contextmanager
    def _interrupting(self) -> Iterator[None]:
        """Interrupt even a backend that hangs, where a signal can do that."""
        if _ALARM is None or threading.current_thread() is not threading.main_thread():
            yield
            return
        timer = threading.Timer(self._seconds + 0.1, signal.pthread_kill, (threading.get_ident(), _ALARM))
        earlier = signal.signal(_ALARM, lambda *_: self.check_time())
        try:
            timer.start()
            yield
        finally:
            timer.cancel()
            timer.join()
            signal.signal(_ALARM, earlier)

    def run(self, find: Callable[[Search], None]) -> None:
        """Search. Whatever goes wrong, short of Ctrl-C, becomes a note, so that it hides no failure."""
        try:
            # The first run has given the warnings. FX prints each error of a stretch.
            with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()), paused(), self._interrupting():
                warnings.simplefilter("ignore")
                find(self)
        except OutOfTime:
            self.notes.append(f"The search for the site was stopped after {self._seconds:.0f} s.")
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            self.notes.append(f"The search for the site was stopped by {error!r:.200}.")

    def lines(self) -> list[str]:
        return [str(self.site), *self.notes] if self.site else self.notes


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Let no failure look for its site during a block."""
    _pauses.append(None)
    try:
        yield
    finally:
        _pauses.pop()


def is_paused() -> bool:
    return bool(_pauses)


def users_lines(error: BaseException) -> list[tuple[str, int]]:
    """Find the innermost line of an error that is not torch's, and if that is a dependency's, the user's own too."""
    frames = [*traceback.extract_tb(error.__traceback__), *(getattr(error, "real_stack", None) or ())]
    places = [(frame.filename, frame.lineno or 0) for frame in reversed(frames) if not frame.filename.startswith("<")]
    innermost = [place for place in places if origin(place[0]) in LIBRARIES][:1]
    return list(dict.fromkeys(innermost + [place for place in places if origin(place[0]) is Origin.USER][:1]))
