"""The shipped formats' roundings, against gguf's, and as properties."""

import gguf
import numpy as np
import pytest
import torch

from sapwood._kernels.block_rounding import Q4_0, Q8_0, ChannelFP8, Int4

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def awkward_weights():
    """Rows from 1e-9 to 100 in size, and rows with zeros, one sign, an outlier, tied extremes and exact halves."""
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(2000, 256, generator=generator) * torch.logspace(-9, 2, 2000)[:, None]
    weights[:10] = 0
    weights[10::7] = weights[10::7].abs()
    weights[11::7] = -weights[11::7].abs()
    weights[12::7, 3] *= 50
    weights[13::7] = weights[13::7].bfloat16().float()
    weights[20:60] = torch.randint(-16, 17, (40, 256), generator=generator) / 2
    weights[60:100] = torch.randint(-254, 255, (40, 256), generator=generator) / 2
    weights[60:100, ::32] = 127
    return weights


@pytest.mark.parametrize("rounding", [Q4_0(), Q8_0()], ids=repr)
def test_ggmls_formats_round_as_gguf_does(rounding):
    weights = awkward_weights()
    kind = gguf.GGMLQuantizationType[rounding.name.upper()]
    stored = gguf.quantize(weights.numpy(), kind)
    assert np.array_equal(rounding.rounded(weights).numpy(), gguf.dequantize(stored, kind))
    stored_scales = stored.reshape(len(weights), 8, -1)[..., :2].copy().view(np.float16)[..., 0]
    assert np.array_equal(rounding.quantize(weights)[1].numpy(), stored_scales)


@pytest.mark.parametrize("rounding", [Q4_0(), Q8_0(), Int4(128), Int4(32), ChannelFP8()], ids=repr)
def test_rounding_twice_changes_nothing(rounding):
    rounded = rounding.rounded(awkward_weights().view(2, 1000, 256))
    assert torch.equal(rounding.rounded(rounded), rounded)


@pytest.mark.parametrize("rounding", [Int4(128), Int4(32), ChannelFP8()], ids=repr)
@pytest.mark.parametrize("dtype", FLOATS)
def test_no_dtype_changes_the_values_of_compressed_tensors(rounding, dtype):
    codes, scales = rounding.quantize(awkward_weights())
    in_dtype = codes.to(dtype) * scales.to(dtype).repeat_interleave(256 // scales.shape[1], 1)
    assert torch.equal(in_dtype.float(), rounding.rounded(awkward_weights()))


def test_exact_values_cost_no_accuracy():
    """The usual scales are the largest magnitude over 7.5, and over 448."""
    weights = torch.randn(512, 128, generator=torch.Generator().manual_seed(0)) * 0.02
    largest = weights.abs().amax(1, keepdim=True)
    usual_int4 = (weights / largest * 7.5).round().clamp(-8, 7) * largest / 7.5
    usual_fp8 = (weights / largest * 448).to(torch.float8_e4m3fn).float() * largest / 448
    assert torch.dist(Int4().rounded(weights), weights) < 1.01 * torch.dist(usual_int4, weights)
    assert torch.dist(ChannelFP8().rounded(weights), weights) < 1.05 * torch.dist(usual_fp8, weights)
