"""A way to leak each piece of watched state, and a way to see it that does not use our probes."""

import contextlib
import copy
import functools
import io
import locale
import logging
import multiprocessing
import os
import signal
import sys
import warnings
from typing import Any, NamedTuple

import numpy
import torch
import torch._dynamo
import torch._inductor.hooks
from torch import _C, backends, nn
from torch._dynamo import compiled_autograd, convert_frame, trace_rules
from torch._functorch.vmap import vmap_increment_nesting
from torch._inductor.choices import InductorChoices
from torch._inductor.decomposition import decompositions
from torch._inductor.lowering import lowerings
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd import forward_ad, graph
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import BaseTorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils import _python_dispatch

from compiler_testing import NpuGuardPolicy, get_installed_guard_filter, record_compiles
from compiler_testing._base.gate import exists, resolve

entered = []
ERF, ATEN = torch.ops.aten.erf.default, torch.library.Library("aten", "IMPL")


class Case(NamedTuple):
    row: str  # the name of the row that has to catch it
    leak: Any
    see: Any
    needs: str = "torch.ones"
    reported: str | None = None  # the name in the report, where that is not the row's


def enter(manager):
    entered.append(manager)
    manager.__enter__()


def hook(*args):
    return None


def helper(x):
    return x.sin()


def replaced(x):
    return x.cos()


class Passing(_python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


class Choices(InductorChoices):
    def uuid(self):
        return "ours"


class Finder:
    def find_spec(self, *args):
        return None


def no_importer(path):
    raise ImportError(path)


class SameVariables(type(os.environ)):
    """Other cases still reach the real environment through it."""


def rebind_environment():
    stand_in = copy.copy(os.environ)
    stand_in.__class__ = SameVariables
    vars(os)["environ"] = stand_in


def start_fake_group(size=2):
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)


def other(value):
    return not value if isinstance(value, bool | None) else value + 1


def variable(row, path, change=other, **options):
    parent, _, key = path.rpartition(".")

    def leak():
        with backends.__dict__["m"].__dict__["__allow_nonbracketed_mutation"]():
            setattr(resolve(parent), key, change(resolve(path)))

    return Case(row, leak, lambda: resolve(path), needs=path, **options)


def backend_flag(name, change=other):
    return variable(f"torch.backends.{name}", f"torch.backends.{name}", change)


def config(path, change=other):
    return variable("config modules", path, change, reported=path)


def pair(row, getter, setter, change=other):
    getter, setter = (path if "." in path and path[0] == "t" else f"torch._C.{path}" for path in (getter, setter))
    return Case(row, lambda: resolve(setter)(change(resolve(getter)())), lambda: resolve(getter)(), needs=setter)


def jit(row, getter, setter=None, change=other):
    return pair(f"JIT {row}", f"_jit_{getter}", f"_jit_{setter or getter.replace('get_', 'set_')}", change)


def jit_exchange(row, name, dummy=True, change=other):
    def see():
        getattr(_C, name)(value := getattr(_C, name)(dummy))
        return value

    return Case(f"JIT {row}", lambda: getattr(_C, name)(change(see())), see)


def registry(row, register, path):
    return Case(row, lambda: resolve(register)(hook), lambda: len(resolve(path) or ()), register, f"{row}[")


def module_hook(kind, register=None):
    module = "torch.nn.modules.module"
    path = f"{module}._global_{kind}_hooks"
    return registry(f"module {kind} hooks", f"{module}.register_module_{register or kind}_hook", path)


def sdp(name):
    cuda = "torch.backends.cuda"
    return pair(f"{cuda}.{name}_sdp_enabled", f"{cuda}.{name}_sdp_enabled", f"{cuda}.enable_{name}_sdp")


def autocast(device):
    def other_dtype():
        return torch.float16 if torch.get_autocast_dtype(device) == torch.bfloat16 else torch.bfloat16

    yield Case(
        f"autocast ({device})",
        lambda: torch.set_autocast_enabled(device, not torch.is_autocast_enabled(device)),
        lambda: torch.is_autocast_enabled(device),
    )
    yield Case(
        f"autocast dtype ({device})",
        lambda: torch.set_autocast_dtype(device, other_dtype()),
        lambda: torch.get_autocast_dtype(device),
    )


def nesting():
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def precision():
    seen = [backends.fp32_precision, backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision]
    seen += [backends.mkldnn.matmul.fp32_precision, backends.mkldnn.rnn.fp32_precision]
    for legacy in (torch.get_float32_matmul_precision, lambda: backends.cudnn.allow_tf32):
        with contextlib.suppress(RuntimeError):
            seen.append(legacy())
    return seen


def validates():
    return torch.distributions.Distribution._validate_args


def register_backend():
    torch._dynamo.register_backend(lambda gm, inputs: gm, name="leaked_backend")


# fmt: off
CASES = [
    Case("torch.backends.flags_frozen", torch.backends.disable_global_flags, torch.backends.flags_frozen),
    Case("torch function state", lambda: enter(_C.DisableTorchFunctionSubclass()), _C._get_torch_function_state),
    Case("default device", lambda: torch.set_default_device("meta"), torch.get_default_device),
    Case("default device", lambda: enter(torch.device("meta")), lambda: torch.empty(0).device),
    Case("torch function modes", lambda: enter(BaseTorchFunctionMode()), _C._len_torch_function_stack),
    Case("torch dispatch modes", lambda: enter(Passing()),
         lambda: (_C._len_torch_dispatch_stack(), _python_dispatch.is_in_torch_dispatch_mode())),
    Case("torch dispatch modes", lambda: enter(FakeTensorMode()),
         lambda: (type(torch.empty(0)), _C._only_lift_cpu_tensors(), _python_dispatch.is_in_torch_dispatch_mode())),
    Case("pre-dispatch modes", lambda: enter(FunctionalTensorMode(pre_dispatch=True)),
         torch._ops._len_torch_dispatch_stack_pre_dispatch),
    Case("thread-local dispatch keys",
         lambda: _C._dispatch_tls_set_dispatch_key_excluded(_C.DispatchKey.Negative, True),
         lambda: _C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.Negative)),
    variable("FX node metadata preservation", "torch.fx.traceback.should_preserve_node_meta"),
    Case("functorch stack depth", lambda: enter(vmap_increment_nesting(2, "error")), _C._functorch.maybe_current_level),
    Case("functorch stack depth", lambda: enter(torch._functorch.eager_transforms.grad_increment_nesting()),
         _C._functorch.maybe_current_level),
    Case("inference mode", lambda: enter(torch.inference_mode()),
         lambda: (torch.is_inference_mode_enabled(), torch.is_grad_enabled(), _C._is_fwd_grad_enabled())),
    pair("grad mode", "torch.is_grad_enabled", "torch.set_grad_enabled"),
    pair("forward grad mode", "_is_fwd_grad_enabled", "_set_fwd_grad_enabled"),
    pair("autograd multithreading", "_is_multithreading_enabled", "torch.autograd.set_multithreading_enabled"),
    pair("view replay", "_is_view_replay_enabled", "_set_view_replay_enabled"),
    pair("autograd fallback mode", "_get_autograd_fallback_mode", "_set_autograd_fallback_mode", lambda _: "nothing"),
    pair("grad layout enforcement", "_is_grad_layout_enforcement_enabled", "_set_grad_layout_enforcement_enabled"),
    pair("warning on a grad stream mismatch", "_warn_on_accumulate_grad_stream_mismatch",
         "_set_warn_on_accumulate_grad_stream_mismatch"),
    pair("override of a stale capture stream", "_override_stale_capture_stream", "_set_override_stale_capture_stream"),
    pair("anomaly mode", "torch.is_anomaly_enabled", "torch.autograd.set_detect_anomaly"),
    Case("forward-AD level", forward_ad.enter_dual_level, lambda: forward_ad._current_level),
    pair("vmap fallback", "_functorch._is_vmap_fallback_enabled", "_functorch._set_vmap_fallback_enabled"),
    Case("saved-tensor hooks", lambda: enter(graph.saved_tensors_hooks(helper, helper)),
         lambda: _C._autograd._top_saved_tensors_default_hooks(True)),
    Case("ban on saved-tensor hooks", lambda: enter(graph.disable_saved_tensors_hooks("no")),
         _C._autograd._saved_tensors_hooks_is_enabled),
    variable("mutation of saved tensors", "torch.autograd.graph._allow_mutation_on_saved_tensors_enabled"),
    variable("checkpoint debugging", "torch.utils.checkpoint._checkpoint_debug_enabled"),
    variable("checkpoint early stop", "torch.utils.checkpoint._enable_checkpoint_early_stop"),
    *(case for device in ["cpu", "cuda", "xpu", "mps", "hpu", "xla", "ipu", "mtia", "maia", "privateuseone"]
      for case in autocast(device)),
    pair("autocast caching", "torch.is_autocast_cache_enabled", "torch.set_autocast_cache_enabled"),
    Case("autocast nesting", torch.autocast_increment_nesting, nesting),
    Case("default dtype", lambda: torch.set_default_dtype(torch.float64), torch.get_default_dtype),
    Case("deterministic algorithms", lambda: torch.use_deterministic_algorithms(True, warn_only=True),
         lambda: (torch.get_deterministic_debug_mode(), getattr(torch._inductor.config, "deterministic", None))),
    variable(*["torch.utils.deterministic.fill_uninitialized_memory"] * 2),
    Case("float32 precision", lambda: torch.set_float32_matmul_precision("medium"), precision),
    Case("float32 precision", lambda: _C._set_fp32_precision_setter("generic", "all", "tf32"), precision),
    Case("float32 precision", lambda: setattr(backends.mkldnn.rnn, "fp32_precision", "bf16"), precision),
    Case("float32 precision", lambda: _C._set_cudnn_allow_tf32(False), precision),
    Case("number of threads", lambda: torch.set_num_threads(torch.get_num_threads() + 1), torch.get_num_threads),
    Case("flushing of denormals", lambda: torch.set_flush_denormal(True), lambda: sys.float_info.min / 4 > 0),
    *map(backend_flag, ["cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "mkldnn.enabled",
                        "mkldnn.deterministic", "miopen.immediate", "opt_einsum.enabled",
                        "cuda.matmul.allow_fp16_accumulation", "cuda.matmul.allow_fp16_reduced_precision_reduction",
                        "cuda.matmul.allow_bf16_reduced_precision_reduction",
                        "cuda.matmul.prefer_cublaslt_grouped_gemm"]),
    backend_flag("opt_einsum.strategy", lambda _: "greedy"),
    backend_flag("cudnn.depthwise_kernel", lambda _: "native"),
    backend_flag("quantized.engine", lambda now: next(e for e in backends.quantized.supported_engines if e != now)),
    pair("torch.backends.cudnn.benchmark_limit", "_cuda_get_cudnn_benchmark_limit", "_cuda_set_cudnn_benchmark_limit"),
    pair("torch.backends.nnpack.enabled", "_get_nnpack_enabled", "torch.backends.nnpack.set_flags"),
    *map(sdp, ["flash", "mem_efficient", "math", "cudnn"]),
    pair("torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed",
         "torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed",
         "torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp"),
    pair("torch.backends.mha fast path", "torch.backends.mha.get_fastpath_enabled",
         "torch.backends.mha.set_fastpath_enabled"),
    Case("torch.backends.python_native", lambda: backends.python_native.disable_operations("bmm"),
         lambda: backends.python_native.is_operation_disabled("bmm"), "torch.backends.python_native"),
    pair("ahead-of-time native kernels", "_get_native_aot_enabled", "_set_native_aot_enabled"),
    pair("overrideable SDPA kernel", "_get_overrideable_sdp_enabled", "_set_sdp_use_overrideable"),
    pair("FA3 SDPA kernel", "_get_fa3_sdp_enabled", "_set_sdp_use_fa3"),
    pair("FA4 SDPA kernel", "_get_fa4_sdp_enabled", "_set_sdp_use_fa4"),
    pair("SDPA priority order", "_get_sdp_priority_order", "_set_sdp_priority_order", lambda order: order[::-1]),
    pair("SM carve-out", "_get_sm_carveout_experimental", "_set_sm_carveout_experimental", lambda _: 8),
    *map(module_hook, ["forward_pre", "forward", "buffer_registration", "module_registration",
                       "parameter_registration"]),
    module_hook("backward_pre", "full_backward_pre"),
    module_hook("backward", "full_backward"),
    *(registry(f"optimizer {when} hooks", f"torch.optim.optimizer.register_optimizer_step_{when}_hook",
               f"torch.optim.optimizer._global_optimizer_{when}_hooks") for when in ("pre", "post")),
    Case("print options", lambda: torch.set_printoptions(precision=1), lambda: torch._tensor_str.PRINT_OPTS.precision),
    pair("warn always", "torch.is_warn_always_enabled", "torch.set_warn_always"),
    *(pair(f"torch.__future__.{name}", f"torch.__future__.get_{name}", f"torch.__future__.set_{name}")
      for name in ("overwrite_module_params_on_conversion", "swap_module_params_on_conversion")),
    pair("broadcast warning", "_get_backcompat_broadcast_warn", "_set_backcompat_broadcast_warn"),
    pair("keepdim warning", "_get_backcompat_keepdim_warn", "_set_backcompat_keepdim_warn"),
    pair("sparse invariant checks", "torch.sparse.check_sparse_tensor_invariants.is_enabled",
         "_set_check_sparse_tensor_invariants"),
    Case("distribution validation", lambda: torch.distributions.Distribution.set_default_validate_args(not validates()),
         validates),
    Case("parametrization caching", lambda: enter(nn.utils.parametrize.cached()),
         lambda: nn.utils.parametrize._cache_enabled),
    Case("safe globals", lambda: torch.serialization.add_safe_globals([Case]),
         lambda: Case in torch.serialization.get_safe_globals(), reported="safe globals[tests.isolation.leaks.Case]"),
    Case("hub directory", lambda: torch.hub.set_dir("elsewhere"), torch.hub.get_dir),
    Case("running profiler", lambda: enter(torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])),
         lambda: (torch.autograd._profiler_enabled(), torch.autograd.profiler._is_profiler_enabled)),
    Case("os.environ", lambda: os.environ.update(TORCHDYNAMO_VERBOSE="0"),
         lambda: os.environ.get("TORCHDYNAMO_VERBOSE"), reported="os.environ['TORCHDYNAMO_VERBOSE']"),
    Case("torch._logging.set_logs", lambda: torch._logging.set_logs(aot=logging.INFO, recompiles=True),
         lambda: (logging.getLogger("torch._functorch.aot_autograd").level,
                  torch._dynamo.guards.is_recompiles_enabled())),
    Case("open guard policies", lambda: enter(NpuGuardPolicy(disable_hasattr=True)), get_installed_guard_filter),
    Case("open compile recordings", lambda: enter(record_compiles()), lambda: convert_frame._compile),
    Case("compiler stance", lambda: torch.compiler.set_stance("force_eager"),
         lambda: torch._dynamo.eval_frame._stance.stance),
    pair("default backend", "torch.compiler.get_default_backend", "torch.compiler.set_default_backend",
         lambda _: "eager"),
    Case("error on graph break", lambda: enter(torch._dynamo.error_on_graph_break(True)),
         torch._dynamo.utils._get_error_on_graph_break),
    pair("Dynamo's recursion limit", "torch._dynamo.get_recursion_limit", "torch._dynamo.set_recursion_limit",
         lambda _: 5000),
    *(registry(f"compile {when} callbacks", f"torch._dynamo.on_compile_{when}",
               f"torch._dynamo.callback_handler.{when}_callbacks") for when in ("start", "end")),
    Case("compiled autograd", lambda: enter(compiled_autograd._enable(helper)),
         lambda: (compiled_autograd.compiled_autograd_enabled, compiled_autograd.depth)),
    registry("bytecode hooks", "torch._dynamo.convert_frame.register_bytecode_hook",
             "torch._dynamo.convert_frame._bytecode_hooks"),
    registry("recompile context hooks", "torch._dynamo.utils.register_hook_for_recompile_user_context",
             "torch._dynamo.utils._recompile_user_contexts"),
    variable("guard manager hook", "torch._dynamo.guards.guard_manager_testing_hook_fn", lambda _: hook),
    Case("Inductor's intermediate hooks", lambda: enter(torch._inductor.hooks.intermediate_hook(hook)),
         lambda: len(torch._inductor.hooks.INTERMEDIATE_HOOKS), reported="Inductor's intermediate hooks["),
    *(variable(*[f"torch.fx.config.{name}"] * 2)
      for name in ("disable_progress", "verbose_progress", "do_not_emit_stack_traces")),
    Case("registered backends", register_backend, lambda: "leaked_backend" in torch.compiler.list_backends(),
         reported="registered backends['leaked_backend']"),
    Case("allow_in_graph", lambda: torch.compiler.allow_in_graph(helper),
         lambda: trace_rules.is_callable_allowed(helper), reported="allow_in_graph(tests.isolation.leaks.helper)"),
    Case("disallow_in_graph", lambda: torch._dynamo.disallow_in_graph(torch.sub),
         lambda: trace_rules.is_callable_disallowed(torch.sub), reported="disallow_in_graph("),
    Case("substitute_in_graph", lambda: torch.compiler.substitute_in_graph(replaced)(helper),
         lambda: trace_rules.lookup(replaced), reported="substitute_in_graph(tests.isolation.leaks.replaced)"),
    config("torch._dynamo.config.recompile_limit"),
    config("torch._inductor.config.cpp.threads"),
    config("torch._functorch.config.donated_buffer"),
    config("torch.fx.experimental._config.use_duck_shape"),
    config("torch.compiler.config.cache_key_tag", lambda tag: tag + "x"),
    config("torch.utils.serialization.config.save.compute_crc32"),
    Case("config modules", lambda: torch._dynamo.config.reorderable_logging_functions.add(print),
         lambda: print in torch._dynamo.config.reorderable_logging_functions,
         reported="torch._dynamo.config.reorderable_logging_functions"),
    Case("os.environ", lambda: os.environ.update(MYLIB_MODE="fast"), lambda: os.environ.get("MYLIB_MODE"),
         reported="os.environ['MYLIB_MODE']"),
    Case("working directory", lambda: os.chdir(os.path.dirname(__file__)), os.getcwd),
    Case("sys.modules", lambda: sys.modules.update(not_installed=None), lambda: "not_installed" in sys.modules,
         reported="sys.modules['not_installed']"),
    Case("monkeypatches of torch", lambda: setattr(nn.functional, "mish", lambda x: x), lambda: nn.functional.mish,
         reported="torch.nn.functional.mish"),
    Case("Inductor's choices handler", lambda: V.set_choices_handler(Choices()), lambda: type(V.choices)),
    Case("registered Inductor choices", lambda: torch._inductor.choices.register_inductor_choices("mine", Choices),
         lambda: torch._inductor.choices.registered_inductor_choices(),
         "torch._inductor.choices.register_inductor_choices", "registered Inductor choices['mine']"),
    *(registry(f"CUDA graph {kind} hooks", f"torch.cuda.graphs.register_graph_{kind}_hook",
               f"torch.cuda.graphs._global_{kind}_hooks")
      for kind in ("capture_start", "capture_end", "instantiate", "replay_start", "replay_end", "destroy")),
    Case("default process group", start_fake_group, torch.distributed.is_initialized),
    pair("graph executor optimize", "_get_graph_executor_optimize", "_set_graph_executor_optimize"),
    Case("JIT enabled", torch.jit._state.disable, lambda: bool(torch.jit._state._enabled)),
    jit("fusion on CPU", "can_fuse_on_cpu", "override_can_fuse_on_cpu"),
    jit("legacy fusion on CPU", "can_fuse_on_cpu_legacy", "override_can_fuse_on_cpu_legacy"),
    jit("NNC fuser", "texpr_fuser_enabled", "set_texpr_fuser_enabled"),
    jit("NNC dynamic shapes", "texpr_dynamic_shape_enabled", "set_texpr_dynamic_shape_enabled"),
    jit("NNC reductions", "texpr_reductions_enabled", "set_texpr_reductions_enabled"),
    jit("NNC fallback", "texpr_fallback_allowed", "texpr_set_fallback_allowed"),
    pair("JIT oneDNN fusion", "torch.jit.onednn_fusion_enabled", "torch.jit.enable_onednn_fusion"),
    jit("symbolic shapes test mode", "symbolic_shapes_test_mode_enabled", "set_symbolic_shapes_test_mode"),
    jit("ONNX logging", "is_onnx_log_enabled", "set_onnx_log_enabled"),
    jit("logging_option", "get_logging_option", change=lambda _: "nothing_by_this_name"),
    *(jit(name, f"get_{name}") for name in (
        "num_profiled_runs", "inline_everything_mode", "tracer_state_warn", "te_cuda_pointwise_block_count",
        "te_cuda_pointwise_block_size", "te_cuda_pointwise_loop_levels", "te_generate_block_code",
        "te_must_use_llvm_cpu")),
    pair("JIT fusion group inlining", "_debug_get_fusion_group_inlining", "_debug_set_fusion_group_inlining"),
    jit_exchange("profiling executor", "_jit_set_profiling_executor"),
    jit_exchange("profiling mode", "_jit_set_profiling_mode"),
    jit_exchange("autocast", "_jit_set_autocast_mode"),
    jit_exchange("fusion strategy", "_jit_set_fusion_strategy", [("STATIC", 1)], lambda _: [("DYNAMIC", 7)]),
    Case("sys.path", lambda: sys.path.insert(0, "examples"), lambda: list(sys.path)),
    Case("sys.meta_path", lambda: sys.meta_path.insert(0, Finder()), lambda: list(sys.meta_path)),
    Case("sys.path_hooks", lambda: sys.path_hooks.append(no_importer), lambda: list(sys.path_hooks)),
    *(variable(path, path, functools.partial)
      for path in ("builtins.__import__", "builtins.print", "warnings.showwarning")),
    variable("sys.argv", "sys.argv", lambda words: [*words, "--fast"]),
    variable("standard streams", "sys.stdin", lambda _: io.StringIO(), reported="sys.stdin"),
    Case("warning filters", lambda: warnings.simplefilter("ignore", BytesWarning, 7), lambda: list(warnings.filters)),
    Case("recursion limit", lambda: sys.setrecursionlimit(2 * sys.getrecursionlimit()), sys.getrecursionlimit),
    Case("signal handlers", lambda: signal.signal(signal.SIGTERM, hook),
        lambda: signal.getsignal(signal.SIGTERM), reported="handler of SIGTERM"),
    Case("locale", lambda: locale.setlocale(locale.LC_NUMERIC, "C.UTF-8"), lambda: locale.setlocale(locale.LC_ALL)),
    Case("start method", lambda: multiprocessing.set_start_method("spawn", force=True),
        lambda: multiprocessing.get_start_method(True)),
    Case("NumPy's error mode", lambda: numpy.seterr(over="ignore"), numpy.geterr),
    Case("levels of loggers", lambda: logging.getLogger("a.b").setLevel(5),
        lambda: logging.getLogger("a.b.c").isEnabledFor(5), reported="logging.getLogger('a.b').level"),
    Case("handlers of the root logger", lambda: logging.root.addHandler(logging.NullHandler()),
        lambda: len(logging.root.handlers), reported="logging.getLogger('root').handlers"),
    Case("logging.disable", lambda: logging.disable(1), lambda: logging.root.manager.disable),
    Case("object behind os.environ", rebind_environment, lambda: type(os.environ)),
    Case("lowerings", lambda: lowerings.update({ERF: hook}), lambda: lowerings[ERF],
        reported="lowering of aten.erf.default"),
    Case("decompositions", lambda: decompositions.update({ERF: hook}), lambda: ERF in decompositions,
        reported="decomposition of aten.erf.default"),
    Case("added kernels", lambda: ATEN.impl("lgamma", helper, "XLA"),
        lambda: _C._dispatch_has_kernel_for_dispatch_key("aten::lgamma", "XLA"),
        reported="kernel of aten::lgamma for XLA"),
    Case("JIT emit hooks", lambda: _C._jit_set_emit_hooks(hook, hook), lambda: all(_C._jit_get_emit_hooks())),
]
# fmt: on
if sys.platform == "linux":
    sharing = "torch.multiprocessing.get_sharing_strategy", "torch.multiprocessing.set_sharing_strategy"
    CASES.append(pair("tensor sharing strategy", *sharing, lambda _: "file_system"))
if backends.cuda.is_built():
    CASES.append(pair("CUDA sync debug mode", "_cuda_get_sync_debug_mode", "_cuda_set_sync_debug_mode"))
    for library, choice in (("linalg", "cusolver"), ("blas", "cublaslt")):
        name = f"torch.backends.cuda.preferred_{library}_library"
        CASES.append(pair(name, name, name, lambda _, choice=choice: choice))
CASES = [case for case in CASES if exists(case.needs)]

TIDY_CONTEXTS = {
    "sdpa_kernel": lambda: sdpa_kernel([SDPBackend.MATH], set_priority=True),
    "cudnn.flags": lambda: backends.cudnn.flags(enabled=True, allow_tf32=False),
    "mkldnn.flags": lambda: backends.mkldnn.flags(enabled=False, allow_tf32=None),
    "backends.flags": lambda: backends.flags(fp32_precision="tf32"),
    "opt_einsum.flags": lambda: backends.opt_einsum.flags(enabled=False),
    "autocast": lambda: torch.autocast("cpu"),
    "inference_mode": torch.inference_mode,
    "detect_anomaly": lambda: torch.autograd.set_detect_anomaly(True, check_nan=False),
    "device": lambda: torch.device("meta"),
    "fake": FakeTensorMode,
    "fuser": lambda: torch.jit.fuser("fuser0"),
    "profiler": lambda: torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]),
    "stance": lambda: torch.compiler.set_stance("force_eager"),
    "config.patch": lambda: torch._inductor.config.patch(
        {"cpp.threads": 7, "reorder_for_compute_comm_overlap_passes": []}
    ),
    "safe_globals": lambda: torch.serialization.safe_globals([Case]),
    "compiled_autograd": lambda: compiled_autograd._enable(helper),
    "dual_level": forward_ad.dual_level,
    "hook handle": lambda: nn.modules.module.register_module_full_backward_hook(hook),
    "forward hook handle": lambda: nn.modules.module.register_module_forward_hook(hook, always_call=True),
}
