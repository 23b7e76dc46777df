"""On unittest.TestCase, the second test inherits the dynamic shapes that the first one caused."""

import torch

from compiler_testing import CompilerTestCase


def normalise(x):
    return x / x.sum()


class CompileCache(CompilerTestCase):
    def test_1_two_batch_sizes(self):
        compiled = torch.compile(normalise)  # with Inductor
        for size in (2, 4):
            torch.testing.assert_close(compiled(torch.ones(size)), torch.full((size,), 1 / size))

    def test_2_backend_that_needs_static_shapes(self):
        def static_only(graph, inputs):
            self.assertFalse(any(isinstance(value, torch.SymInt) for value in inputs))
            return graph

        torch.compile(normalise, backend=static_only)(torch.ones(8))
