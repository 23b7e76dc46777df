"""Has the shape of torch_npu: a lazy start, queued seeds, cards that a stream opens, and a table of options."""

import sys
import types

import torch
from fake_device import Device

options, flags, opened = {}, {"deterministic_level": 0, "fill_uninitialized_memory": False}, set()


class Npu(Device):
    def __init__(self):
        super().__init__("torch_npu.npu")
        self._queued_calls = []

    def on_start(self):
        options.setdefault("ALLOW_INTERNAL_FORMAT", "disable")
        for call, _ in self._queued_calls:
            call()

    def manual_seed_all(self, seed):
        def call():
            self.states = dict.fromkeys(self.states, seed % 2**32)

        call() if self.started else self._queued_calls.append((call, "a traceback"))

    def current_stream(self, index):
        opened.add(self.init().device)
        return super().current_stream(index)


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
