"""Hand-written kernels. Import this only where Triton is installed."""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(x, y, out, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, tl.load(x + index, mask=index < n) + tl.load(y + index, mask=index < n), mask=index < n)


tuned_kernel = triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128})], key=["n"])(kernel)


def add(x, y):
    out = torch.empty_like(x)
    kernel[(1,)](x, y, out, x.numel(), BLOCK=64)
    return out


def tuned_add(x, y):
    out = torch.empty_like(x)
    tuned_kernel[(1,)](x, y, out, x.numel())
    return out
