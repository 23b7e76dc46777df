"""Defaults, determinism, precision and threads."""

from __future__ import annotations

import itertools
import sys
from typing import Any, NamedTuple

import torch

from ..._base.gate import Feature, lazy
from ..row import Row
from .shapes import native_if_present

_C: Any = torch._C
_MIXED = "<conflicts with fp32_precision>"

# Parents come before their children, which inherit from them while they are "none".
_PRECISIONS = {
    "fp32_precision": ("generic", "all"),
    "cudnn.fp32_precision": ("cuda", "all"),
    "cuda.matmul.fp32_precision": ("cuda", "matmul"),
    "cudnn.conv.fp32_precision": ("cuda", "conv"),
    "cudnn.rnn.fp32_precision": ("cuda", "rnn"),
    "mkldnn.fp32_precision": ("mkldnn", "all"),
    "mkldnn.matmul.fp32_precision": ("mkldnn", "matmul"),
    "mkldnn.conv.fp32_precision": ("mkldnn", "conv"),
    "mkldnn.rnn.fp32_precision": ("mkldnn", "rnn"),
}
# The older API: a name, the getter and setter in torch._C, and every value.
_LEGACY: list[tuple[str, str, str, tuple[Any, ...]]] = [
    (
        "float32_matmul_precision",
        "_get_float32_matmul_precision",
        "_set_float32_matmul_precision",
        ("highest", "high", "medium"),
    ),
    ("cudnn.allow_tf32", "_get_cudnn_allow_tf32", "_set_cudnn_allow_tf32", (True, False)),
]
_LEGACY_GETTERS = [getter for _, getter, _, _ in _LEGACY]
# A release with these functions can tell an inherited value from an equal value that was set.
_STATE = ["torch.backends._get_fp32_precision_state", "torch.backends._set_fp32_precision_state"]
_STORED = Feature("A float32 precision that a test has set may no longer follow its parent's", _STATE, only_with=_STATE)
_get_stored, _set_stored = map(lazy, _STATE)


class _Precision(NamedTuple):
    legacy: list[Any]
    #: The effective values, inherited or set, in the order of ``_PRECISIONS``.
    current: list[str]
    #: The values as stored, without inheritance, on releases that expose them.
    stored: dict[str, Any]


def _legacy(getter: str) -> Any:
    try:
        return getattr(_C, getter)()
    except RuntimeError:
        return _MIXED


def _precision() -> _Precision:
    current = list(itertools.starmap(_C._get_fp32_precision_getter, _PRECISIONS.values()))
    return _Precision(list(map(_legacy, _LEGACY_GETTERS)), current, _get_stored()() if _STORED.works else {})


def _set_precision(wanted: _Precision) -> None:
    legacy, current, stored = wanted

    def write_current() -> None:
        for key, value in zip(_PRECISIONS.values(), current, strict=True):
            for attempt in ("none", value):  # inheriting is preferred, where it gives the right value
                if _C._get_fp32_precision_getter(*key) != value:
                    _C._set_fp32_precision_setter(*key, attempt)

    write_current()
    for (_, getter, setter, choices), value in zip(_LEGACY, legacy, strict=True):
        # A legacy value that could not be read is found again by trying each.
        for attempt in choices if value == _MIXED else (value,):
            if _legacy(getter) != value:
                getattr(_C, setter)(attempt)
                write_current()
    if stored:
        _set_stored()(stored)


def _precision_view(value: _Precision) -> dict[str, Any]:
    legacy, current, _ = value
    # Putting a legacy value back leaves "ieee" where there was "none", which means the same.
    effective = ["ieee" if precision == "none" else precision for precision in current]
    return dict(zip([*(row[0] for row in _LEGACY), *_PRECISIONS], [*legacy, *effective], strict=True))


def _determinism() -> tuple[bool, bool]:
    return _C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()


def _set_default_tensor_device(device: str) -> None:
    dtype = torch.get_default_dtype()
    _C._set_default_tensor_type(torch.FloatTensor if device == "cpu" else getattr(torch, device).FloatTensor)
    torch.set_default_dtype(dtype)


SETTINGS = [
    Row(
        "device of the default tensor type",
        "torch._C._get_default_device",
        _set_default_tensor_device,
        needs=["torch._C._set_default_tensor_type"],
        api="torch.set_default_tensor_type",
    ),
    Row("default dtype", torch.get_default_dtype, torch.set_default_dtype, api="torch.set_default_dtype"),
    Row(
        "deterministic algorithms",
        _determinism,
        # The public setter, as it also undoes its own write to Inductor's config.
        lambda value: torch.use_deterministic_algorithms(value[0], warn_only=value[1]),
        view=lambda value: value[0] and (not value[1] or "warn only"),
        needs=["torch._C._get_deterministic_algorithms", "torch._C._get_deterministic_algorithms_warn_only"],
        api="torch.use_deterministic_algorithms",
    ),
    Row(
        "torch.utils.deterministic.fill_uninitialized_memory",
        "torch._C._get_deterministic_fill_uninitialized_memory",
        # The public setter, which torch_npu extends.
        lambda value: setattr(torch.utils.deterministic, "fill_uninitialized_memory", value),
    ),
    Row(
        "float32 precision",
        _precision,
        _set_precision,
        view=_precision_view,
        needs=[
            "torch._C._get_fp32_precision_getter",
            "torch._C._set_fp32_precision_setter",
            *(f"torch._C.{name}" for _, getter, setter, _ in _LEGACY for name in (getter, setter)),
        ],
        api="torch.set_float32_matmul_precision",
    ),
    native_if_present(
        "fp16 reduction on CPU",
        "_get_cpu_allow_fp16_reduced_precision_reduction",
        "_set_cpu_allow_fp16_reduced_precision_reduction",
    ),
    Row("number of threads", torch.get_num_threads, torch.set_num_threads, api="torch.set_num_threads"),
    Row("number of inter-op threads", torch.get_num_interop_threads, None, api="torch.set_num_interop_threads"),
    Row(
        "flushing of denormals",
        lambda: sys.float_info.min / 2 == 0,
        torch.set_flush_denormal,
        api="torch.set_flush_denormal",
    ),
]
