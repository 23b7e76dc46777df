"""The child process of a trial: its job, the way back to the parent, and what the two runners share.

torch is not imported before the tests are, unless the mode needs it and the suite allows it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import os
import pickle
import random
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from ..._base import twister
from ..._base.baseline import ACCEPT_VARIABLE
from ..._base.findings import Finding
from ..._base.runner import current_runner
from ...processes.channel import Channel
from ...processes.forking import CannotFork, why_fork_was_bad, why_no_fork
from ...processes.process import Process, describe, flush, leave
from .. import protocol
from ..protocol import Mode, Test
from .hooks import TrialHooks

T = TypeVar("T")

_HOOKS = {
    Mode.OBSERVE: "observers.Observer",
    Mode.INSPECT: "observers.Inspector",
    Mode.LEAKS: "observers.ImportObserver",
    Mode.LOCATE: "locator.Locator",
}
_TAG_VARIABLE = "TORCH_COMPILE_CACHE_KEY_TAG"
_NOT_THE_SUITES = ("TORCHINDUCTOR_CACHE_DIR", _TAG_VARIABLE)  # torch writes the first, and we the second
_MAX_MESSAGE = 300
_BAD_FORK = 97  # the exit status of a fork that cannot use an accelerator


class Session:
    def __init__(self, folder: str) -> None:
        self.folder, self.directory = folder, os.getcwd()
        self.job: protocol.Job = pickle.loads(Path(folder, protocol.JOB).read_bytes())
        self.isolates = self.job.mode in (Mode.LEAKS, Mode.LOCATE)
        self.channel = Channel(os.path.join(folder, protocol.EVENTS))
        self.send = self.channel.send
        self.hooks = TrialHooks(self.job, self.send)
        self.last_test: str | None = None
        self._for_good, self._has_own_folder = contextlib.ExitStack(), False
        if self.job.mode is not Mode.LEAKS:
            os.environ[ACCEPT_VARIABLE] = "0"
        #: The names of what test modules have set, which the plugin may have undone since.
        self.top_level_settings: list[str] = []
        self._use_own_graph_caches()
        self._environment = dict(os.environ)

    def start_watching(self) -> None:
        if self.job.mode in _HOOKS and type(self.hooks) is TrialHooks:
            module, _, name = _HOOKS[self.job.mode].partition(".")
            self.hooks = getattr(importlib.import_module(f".{module}", __package__), name)(self.job, self.send)

    def output(self) -> str:
        flush()
        return Path(self.folder, protocol.OUTPUT).read_text(errors="replace")

    def leaked(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self.send(protocol.Leaked(self.hooks.located(finding), self.last_test))

    @contextlib.contextmanager
    def importing(self, module: str, owner: str) -> Iterator[None]:
        with self.hooks.importing(module, owner) as findings:
            yield
        self.leaked(findings)

    def _sets_torchs_variables(self) -> bool:
        """Whether the suite sets variables that torch reads on import, although we have imported torch before it."""
        if self.job.tests is not None or self.job.invocation.torch_last or "torch" not in sys.modules:
            return False
        from ...state.secrets import is_torch_variable

        changed = {name for name, _ in os.environ.items() ^ self._environment.items()}
        changed |= {name.removeprefix("os.environ['").removesuffix("']") for name in self.top_level_settings}
        return any(map(is_torch_variable, changed.difference(_NOT_THE_SUITES)))

    def _use_own_graph_caches(self) -> None:
        """Start with empty graph caches, so that no trial is served the graphs of another."""
        if "torch._dynamo" in sys.modules:
            from ...state.compiled import graph_caches

            self._for_good.enter_context(graph_caches.redirected())
            graph_caches.empty()
            self._has_own_folder = True
        else:  # torch reads this when the suite imports it
            os.environ[_TAG_VARIABLE] = f"compiler_testing-{os.urandom(8).hex()}"

    def loaded(self, tests: Iterable[Test], invocation: protocol.Invocation) -> None:
        """Tell the parent which tests there are. ``invocation`` is the job's, with what loading has taught about it."""
        for package in invocation.watch_packages:
            from ...state.packages import check_package

            try:
                check_package(package)
            except ValueError as error:
                self.send(protocol.CannotLoad(str(error)))
                self.send(protocol.Finished())
                leave()
        if self._sets_torchs_variables():
            current_runner().on_pause()
            self.send(protocol.Loaded((), dataclasses.replace(invocation, torch_last=True)))
            self.send(protocol.Finished())
            leave()
        self.start_watching()
        if not self._has_own_folder:
            self._use_own_graph_caches()
        self.hooks.loaded()
        self.send(protocol.Loaded(tuple(tests), invocation))

    def up_to_last(self, tests: dict[Test, T]) -> dict[Test, T]:
        """Give the tests to run. The later ones are loaded only for what their modules do on import."""
        labels = [test.label for test in tests]
        count = labels.index(self.job.until) + 1 if self.job.until in labels else len(labels)
        return dict(list(tests.items())[:count])

    def started(self, test: str) -> None:
        self.last_test = test
        self.send(protocol.Started(test))

    def ended(self, test: str, outcome: str, message: str) -> None:
        self.hooks.ended(test)
        self.send(protocol.Ended(test, outcome, first_line(message)))

    def run_each_alone(self, tests: dict[Test, T], run: Callable[[Test, T], object]) -> None:
        if reason := why_no_fork():
            self.send(CannotFork(reason))
            return
        for test, item in tests.items():
            self.send(protocol.Started(test.label))
            process, state = Process(has_group=False), random.getstate()
            if process.fork():
                self._run_alone(functools.partial(run, test, item), state)
            status = process.poll(wait=True)
            if status == _BAD_FORK:
                self.send(CannotFork("an accelerator has been probed"))
                return
            self.send(protocol.Ended(test.label, protocol.CRASHED, describe(status or 0)))  # unless it has a result

    def _run_alone(self, run: Callable[[], object], random_state: Any) -> None:
        try:
            if why_fork_was_bad():
                os._exit(_BAD_FORK)
            self.channel.take_over()
            random.setstate(random_state)
            _renew_unseeded_generators()
            self._use_own_graph_caches()
            run()
        finally:
            leave()


def first_line(message: str) -> str:
    return message.strip().partition("\n")[0][:_MAX_MESSAGE]


def _renew_unseeded_generators() -> None:
    """Give a fork random seeds of its own, as a new interpreter has."""
    if "torch" in sys.modules:
        from ...state.catalogue import TORCH_STATE
        from ...state.generators import SavedGenerators, new_entropy

        SavedGenerators(TORCH_STATE.generators).reseed(new_entropy)
    elif twister.is_unseeded(random.getstate()[1]):
        random.seed()


def main(folder: str, is_fork: bool = False) -> None:
    session = Session(folder)
    if is_fork:
        if reason := why_fork_was_bad():
            session.send(CannotFork(reason))
            return session.send(protocol.Finished())
        twister.note_unseeded(random.getstate()[1])  # the fork itself has reseeded this one
        _renew_unseeded_generators()
    sys.path[:] = [os.getcwd(), *(entry for entry in sys.path if entry not in ("", os.getcwd()))]
    reason = ""
    try:
        if not session.job.invocation.torch_last:
            session.start_watching()
        reason = importlib.import_module(f"{__package__}.run_{session.job.invocation.runner}").run(session)
    except Exception:
        session.send(protocol.CannotLoad(traceback.format_exc()))
    except BaseException as error:
        if not session.last_test:
            session.send(protocol.CannotLoad(traceback.format_exc()))
        reason = repr(error)
    return session.send(protocol.Finished(reason or ""))
