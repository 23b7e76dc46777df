"""Global hooks, and the remaining state of eager torch."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributions import Distribution
from torch.nn.utils import parametrize

from ..._base.gate import lazy
from ..._base.values import refill
from ..row import Policy, Row
from .shapes import attribute, mapping, members, native

_MODULE = "torch.nn.modules.module"
# Each kind, and what its register function calls it.
_MODULE_HOOKS = {
    "forward_pre": "forward_pre",
    "forward": "forward",
    "backward_pre": "full_backward_pre",
    "backward": "full_backward",
    "buffer_registration": "buffer_registration",
    "module_registration": "module_registration",
    "parameter_registration": "parameter_registration",
}
_REGISTER = _MODULE + ".register_module_{}_hook"

_logging = lazy("torch._logging._internal")
_first_compile = lazy("torch._dynamo.eval_frame.TorchPatcher.patch")
_print_options = lazy("torch._tensor_str.PRINT_OPTS")


def _logs() -> tuple[dict[str, Any], set[str]]:
    state = _logging().log_state
    return dict(state.log_qname_to_level), set(state.artifact_names)


def _set_logs(value: tuple[dict[str, Any], set[str]]) -> None:
    state = _logging().log_state
    refill(state.log_qname_to_level, value[0])
    refill(state.artifact_names, value[1])
    _logging()._init_logs()


def _set_profiler(running: bool) -> None:
    if not running:  # a profiler that the test stopped cannot be started again
        autograd: Any = torch._C._autograd
        legacy = autograd._profiler_type().name == "LEGACY"
        (autograd._disable_profiler_legacy if legacy else autograd._disable_profiler)()
        torch.autograd.profiler._set_is_profiler_enabled(False)


def _validation() -> tuple[bool, bool]:
    """Return whether distributions validate, and whether the first compile, which turns validation off, has run."""
    return Distribution._validate_args, _first_compile().cache_info().currsize > 0


def _set_validation(value: tuple[bool, bool]) -> None:
    enabled, compiled_before = value
    if not compiled_before:
        _first_compile().cache_clear()  # the next compile is the first again, as it would be alone
    Distribution.set_default_validate_args(enabled)


def _set_parametrization_cache(depth: int) -> None:
    parametrize._cache_enabled = depth
    parametrize._cache = {}


SAFE_GLOBALS = members(
    "safe globals",
    "torch._weights_only_unpickler._marked_safe_globals_set",
    declaration=True,
    api="torch.serialization.add_safe_globals",
)
SETTINGS = [
    *(
        mapping(f"module {kind} hooks", f"{_MODULE}._global_{kind}_hooks", api=_REGISTER.format(word))
        for kind, word in _MODULE_HOOKS.items()
    ),
    *(
        mapping(
            f"module forward hooks {option}",
            f"{_MODULE}._global_forward_hooks_{option}",
            policy=Policy.RESTORE,
            api=_REGISTER.format("forward"),
        )
        for option in ("with_kwargs", "always_called")
    ),
    # Removing the last backward hook does not reset this flag, so even a tidy test changes it.
    attribute(
        "kind of module backward hook",
        f"{_MODULE}._global_is_full_backward_hook",
        policy=Policy.RESTORE,
        api="torch.nn.modules.module.register_module_full_backward_hook",
    ),
    mapping(
        "optimizer pre hooks",
        "torch.optim.optimizer._global_optimizer_pre_hooks",
        api="torch.optim.optimizer.register_optimizer_step_pre_hook",
    ),
    mapping(
        "optimizer post hooks",
        "torch.optim.optimizer._global_optimizer_post_hooks",
        api="torch.optim.optimizer.register_optimizer_step_post_hook",
    ),
    Row(
        "print options",
        lambda: vars(_print_options()).copy(),
        lambda v: refill(vars(_print_options()), v),
        view=lambda v: vars(type(_print_options())()) | v,
        needs=["torch._tensor_str.PRINT_OPTS"],
        api="torch.set_printoptions",
    ),
    Row("warn always", torch.is_warn_always_enabled, torch.set_warn_always, api="torch.set_warn_always"),
    *(
        Row(
            f"torch.__future__.{name}",
            f"torch.__future__.get_{name}",
            f"torch.__future__.set_{name}",
            api=f"torch.__future__.set_{name}",
        )
        for name in ("overwrite_module_params_on_conversion", "swap_module_params_on_conversion")
    ),
    native(
        "broadcast warning",
        "_get_backcompat_broadcast_warn",
        "_set_backcompat_broadcast_warn",
        api="torch.utils.backcompat.broadcast_warning",
    ),
    native(
        "keepdim warning",
        "_get_backcompat_keepdim_warn",
        "_set_backcompat_keepdim_warn",
        api="torch.utils.backcompat.keepdim_warning",
    ),
    native(
        "sparse invariant checks",
        "_check_sparse_tensor_invariants",
        "_set_check_sparse_tensor_invariants",
        api="torch.sparse.check_sparse_tensor_invariants",
    ),
    Row(
        "distribution validation",
        _validation,
        _set_validation,
        view=lambda value: value[0],
        excuse=lambda before, after: not before[1] and after == (False, True),
        needs=["torch.distributions.Distribution._validate_args", "torch._dynamo.eval_frame.TorchPatcher.patch"],
        api="torch.distributions.Distribution.set_default_validate_args",
    ),
    Row(
        "parametrization caching",
        lambda: parametrize._cache_enabled,
        _set_parametrization_cache,
        needs=["torch.nn.utils.parametrize._cache_enabled", "torch.nn.utils.parametrize._cache"],
        api="torch.nn.utils.parametrize.cached",
    ),
    SAFE_GLOBALS,
    attribute("hub directory", "torch.hub._hub_dir", api="torch.hub.set_dir"),
    attribute(
        "tensor sharing strategy",
        "torch.multiprocessing._sharing_strategy",
        api="torch.multiprocessing.set_sharing_strategy",
    ),
    Row(
        "running profiler",
        "torch._C._autograd._profiler_enabled",
        _set_profiler,
        one_way=True,
        needs=[
            *(
                f"torch._C._autograd.{name}"
                for name in ("_profiler_type", "_disable_profiler", "_disable_profiler_legacy")
            ),
            "torch.autograd.profiler._set_is_profiler_enabled",
        ],
        api="torch.profiler.profile",
    ),
    Row(
        "torch._logging.set_logs",
        _logs,
        _set_logs,
        view=lambda value: value[0] | dict.fromkeys(sorted(value[1]), True),
        needs=["torch._logging._internal._init_logs", "torch._logging._internal.log_state"],
    ),
]
