"""The one scope that a test's mixins share, which is closed even if their ``tearDown`` is never called."""

from __future__ import annotations

import contextlib
import unittest
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..._base.options import Options, isolates_itself
from ...checks.guards.policy import NpuGuardPolicy
from ...isolation import journal
from ...isolation.catalogue import ALL_TABLES, DYNAMO_CODE, SHARED_CODE, TORCH_STATE
from ...isolation.journal import SURROUNDINGS
from ...isolation.names import check_names
from ...isolation.objects.models import models_of_class
from ...isolation.reporting import Reporting
from ...isolation.row import Restored
from ...isolation.scope import OwnerScope, open_scopes
from ...isolation.table import Table
from ...report.findings import Finding
from ...report.runner import current_runner
from .bracket import (
    cleanups_will_run,
    explaining_failure,
    is_bracketed,
    is_rank,
    pending_cleanups,
    starts,
    teardown_is_postponed,
)
from .ranks import Ranks
from .torch_classes import RankKind, excusing_torchs_fixtures, kind_of_ranks

__unittest = True

_scopes: dict[int, MixinScope] = {}  # by id, as test cases compare equal by name
_sharing: dict[type, OwnerScope] = {}


def scope_of(test: unittest.TestCase) -> MixinScope:
    """Return the scope of a running test. A new one does nothing until a mixin adds to it."""
    return _scopes.get(id(test)) or MixinScope(test)


class MixinScope(OwnerScope):
    """The scope of a test with mixins. Each mixin adds its part in ``setUp``, and releases it in ``tearDown``."""

    def __init__(self, test: unittest.TestCase) -> None:
        options = check_names(current_runner().options_for(test), *(scope.options for scope in open_scopes()))
        super().__init__(test.id(), options, seed=getattr(test, "seed", None))
        if kind_of_ranks(type(test)) is RankKind.THREADS:  # some releases turn this off as the threads start
            self.allowed += ["autograd multithreading"]
        self._of_ranks: list[Finding] = []
        self._test: Any = test
        self._knows_outcome = is_bracketed(test)  # a lone mixin is not told of a failure or a skip
        self._parts: set[object] = set()  # the parts that no mixin has released yet
        self._policy = contextlib.ExitStack()

    @property
    def has_shown_all(self) -> bool:
        return super().has_shown_all and self._knows_outcome

    def _add(self, part: object) -> None:
        if id(self._test) not in _scopes:
            _scopes[id(self._test)] = self
            self._test.addCleanup(_clean_up, self._test)
            if kind_of_ranks(type(self._test)) and not is_rank(self._test):
                self._on_close.callback(self._take_findings, Ranks(self._test, self.options))
        self._parts.add(part)

    def _take_findings(self, ranks: Ranks) -> None:
        found = [found for found in ranks.close() if found.state not in self.allowed and found.state not in self.kept]
        self._of_ranks += [replace(leak, owner=self.name) for leak in found]

    def findings(self, restored: Restored, elsewhere: Sequence[Finding] = ()) -> list[Finding]:
        return super().findings(restored, self._of_ranks)

    def save(self, table: Table) -> None:
        self._add(table)
        if table is TORCH_STATE:
            self._on_close.enter_context(excusing_torchs_fixtures(type(self._test), self))
        super().save(table)
        if id(self._test) in starts:  # a test that ends as it began has no leak, whatever its mixin has seen
            self._start, generators = starts[id(self._test)]
            generators.hand_over(list(self.generators), self.generators)
        if table is TORCH_STATE:
            self.watch_models(models_of_class(type(self._test)))

    def clear(self, table: Table) -> None:
        if table in ALL_TABLES:  # the user's tables go with TORCH_STATE
            self._add(table)
        if self.shares_code and table in (DYNAMO_CODE, TORCH_STATE):
            _share_code(type(self._test), self.options)
        super().clear(table)

    def activate(self, policy: object) -> None:
        """Keep a guard policy active, as part of the test's surroundings rather than as a change by the test."""
        if not isinstance(policy, NpuGuardPolicy):
            raise TypeError(
                f"guard_policy is {policy!r}; set it to None or to an NpuGuardPolicy, "
                "such as NpuGuardPolicy(filter_fn=...)."
            )
        self._add(NpuGuardPolicy)
        self._on_close.callback(self._close_policy)
        with journal.begin(SURROUNDINGS):
            self._policy.enter_context(policy._activation())

    def _close_policy(self) -> None:
        with journal.begin(SURROUNDINGS):
            self._policy.close()

    def deactivate(self) -> None:
        self.restore(NpuGuardPolicy)

    def restore(self, part: object) -> None:
        """Release a mixin's part. Rows depend on each other, so all are restored when the last part is released."""
        if part not in self._parts:  # the mixin's setUp was skipped
            return
        self._parts.remove(part)
        if self._parts or any(function is not _clean_up for function, _, _ in pending_cleanups(self._test)):
            return  # other cleanups may yet tidy up, and ours follows them
        if is_bracketed(self._test) or not cleanups_will_run(self._test):
            return self.close()
        self.restore_all()  # more of a lone mixin's tearDown may follow, so the cleanup looks once more
        self._close_policy()

    def close(self, failing: bool = False, reporting: Reporting | None = None) -> None:
        test, self._test = self._test, None
        _scopes.pop(id(test), None)
        super().close(failing, reporting)


def _clean_up(test: unittest.TestCase) -> None:
    """Close a test's scope. Unlike a bound method, this can be pickled and copied with the test."""
    if id(test) in _scopes and (is_bracketed(test) or not teardown_is_postponed(test)):
        _scopes[id(test)].close()


def _share_code(cls: type[unittest.TestCase], options: Options) -> None:
    """Empty the compile caches now and when the class ends, unless the class's own scope does so."""
    if not isolates_itself(cls) and cls not in _sharing:
        _sharing[cls] = OwnerScope(cls.__qualname__, options, "class")
        cls.addClassCleanup(lambda: _sharing.pop(cls).close())
        _sharing[cls].clear(SHARED_CODE)


@contextlib.contextmanager
def explained_subtest(test: unittest.TestCase, subtest: Any) -> Iterator[None]:
    """Run a subtest and add the notes to its failure, which never reaches the bracket."""
    __tracebackhide__ = True
    with subtest, explaining_failure(test):
        yield


@contextlib.contextmanager
def isolated_subtest(subtest: Any, name: Callable[[], str], options: Options) -> Iterator[None]:
    """Run a subtest with a scope inside it, so that a leak is a failure of that subtest.

    The generators go on from one subtest to the next, or each round of a loop would draw the same inputs.
    """
    __tracebackhide__ = True
    options = options.overridden(keep_state=[row.name for row in TORCH_STATE.generators])
    with subtest, OwnerScope(name(), options, is_block=True):
        yield
