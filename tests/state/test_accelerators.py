"""A simulated NPU, registered as torch_npu registers the real one."""

from tests.helpers import script

NPU = """
    import types
    import torch
    from compiler_testing import isolated

    class Npu(types.ModuleType):
        started, device, seed = False, 0, 0

        def __init__(self):
            super().__init__("npu")
            self.streams, self.states = ["default0", "default1"], [0, 0]

        def start(self):
            if not self.started:
                self.started, self.states = True, [self.seed] * 2
            return self

        def draw(self):
            self.start().states[self.device] += 1
            return self.states[self.device]

        def manual_seed_all(self, seed):
            self.seed, self.states = seed, [seed] * 2

        def set_stream(self, stream):
            self.start().device = int(stream[-1])
            self.streams[self.device] = stream

        def is_initialized(self): return self.started
        def is_available(self): return False  # keeps Dynamo from asking for a real device
        def _is_in_bad_fork(self): return False
        def device_count(self): return 2
        def current_device(self): return self.start().device
        def set_device(self, index): self.start().device = index
        def current_stream(self, index): return self.start().streams[index]
        def default_stream(self, index): return f"default{index}"
        def get_rng_state(self, index): return torch.tensor(self.start().states[index])
        def set_rng_state(self, state, index): self.start().states[index] = int(state)

    with isolated(on_leak="ignore") as scope:
        torch.utils.rename_privateuse1_backend("npu")
    assert [(leak.name, leak.restored) for leak in scope.leaks] == [("name of the PrivateUse1 backend", False)]
    torch._register_device_module("npu", npu := Npu())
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
    assert (npu.device, npu.streams) == (0, ["default0", "default1"])
    print([leak.name for leak in scope.leaks])
"""


def test_device_stream_and_generators_without_starting_the_runtime(tmp_path):
    assert "['current npu device', 'current stream of npu:1']" in script(tmp_path, NPU)
