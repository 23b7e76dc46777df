"""The process of one test, which its parent waits for."""

from __future__ import annotations

import contextlib
import dataclasses
import faulthandler
import functools
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from ..._base.options import OWN_PROCESS_VARIABLE
from ..._base.processes import guardian
from ..._base.processes.child import Child
from ..._base.processes.forking import why_no_fork
from ..._base.processes.system import describe, folder, leave, real_os
from ...isolation import journal
from ...report.runner import current_runner
from ..warm_up import warm_up
from .relay import Inheritance, Relay

_SHOW_STACK = getattr(signal, "SIGRTMAX", None)
_SECONDS_TO_CLEAN_UP = 10  # after Ctrl-C


@dataclasses.dataclass
class _Parent:
    """The parent's state from before any fixture ran, as a new interpreter runs the fixtures again."""

    directory: str
    environment: dict[str, str]
    has_explained: bool = False


@functools.cache
def prepare() -> _Parent:
    parent = _Parent(os.getcwd(), dict(os.environ))
    with journal.begin(journal.SURROUNDINGS):
        guardian.start(folder())
    if not why_no_fork():
        warm_up()
    return parent


@dataclasses.dataclass(frozen=True)
class Stopped:
    """The event that a child sends when it ends by itself. ``error`` is the traceback if an error ended it early."""

    error: str | None = None
    is_interrupt: bool = False
    #: The arguments of ``pytest.exit``.
    exit: tuple[str, int | None] | None = None

    @classmethod
    def by(cls, error: BaseException) -> Stopped:
        return cls("".join(traceback.format_exception(error)), isinstance(error, KeyboardInterrupt))


#: Loads a test in a new interpreter, and runs it. It has to be picklable.
LoadAndRun = Callable[["OwnProcess"], object]


def _in_new_interpreter(path: list[str], inheritance: Inheritance, work: LoadAndRun, child: Child) -> None:
    sys.path[:] = path
    process = OwnProcess(child)
    process.enter(inheritance)
    work(process)
    process.leave()


class OwnProcess:
    """A test's process, as parent and child each see it. In the child, ``send`` reaches the parent's ``events``."""

    def __init__(self, child: Child | None = None) -> None:
        self.child = child or Child(has_group=not real_os.isatty(0))  # a debugger has to be able to read from it
        self.send = self.child.channel.send
        self.stop: Stopped | None = None

    @property
    def is_inside(self) -> bool:
        return self.child.is_inside

    def run(self, anew: Callable[[str], LoadAndRun], variables: dict[str, str], stderr: int | None = None) -> None:
        """Fork, and return at once in the child. In the parent, return when the child has ended.

        If forking is unsafe, ``anew`` is called with the reason and returns the work for a new interpreter.
        ``variables`` and ``stderr`` apply only to that interpreter.
        """
        parent = prepare()
        inheritance = Inheritance.of_this_process(parent.directory)
        with self._waiting():
            if obstacle := self.child.fork():
                self._explain(obstacle)
                work = functools.partial(_in_new_interpreter, list(sys.path), inheritance, anew(obstacle))
                environment = parent.environment | variables | {OWN_PROCESS_VARIABLE: "off"}
                faulthandler.cancel_dump_traceback_later()  # as a fork does, or starting up would count as hanging
                self.child.spawn(work, cwd=parent.directory, env=environment, stderr=stderr)
            elif self.is_inside:
                self.enter(inheritance)

    def _explain(self, obstacle: str) -> None:
        if not prepare().has_explained:
            prepare().has_explained = True
            current_runner().notify(
                f"own_process starts a new interpreter for each test, which takes seconds, because {obstacle}."
            )

    def enter(self, inheritance: Inheritance) -> None:
        """Set this process up as the child."""
        try:
            if not faulthandler.is_enabled():
                faulthandler.enable(2)
            if _SHOW_STACK:
                faulthandler.register(_SHOW_STACK, 2)
            self.relay = Relay(self.send, inheritance, self.child.is_fork)
        except BaseException as error:  # the child must never go on as a second runner
            self.send(Stopped.by(error))
            leave(1)

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        """Wait for the child that the block starts. A timeout or Ctrl-C ends it too."""
        try:
            yield
            self.child.poll(wait=True)
        except KeyboardInterrupt:
            self._interrupt()
            raise
        except BaseException:
            if _SHOW_STACK and self.child.pid:  # show where the child hangs
                self.child.signal(_SHOW_STACK)
                time.sleep(0.2)
            raise
        finally:
            self.child.end()

    def _interrupt(self) -> None:
        """Let the test run its ``finally`` blocks, as it would with no child."""
        if self.child.has_group:  # without a group, the terminal has sent the signal already
            self.child.signal(signal.SIGINT)
        for _ in range(_SECONDS_TO_CLEAN_UP * 100):
            if self.child.pid and self.child.poll() is None:
                time.sleep(0.01)

    def leave(self) -> NoReturn:
        try:
            self.relay.finish()
        finally:
            leave()

    def events(self, *wanted: type) -> list[Any]:
        """List the child's events of the wanted classes, and act on the other events. Call this only once."""
        events = list(self.child.channel.receive())
        self.child.channel.remove()
        for event in events:
            if isinstance(event, Stopped):
                self.stop = event
            elif hasattr(event, "replay"):
                event.replay()
            elif not isinstance(event, wanted):
                current_runner().emit(event)
        return [event for event in events if isinstance(event, wanted)]

    @property
    def ending(self) -> str:
        """The message for a test that has no result."""
        if self.stop and self.stop.error:
            return self.stop.error
        return f"The test's process ended before the test did: {describe(self.child.status or 0)}."
