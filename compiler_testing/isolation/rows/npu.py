"""The state that ``torch_npu`` keeps for the process. No read starts its runtime, and nothing here imports it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

from ..._base.introspection import namespace
from ..._base.patching import Patch, passing_through
from ..row import UNSET, Leak, Policy, Row, differing
from . import accelerators

LOADER = "torch_npu._inductor"

# Each option, and the value that acts as if it had never been set. None where that depends on the chip or on
# the vendor's library. An empty string cannot stand for unset there, as torch_npu's hooks pass it on.
_OPTIONS: dict[str, str | None] = {
    "ALLOW_INTERNAL_FORMAT": "enable",
    "ALLOW_MATMUL_HF32": "disable",
    "ALLOW_CONV_HF32": "enable",
    "OP_HOOK_ENABLE": "disable",
    "STRONG_CONSISTENCY": "disable",
    "TORCH_NPU_USE_COMPATIBLE_IMPL": "0",
    "MM_BMM_ND_ENABLE": "enable",
    "CUBE_MATH_TYPE": "",
    "mdldumpswitch": "disable",
    "ACL_OP_DEBUG_LEVEL": "0",
    "ACL_OP_COMPILER_CACHE_MODE": None,
    **dict.fromkeys(("jitCompile", "ACL_PRECISION_MODE", "ACL_OP_SELECT_IMPL_MODE", "ACL_OPTYPELIST_FOR_IMPLMODE")),
    **dict.fromkeys(("ACL_OP_COMPILER_CACHE_DIR", "ACL_DEBUG_DIR", "ACL_OP_DEBUG_OPTION", "ACL_AICORE_NUM")),
    **dict.fromkeys(("NPU_FUZZY_COMPILE_BLACKLIST", "FORCE_ACLNN_OP_LIST", "autotune")),
}
_READ_ONCE = ("MM_BMM_ND_ENABLE", "NPU_FUZZY_COMPILE_BLACKLIST", "FORCE_ACLNN_OP_LIST", "autotune")
_STARTED = "the runtime has started"


def _native(name: str) -> Any:
    module = sys.modules.get("torch_npu._C")
    return module and namespace(module).get(name)


def _option(name: str) -> str:
    value = _native("_npu_getOption")(name)
    return value.decode() if isinstance(value, bytes) else ""


def _options() -> dict[str, str]:
    if not _native("_npu_getOption"):
        return {}
    found = {name: value for name in _OPTIONS if (value := _option(name))}
    return found | ({_STARTED: "yes"} if accelerators.is_started("npu") else {})


def _effective(options: dict[str, str], name: str) -> str | None:
    default = (_option("jitCompileInit") or None) if name == "jitCompile" else _OPTIONS[name]
    return options.get(name, default)


def allows_hf32(operation: str) -> bool:
    """Whether "conv" or "matmul" may compute float32 in HF32."""
    name = "ALLOW_CONV_HF32" if operation == "conv" else "ALLOW_MATMUL_HF32"
    return _effective(_options(), name) == "enable"


def _changed(before: dict[str, str], after: dict[str, str]) -> Iterator[str]:
    has_just_started = _STARTED in after and _STARTED not in before
    for name in differing(before, after):
        is_the_runtimes = has_just_started and (name, after.get(name)) == ("ALLOW_INTERNAL_FORMAT", "disable")
        if name == _STARTED or (is_the_runtimes and name not in before):
            continue
        if _effective(before, name) != _effective(after, name):
            yield name


def _set_options(wanted: dict[str, str]) -> None:
    for name in _changed(wanted, _options()):
        value = _effective(wanted, name)
        if value is not None and name not in _READ_ONCE:
            _native("_npu_setOption")({name: value})


class _OptionsRow(Row):
    def leaks(self, before: Any, after: Any) -> list[Leak]:
        names = _changed(before, after)
        return [Leak(f"NPU options[{name!r}]", before.get(name, UNSET), after.get(name, UNSET)) for name in names]


def _flag(name: str, suffix: str, policy: Policy = Policy.REPORT) -> Row:
    def get() -> Any:
        getter = _native(f"_npu_get_{suffix}")
        return getter and getter()

    def put(value: Any) -> None:
        if value is not None:
            _native(f"_npu_set_{suffix}")(value)

    api = f"torch_npu._C._npu_set_{suffix}"
    return Row(name, get, put, policy, excuse=lambda before, after: before is None, api=api)


def loader_patches(as_an_import: Callable[..., Any]) -> Iterator[Patch]:
    """Yield a patch that treats torch_npu's backend loader as an import, as it runs only once for a backend."""
    if "_load_backend" in namespace(sys.modules.get(LOADER)):
        yield sys.modules[LOADER], "_load_backend", passing_through(as_an_import)


SETTINGS = [
    _OptionsRow(
        "NPU options",
        _options,
        _set_options,
        keyed=True,
        entry_names="NPU options['*']",
        api="torch_npu.npu.set_option",
    ),
    _flag("NPU deterministic level", "deterministic_level"),
    _flag("NPU sync debug mode", "sync_debug_mode"),
    # This flag follows torch's public setter but has another default, so even a tidy test changes it.
    _flag("NPU filling of uninitialized memory", "fill_uninitialized_memory", policy=Policy.RESTORE),
]
