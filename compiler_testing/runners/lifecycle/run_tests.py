"""``run_tests``, for the ``__main__`` block of a test file."""

from __future__ import annotations

import importlib
import sys
import unittest
from collections.abc import Sequence
from typing import Any

import torch

_DEVICES = ("cuda", "npu", "xpu", "mps", "mtia")


def _unmet(need: str) -> str | None:
    try:
        if need not in _DEVICES:
            importlib.import_module(need)
            return None
        if need == "npu" and not hasattr(torch, need):
            importlib.import_module("torch_npu")
    except ImportError as error:
        return f"needs {need} ({error})"
    return None if hasattr(torch, need) and getattr(torch, need).is_available() else f"needs a {need} device"


def run_tests(needs: str | Sequence[str] = ()) -> None:
    """Run the tests of ``__main__``, or report them all as skipped if something in ``needs`` is missing.

    It stands in for ``unittest.main()`` in a file that only some machines can run. A need is ``"cuda"``,
    ``"npu"``, ``"xpu"``, ``"mps"``, ``"mtia"`` or the name of a module.

    >>> if __name__ == "__main__":
    ...     run_tests(needs=["cuda", "triton"])
    """
    reason = "; ".join(filter(None, map(_unmet, [needs] if isinstance(needs, str) else needs)))

    class Program(unittest.TestProgram):
        def runTests(self) -> None:
            if reason:
                print(f"Skipping all tests: {reason}", file=sys.stderr)
                self.test = _Skipped([self.test], reason)  # type: ignore[has-type]
            super().runTests()

    Program()


class _Skipped(unittest.TestSuite):
    """Reports each test as skipped, and runs no fixture, as even ``setUpModule`` may use what is missing."""

    def __init__(self, tests: Any, reason: str) -> None:
        super().__init__(tests)
        self._reason = reason

    def run(self, result: Any, debug: bool = False) -> Any:
        for test in self:
            if isinstance(test, unittest.BaseTestSuite):
                _Skipped(test, self._reason).run(result)
            else:
                result.startTest(test)
                result.addSkip(test, self._reason)
                result.stopTest(test)
        return result
