"""Showing values in a report, without any that may be a secret.

Numbers and short words are shown, and so is the text of a known setting. Other objects are described by their type.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import itertools
import os
import pathlib
import re
import types
from typing import Any

import torch

from .secrets import HIDDEN, SECRETS_NAME, WORD, looks_secret, shown_key

_OPTION = re.compile(r"-[A-Za-z]|--[a-z][a-z_-]*")
_FLAG = re.compile(r"-?\d{0,4}|true|false|on|off|yes|no", re.I)

_TORCHS_PREFIXES = (
    *("TORCH_", "TORCHINDUCTOR_", "TORCHDYNAMO_", "PYTORCH"),
    *("INDUCTOR_", "AOTINDUCTOR_", "AOT_", "AOTI_", "DYNAMO_", "TRITON_", "ATEN_"),
    *("CUDA_", "CUBLAS", "CUDNN_", "NVIDIA_TF32", "ONEDNN_", "DNNL_", "MKL_", "OMP_"),
    *("ASCEND_", "ACL_", "HCCL_", "NPU_", "ANIR_", "CATLASS_", "INF_NAN_MODE_", "TASK_QUEUE_ENABLE", "COMBINED_ENABLE"),
)
# The endings of torch's variables whose values are known to be settings.
_SETTINGS_ENDINGS = (
    *("_LOGS", "_TRACE", "_HOME", "_DIR", "_VISIBLE_DEVICES", "_ALLOC_CONF", "_WORKSPACE_CONFIG", "_ARCH_LIST"),
    *("_CAPABILITY", "_CPU_ISA", "_BACKEND", "_BACKENDS", "_MODE", "_DEBUG"),
)
_VARIABLE = re.compile(r"os\.environ\['(.*)'\]", re.DOTALL)

_PLAIN = (type(None), bool, int, float, complex, range, torch.dtype, torch.device, torch.layout, torch.memory_format)
_CODE = (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_BRACKETS: dict[Any, str] = {list: "[]", tuple: "()", set: "{}", frozenset: "{}", collections.deque: "[]"}
_MAX_ITEMS, _MAX_DEPTH = 50, 4
_LEAST_PIN = 1000


def is_torch_variable(name: str) -> bool:
    """Whether an environment variable is torch's or a device's."""
    return name.startswith(_TORCHS_PREFIXES)


def _may_show(name: str, text: str, is_setting: bool) -> bool:
    if not text:
        return True
    if SECRETS_NAME.search(name) or looks_secret(text):
        return False
    if name == "sys.argv":  # any word may be the value of an option
        return bool(_OPTION.fullmatch(text))
    if variable := _VARIABLE.fullmatch(name):
        is_known = variable[1].endswith(_SETTINGS_ENDINGS) or bool(_FLAG.fullmatch(text))
        return is_torch_variable(variable[1]) and is_known
    return is_setting or bool(WORD.fullmatch(text))


def _contents(name: str, value: Any, is_setting: bool, depth: int) -> str | None:
    """Return the text of a container, or None for anything else. No code of a subclass runs."""
    if issubclass(type(value), dict):
        entries = []
        for key, item in itertools.islice(dict.items(value), _MAX_ITEMS):
            if type(key) is str:
                entries.append(f"{shown_key(name, key)}: {shown(f'{name}.{key}', item, is_setting, depth)}")
            else:
                entries.append(f"{shown(name, key, is_setting, depth)}: {shown(name, item, is_setting, depth)}")
        return "{" + ", ".join(entries) + "}"
    for kind, brackets in _BRACKETS.items():
        if issubclass(type(value), kind):
            items = []
            for item in itertools.islice(kind.__iter__(value), _MAX_ITEMS):
                items.append(shown(name, item, is_setting, depth))
                if type(item) is str and SECRETS_NAME.search(item):  # as in a header's pair, or in a command line
                    name = item
            if brackets == "{}" and not items:
                return "set()"
            return brackets[0] + ", ".join(items) + ("," if kind is tuple and len(items) == 1 else "") + brackets[1]
    return None


def _setting_object(name: str, value: Any, depth: int) -> str | None:
    """Return the text of an object that torch keeps a setting in, such as a stream or the compiler's stance."""
    kind = type(value)
    if kind.__module__.partition(".")[0] != "torch" or issubclass(kind, torch.Tensor):
        return None
    if dataclasses.is_dataclass(kind):
        fields = [f"{key}={shown(f'{name}.{key}', item, True, depth)}" for key, item in vars(value).items()]
        return f"{kind.__name__}({', '.join(fields)})"
    is_native = kind.__module__.startswith("torch._C") or issubclass(kind, torch.Stream | torch.DispatchKeySet)
    return repr(value) if is_native else None


def shown(name: str, value: Any, is_setting: bool = False, depth: int = 0) -> str:
    """Return the text that a report shows for the value of the state ``name``.

    ``is_setting`` says that this is one of torch's settings.
    """
    kind = type(value)  # isinstance would ask a lazy proxy for its class, which loads it
    if kind is int and value >= _LEAST_PIN and SECRETS_NAME.search(name):
        return HIDDEN
    if kind in _PLAIN or kind.__module__.startswith("compiler_testing."):
        return repr(value)
    if issubclass(kind, enum.Enum):
        return f"{kind.__name__}.{value.name}"
    if issubclass(kind, str | bytes | pathlib.PurePath):
        return repr(value) if _may_show(name, os.fsdecode(value), is_setting) else HIDDEN
    if issubclass(kind, _CODE):
        return f"<function {value.__qualname__}>"
    if issubclass(kind, type):
        return f"<class {value.__qualname__}>"
    text = None
    if depth < _MAX_DEPTH:
        text = _contents(name, value, is_setting, depth + 1)
        if text is None and is_setting:
            text = _setting_object(name, value, depth + 1)
    return text or f"<{kind.__name__}>"
