"""Ranks: the processes or threads in which torch's distributed test classes run a test's body.

Each rank makes a test case of its own and calls the test method, with no ``setUp``. So that method is wrapped, and runs
the mixins. Their findings go through a file to the parent's scope, which reports them as the test's.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import logging
import os
import traceback
import unittest
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ..._base.gate import patched_config
from ..._base.options import Options, attributes_of
from ..._base.processes.channel import Channel
from ..._base.processes.system import folder, real_os
from ...isolation.catalogue import OF_A_THREAD
from ...isolation.reporting import as_finding
from ...isolation.rows.process import RANKS_VARIABLE
from ...isolation.table import leaks
from ...report.events import Sink
from ...report.findings import Finding
from ...report.runner import Runner, current_runner
from .torch_classes import RankKind, excusing_start_of_ranks, fixtures_turn, kind_of_ranks

__unittest = True

# Each rank sets these to find the others, and torch destroys the group when the rank ends.
_RENDEZVOUS = [f"os.environ['{name}']" for name in ("MASTER_ADDR", "MASTER_PORT", "RANK", "LOCAL_RANK", "WORLD_SIZE")]
_GROUP = "default process group"

#: Runs a test's mixins around a block.
Mixins = Callable[[Any], contextlib.AbstractContextManager[object]]


class _FromRank(NamedTuple):
    rank: int
    event: object


class _Settings(NamedTuple):
    """What a rank has to know of its parent."""

    options: Options
    attributes: dict[str, Any]


def _path(directory: str, test: Any) -> str:
    """Return the path of a test's channel, whichever name the test's module has in this process."""
    name = f"{type(test).__qualname__}.{test._testMethodName}"
    return f"{directory}{os.sep}ranks-{hashlib.sha256(ascii(name).encode()).hexdigest()[:16]}"


@contextlib.contextmanager
def _shared_folder() -> Iterator[str]:
    """Yield the folder that ranks started in the block will find. A folder that their class chose is reused."""
    if directory := real_os.environ.get(RANKS_VARIABLE):
        yield directory
        return
    real_os.environ[RANKS_VARIABLE] = folder()
    try:
        yield folder()
    finally:
        real_os.environ.pop(RANKS_VARIABLE, None)


def prepare_class(cls: type[unittest.TestCase]) -> None:
    """Prepare for ranks that last for a whole class. Some releases start them in ``setUpClass``."""
    if kind_of_ranks(cls) is RankKind.FOR_A_CLASS:
        stack = contextlib.ExitStack()
        cls.addClassCleanup(stack.close)
        stack.enter_context(_shared_folder())
        stack.enter_context(excusing_start_of_ranks(cls))


class Ranks:
    """The parent's end of the channel to one test's ranks. It must exist before the ranks receive the test."""

    def __init__(self, test: unittest.TestCase, options: Options) -> None:
        self._stack = contextlib.ExitStack()
        self._channel = Channel(_path(self._stack.enter_context(_shared_folder()), test))
        self._channel.send(_Settings(dataclasses.replace(options, extra_state=()), current_runner().inheritance()))

    def close(self) -> list[Finding]:
        """List the ranks' leaks, merging equal leaks of several ranks, and pass on the ranks' other events."""
        events = [event for event in self._channel.receive() if isinstance(event, _FromRank)]
        self._channel.remove()
        self._stack.close()
        ranks: dict[Finding, set[int]] = {}
        for rank, event in sorted(events, key=lambda event: event.rank):
            if isinstance(event, Finding) and not event.where:  # a located finding is an earlier test's registration
                ranks.setdefault(dataclasses.replace(event, owner=""), set()).add(rank)
            else:
                current_runner().emit(event)
        return [dataclasses.replace(found, ranks=tuple(sorted(own))) for found, own in ranks.items()]


class _RanksRunner(Runner):
    """A rank's runner, which takes the options of the parent's test and leaves every verdict to the parent."""

    baseline, is_accepting = None, False

    def __init__(self, test: Any, settings: _Settings, sink: Sink) -> None:
        super().__init__(sink, **settings.attributes)
        self._test, self._options = test, settings.options

    def options_for(self, test: Any) -> Options:
        if test is not self._test:
            return super().options_for(test)
        options = dataclasses.replace(self._options, baseline=None, on_leak="warn")
        options = options.overridden(extra_state=attributes_of(test).get("extra_state"), allowed_leaks=_RENDEZVOUS)
        return options.overridden(keep_state=_GROUP) if kind_of_ranks(type(test)) is RankKind.FOR_A_TEST else options

    def warn(self, findings: Sequence[Finding]) -> None:
        super().warn([found for found in findings if found.where])  # the parent warns of the rest, once for all ranks


def _clean_up(test: Any) -> None:
    """Run the cleanups that the test's body has added. torch never runs them, so an error must not fail the test."""
    while test._cleanups:
        function, args, kwargs = test._cleanups.pop()
        try:
            function(*args, **kwargs)
        except Exception:
            message = f"A cleanup of {test.id()} has failed on rank {test.rank}:\n{traceback.format_exc()}"
            current_runner().tell(logging.WARNING, message)


@contextlib.contextmanager
def _watching_this_thread(send: Sink) -> Iterator[None]:
    """Report leaks of the state that belongs to this thread. The parent's scope watches all other state."""
    with fixtures_turn:  # wait for torch's setUp, whose changes are excused
        before = OF_A_THREAD.read()
    try:
        yield
    finally:
        for _, leak in leaks(before, OF_A_THREAD.read()):
            send(as_finding("", "test", leak))


def _run_body(test: Any, mixins: Mixins, body: Callable[[], Any]) -> Any:
    directory = real_os.environ.get(RANKS_VARIABLE)
    with contextlib.ExitStack() as stack:
        channel = Channel(_path(directory or folder(), test))
        stack.callback(channel.close)
        settings = next(channel.receive(), None)

        def send(event: object) -> None:
            channel.send(_FromRank(test.rank, event))

        stack.enter_context(patched_config(getattr(test, "_compiler_testing_config", {})))
        if kind_of_ranks(type(test)) is RankKind.THREADS:
            stack.enter_context(_watching_this_thread(send))
        else:
            if isinstance(settings, _Settings):  # or the parent has no scope, and the rank reports by itself
                stack.callback(_RanksRunner(test, settings, send).take_over())
            stack.enter_context(mixins(test))
        stack.callback(_clean_up, test)
        return body()


def wrap_test_method(test: Any, name: str, mixins: Mixins) -> None:
    """Wrap a new test case's method in the mixins. torch's own wrapper goes around ours, and calls it in a rank."""
    if not (kind_of_ranks(type(test)) and hasattr(test, name)):
        return
    method = getattr(test, name)

    @functools.wraps(method)
    def in_rank(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        body = functools.partial(method, *args, **kwargs)
        is_simulated = test._outcome is not None  # some classes of torch's play all ranks in the runner's own test
        return body() if is_simulated else _run_body(test, mixins, body)

    vars(test)[name] = in_rank
