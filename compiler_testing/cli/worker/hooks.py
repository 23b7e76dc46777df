"""The moments of a run at which a trial may look at torch's state."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from ...report.findings import Finding
from ..protocol import Job


class TrialHooks:
    """The hooks of a trial that only runs tests. They do nothing, and need no torch."""

    def __init__(self, job: Job, send: Callable[[object], None]) -> None:
        self.job, self.send = job, send

    @contextlib.contextmanager
    def importing(self, module: str, owner: str) -> Iterator[list[Finding]]:
        """Surround the import of a test module. The yielded list receives the settings that the module changed."""
        yield []

    def loaded(self) -> None:
        pass

    def approaching(self, test: str) -> None:
        """Note that the earlier tests have been torn down, and that this test's own fixtures come next."""

    def setting_up_for_last_test(self) -> contextlib.AbstractContextManager[object]:
        """Surround the set-up of a class, a module or a wider fixture that the last test of the job has too."""
        return contextlib.nullcontext()

    def running_body(self) -> contextlib.AbstractContextManager[object]:
        """Surround a test without its wider fixtures."""
        return contextlib.nullcontext()

    def ended(self, test: str) -> None:
        pass

    def located(self, finding: Finding) -> Finding:
        return finding
