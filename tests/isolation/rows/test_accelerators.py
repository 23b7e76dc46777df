"""A simulated NPU, registered as torch_npu registers the real one."""

import pytest

from tests.helpers import ROOT, script

NPU = """
    import torch
    from compiler_testing import isolated
    from fake_device import Device

    class Npu(Device):
        seed = 0

        def on_start(self):
            self.manual_seed_all(self.seed)

        def manual_seed_all(self, seed):
            self.seed, self.states = seed, dict.fromkeys(self.states, seed)

    with isolated(on_leak="ignore") as scope:
        torch.utils.rename_privateuse1_backend("npu")
    assert [(leak.name, leak.restored) for leak in scope.leaks] == [("name of the PrivateUse1 backend", False)]
    torch._register_device_module("npu", npu := Npu("npu"))
    torch.manual_seed(10)

    with isolated():
        torch.manual_seed(99)
    assert not npu.started and not torch.cuda.is_initialized()

    draws = []
    for _ in range(3):  # the first starts the runtime
        with isolated() as scope:
            draws.append(npu.draw())
        assert scope.leaks == []
    assert draws == [11, 11, 11] and [npu.draw(), npu.draw()] == [11, 12]

    with isolated(on_leak="ignore") as scope:
        npu.set_stream("side1")
        assert (npu.device, npu.streams[1]) == (1, "side1")
    assert (npu.device, npu.streams) == (0, {0: "default0", 1: "default1"})
    print([leak.name for leak in scope.leaks])
"""


@pytest.mark.spawns
def test_device_stream_and_generators_without_starting_the_runtime(tmp_path):
    assert "['current npu device', 'current stream of npu:1']" in script(
        tmp_path, NPU, PYTHONPATH=ROOT / "tests/isolation"
    )
