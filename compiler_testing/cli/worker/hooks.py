"""The moments of a run at which a trial may look at torch's state."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from ..._base.findings import Finding
from ..protocol import Job


class TrialHooks:
    """This one does nothing, and needs no torch."""

    def __init__(self, job: Job, send: Callable[[object], None]) -> None:
        self.job, self.send = job, send

    @contextlib.contextmanager
    def importing(self, module: str, owner: str) -> Iterator[list[Finding]]:
        """Around the import of a test module. The list is filled in at the end with the settings that it changed."""
        yield []

    def loaded(self) -> None:
        pass

    def approaching(self, test: str) -> None:
        """What came before has been torn down, and the test's own fixtures are yet to be set up."""

    def setting_up_for_last_test(self) -> contextlib.AbstractContextManager[object]:
        """Around the set-up of a class, a module or a wider fixture that the last test of the job has too."""
        return contextlib.nullcontext()

    def running_body(self) -> contextlib.AbstractContextManager[object]:
        """Around a test without its wider fixtures."""
        return contextlib.nullcontext()

    def ended(self, test: str) -> None:
        pass

    def located(self, finding: Finding) -> Finding:
        return finding
