"""The assertions as methods of a test case."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..recording.recorder import RecordingBlock
from . import counts
from .eager_ops import assert_no_eager_ops
from .equal_methods import EqualityAssertions
from .export import assert_export_matches_eager
from .ops import assert_ops
from .parity import assert_matches_eager
from .snapshots import check_snapshot, graph_text, munge

__unittest = True


class CompileAssertions(EqualityAssertions):
    def assertNoRecompile(self) -> RecordingBlock:
        """Call :func:`assert_no_recompile` as a method."""
        return counts.assert_no_recompile()

    def assertRecompileCount(self, n: int) -> RecordingBlock:
        """Call :func:`assert_recompile_count` as a method."""
        return counts.assert_recompile_count(n)

    def assertMaxCompiles(self, n: int) -> RecordingBlock:
        """Call :func:`assert_max_compiles` as a method."""
        return counts.assert_max_compiles(n)

    def assertGraphBreakCount(self, n: int, ignore: str | re.Pattern[str] | None = None) -> RecordingBlock:
        """Call :func:`assert_graph_break_count` as a method."""
        return counts.assert_graph_break_count(n, ignore)

    def assertCompiles(self) -> RecordingBlock:
        """Call :func:`assert_compiles` as a method."""
        return counts.assert_compiles()

    def assertNoEagerOps(self, allow: Any = ()) -> RecordingBlock:
        """Call :func:`assert_no_eager_ops` as a method."""
        return assert_no_eager_ops(allow)

    def assertOps(self, source: Any, *, has: Any = (), lacks: Any = ()) -> None:
        """Call :func:`assert_ops` as a method."""
        assert_ops(source, has=has, lacks=lacks)

    def assertMatchesEager(
        self, fn: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        """Call :func:`assert_matches_eager` as a method."""
        assert_matches_eager(fn, args, kwargs, **options)

    def assertExportMatchesEager(
        self, model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None, **options: Any
    ) -> torch.export.ExportedProgram:
        """Call :func:`assert_export_matches_eager` as a method."""
        return assert_export_matches_eager(model, args, kwargs, **options)

    def assertExpectedGraph(
        self, fn: Any, args: tuple[Any, ...], expect: str, *, skip: int = 0, **options: Any
    ) -> None:
        """Call :func:`assert_expected_graph` as a method."""
        check_snapshot(expect)
        self.assertExpectedInline(graph_text(fn, args, **options), expect, skip=skip + 1)

    def assertExpectedInlineMunged(
        self,
        exc_type: type[BaseException] | tuple[type[BaseException], ...],
        callable: Callable[[], object],
        expect: str,
        *,
        skip: int = 0,
        suppress_suffix: bool = True,
        post_munge: Callable[[str], str] | None = None,
    ) -> None:
        """Assert that ``callable`` raises ``exc_type`` whose message, less paths and line numbers, is ``expect``."""
        try:
            callable()
        except exc_type as error:
            text = munge(str(error), sys._getframe(skip + 1).f_code.co_filename, suppress_suffix)
        else:
            self.fail(f"Did not raise {getattr(exc_type, '__name__', exc_type)} when expected to")
        self.assertExpectedInline(post_munge(text) if post_munge else text, expect, skip=skip + 1)
