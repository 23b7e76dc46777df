"""The assertions as methods of a test case."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import expecttest

from ..comparison.closeness import check_tolerances
from . import counts
from .equality import holds_tensor, why_not_equal
from .parity import assert_matches_eager
from .snapshots import graph_text, munge

__unittest = True

_CLOSENESS = {"rtol", "atol", "equal_nan", "check_device", "check_dtype", "check_layout", "check_stride"}


def _closeness(first: Any, second: Any, options: dict[str, Any]) -> dict[str, Any] | None:
    """The options for ``assert_close``, or None if the comparison is not ours to make."""
    if not options.keys() <= _CLOSENESS:  # such as exact_dtype, for torch's class further along
        return None
    options = {"rtol": None, "atol": None} | options
    check_tolerances(options["rtol"], options["atol"])
    asked = any(value is not None for value in options.values())
    return options if asked or holds_tensor(first) or holds_tensor(second) else None


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value is not None}


class CompileAssertions(expecttest.TestCase):
    def assertEqual(self, first: Any, second: Any, msg: Any = None, **options: Any) -> None:
        """Uses ``torch.testing.assert_close`` if either side holds a tensor, or given ``atol`` or ``rtol``."""
        if (closeness := _closeness(first, second, options)) is None:
            super().assertEqual(first, second, msg, **_given(options))
        elif difference := why_not_equal(first, second, **closeness):
            self.fail(msg(difference) if callable(msg) else self._formatMessage(msg, difference))

    def assertNotEqual(self, first: Any, second: Any, msg: Any = None, **options: Any) -> None:
        """The opposite of ``assertEqual``."""
        if (closeness := _closeness(first, second, options)) is None:
            super().assertNotEqual(first, second, msg, **_given(options))
        elif not why_not_equal(first, second, **closeness):
            self.fail(self._formatMessage(msg, f"{first!r} is close to {second!r}"))

    def assertNoRecompile(self) -> counts.Assertion:
        return counts.assert_no_recompile()

    def assertRecompileCount(self, n: int) -> counts.Assertion:
        return counts.assert_recompile_count(n)

    def assertGraphBreakCount(self, n: int, ignore: str | re.Pattern[str] | None = None) -> counts.Assertion:
        return counts.assert_graph_break_count(n, ignore)

    def assertCompiles(self) -> counts.Assertion:
        return counts.assert_compiles()

    def assertMatchesEager(
        self, fn: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        assert_matches_eager(fn, args, kwargs, **options)

    def assertExpectedGraph(self, fn: Any, args: tuple[Any, ...], expect: str, *, skip: int = 0) -> None:
        self.assertExpectedInline(graph_text(fn, args), expect, skip=skip + 1)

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
        """``callable`` raises ``exc_type``, whose message, less paths and line numbers, equals ``expect``."""
        try:
            callable()
        except exc_type as error:
            text = munge(str(error), sys._getframe(skip + 1).f_code.co_filename, suppress_suffix)
        else:
            self.fail(f"Did not raise {getattr(exc_type, '__name__', exc_type)} when expected to")
        self.assertExpectedInline(post_munge(text) if post_munge else text, expect, skip=skip + 1)
