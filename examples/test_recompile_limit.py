"""One model in many configurations. On unittest.TestCase they share one budget of 8 compiles."""

import torch

from compiler_testing import CompilerTestCase, isolated


class Pool(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.size = size

    def forward(self, x):
        return torch.nn.functional.avg_pool1d(x, self.size)


def check(size):
    model, x = Pool(size), torch.randn(1, 24)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=False)
    torch.testing.assert_close(compiled(x), model(x))


class ManyTests(CompilerTestCase):
    pass


for size in range(1, 11):
    setattr(ManyTests, f"test_size_{size:02}", lambda self, size=size: check(size))


class OneLoop(CompilerTestCase):
    def test_every_size(self):
        for size in range(11, 21):
            with self.subTest(size=size), isolated():
                check(size)
