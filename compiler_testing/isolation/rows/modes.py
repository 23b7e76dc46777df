"""The function and dispatch mode stacks, and the default device, which is a function mode."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._base.gate import lazy
from ..._base.values import refill
from ..row import Leak, Policy, Row
from .shapes import attribute, force, native

_C: Any = torch._C
_device, _dispatch = lazy("torch.utils._device"), lazy("torch.utils._python_dispatch")
Modes = tuple[Any, ...]

_FUNCTION_STACK = [
    *(f"torch._C.{name}" for name in ("_len_torch_function_stack", "_get_function_stack_at")),
    *(f"torch._C.{name}" for name in ("_pop_torch_function_stack", "_push_on_torch_function_stack")),
    "torch.utils._device.DeviceContext",
]
_PUSH_MODE = "torch.utils._python_dispatch._push_mode"
_MAX_UNWIND = 1000  # a mode whose __exit__ does not pop it must not hang us
_DISPATCH_FLAGS = (
    "_is_in_torch_dispatch_mode",
    "_is_in_non_infra_torch_dispatch_mode",
    "_is_in_any_mode_without_ignore_compile_internals",
)


def _function_modes() -> Modes:
    depth = _C._len_torch_function_stack()
    return tuple(map(_C._get_function_stack_at, range(depth))) if depth else ()


def _dispatch_modes() -> Modes:
    depth = _C._len_torch_dispatch_stack()
    return tuple(map(_C._get_dispatch_stack_at, range(depth))) if depth else ()


def _pre_dispatch_modes() -> Modes:
    stack = torch._ops._mode_stack_state_for_pre_dispatch
    return tuple(filter(None, (stack.get(0), stack.get(1), stack._schema_check_mode)))


def _is_device(mode: Any) -> bool:
    return isinstance(mode, _device().DeviceContext)


def _rebuild(read: Callable[[], Modes], pop: Callable[[], Any], push: Any, wanted: Sequence[Any]) -> None:
    if list(read()) != list(wanted):
        for _ in read():
            pop()
        for mode in wanted:
            push(mode)


def _unwind(read: Callable[[], Modes], wanted: Modes) -> None:
    """Leave leaked modes through ``__exit__``, which also undoes what ``__enter__`` did on the side."""
    for _ in range(_MAX_UNWIND):
        now = read()
        extra = [mode for mode in now if now.count(mode) > wanted.count(mode) and not _is_device(mode)]
        if not extra:
            return
        try:
            extra[-1].__exit__(None, None, None)
        except Exception:  # it was pushed and never entered; the raw stack is rebuilt next
            return


def _rebuild_function_modes(wanted: Sequence[Any]) -> None:
    _rebuild(_function_modes, _C._pop_torch_function_stack, _C._push_on_torch_function_stack, wanted)


def _own_function_modes() -> Modes:
    """Return all modes but the default device, which has a row of its own."""
    stack = _function_modes()
    return tuple(mode for mode in stack if not _is_device(mode)) if stack else ()


def _set_function_modes(wanted: Modes) -> None:
    _unwind(_function_modes, wanted)
    if _own_function_modes() != wanted:
        _rebuild_function_modes([*filter(_is_device, _function_modes()), *wanted])


def _set_dispatch_modes(wanted: Modes) -> None:
    _unwind(_dispatch_modes, wanted)
    _rebuild(_dispatch_modes, _dispatch()._pop_mode, _dispatch()._push_mode, wanted)


def _set_pre_dispatch_modes(wanted: Modes) -> None:
    _unwind(_pre_dispatch_modes, wanted)
    _rebuild(_pre_dispatch_modes, torch._ops._pop_mode_from_pre_dispatch, _dispatch()._push_mode, wanted)


def _names(modes: Modes) -> list[str]:
    return [type(mode).__name__ for mode in modes]


def _default_device() -> tuple[Modes, Any, Any]:
    context = vars(torch._GLOBAL_DEVICE_CONTEXT).copy()  # unset is not the same as None on every release
    return tuple(filter(_is_device, _function_modes())), _device().CURRENT_DEVICE, context


def _set_default_device(value: tuple[Modes, Any, Any]) -> None:
    contexts, _device().CURRENT_DEVICE, context = value
    refill(vars(torch._GLOBAL_DEVICE_CONTEXT), context)
    _rebuild_function_modes([*contexts, *_own_function_modes()])


class _DefaultDevice(Row):
    def compare(self, before: Any, after: Any) -> list[Leak]:
        """List the leaks, counting a mode for the CPU.

        ``set_default_device("cpu")`` leaves a mode, which changes the graphs that are captured.
        """
        found = super().compare(before, after)
        if found or before[0] or not after[0]:
            return found
        return [Leak(self.name, self.view(before), "cpu, but by a mode; set_default_device(None) removes it")]


def _dispatch_flags() -> dict[str, bool]:
    return {name: value for name in _DISPATCH_FLAGS if (value := vars(_dispatch()).get(name)) is not None}


def _set_dispatch_flags(flags: dict[str, bool]) -> None:
    vars(_dispatch()).update(flags)
    if mirror := getattr(_dispatch(), "set_is_in_mode_without_ignore_compile_internals", None):
        mirror(flags[_DISPATCH_FLAGS[-1]])


def _dispatch_keys() -> tuple[Any, Any]:
    return _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()


SETTINGS = [
    native(
        "torch function state",
        "_get_torch_function_state",
        "_set_torch_function_state",
        api="torch._C.DisableTorchFunction",
    ),
    _DefaultDevice(
        "default device",
        _default_device,
        _set_default_device,
        view=lambda value: value[0][-1].device if value[0] else torch.device("cpu"),
        needs=[*_FUNCTION_STACK, "torch._GLOBAL_DEVICE_CONTEXT", "torch.utils._device.CURRENT_DEVICE"],
        api="torch.set_default_device",
    ),
    Row(
        "torch function modes",
        _own_function_modes,
        _set_function_modes,
        view=_names,
        needs=_FUNCTION_STACK,
        api="torch.overrides.TorchFunctionMode",
    ),
    Row(
        "torch dispatch modes",
        _dispatch_modes,
        _set_dispatch_modes,
        view=_names,
        needs=[
            "torch._C._len_torch_dispatch_stack",
            "torch._C._get_dispatch_stack_at",
            "torch.utils._python_dispatch._pop_mode",
            _PUSH_MODE,
            "torch.utils._device.DeviceContext",
        ],
        api="torch.utils._python_dispatch.TorchDispatchMode",
    ),
    Row(
        "pre-dispatch modes",
        _pre_dispatch_modes,
        _set_pre_dispatch_modes,
        view=_names,
        needs=[
            "torch._ops._mode_stack_state_for_pre_dispatch",
            "torch._ops._pop_mode_from_pre_dispatch",
            _PUSH_MODE,
            "torch.utils._device.DeviceContext",
        ],
        api="torch.fx.experimental.proxy_tensor.make_fx",
    ),
    # Modes that exit out of order write back wrong values of these flags.
    Row(
        "dispatch mode flags",
        _dispatch_flags,
        _set_dispatch_flags,
        policy=Policy.RESTORE,
        # Not every release has the last flag.
        needs=[f"torch.utils._python_dispatch.{name}" for name in _DISPATCH_FLAGS[:2]],
        api="torch.utils._python_dispatch.is_in_torch_dispatch_mode",
    ),
    native(
        "lifting of CPU tensors only",
        "_only_lift_cpu_tensors",
        "_set_only_lift_cpu_tensors",
        policy=Policy.RESTORE,
        api="torch._subclasses.FakeTensorMode",
    ),
    attribute(
        "FX node metadata preservation",
        "torch.fx.traceback.should_preserve_node_meta",
        api="torch.fx.traceback.preserve_node_meta",
    ),
]
DISPATCH_KEYS = Row(
    "thread-local dispatch keys",
    _dispatch_keys,
    lambda keys: force(_C._ForceDispatchKeyGuard(*keys)),
    needs=[
        "torch._C._ForceDispatchKeyGuard",
        "torch._C._dispatch_tls_local_include_set",
        "torch._C._dispatch_tls_local_exclude_set",
    ],
    api="torch._C._dispatch_tls_set_dispatch_key_excluded",
)
