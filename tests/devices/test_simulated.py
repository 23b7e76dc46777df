"""Habits of devices and packages that are not here, each simulated from its source."""

import importlib
import os
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy
import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from compiler_testing import ParityError, assert_matches_eager, isolated
from compiler_testing.checks.assertions.snapshots import munge
from compiler_testing.checks.comparison import internals
from compiler_testing.isolation.rows import npu
from tests.checks.comparison.backends import rewriting
from tests.devices.test_comparison import attend, mlp, too_large
from tests.helpers import ROOT, script

aten = torch.ops.aten


@torch.compiler.disable
def dealt_by_size(x):
    """CUDA's dropout deals the same random numbers out by the size of the dtype."""
    per_thread = 16 // x.itemsize
    return x * (torch.rand(per_thread, x.numel() // per_thread, dtype=torch.float32).t() > 0.1).reshape(x.shape)


@torch.compiler.disable
def drawn_by_dtype(x):
    return x + 0.1 * torch.empty_like(x).uniform_()


@torch.compiler.disable
def from_a_generator_of_its_own(x):
    return x + 0.1 * torch.empty_like(x).normal_(generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("draw", [dealt_by_size, drawn_by_dtype, from_a_generator_of_its_own])
def test_float64_run_with_other_random_numbers_is_no_reference(draw):
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 64).bfloat16().requires_grad_(False), torch.randn(32, 64).bfloat16()
    assert_matches_eager(lambda x: x + draw(layer(x)), (x,), backend="aot_eager_decomp_partition")
    with pytest.raises(ParityError, match="other random numbers"):
        assert_matches_eager(lambda x: x + draw(layer(x)), (x,), backend=too_large(1.1))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_device_that_garbles_a_conversion_widens_nothing(dtype):
    """MPS on torch 2.14 gives zeros for one conversion. Here it is each that leads to float64, or from it."""
    model, x, convert = mlp().requires_grad_(False), torch.randn(8, 16), torch.Tensor.to

    def garbling(tensor, *args, **kwargs):
        result = convert(tensor, *args, **kwargs)
        is_in_a_run = torch._dynamo.eval_frame._stance.stance == "force_eager"
        return result * 0 if is_in_a_run and result.dtype == dtype != tensor.dtype and tensor.numel() > 1 else result

    with mock.patch.object(torch.Tensor, "to", garbling), pytest.raises(ParityError, match="no float64 run was"):
        assert_matches_eager(model, (x,), backend=too_large(1.01))


def test_result_that_is_right_where_eagers_kernel_is_not():
    @torch.compiler.disable
    def decay(x):
        return x * (1 - torch.tensor(0.997, dtype=x.dtype))  # 0.0039 in bfloat16

    def exact(factor):
        return lambda fn: lambda x: x.tanh() * factor

    x = torch.randn(64).bfloat16()
    assert_matches_eager(lambda x: decay(x.tanh()), (x,), compile_with=exact(0.003))
    with pytest.raises(ParityError, match="too far from eager"):
        assert_matches_eager(lambda x: decay(x.tanh()), (x,), compile_with=exact(0.0034))


class WithTf32(torch.fx.Interpreter):
    def call_function(self, target, args, kwargs):
        if target in (aten.convolution.default, aten.convolution_backward.default):
            args = [arg.half().float() if getattr(arg, "ndim", 0) == 4 else arg for arg in args]
        return target(*args, **kwargs)


@pytest.mark.parametrize("setting", ["TF32", "HF32"])
def test_backend_that_takes_a_shortcut_which_eager_did_not(setting, monkeypatch):
    torch.manual_seed(0)
    backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(WithTf32(graph).run))
    model, x = nn.Conv2d(3, 16, 3, bias=False), torch.randn(4, 3, 16, 16)
    with pytest.raises(ParityError, match="values differ"):
        assert_matches_eager(model, (x,), backend=backend)
    if setting == "TF32":
        torch.backends.mkldnn.conv.fp32_precision = "tf32"
    else:
        assert (npu.allows_hf32("conv"), npu.allows_hf32("matmul")) == (True, False)
        monkeypatch.setattr("compiler_testing.checks.comparison.running._devices", lambda tensors: frozenset(["npu"]))
        monkeypatch.setattr(torch.amp, "is_autocast_available", lambda device: False)
    assert_matches_eager(model, (x,), backend=backend)
    with pytest.raises(ParityError, match="values differ"):
        assert_matches_eager(model, (x,), backend=too_large(1.02))


def test_output_of_a_replayed_graph_may_be_overwritten(monkeypatch):
    buffer, calls = torch.zeros(3), [(torch.randn(3),) for _ in range(5)]
    replaying = rewriting(lambda out, args: buffer.copy_(out))
    trees = types.SimpleNamespace(get_manager=lambda index, create_if_none_exists: None)
    monkeypatch.setitem(sys.modules, "graph_trees", trees)
    monkeypatch.setitem(internals.GRAPH_TREES, "cpu", ("graph_trees", "reset"))
    with pytest.raises(ParityError, match="an earlier call returned"):
        assert_matches_eager(torch.sin, calls[0], also=calls[1:], backend=replaying)
    trees.get_manager = lambda index, create_if_none_exists: object()
    assert_matches_eager(torch.sin, calls[0], also=calls[1:], backend=replaying)


def test_outputs_that_overlap_in_a_runtimes_arena():
    arena = numpy.zeros(64, numpy.float32)
    in_arena = rewriting(lambda out, args: torch.from_numpy(arena[len(out) :][: len(out)]).copy_(out))
    options = {"backend": in_arena, "dynamic": False, "vary": ()}
    assert_matches_eager(torch.sin, (torch.randn(8),), also=[(torch.randn(16),)], **options)
    with pytest.raises(ParityError, match="an earlier call returned"):
        assert_matches_eager(torch.sin, (torch.randn(8),), also=[(torch.randn(10),)], **options)


@pytest.mark.parametrize("is_compared", [False, True])
def test_inductor_fuses_no_attention_with_dropout_in_a_comparison(is_compared):
    """A GPU's fused kernel would draw another mask."""
    args = tuple(torch.randn(2, 4, 16, 32, requires_grad=True) for _ in range(3))

    def stop(graph):
        raise KeyError(f"fused: {bool(torch._dynamo.utils.counters['inductor']['fuse_attention'])}")

    with (
        torch._inductor.config.patch(joint_custom_post_pass=stop),
        pytest.raises(Exception, match=f"fused: {not is_compared}"),
    ):
        assert_matches_eager(attend, args) if is_compared else torch.compile(attend)(*args)


LIBRARY = """
import torch
launches = 0

class Kernel:
    def __init__(self):
        self.cache = {}

    def __call__(self, x):
        global launches
        launches += 1
        self.cache["built"] = True
        return x * 2

kernel = Kernel()
"""


@pytest.mark.parametrize("folder", ["site-packages", "dist-packages", "target", "project"])
def test_caches_of_an_installed_package_are_its_own(tmp_path, monkeypatch, folder):
    root = tmp_path / folder
    (root / "vendor_kernels").mkdir(parents=True)
    (root / "vendor_kernels/__init__.py").write_text(LIBRARY)
    if folder == "target":
        (root / "vendor_kernels-1.0.dist-info").mkdir()
        (root / "vendor_kernels-1.0.dist-info/RECORD").write_text("vendor_kernels/__init__.py,,\n")
    monkeypatch.syspath_prepend(root)
    kernel = importlib.import_module("vendor_kernels").kernel
    try:
        assert_matches_eager(lambda x: kernel(x), (torch.ones(2),), compile_with=lambda fn: lambda x: x * 2)
        has_passed = True
    except ParityError:
        has_passed = False
    finally:
        del sys.modules["vendor_kernels"]
    assert has_passed == (folder != "project")


def test_triton_kernel_that_a_model_holds_is_neither_copied_nor_compared():
    class JITFunction:
        __module__ = "triton.runtime.jit"

        def __deepcopy__(self, memo):
            raise TypeError("it has a lock")

    class Model(nn.Module):
        def forward(self, x):
            self.kernel.workspace = x
            return x * 2

    model = Model()
    model.kernel = JITFunction()
    assert_matches_eager(model, (torch.ones(2),), compile_with=lambda model: lambda x: x * 2)


def test_graph_trees_that_raise_on_another_thread(monkeypatch):
    def reset():
        raise RuntimeError("check torch._C._is_key_in_tls(attr_name) fail")

    def use_a_scope():
        with isolated():
            pass

    trees = types.ModuleType("torch_npu.npu._graph_tree")
    trees.reset_npugraph_trees = reset
    with monkeypatch.context() as patch, ThreadPoolExecutor() as pool:
        patch.setitem(sys.modules, trees.__name__, trees)
        pool.submit(use_a_scope).result()
        with pytest.raises(RuntimeError, match="_is_key_in_tls"):
            use_a_scope()


def test_paths_in_a_snapshot_are_the_same_on_windows(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "sep", "\\")
        text = munge("in _dynamo\\utils.py:12, a\\b", "test.py", suppress_suffix=True)
    assert text == "in _dynamo/utils.py:N, a\\b"


SCRIPTS = {
    "generator of MPS": """
        generator = torch.Generator()
        torch._C._mps_get_default_generator = lambda: generator
        torch.backends.mps.is_available = torch._C._mps_is_available = lambda: True
        torch._C._has_mps = True
        noise = torch.compiler.disable(lambda: torch.rand(8, generator=torch._C._mps_get_default_generator()))
        from compiler_testing import assert_matches_eager
        assert_matches_eager(lambda x: x + noise(), (torch.ones(8),), backend="eager")
        """,
    "streams of MPS, which take no index": """
        import warnings
        generator, selected = torch.Generator(), ["default"]
        torch._C._has_mps, torch._C._mps_is_available = True, lambda: True
        torch._C._mps_get_default_generator, torch._C._mps_currentAllocatedMemory = lambda: generator, lambda: 0
        torch.mps.current_stream, torch.mps.default_stream = lambda: selected[-1], lambda: "default"
        torch.mps.set_stream = selected.append
        from compiler_testing import isolated
        torch.manual_seed(0)
        warnings.simplefilter("error", RuntimeWarning)
        with isolated(on_leak="ignore") as scope:
            torch.mps.set_stream("side")
        assert [leak.name for leak in scope.leaks] == ["current stream of mps:0"]
        assert selected[-1] == "default"
        """,
    "workspaces of cuBLAS": """
        workspaces, tensors = [], []
        torch.cuda.is_initialized, torch.cuda.device_count = lambda: True, lambda: 0
        torch.cuda.current_device = torch.cuda.initial_seed = lambda: 0
        torch.cuda.memory_allocated = lambda device=None: sum(workspaces + tensors)
        torch._C._cuda_clearCublasWorkspaces = workspaces.clear
        from compiler_testing import isolated
        for memory, names in ((workspaces, []), (tensors, ["memory (cuda)"])):
            with isolated(on_leak="ignore") as scope:
                memory.append(128 * 2**20)
            assert [leak.name for leak in scope.leaks] == names
        """,
    "quantized engine of Apple silicon": """
        real_set, engine = torch._C._set_qengine, [0]
        torch._C._get_qengine = lambda: engine[-1]
        torch._C._set_qengine = lambda value: (real_set(value), engine.append(value))
        from compiler_testing import isolated
        with isolated(on_leak="ignore") as scope:
            torch.backends.quantized.engine = "qnnpack"
        assert [(leak.before, leak.restored) for leak in scope.leaks] == [("none", False)]
        """,
    "device that starts late": """
        from compiler_testing import assert_matches_eager
        from tests.isolation.fake_device import Device

        class Card(Device):
            def on_start(self):
                self.states[0] = 12345  # from the system
            def manual_seed_all(self, seed):
                self.states[0] = 1

        torch.utils.rename_privateuse1_backend("card")
        torch._register_device_module("card", Card("card"))
        draw = torch.compiler.disable(lambda: torch.tensor(torch.card.draw()))
        assert_matches_eager(lambda x: x + draw(), (torch.ones(8),), backend="eager")
        """,
    "tensors without storage": """
        import torch._lazy.ts_backend
        from compiler_testing import assert_matches_eager, audit_guard_filter, make_npu_guard_filter
        torch._lazy.ts_backend.init()
        model, x = torch.nn.Linear(3, 3), torch.randn(2, 3)
        model.held = torch.ones(2).to("lazy")
        assert_matches_eager(model, (x,), backend="aot_eager")
        assert audit_guard_filter(model, [lambda f: f(x)], make_npu_guard_filter()).safe
        """,
}


@pytest.mark.spawns
@pytest.mark.parametrize("name", SCRIPTS)
def test_in_a_process_of_its_own(tmp_path, name):
    script(tmp_path, "\n        import torch, torch._dynamo" + SCRIPTS[name], PYTHONPATH=ROOT)
