"""Global hooks, and the remaining state of eager torch."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch.distributions import Distribution

from ..model import Probe, always, differing
from ..values import refill
from .rows import attribute, labelled, later, mapping, members, native, remembering

_MODULE = "torch.nn.modules.module"
_MODULE_HOOKS = (
    "forward_pre",
    "forward",
    "backward_pre",
    "backward",
    "buffer_registration",
    "module_registration",
    "parameter_registration",
)
_ENV_PREFIXES = (
    *("TORCH", "PYTORCH", "INDUCTOR_", "AOTINDUCTOR_", "AOT_", "AOTI_", "DYNAMO_", "TRITON_", "ATEN_"),
    *("CUDA_", "CUBLAS", "CUDNN_", "NVIDIA_TF32", "ASCEND_", "ONEDNN_", "DNNL_", "MKL_", "OMP_"),
)
# torch writes these itself, once, and does not expect them to go away.
_ENV_OWNED = ("TORCH_WARM_POOL", "CUDA_MODULE_LOADING", "CUDA_HOME", "TRITON_PTXAS_PATH", "TRITON_LIBDEVICE_PATH")

_logging = later("torch._logging._internal")
_first_compile = later("torch._dynamo.eval_frame.TorchPatcher.patch")
_print_options = later("torch._tensor_str.PRINT_OPTS")


def is_torch_variable(name: str) -> bool:
    return name.startswith(_ENV_PREFIXES) and name not in _ENV_OWNED


@remembering(lambda: getattr(os.environ, "_data", None) or dict(os.environ))  # decoding it all is slow
def _environment(_: Any) -> dict[str, str]:
    return {name: os.environ[name] for name in filter(is_torch_variable, os.environ)}


def _set_environment(wanted: dict[str, str]) -> None:
    for name in differing(_environment(), wanted):
        if name in wanted:
            os.environ[name] = wanted[name]
        else:
            del os.environ[name]


def _logs() -> tuple[dict[str, Any], set[str]]:
    state = _logging().log_state
    return dict(state.log_qname_to_level), set(state.artifact_names)


def _set_logs(value: tuple[dict[str, Any], set[str]]) -> None:
    state = _logging().log_state
    refill(state.log_qname_to_level, value[0])
    refill(state.artifact_names, value[1])
    _logging()._init_logs()


def _set_profiler(running: bool) -> None:
    if not running:  # one that the test stopped cannot be started again
        autograd: Any = torch._C._autograd
        legacy = autograd._profiler_type().name == "LEGACY"
        (autograd._disable_profiler_legacy if legacy else autograd._disable_profiler)()
        torch.autograd.profiler._set_is_profiler_enabled(False)


def _validation() -> tuple[bool, bool]:
    """Whether distributions validate, and whether the first compile, which ends that, is past."""
    return Distribution._validate_args, _first_compile().cache_info().currsize > 0


def _set_validation(value: tuple[bool, bool]) -> None:
    enabled, compiled_before = value
    if not compiled_before:
        _first_compile().cache_clear()  # the next compile is the first again, as it would be alone
    Distribution.set_default_validate_args(enabled)


def _set_parametrization_cache(depth: int) -> None:
    parametrize: Any = torch.nn.utils.parametrize
    parametrize._cache_enabled = depth
    parametrize._cache = {}


SETTINGS = [
    *(mapping(f"module {kind} hooks", f"{_MODULE}._global_{kind}_hooks") for kind in _MODULE_HOOKS),
    *(
        mapping(f"module forward hooks {option}", f"{_MODULE}._global_forward_hooks_{option}", excuse=always)
        for option in ("with_kwargs", "always_called")
    ),
    # Removing the last backward hook does not reset this, so no test can be tidy about it.
    attribute("kind of module backward hook", f"{_MODULE}._global_is_full_backward_hook", excuse=always),
    mapping("optimizer pre hooks", "torch.optim.optimizer._global_optimizer_pre_hooks"),
    mapping("optimizer post hooks", "torch.optim.optimizer._global_optimizer_post_hooks"),
    Probe(
        "print options",
        lambda: vars(_print_options()).copy(),
        lambda v: refill(vars(_print_options()), v),
        view=lambda v: vars(type(_print_options())()) | v,
    ),
    Probe("warn always", torch.is_warn_always_enabled, torch.set_warn_always),
    *(
        Probe(f"torch.__future__.{name}", f"torch.__future__.get_{name}", f"torch.__future__.set_{name}")
        for name in ("overwrite_module_params_on_conversion", "swap_module_params_on_conversion")
    ),
    native("broadcast warning", "_get_backcompat_broadcast_warn", "_set_backcompat_broadcast_warn"),
    native("keepdim warning", "_get_backcompat_keepdim_warn", "_set_backcompat_keepdim_warn"),
    native("sparse invariant checks", "_check_sparse_tensor_invariants", "_set_check_sparse_tensor_invariants"),
    Probe(
        "distribution validation",
        _validation,
        _set_validation,
        view=lambda value: value[0],
        excuse=lambda before, after: not before[1] and after == (False, True),
    ),
    Probe(
        "parametrization caching",
        lambda: torch.nn.utils.parametrize._cache_enabled,
        _set_parametrization_cache,
    ),
    members("safe globals", "torch._weights_only_unpickler._marked_safe_globals_set", declaration=True),
    attribute("hub directory", "torch.hub._hub_dir"),
    attribute("tensor sharing strategy", "torch.multiprocessing._sharing_strategy"),
    Probe("running profiler", "torch._C._autograd._profiler_enabled", _set_profiler),
    # Before the logs, whose set-up reads it.
    Probe("os.environ", _environment, _set_environment, view=labelled("os.environ"), keyed=True),
    Probe(
        "torch._logging.set_logs",
        _logs,
        _set_logs,
        view=lambda value: value[0] | dict.fromkeys(sorted(value[1]), True),
        uses=("torch._logging._internal._init_logs",),
    ),
]
