"""``assertEqual`` and ``assertNotEqual``: whose rules decide a comparison."""

from __future__ import annotations

from typing import Any

import torch

from ..._base.gate import torchs_root, unseen_by_dynamo
from ..comparison.closeness import check_tolerances
from .equality import holds_tensor, shapes_as_lists, why_not_equal
from .torch_style import TorchStyleAssertions, with_message

__unittest = True

# Our options, and what assert_close calls them.
_OPTIONS = {name: name for name in ("rtol", "atol", "equal_nan")}
_OPTIONS |= {f"exact_{what}": f"check_{what}" for what in ("device", "dtype", "layout", "stride", "is_coalesced")}
_MISSING: Any = object()
_CONSTANTS = (bool, int, float, str, bytes, type(None), torch.dtype, torch.device, torch.layout, torch.SymInt)


def _closeness(test: Any, first: Any, second: Any, given: dict[str, Any]) -> dict[str, Any] | None:
    """Give the options for ``why_not_equal``, or None if the comparison is not ours to make."""
    if not _given(given).keys() <= _OPTIONS.keys():  # they may be for a later base
        return None
    options = {_OPTIONS[name]: value for name, value in _given(given).items()}
    check_tolerances(rtol=options.get("rtol"), atol=options.get("atol"))
    # Only a float is a tolerance. A class may have an attribute of its own, such as precision = 16.
    floors = tuple(floor if isinstance(floor, float) else 0.0 for floor in (test.rel_tol, test.precision))
    if options or holds_tensor([first, second], in_objects=first is not second):
        return {"rtol": None, "atol": None, "floors": floors} | options
    return None


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value is not None}


def _is_settled_by_torchs(test: Any, inherited: Any, first: Any, second: Any, msg: Any, options: Any) -> bool:
    """Make the comparison by torch's rules, and say whether that was possible.

    Where torch's class is mixed in, its rules hold for every comparison that it is able to make.
    """
    if not torchs_root(type(test)):
        return False
    try:
        inherited(first, second, msg, **_given(options))
    except (TypeError, ValueError):
        if _closeness(test, first, second, options) is None:
            raise
        return False
    return True


def _are_equal_constants(first: Any, second: Any) -> bool:
    """Whether two constants are equal.

    This is simple enough for Dynamo to trace, so that a check of a shape or a count breaks no graph.
    """
    if isinstance(first, (list, tuple)) and isinstance(second, (list, tuple)):
        is_shape = isinstance(first, torch.Size) or isinstance(second, torch.Size)
        if len(first) != len(second) or not (is_shape or isinstance(first, list) == isinstance(second, list)):
            return False
        return all([_are_equal_constants(a, b) for a, b in zip(first, second)])  # noqa: B905, C419
    return isinstance(first, _CONSTANTS) and isinstance(second, _CONSTANTS) and bool(first == second)


def _holds_exactly(wants_equal: bool, first: Any, second: Any) -> bool:
    """Whether unittest's own rule passes, which it can for arrays of one element, or against ``pytest.approx``."""
    if holds_tensor([first, second], or_array=False):
        return False
    try:
        return bool(first == second if wants_equal else first != second)
    except (TypeError, ValueError, RuntimeError):  # a dataclass compares its tensors with ==
        return False


@unseen_by_dynamo
def _compare(test: Any, inherited: Any, wants_equal: bool, first: Any, second: Any, msg: Any, options: Any) -> None:
    first, second = options.pop("x", first), options.pop("y", second)  # torch's names for them
    if first is _MISSING or second is _MISSING:
        raise TypeError(f"{inherited.__name__}() takes two values to compare.")
    if _is_settled_by_torchs(test, inherited, first, second, msg, options):
        return
    closeness = _closeness(test, first, second, options)
    if closeness is None:
        first, second = shapes_as_lists(first, second), shapes_as_lists(second, first)
        try:
            inherited(first, second, None if callable(msg) else msg, **_given(options))
            return
        except test.failureException as error:
            if not callable(msg):
                raise
            complaint: str | None = str(error)
    elif (
        not _given(options)
        and (wants_equal or not any(closeness["floors"]))
        and _holds_exactly(wants_equal, first, second)
    ):
        return
    elif wants_equal:
        complaint = why_not_equal(first, second, **closeness)
    else:
        closeness.setdefault("equal_nan", True)
        complaint = None if why_not_equal(first, second, **closeness) else f"{first!r} is close to {second!r}"
    if complaint:
        test.fail(msg(complaint) if callable(msg) else with_message(test, msg, complaint))


class EqualityAssertions(TorchStyleAssertions):
    @unseen_by_dynamo
    def assertEqual(self, first: Any = _MISSING, second: Any = _MISSING, msg: Any = None, **options: Any) -> None:
        """Use ``torch.testing.assert_close`` if either side holds a tensor or an array, or given a tolerance."""
        if torch.compiler.is_dynamo_compiling():
            if _are_equal_constants(first, second):
                return
            torch._dynamo.graph_break()
        _compare(self, super().assertEqual, True, first, second, msg, options)

    @unseen_by_dynamo
    def assertNotEqual(self, first: Any = _MISSING, second: Any = _MISSING, msg: Any = None, **options: Any) -> None:
        """Assert the opposite of ``assertEqual``, except that NaN against NaN is no difference."""
        if torch.compiler.is_dynamo_compiling():
            torch._dynamo.graph_break()
        _compare(self, super().assertNotEqual, False, first, second, msg, options)
