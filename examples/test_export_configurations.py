"""One model, exported in twelve configurations with a dynamic batch, saved, loaded and compared with eager."""

import itertools

import torch
from torch import nn

from compiler_testing import CompilerTestCase


class Classifier(nn.Module):
    def __init__(self, norm, activation):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), norm(16), activation(), nn.Linear(16, 4))

    def forward(self, x):
        return self.layers(x).softmax(-1)


class ExportTest(CompilerTestCase):
    def test_every_configuration(self):
        norms, activations = [nn.BatchNorm1d, nn.LayerNorm, nn.RMSNorm], [nn.ReLU, nn.GELU]
        for norm, activation, strict in itertools.product(norms, activations, [False, True]):
            with self.subTest(norm=norm.__name__, activation=activation.__name__, strict=strict):
                program = self.assertExportMatchesEager(
                    Classifier(norm, activation).eval(),
                    (torch.randn(4, 8),),
                    also=[(torch.randn(2, 8),), (torch.randn(33, 8),)],
                    dynamic_shapes={"x": {0: torch.export.Dim("batch")}},
                    strict=strict,
                    through="save_load",
                )
                self.assertOps(program, has=[torch.ops.aten.softmax], lacks=[torch.ops.aten.dropout])
