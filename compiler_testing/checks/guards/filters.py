"""Guard filters: functions from Dynamo's guard entries to a keep-or-drop decision for each."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import dynamo

FilterFn = Callable[[Sequence[Any]], list[bool]]

# The guard types that each switch drops. The switch does its job only if the first can be filtered.
SWITCHES = {
    "disable_dict_version": (
        "DICT_KEYS_MATCH",
        "DICT_VERSION",
        "DICT_KEYS",
        "DICT_CONTAINS",
        "DICT_NOT_CONTAINS",
    ),
    "disable_optional_type": ("TYPE_MATCH", "OPTIONAL_TENSOR"),
    "disable_hasattr": ("HASATTR", "NOT_PRESENT_IN_GENERIC_DICT"),
    "disable_runtime_state": (
        "GLOBAL_STATE",
        "GRAD_MODE",
        "TORCH_FUNCTION_STATE",
        "DEFAULT_DEVICE",
        "DETERMINISTIC_ALGORITHMS",
        "AUTOCAST_STATE",
        "FSDP_TRAINING_STATE",
    ),
}


def filter_from_switches(switches: dict[str, bool]) -> FilterFn:
    chosen = [name for name, on in switches.items() if on]
    for name in chosen:
        if not dynamo.can_filter(essential := SWITCHES[name][0]):
            warnings.warn(
                f"{name} cannot do its job on torch {torch.__version__}, where the {essential} guard "
                "cannot be filtered: those recompiles will still happen. Use a newer torch.",
                RuntimeWarning,
                stacklevel=3,
            )
    dropped = {guard_type for name in chosen for guard_type in SWITCHES[name]}

    def npu_guard_filter(entries: Sequence[Any]) -> list[bool]:
        return [getattr(entry, "guard_type", None) not in dropped for entry in entries]

    return npu_guard_filter


def make_npu_guard_filter(
    *,
    disable_dict_version: bool = False,
    disable_optional_type: bool = False,
    disable_hasattr: bool = False,
    disable_runtime_state: bool = False,
) -> FilterFn:
    """Make a filter that drops the guard types of each switch that is on, to audit it or to give it to one compile.

    Dropping a guard can give silently wrong results; :func:`audit_guard_filter` looks for them.

    >>> keep = make_npu_guard_filter(disable_hasattr=True)
    >>> double = torch.compile(lambda x: x * 2, backend="eager", options={"guard_filter_fn": keep})
    >>> double(torch.ones(1))
    tensor([2.])
    """
    values = disable_dict_version, disable_optional_type, disable_hasattr, disable_runtime_state
    return filter_from_switches(dict(zip(SWITCHES, values, strict=True)))


def check_filter(filter_fn: object) -> None:
    if not callable(filter_fn):
        raise TypeError(
            f"filter_fn must be callable, got {filter_fn!r}. Pass a function from a list of guard "
            "entries to a list of bools, such as the one that make_npu_guard_filter() returns."
        )


def apply_filter(filter_fn: FilterFn, entries: Sequence[Any]) -> list[bool]:
    """Call a filter, and check its answer."""
    keep = filter_fn(entries)
    name = getattr(filter_fn, "__qualname__", repr(filter_fn))
    advice = "Return a list with one bool for each entry, True to keep its guard."
    if not isinstance(keep, list | tuple):
        raise TypeError(f"The guard filter {name} returned {type(keep).__name__}, not a list. {advice}")
    if len(keep) != len(entries):
        raise ValueError(
            f"The guard filter {name} returned the wrong length: {len(keep)} for {len(entries)} entries. {advice}"
        )
    for index, decision in enumerate(keep):
        if not isinstance(decision, bool):
            raise TypeError(f"The guard filter {name} returned {decision!r}, not a bool, at index {index}. {advice}")
    return list(keep)
