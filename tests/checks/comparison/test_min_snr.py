import pytest
import torch

from compiler_testing import ParityError, assert_export_matches_eager, assert_matches_eager

X = torch.randn(64, 16, generator=torch.Generator().manual_seed(0))


def in_8_bits(y):
    step = y.abs().max() / 127
    return (y / step).round() * step


def compiled(spoil, **options):
    assert_matches_eager(torch.sin, (X,), backend=lambda graph, _: lambda x: [spoil(graph(x)[0])], **options)


def exported(spoil, **options):
    assert_export_matches_eager(torch.sin, (X,), through=lambda p: lambda x: spoil(p.module()(x)), **options)


@pytest.mark.parametrize("check", [compiled, exported])
def test_quantized_result_passes_a_limit_that_it_meets(check):
    check(in_8_bits, min_snr=40)
    with pytest.raises(ParityError, match=r"signal-to-noise ratio is 4\d\.\d dB, and min_snr is 60"):
        check(in_8_bits, min_snr=60)


def test_nan_is_no_noise():
    with pytest.raises(ParityError, match="NaN or infinity is in other places"):
        compiled(lambda y: y.masked_fill(y == y.max(), torch.nan), min_snr=1)


@pytest.mark.parametrize("options", [{"min_snr": "high"}, {"min_snr": 30, "atol": 0.1}])
def test_bad_limit(options):
    with pytest.raises(ValueError, match="min_snr"):
        compiled(in_8_bits, **options)
