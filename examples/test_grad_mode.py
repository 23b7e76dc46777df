"""The first test leaves grad mode off. It is named in a warning, and the second still passes."""

import torch

from compiler_testing import CompilerTestCase


class GradMode(CompilerTestCase):
    def test_1_inference(self):
        torch.set_grad_enabled(False)  # never turned back on
        self.assertFalse(torch.nn.Linear(2, 2)(torch.ones(2)).requires_grad)

    def test_2_training(self):
        model = torch.nn.Linear(2, 2)
        model(torch.ones(2)).sum().backward()
        self.assertIsNotNone(model.weight.grad)
