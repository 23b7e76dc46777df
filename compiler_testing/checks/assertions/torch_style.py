"""Assertions and attributes that suites written for torch's test classes expect to find."""

from __future__ import annotations

import contextlib
import re
import unittest
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import expecttest
import torch

from .accepting import accepting_faithfully

__unittest = True

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


class _UnlessInherited:
    """A class attribute that gives way to one of the same name on a later base, such as torch's class."""

    def __init__(self, default: Any) -> None:
        self._default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self._owner, self._name = owner, name

    def __get__(self, instance: Any, cls: type) -> Any:
        own = self._default.__get__(instance, cls) if callable(self._default) else self._default
        return getattr(super(self._owner, cls if instance is None else instance), self._name, own)


def _unless_inherited(default: Any) -> Any:
    return _UnlessInherited(default)


@contextlib.contextmanager
def _every_warning() -> Iterator[list[warnings.WarningMessage]]:
    """Also those that torch's C++ gives only once in a process."""
    always = torch.is_warn_always_enabled()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.set_warn_always(True)
        try:
            yield caught
        finally:
            torch.set_warn_always(always)


def _listing(caught: list[warnings.WarningMessage]) -> str:
    return "".join(f"\n  {warning.category.__name__}: {warning.message}" for warning in caught) or " nothing"


def _trimmed(text: str, ignore_comments: bool, ignore_empty_lines: bool) -> str:
    lines = text.split("\n")
    if ignore_comments:
        lines = [line for line in lines if not line.lstrip().startswith("#")]
    if ignore_empty_lines:
        lines = [line for line in lines if line.strip()]
    return "\n".join(lines)


def with_message(test: unittest.TestCase, msg: Any, standard: str) -> str:
    """Return the text of a failure, by unittest's rule."""
    if not test.longMessage:
        return str(msg or standard)
    return standard if msg is None else f"{standard} : {msg}"


class TorchStyleAssertions(expecttest.TestCase):
    #: Floors for the absolute and the relative tolerance of ``assertEqual`` on tensors.
    precision: Any = _unless_inherited(0.0)
    rel_tol: Any = _unless_inherited(0.0)

    def assertExpectedInline(
        self, actual: Any, expect: str, skip: int = 0, ignore_comments: bool = False, ignore_empty_lines: bool = False
    ) -> None:
        """Assert that ``str(actual)`` equals ``expect``, which ``EXPECTTEST_ACCEPT=1`` rewrites."""
        text = str(actual)
        if not _COLOUR.search(expect):  # a snapshot that has colours is about them
            text = _COLOUR.sub("", text)
        with accepting_faithfully(expect):
            text, expect = (_trimmed(side, ignore_comments, ignore_empty_lines) for side in (text, expect))
            super().assertExpectedInline(text, expect, skip + 1)

    @_unless_inherited
    @contextlib.contextmanager
    def assertWarnsOnceRegex(self, category: type[Warning], regex: str | re.Pattern[str] = "") -> Iterator[None]:
        """Assert that the block gives such a warning, starting as ``regex``, even if torch has given it before."""
        with _every_warning() as caught:
            yield
        if not any(issubclass(seen.category, category) and re.match(regex, str(seen.message)) for seen in caught):
            self.fail(f"Expected a {category.__name__} that matches {regex!r}, but got:{_listing(caught)}")

    @_unless_inherited
    def assertNotWarn(self, callable: Callable[[], object], msg: str = "") -> None:
        """Assert that ``callable()`` gives no warning, not even one that torch has given before."""
        with _every_warning() as caught:
            callable()
        if caught:
            self.fail(with_message(self, msg or None, f"Expected no warning, but got:{_listing(caught)}"))
