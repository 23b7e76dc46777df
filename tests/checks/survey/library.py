"""A small library and its eager tests, as text, for the survey to run on."""

LIBRARY = """
import functools, os, time, torch
from torch import nn

def logged(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)
    return wrapper

def _clip(x):
    return x if x.abs().max() < 100 else x / 100  # a break

@logged
def scale(x, by=2):
    if x.dim() != 2:
        raise ValueError("needs a matrix")
    return x * by

def clipped(x):
    return _clip(x.sin()) + 1

def skewed(x):
    return x + (torch.compiler.is_dynamo_compiling() and os.environ.get("SKEWED") == "1")

def describe(x):
    return str(x.shape)

class Gate(nn.Module):
    def forward(self, x):
        return x * x.sigmoid()

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gate = nn.BatchNorm1d(3), Gate()

    def forward(self, x):
        return self.gate(self.norm(x))

    def first(self, x):
        return x.reshape(4, 3)[0] + self.norm.weight

class Unused(nn.Module):
    def forward(self, x):
        return x
"""
TESTS = """
import random, unittest, torch
from unittest import mock
from compiler_testing import CompilerTestCase
from mylib import Block, clipped, describe, scale, skewed

class T({base}):
    {attributes}

    def test_a_bad_input(self):
        with self.assertRaises(ValueError):
            scale(torch.ones(3))
        scale(mock.MagicMock(dim=lambda: 2))

    def test_block(self):
        torch.manual_seed(0), random.seed(0)
        block, x = Block(), torch.randn(4, 3)
        before = torch.get_rng_state(), random.getstate()
        block(x), block.first(x)
        assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()
        assert block.norm.num_batches_tracked == 1

    def test_functions(self):
        x = torch.randn(4, 3)
        scale(x), clipped(x), skewed(x), describe(x)

    def test_no_counter_has_moved(self):
        assert not torch._dynamo.utils.counters
"""
VERDICTS = {
    "Block": ("passed", "passed"),
    "Block.first": ("passed", "passed"),
    "Gate": ("passed", "passed"),
    "Unused": ("not called", "not called"),
    "clipped": ("passed", "unsupported"),
    "describe": ("unchecked", "unchecked"),
    "scale": ("passed", "passed"),
    "skewed": ("passed", "passed"),
}
