"""The child process of a trial. It reads a job from its folder, and writes events there, one a line.

A job has ``runner`` ("unittest" or "pytest"), ``targets`` and ``mode``:

- "run" only runs the tests;
- "survey" also notes what each one changes and compiles, and restores nothing;
- "leaks" isolates them, and reports the leaks.

With ``tests`` it runs just those, as found in ``suite``, and it stops after ``until``.
If ``compiles`` is false, it saves the time that setting up the kernel store takes.
torch is not imported before the tests are, unless the mode needs it and ``torch_last`` is not set.
"""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import json
import os
import random
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .. import _twister
from .._audience import Audience
from .._findings import Finding

JOB, EVENTS, OUTPUT = "job.json", "events.jsonl", "output.txt"


class Session(Audience):
    """What the two runners share: the job, the way back to the parent, and the watching of state."""

    on_leak, shows_leaks = "warn", True  # once it takes over, for the ``leaks`` command

    def __init__(self, folder: str) -> None:
        super().__init__()
        self.folder = folder
        self.job: dict[str, Any] = json.loads(Path(folder, JOB).read_text())
        self.mode: str = self.job["mode"]
        self._events = os.open(Path(folder, EVENTS), os.O_WRONLY | os.O_APPEND)
        self._pid = os.getpid()
        self._observer: Any = None
        self._shared_cache = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
        # Whatever else happens, no two trials share graph caches.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(folder, "inductor")
        self._environment = dict(os.environ)

    def send(self, **event: Any) -> None:
        if os.getpid() == self._pid:  # not from a process that a test forked
            os.write(self._events, json.dumps(event).encode() + b"\n")

    def output(self) -> str:
        sys.stdout.flush()
        sys.stderr.flush()
        return Path(self.folder, OUTPUT).read_text(errors="replace")

    def hear_leaks(self, findings: Sequence[Finding]) -> None:
        if findings:
            self.send(leaks=list(map(dataclasses.asdict, findings)))

    @contextlib.contextmanager
    def importing(self, module: str, owner: str) -> Iterator[None]:
        """Note the settings that a test module changes at its top level."""
        if self.mode == "run" or self.job.get("torch_last"):
            yield
            return
        from ..state.probes import catalogue
        from ..state.report import as_finding
        from ..state.watch import watch_import

        finish = watch_import(catalogue().settings, module)
        try:
            yield
        finally:
            self.hear_leaks([as_finding(owner, "import", leak) for leak in finish()])

    def loaded(self, tests: list[str], **details: Any) -> None:
        if "tests" not in self.job and not self.job.get("torch_last"):
            from ..state.probes.environment import is_torch_variable

            # torch reads its variables on import, and we imported it before the suite could set them.
            if any(is_torch_variable(name) for name, _ in os.environ.items() ^ self._environment.items()):
                self.send(loaded={"tests": tests, "torch_last": True})
                self.send(finished=True)
                os._exit(0)
        if "torch" in sys.modules and self.job.get("compiles", True):
            from ..state.inductor.folder import FolderInUse, home_in

            FolderInUse(store_home=home_in(self._shared_cache)).enter()  # for the kernels that trials do share
        if self.mode == "survey":
            from .observer import Observer

            self._observer = Observer()
        self.send(loaded={"tests": tests, **details})

    def finished(self, test: str, outcome: str, message: str) -> bool:
        """Report a test. Returns whether to stop."""
        if self._observer:
            self.send(test=test, effects=self._observer.since_last())
        self.send(test=test, outcome=outcome, message=message.strip().partition("\n")[0][:300])
        return test == self.job.get("until")


def _reseed() -> None:
    """A new interpreter has its own random seeds; a fork has its parent's."""
    sys.modules["torch"].default_generator.seed()
    _twister.note_unseeded(random.getstate()[1])  # the fork itself has reseeded this one
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.set_bit_generator(numpy_random.MT19937())


def main(folder: str, forked: bool = False) -> None:
    session = Session(folder)
    if forked:
        _reseed()
    sys.path[:] = [os.getcwd(), *(entry for entry in sys.path if entry not in ("", os.getcwd()))]
    try:
        run: Callable[[Session], None] = importlib.import_module(f"{__package__}.run_{session.job['runner']}").run
        run(session)
    except Exception:
        session.send(error=traceback.format_exc())
    session.send(finished=True)
