"""Autograd's modes and stacks, functorch, and autocast."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch
from torch import (
    autocast_decrement_nesting,
    autocast_increment_nesting,
    is_anomaly_check_nan_enabled,
    is_anomaly_enabled,
)
from torch.autograd import forward_ad

from ..._base.gate import plugin_name, resolve
from ..row import Leak, Policy, Row
from .shapes import attribute, force, native, native_if_present

_C: Any = torch._C
_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps", "hpu", "xla", "ipu", "mtia", "maia", "privateuseone")
_LEAVE_TRANSFORM = {
    "Vmap": "torch._C._functorch._vmap_decrement_nesting",
    "Grad": "torch._C._functorch._grad_decrement_nesting",
    "Jvp": "torch._C._functorch._jvp_decrement_nesting",
    "Functionalize": "torch._C._functorch._func_decrement_nesting",
}
_ENABLE_HOOKS = "torch._C._autograd._saved_tensors_hooks_enable"


def _set_functorch_depth(depth: int) -> None:
    # torch's own pop-to-depth function pops too many on some releases.
    while _C._functorch.get_dynamic_layer_stack_depth() > depth:
        resolve(_LEAVE_TRANSFORM[_C._functorch.peek_interpreter_stack().key().name])()


def _set_dual_level(level: int) -> None:
    while forward_ad._current_level > level:
        forward_ad.exit_dual_level()
    while forward_ad._current_level < level:
        forward_ad.enter_dual_level()


def _pop_saved_tensors_hooks() -> tuple[Any, ...]:
    popped: list[Any] = []
    while (top := _C._autograd._top_saved_tensors_default_hooks(True)) is not None:
        popped.insert(0, top)
        _C._autograd._pop_saved_tensors_default_hooks()
    return tuple(popped)


def _saved_tensors_hooks() -> tuple[Any, ...]:
    stack = _pop_saved_tensors_hooks()  # only the top can be read
    for pair in stack:
        _C._autograd._push_saved_tensors_default_hooks(*pair)
    return stack


def _set_saved_tensors_hooks(stack: tuple[Any, ...]) -> None:
    _pop_saved_tensors_hooks()
    for pair in stack:
        _C._autograd._saved_tensors_hooks_enable()
        _C._autograd._push_saved_tensors_default_hooks(*pair)


def _set_saved_tensors_hooks_ban(message: str | None) -> None:
    if message is None:
        _C._autograd._saved_tensors_hooks_enable()
    else:
        _C._autograd._saved_tensors_hooks_disable(message)


def _autocast_nesting() -> int:
    autocast_increment_nesting()
    return autocast_decrement_nesting()


def _set_autocast_nesting(depth: int) -> None:
    excess = _autocast_nesting() - depth
    step = autocast_decrement_nesting if excess > 0 else autocast_increment_nesting
    for _ in range(abs(excess)):
        step()


class _DeviceRow(Row):
    """A row whose leaks use the name that a plug-in device has been given, such as "npu"."""

    def compare(self, before: Any, after: Any) -> list[Leak]:
        name = self.name.replace("privateuseone", plugin_name())
        return [dataclasses.replace(leak, name=name) for leak in super().compare(before, after)]


def _per_device(name: str, get: Any, put: Any) -> list[Row]:
    api = f"torch.{put.__name__}"
    return [
        _DeviceRow(f"{name} ({device})", functools.partial(get, device), functools.partial(put, device), api=api)
        for device in _AUTOCAST_DEVICES
    ]


GRAD_MODE = Row("grad mode", torch.is_grad_enabled, torch.set_grad_enabled, api="torch.set_grad_enabled")
INFERENCE_MODE = Row(
    "inference mode",
    torch.is_inference_mode_enabled,
    lambda enabled: force(_C._InferenceMode(enabled)),
    needs=("torch._C._InferenceMode",),
    api="torch.inference_mode",
)

SETTINGS = [
    # The first two rows also write grad mode and its neighbours, so they are restored first.
    Row(
        "functorch stack depth",
        "torch._C._functorch.get_dynamic_layer_stack_depth",
        _set_functorch_depth,
        one_way=True,
        needs=["torch._C._functorch.peek_interpreter_stack", *_LEAVE_TRANSFORM.values()],
        api="torch.func.vmap",
    ),
    INFERENCE_MODE,
    GRAD_MODE,
    native(
        "forward grad mode",
        "_is_fwd_grad_enabled",
        "_set_fwd_grad_enabled",
        api="torch.autograd.forward_ad._set_fwd_grad_enabled",
    ),
    native(
        "autograd multithreading",
        "_is_multithreading_enabled",
        "_set_multithreading_enabled",
        api="torch.autograd.set_multithreading_enabled",
    ),
    native(
        "view replay",
        "_is_view_replay_enabled",
        "_set_view_replay_enabled",
        api="torch.autograd._force_original_view_tracking",
    ),
    native("autograd fallback mode", "_get_autograd_fallback_mode", "_set_autograd_fallback_mode"),
    native_if_present(
        "grad layout enforcement",
        "_is_grad_layout_enforcement_enabled",
        "_set_grad_layout_enforcement_enabled",
    ),
    native_if_present(
        "warning on a grad stream mismatch",
        "_warn_on_accumulate_grad_stream_mismatch",
        "_set_warn_on_accumulate_grad_stream_mismatch",
        api="torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch",
    ),
    native_if_present(
        "override of a stale capture stream",
        "_override_stale_capture_stream",
        "_set_override_stale_capture_stream",
    ),
    Row(
        "anomaly mode",
        lambda: (is_anomaly_enabled(), is_anomaly_check_nan_enabled()),
        lambda value: torch.set_anomaly_enabled(*value),
        view=lambda value: value[0] and (value[1] or "on, with check_nan=False"),
        api="torch.autograd.set_detect_anomaly",
    ),
    Row(
        "forward-AD level",
        lambda: forward_ad._current_level,
        _set_dual_level,
        needs=["torch.autograd.forward_ad._current_level"],
        api="torch.autograd.forward_ad.dual_level",
    ),
    attribute(
        "jvp nesting",
        "torch._functorch.eager_transforms.JVP_NESTING",
        policy=Policy.RESTORE,
        one_way=True,
        api="torch.func.jvp",
    ),
    native("vmap fallback", "_functorch._is_vmap_fallback_enabled", "_functorch._set_vmap_fallback_enabled"),
    Row(
        "saved-tensor hooks",
        _saved_tensors_hooks,
        _set_saved_tensors_hooks,
        needs=[
            _ENABLE_HOOKS,
            *(f"torch._C._autograd._{step}_saved_tensors_default_hooks" for step in ("top", "pop", "push")),
        ],
        api="torch.autograd.graph.saved_tensors_hooks",
    ),
    Row(
        "ban on saved-tensor hooks",
        "torch._C._autograd._saved_tensors_hooks_get_disabled_error_message",
        _set_saved_tensors_hooks_ban,
        needs=[_ENABLE_HOOKS, "torch._C._autograd._saved_tensors_hooks_disable"],
        api="torch.autograd.graph.disable_saved_tensors_hooks",
    ),
    attribute(
        "mutation of saved tensors",
        "torch.autograd.graph._allow_mutation_on_saved_tensors_enabled",
        api="torch.autograd.graph.allow_mutation_on_saved_tensors",
    ),
    attribute(
        "checkpoint debugging",
        "torch.utils.checkpoint._checkpoint_debug_enabled",
        api="torch.utils.checkpoint.set_checkpoint_debug_enabled",
    ),
    attribute(
        "checkpoint early stop",
        "torch.utils.checkpoint._enable_checkpoint_early_stop",
        api="torch.utils.checkpoint.set_checkpoint_early_stop",
    ),
    *_per_device("autocast", torch.is_autocast_enabled, torch.set_autocast_enabled),
    *_per_device("autocast dtype", torch.get_autocast_dtype, torch.set_autocast_dtype),
    Row(
        "autocast caching",
        torch.is_autocast_cache_enabled,
        torch.set_autocast_cache_enabled,
        api="torch.set_autocast_cache_enabled",
    ),
    Row("autocast nesting", _autocast_nesting, _set_autocast_nesting, api="torch.autocast"),
]
