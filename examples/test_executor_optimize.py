"""The first test fails before it can turn TorchScript's optimiser back on. The second needs it."""

import unittest

import torch

from compiler_testing import CompilerTestCase


class ExecutorOptimize(CompilerTestCase):
    @unittest.expectedFailure
    def test_1_fails_midway(self):
        torch._C._set_graph_executor_optimize(False)
        self.assertEqual(1 + 1, 3)
        torch._C._set_graph_executor_optimize(True)

    def test_2_needs_the_optimiser(self):
        self.assertTrue(torch._C._get_graph_executor_optimize())
