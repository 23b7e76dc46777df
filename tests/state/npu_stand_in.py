"""Has the shape of torch_npu: a lazy start, queued seeds, cards that a stream opens, and a table of options."""

import sys
import types

import torch

options, flags, opened = {}, {"deterministic_level": 0, "fill_uninitialized_memory": False}, set()


class Npu(types.ModuleType):
    def __init__(self):
        super().__init__("torch_npu.npu")
        self.started, self.device, self._queued_calls = False, 0, []
        self.streams, self.states = dict(enumerate(["default0", "default1"])), {0: 0, 1: 0}

    def init(self):
        if not self.started:
            self.started = True
            options.setdefault("ALLOW_INTERNAL_FORMAT", "disable")
            for call, _ in self._queued_calls:
                call()
        return self

    def draw(self):
        self.init().states[self.device] += 1
        return self.states[self.device]

    def manual_seed_all(self, seed):
        def call():
            self.states = dict.fromkeys(self.states, seed % 2**32)

        call() if self.started else self._queued_calls.append((call, "a traceback"))

    def current_stream(self, index):
        opened.add(self.init().device)
        return self.streams[index]

    def set_stream(self, stream):
        self.init().device = int(stream[-1])
        self.streams[self.device] = stream

    # fmt: off
    def is_initialized(self): return self.started
    def is_available(self): return False  # keeps Dynamo from asking for a real device
    def _is_in_bad_fork(self): return False
    def device_count(self): return 2
    def current_device(self): return self.init().device
    def set_device(self, index): self.init().device = index
    def default_stream(self, index): return f"default{index}"
    def get_rng_state(self, index): return torch.tensor(self.init().states[index])
    def set_rng_state(self, state, index): self.init().states[index] = int(state)
    # fmt: on


def module(name, **members):
    sys.modules[name] = types.ModuleType(name)
    vars(sys.modules[name]).update(members)
    return sys.modules[name]


native = module("torch_npu._C", _npu_setOption=options.update, _npu_getOption=lambda key: options.get(key, "").encode())
for flag in flags:
    setattr(native, f"_npu_get_{flag}", lambda flag=flag: flags[flag])
    setattr(native, f"_npu_set_{flag}", lambda value, flag=flag: flags.update({flag: value}))
torch.utils.rename_privateuse1_backend("npu")
torch._register_device_module("npu", npu := Npu())

_kind = type(torch.utils.deterministic)
_plain = _kind.fill_uninitialized_memory
_kind.fill_uninitialized_memory = property(
    _plain.fget, lambda self, on: (_plain.fset(self, on), flags.update(fill_uninitialized_memory=on))
)
