"""The scopes that the mixins open for a test, where they need more than ``state`` knows."""

from __future__ import annotations

import contextlib
import unittest
from collections.abc import Callable, Iterator
from typing import Any

from ._lifecycle import Bracketed, subtest_id
from ._options import Options
from ._patching import OpenBlocks
from ._torch_classes import around_torchs_fixtures, torchs_root
from .guards.policy import NpuGuardPolicy
from .state.model import Restored
from .state.probes.autograd import GRAD_MODE
from .state.probes.caches import CODE, COUNTERS
from .state.probes.inductor import KERNEL_TABLE
from .state.probes.torchscript import EXECUTOR_OPTIMIZE
from .state.scope import Scope
from .state.shared_code import SharedCode

__unittest = True

_OF_OTHER_MIXINS = (CODE.name, COUNTERS.name, GRAD_MODE.name, EXECUTOR_OPTIMIZE.name)

_shared: dict[type, SharedCode] = {}


def share_code(cls: type[unittest.TestCase], options: Options) -> SharedCode | None:
    """What the tests of a class share until it ends, with ``reuse_compiled``."""
    if not options.reuse_compiled:
        return None
    if cls not in _shared:
        if not issubclass(cls, Bracketed):  # whose class context does this
            cls.addClassCleanup(stop_sharing_code, cls)
        _shared[cls] = SharedCode(options)
    return _shared[cls]


def stop_sharing_code(cls: type) -> None:
    if cls in _shared:
        _shared.pop(cls).close()


class TestScope(Scope):
    """Everything that no other mixin owns. What torch's own ``setUp`` did is not held against the test."""

    __test__ = False

    def __init__(self, test: unittest.TestCase, options: Options, resets_code: bool) -> None:
        shared = share_code(type(test), options)
        is_seeded = getattr(test, "seed", None) is not None
        not_ours = _OF_OTHER_MIXINS if resets_code else (*_OF_OTHER_MIXINS, KERNEL_TABLE.name)
        super().__init__(test.id(), options, not_ours=not_ours, shared=shared, rewind=is_seeded)
        self._class, self._allowed_by_options = type(test), self.allowed
        self._patches: OpenBlocks[None] = OpenBlocks()

    def _enter(self) -> None:
        super()._enter()
        if torchs_root(self._class):
            self._patches.enter(None, lambda: around_torchs_fixtures(self._class, self._excuse, self._stop_excusing))

    def _excuse(self, torchs_set_up: Callable[[], Any]) -> Any:
        table = self.watch.table
        before = table.read()
        try:
            return torchs_set_up()
        finally:
            self.allowed += [leak.name for _, leak in table.leaks(before, table.read())]

    def _stop_excusing(self) -> None:
        self.allowed = self._allowed_by_options

    def _leave(self) -> Restored:
        self._patches.leave(None)
        return super()._leave()


class PolicyScope:
    def __init__(self, policy: object) -> None:
        if not isinstance(policy, NpuGuardPolicy):
            raise TypeError(
                f"guard_policy is {policy!r}; set it to None or to an NpuGuardPolicy, "
                "such as NpuGuardPolicy(filter_fn=...)."
            )
        self._activation = policy._activation()

    def open(self) -> None:
        self._activation.open()

    def restore(self) -> Restored:
        self._activation.close_with_inner()
        return Restored()

    release = restore


@contextlib.contextmanager
def isolated_subtest(
    test: unittest.TestCase, subtest: contextlib.AbstractContextManager[Any], options: Options, shared: Any
) -> Iterator[None]:
    """The scope is inside, so that a leak is a failure of that subtest."""
    with subtest, Scope(subtest_id(test), options, shared=shared):
        yield
