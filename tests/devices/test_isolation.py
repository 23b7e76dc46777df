"""Isolation on each device."""

import os

import pytest
import torch
from torch._inductor.codecache import FxGraphCache

from compiler_testing import assert_ops, isolated, record_compiles
from tests.helpers import ROOT, script, with_inductor

pytestmark = pytest.mark.usefixtures("device")


def in_new_process(folder, device, source):
    imports = {"toy": "import tests.devices.toy", "xla": "import torch_xla"}.get(device, "")
    lines = ["import unittest, torch", imports, "from compiler_testing import *", f"DEVICE = {device!r}"]
    head = "".join(f"\n        {line}" for line in lines)
    return script(folder, head + source, PYTHONPATH=ROOT)


def test_each_scope_draws_the_same_numbers():
    torch.manual_seed(0)
    draws = []
    for _ in range(2):
        with isolated(on_leak="fail"):
            draws.append(torch.rand(4).tolist())
    assert draws[0] == draws[1]
    assert torch.rand(4).tolist() != torch.rand(4).tolist(), "without isolation they would differ"


def test_autocast_is_restored_and_named_after_the_device(device):
    with isolated(on_leak="ignore") as scope:
        torch.set_autocast_enabled(device, True)
    assert [leak.name for leak in scope.leaks] == [f"autocast ({device})"]
    assert not torch.is_autocast_enabled(device)
    with isolated(on_leak="fail", allowed_leaks=f"autocast ({device})"):
        torch.set_autocast_enabled(device, True)
    with isolated(on_leak="fail", keep_state=f"autocast ({device})"):
        torch.set_autocast_enabled(device, True)
    assert torch.is_autocast_enabled(device)


@pytest.mark.spawns
def test_first_use_of_the_device_is_no_leak(tmp_path, device):
    source = f"""
        with isolated(on_leak="fail"):
            layer = torch.nn.Linear(16, 16).to(DEVICE, torch.bfloat16)
            x = torch.randn(2, 2, 16, 16, device=DEVICE, dtype=torch.bfloat16)
            attend = torch.nn.functional.scaled_dot_product_attention
            backend = {"aot_eager" if device == "cpu" or device not in with_inductor.args else "inductor"!r}
            torch.compile(lambda x: attend(layer(x).sin(), x, x), backend=backend)(x).sum().backward()
        """
    in_new_process(tmp_path, device, source)


@pytest.mark.spawns
def test_device_that_starts_inside_a_comparison(tmp_path, device):
    source = """
        assert_matches_eager(lambda x: torch.rand(8, device=DEVICE) + x.to(DEVICE), (torch.ones(8),), backend="eager")
        """
    in_new_process(tmp_path, device, source)


@with_inductor
def test_compile_workers_outlive_a_scopes_folder():
    folders = []
    for shift in (1, 2, 1):
        with isolated(on_leak="fail"):
            folders.append(FxGraphCache._get_tmp_dir())
            fn, x = (lambda x, shift=shift: ((x + shift).sum(0), (x * shift).softmax(1))), torch.randn(64, 96)
            torch.testing.assert_close(torch.compile(fn)(x), fn(x), rtol=1e-4, atol=1e-4)
    assert not any(map(os.path.exists, folders))


@with_inductor
def test_hit_in_the_graph_cache():
    fn, x = (lambda x: x.cos().sum(1)), torch.randn(32, 32)
    for _ in range(2):
        torch.compiler.reset()
        torch.testing.assert_close(torch.compile(fn)(x), fn(x), rtol=1e-4, atol=1e-4)


@pytest.mark.only_on("cuda")
def test_autotuning_in_two_scopes():
    a, b = torch.randn(2, 32, 32, dtype=torch.float16)
    for _ in range(2):
        with isolated(on_leak="fail"):
            got = torch.compile(lambda a, b: (a @ b).relu(), mode="max-autotune-no-cudagraphs")(a, b)
            torch.testing.assert_close(got, (a @ b).relu(), rtol=1e-2, atol=1e-2)


@pytest.mark.only_on("cuda", "npu")
def test_captured_graphs_in_two_scopes():
    compiled, x, kept = torch.compile(lambda x: x.sin() * 2, mode="reduce-overhead"), torch.randn(1024), []
    for _ in range(2):
        with isolated(on_leak="fail"):
            for _ in range(4):
                result = compiled(x)
            kept.append(result)
        torch.accelerator.empty_cache()
    torch.testing.assert_close(kept, [x.sin() * 2] * 2)


@pytest.mark.only_on("cuda")
def test_stream_and_debug_mode_are_restored():
    torch.cuda.init()
    with isolated(on_leak="ignore") as scope:
        torch.cuda.set_stream(torch.cuda.Stream())
        torch.cuda.set_sync_debug_mode("warn")
    assert {leak.name for leak in scope.leaks} == {"current stream of cuda:0", "CUDA sync debug mode"}
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


def test_backward_pass_on_the_devices_thread_is_recorded(device):
    backend = "inductor" if device in with_inductor.args else "aot_eager"
    with record_compiles() as record:
        torch.compile(lambda x: x.sin(), backend=backend)(torch.randn(8, requires_grad=True)).sum().backward()
    assert_ops(record, has=[torch.ops.aten.cos])
    assert len(record.generated_code) == (2 if backend == "inductor" else 0)


OWN_PROCESS = """
        class Test(CompilerTestCase):
            own_process = True
            def test_a(self):
                x = torch.ones(2, device=DEVICE, requires_grad=True)
                torch.compile(lambda x: x * 2, backend="aot_eager")(x).sum().backward()
            {}
        if __name__ == "__main__":
            unittest.main()
        """


@pytest.mark.spawns
@pytest.mark.only_on("cpu", "cuda", "xpu")
def test_own_process_forks_while_the_device_is_untouched(tmp_path, device):
    assert "new interpreter" not in in_new_process(tmp_path, device, OWN_PROCESS.format("test_b = test_a"))


@pytest.mark.spawns
@pytest.mark.only_on("cuda")
def test_own_process_starts_an_interpreter_once_the_driver_is_probed(tmp_path, device):
    output = in_new_process(tmp_path, device, OWN_PROCESS.format("has_gpu = torch.cuda.is_available()"))
    assert "has been probed" in output
