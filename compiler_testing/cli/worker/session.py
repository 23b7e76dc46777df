"""The child process of a trial: its job, the way back to the parent, and what the two runners share.

torch is not imported before the tests are, unless the mode needs it and the suite allows it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import os
import random
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NoReturn, TypeVar

from ..._base import twister
from ..._base.processes.child import Child
from ..._base.processes.open_files import redirect_output
from ..._base.processes.system import describe, flush, leave
from ..._base.secrets import masked
from ...report.baseline import ACCEPT_VARIABLE
from ...report.events import CRASHED, Ended, first_line
from ...report.findings import Finding
from .. import protocol
from ..protocol import CannotFork, Job, Mode, Test
from .hooks import TrialHooks
from .serving import NewFolders, serve
from .shared_imports import SharedImports

T = TypeVar("T")

_HOOKS = {
    Mode.OBSERVE: "observers.Observer",
    Mode.INSPECT: "observers.Inspector",
    Mode.LEAKS: "observers.ImportObserver",
    Mode.LOCATE: "locator.Locator",
}
_TAG_VARIABLE = "TORCH_COMPILE_CACHE_KEY_TAG"
_NOT_THE_SUITES = ("TORCHINDUCTOR_CACHE_DIR", _TAG_VARIABLE)  # torch writes the first, and we the second
_CUDAS_PREFIXES = ("CUDA_", "CUBLAS", "CUDNN_", "NVIDIA_", "PYTORCH_CUDA_", "TORCH_CUDA_", "TORCH_NCCL_")


class Session:
    def __init__(self, child: Child, job: Job) -> None:
        self.directory = os.getcwd()
        self.last_test: str | None = None
        #: Whether this is a fork of the server. Such a fork leaves the end of the runner's session to the server.
        self.is_served = False
        self._for_good, self._loading = contextlib.ExitStack(), contextlib.ExitStack()
        self._shared: SharedImports | None = None  # the shared imports, until they are known to suit this trial
        self._folders = NewFolders()
        self._take_on(child, job)
        self._environment = dict(os.environ)

    def _take_on(self, child: Child, job: Job) -> None:
        """Begin a job, in a new process or a new fork."""
        self._child, self.job, self.send = child, job, child.channel.send
        self.isolates = job.mode in (Mode.LEAKS, Mode.LOCATE)
        self.hooks = TrialHooks(job, self.send)
        self.folder = f"{child.stem}.files"
        os.mkdir(self.folder)
        redirect_output(f"{child.stem}.output")
        if job.mode not in (Mode.LEAKS, Mode.SURVEY):
            os.environ[ACCEPT_VARIABLE] = "0"
        if child.is_fork:
            _renew_unseeded_generators()
        self._has_own_folder = False
        self._use_own_graph_caches()
        if job.mode in (Mode.SERVE, Mode.EACH_ALONE):
            self._loading.enter_context(self._folders.noting())

    def serve(self, shared: SharedImports, may_extend_path: bool) -> bool:
        """Act as the server. Return True in each fork, which then has its own job, and False when serving ends."""
        with self._loading:
            shared.load(may_extend_path)
        served = serve(self._child, self._folders)
        if served:
            self._shared, self.is_served = shared, True
            self._take_on(*served)
            if not self.job.invocation.torch_last:
                self.start_watching()
        return bool(served)

    def wait_for_turn(self, first: SharedImports, may_extend_path: bool) -> None:
        """Make the imports that the first test module begins with, and wait until no other trial is running."""
        with contextlib.suppress(Exception):  # the module's own import will report it
            first.load(may_extend_path)
        while not os.path.exists(f"{self._child.stem}.go"):
            time.sleep(protocol.POLL_SECONDS)

    def finish(self, event: object) -> NoReturn:
        """Send an event that says why this process ends, and exit."""
        self.send(event)
        self.send(protocol.Finished())
        leave()

    def start_watching(self) -> None:
        if self.job.mode in _HOOKS and type(self.hooks) is TrialHooks:
            module, _, name = _HOOKS[self.job.mode].partition(".")
            self.hooks = getattr(importlib.import_module(f".{module}", __package__), name)(self.job, self.send)

    def output(self) -> str:
        flush()
        return output_of(self._child)

    def emit(self, event: object) -> None:
        """Send an event for the run's report. A leak gets its line if this trial locates leaks."""
        self.send(self.hooks.located(event) if isinstance(event, Finding) else event)

    @contextlib.contextmanager
    def importing(self, module: str, owner: str) -> Iterator[None]:
        if self._shared and (suits := self._shared.suits(module)) is not None:
            self._shared = None
            if not suits:
                self.finish(protocol.Declined())
        with self.hooks.importing(module, owner) as findings:
            yield
        for found in findings:
            self.emit(found)

    def _torchs_variable(self) -> str | None:
        """Return a variable of torch's that the suite has set too late, as we imported torch before the suite."""
        if self.job.tests is not None or self.job.invocation.torch_last or "torch" not in sys.modules:
            return None
        from ..._base.showing import is_torch_variable

        changed = {name for name, _ in os.environ.items() ^ self._environment.items()}
        if not sys.modules["torch"].backends.cuda.is_built():
            changed = {name for name in changed if not name.startswith(_CUDAS_PREFIXES)}
        return min(filter(is_torch_variable, changed.difference(_NOT_THE_SUITES)), default=None)

    def _use_own_graph_caches(self) -> None:
        """Start with empty graph caches, so that no trial is served the graphs of another."""
        if "torch._dynamo" in sys.modules:
            from ...isolation.compiled import graph_caches

            self._for_good.enter_context(graph_caches.redirected())
            graph_caches.empty()
            self._has_own_folder = True
        else:  # torch reads this when the suite imports it
            os.environ[_TAG_VARIABLE] = f"compiler_testing-{os.urandom(8).hex()}"

    def loaded(self, tests: Iterable[Test], invocation: protocol.Invocation) -> None:
        """Tell the parent which tests there are. ``invocation`` is the job's, updated with what loading found."""
        self._loading.close()
        for package in invocation.watch_packages:
            from ...isolation.packages import check_package

            try:
                check_package(package)
            except ValueError as error:
                self.finish(protocol.CannotLoad(str(error)))
        if variable := self._torchs_variable():
            self.finish(protocol.Loaded((), dataclasses.replace(invocation, torch_last=variable)))
        self.start_watching()
        if not self._has_own_folder:
            self._use_own_graph_caches()
        self.hooks.loaded()
        self.send(protocol.Loaded(tuple(tests), invocation))

    def up_to_last(self, tests: dict[Test, T]) -> dict[Test, T]:
        """Return the tests up to the job's last. Later tests are loaded only for their modules' import effects."""
        labels = [test.label for test in tests]
        count = labels.index(self.job.until) + 1 if self.job.until in labels else len(labels)
        return dict(list(tests.items())[:count])

    def started(self, test: str) -> None:
        self.last_test = test
        self.send(protocol.Started(test))

    def ended(self, test: str, outcome: str, message: str) -> None:
        self.hooks.ended(test)
        self.send(Ended(test, outcome, masked(first_line(message))))

    def run_each_alone(self, tests: dict[Test, T], run: Callable[[Test, T], object]) -> None:
        for test, item in tests.items():
            child = Child(has_group=False)
            if obstacle := self._folders.obstacle() or child.fork():
                return self.send(CannotFork(obstacle))
            if child.is_inside:
                child.do(functools.partial(self._run_alone, test, functools.partial(run, test, item)))
            status = child.poll(wait=True)
            child.end()
            child.channel.remove()
            self.send(Ended(test.label, CRASHED, describe(status or 0)))  # ignored if the test has a result already
        return None

    def _run_alone(self, test: Test, run: Callable[[], object], _: Child) -> None:
        self._child.channel.take_over()
        self.send(protocol.Started(test.label))
        _renew_unseeded_generators()
        self._use_own_graph_caches()
        run()


def output_of(child: Child) -> str:
    path = Path(f"{child.stem}.output")
    return path.read_text(errors="replace") if path.exists() else ""


def _renew_unseeded_generators() -> None:
    """Reseed a fork's unseeded generators from new entropy, as in a new interpreter."""
    if "torch" in sys.modules:
        from ...isolation.catalogue import TORCH_STATE
        from ...isolation.generators import SavedGenerators, new_entropy

        SavedGenerators(TORCH_STATE.generators).reseed(new_entropy)
    elif twister.is_unseeded(random.getstate()[1]):
        random.seed()


def main(child: Child, job: Job) -> None:
    for number in [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]:
        signal.signal(number, signal.SIG_DFL)  # a fork has the command's handlers
    session = Session(child, job)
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
