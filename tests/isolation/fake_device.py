"""A device module with two cards, whose runtime starts on first use."""

import types

import torch


class Device(types.ModuleType):
    def __init__(self, name):
        super().__init__(name)
        self.started, self.device = False, 0
        self.streams, self.states = {0: "default0", 1: "default1"}, {0: 0, 1: 0}

    def init(self):
        if not self.started:
            self.started = True
            self.on_start()
        return self

    def draw(self):
        self.init().states[self.device] += 1
        return self.states[self.device]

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
    def current_stream(self, index): return self.init().streams[index]
    def default_stream(self, index): return f"default{index}"
    def get_rng_state(self, index): return torch.tensor(self.init().states[index])
    def set_rng_state(self, state, index): self.init().states[index] = int(state)
    # fmt: on
