"""The flags under ``torch.backends``.

They are written through ``torch._C``, which works even after torch's own test utilities have
frozen the public attributes.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.cuda import is_initialized

from ..._base.gate import lazy
from ..row import Row
from .shapes import attribute, native, native_if_present

_C: Any = torch._C
_IS_ROCM = bool(torch.version.hip)
_native_ops = lazy("torch._native.registry")
_NATIVE_FILTERS = ("dsl_names", "op_symbols", "dispatch_keys")
_NATIVE_NEEDS = ("_filter_state", "reenable_op_overrides", "deregister_op_overrides")
_MAY_SET_FLAGS = "__allow_nonbracketed_mutation_flag"

# A public name under torch.backends, then what follows "_get_" and "_set_" in torch._C.
_FLAGS = [
    ("cudnn.enabled", "cudnn_enabled", "cudnn_enabled"),
    ("cudnn.benchmark", "cudnn_benchmark", "cudnn_benchmark"),
    ("cudnn.deterministic", "cudnn_deterministic", "cudnn_deterministic"),
    ("mkldnn.enabled", "mkldnn_enabled", "mkldnn_enabled"),
    ("mkldnn.deterministic", "mkldnn_deterministic", "mkldnn_deterministic"),
    ("mkldnn.allow_tf32", "onednn_allow_tf32", "onednn_allow_tf32"),
    ("miopen.immediate", "miopen_immediate", "miopen_immediate"),
    (
        "cuda.matmul.allow_fp16_accumulation",
        "cublas_allow_fp16_accumulation",
        "cublas_allow_fp16_accumulation",
    ),
    ("cuda.preferred_linalg_library", "linalg_preferred_backend", "linalg_preferred_backend"),
    ("cuda.preferred_rocm_fa_library", "rocm_fa_preferred_backend", "rocm_fa_preferred_backend"),
]


def _sdp_kernel(kind: str) -> Row:
    name, api = f"torch.backends.cuda.{kind}_sdp_enabled", f"torch.backends.cuda.enable_{kind}_sdp"
    return native(name, f"_get_{kind}_sdp_enabled", f"_set_sdp_use_{kind}", api=api)


def _reduction(dtype: str) -> Row:
    name = f"allow_{dtype}_reduced_precision_reduction"

    def put(value: Any) -> None:  # a bool, or a pair on releases that can also forbid split-K
        getattr(_C, f"_set_cublas_{name}")(*(value if isinstance(value, tuple) else (value,)))

    needs = (f"torch._C._set_cublas_{name}",)
    return Row(f"torch.backends.cuda.matmul.{name}", f"torch._C._get_cublas_{name}", put, needs=needs)


def _blas_library() -> Any:
    # On ROCm the getter asks the device, which would start the runtime.
    return None if _IS_ROCM and not is_initialized() else _C._get_blas_preferred_backend()


def _opt_einsum(key: str) -> Row:
    """Make a row for a flag of opt_einsum.

    Assigning to the attribute shadows the variable that ``flags()`` writes, so both are kept.
    """
    module: Any = torch.backends.opt_einsum

    def put(value: tuple[tuple[Any, ...], Any]) -> None:
        shadow, vars(module.m)[key] = value
        vars(module).pop(key, None)
        if shadow:
            vars(module)[key] = shadow[0]

    def get() -> tuple[tuple[Any, ...], Any]:
        return (vars(module)[key],) if key in vars(module) else (), getattr(module.m, key)

    def in_effect(value: tuple[tuple[Any, ...], Any]) -> Any:
        shadow, variable = value
        return shadow[0] if shadow else variable

    return Row(f"torch.backends.opt_einsum.{key}", get, put, view=in_effect)


def _engine_name(engine: int) -> str:
    return str(torch.backends.quantized.m._get_qengine_str(engine))  # type: ignore[attr-defined]


def _set_engine(engine: int) -> None:
    if engine:  # on Apple silicon the engine starts as "none", which torch refuses to set again
        torch._C._set_qengine(engine)


def _disabled_native_ops() -> list[set[str]]:
    state = _native_ops()._filter_state
    return [set(state._dsl_names), set(state._op_symbols), set(state._dispatch_keys)]


def _set_disabled_native_ops(wanted: list[set[str]]) -> None:
    for kind, now, goal in zip(_NATIVE_FILTERS, _disabled_native_ops(), wanted, strict=True):
        if now - goal:
            _native_ops().reenable_op_overrides(**{f"enable_{kind}": sorted(now - goal)})
        if goal - now:
            _native_ops().deregister_op_overrides(**{f"disable_{kind}": sorted(goal - now)})


def _is_torchs_own_order() -> bool:
    """Whether torch has chosen the order of the attention kernels itself.

    On an XPU and on some GPUs, the first attention call reorders the kernels, once, and the new order has to stay.
    """
    first = int(_C._get_sdp_priority_order()[0])
    if first == int(_C._SDPBackend.OVERRIDEABLE):
        return bool(torch.xpu.is_initialized())
    return first == int(_C._SDPBackend.CUDNN_ATTENTION) and bool(is_initialized())


def _set_flash_attention(name: str | None) -> None:
    attention: Any = torch.nn.attention
    if name is None:
        attention.restore_flash_attention_impl()
    else:
        attention.activate_flash_attention_impl(name)


def _set_frozen(is_frozen: bool) -> None:
    torch.backends.flags_frozen.__globals__[_MAY_SET_FLAGS] = not is_frozen


SETTINGS = [
    Row(
        "torch.backends.flags_frozen",
        "torch.backends.flags_frozen",
        _set_frozen,
        needs=[f"torch.backends.{_MAY_SET_FLAGS}"],
        api="torch.backends.disable_global_flags",
    ),
    *(native(f"torch.backends.{name}", f"_get_{get}", f"_set_{put}") for name, get, put in _FLAGS),
    native(
        "torch.backends.nnpack.enabled", "_get_nnpack_enabled", "_set_nnpack_enabled", api="torch.backends.nnpack.flags"
    ),
    *map(_sdp_kernel, ("flash", "mem_efficient", "math", "cudnn")),
    native(
        "torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed",
        "_get_math_sdp_allow_fp16_bf16_reduction",
        "_set_math_sdp_allow_fp16_bf16_reduction",
        api="torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp",
    ),
    _reduction("fp16"),
    _reduction("bf16"),
    Row(
        "torch.backends.cuda.preferred_blas_library",
        _blas_library,
        lambda library: library is None or _C._set_blas_preferred_backend(library),
        excuse=lambda before, after: before is None,
        needs=["torch._C._get_blas_preferred_backend", "torch._C._set_blas_preferred_backend"],
    ),
    native_if_present(
        "torch.backends.cuda.matmul.prefer_cublaslt_grouped_gemm",
        "_get_cublaslt_prefer_grouped_gemm",
        "_set_cublaslt_prefer_grouped_gemm",
    ),
    native_if_present(
        "torch.backends.cudnn.benchmark_limit",
        "_cuda_get_cudnn_benchmark_limit",
        "_cuda_set_cudnn_benchmark_limit",
    ),
    native_if_present(
        "torch.backends.cudnn.depthwise_kernel", "_get_cudnn_depthwise_kernel", "_set_cudnn_depthwise_kernel"
    ),
    Row(
        "torch.backends.quantized.engine",
        "torch._C._get_qengine",
        _set_engine,
        view=_engine_name,
        needs=["torch._C._set_qengine", "torch.backends.quantized.m._get_qengine_str"],
    ),
    attribute(
        "torch.backends.mha fast path",
        "torch.backends.mha._is_fastpath_enabled",
        api="torch.backends.mha.set_fastpath_enabled",
    ),
    _opt_einsum("enabled"),
    _opt_einsum("strategy"),
    Row(
        "torch.backends.python_native",
        _disabled_native_ops,
        _set_disabled_native_ops,
        view=lambda value: dict(zip(_NATIVE_FILTERS, value, strict=True)),
        needs=[f"torch._native.registry.{name}" for name in _NATIVE_NEEDS],
        only_with=["torch.backends.python_native"],
    ),
    native_if_present("ahead-of-time native kernels", "_get_native_aot_enabled", "_set_native_aot_enabled"),
    Row(
        "flash attention implementation",
        "torch.nn.attention.current_flash_attention_impl",
        _set_flash_attention,
        only_with=["torch.nn.attention.restore_flash_attention_impl"],
        api="torch.nn.attention.activate_flash_attention_impl",
    ),
    native(
        "overrideable SDPA kernel",
        "_get_overrideable_sdp_enabled",
        "_set_sdp_use_overrideable",
        api="torch.nn.attention.sdpa_kernel",
    ),
    native_if_present("FA3 SDPA kernel", "_get_fa3_sdp_enabled", "_set_sdp_use_fa3"),
    native_if_present("FA4 SDPA kernel", "_get_fa4_sdp_enabled", "_set_sdp_use_fa4"),
    Row(
        "SDPA priority order",
        "torch._C._get_sdp_priority_order",
        lambda order: _is_torchs_own_order() or _C._set_sdp_priority_order(order),
        excuse=lambda before, after: _is_torchs_own_order(),
        needs=["torch._C._set_sdp_priority_order", "torch._C._SDPBackend"],
        api="torch.nn.attention.sdpa_kernel",
    ),
    native_if_present("SM carve-out", "_get_sm_carveout_experimental", "_set_sm_carveout_experimental"),
]
