"""Defines how the shipped formats round a weight: GGUF's q4_0 and q8_0, and compressed-tensors' int4 and fp8.

Each cuts the rows of a weight, [..., outputs, inputs], into blocks, and stores a code for each value and a scale for
each block. Rounding a rounded weight gives the same values again. Those of int4 and fp8 are exact in bf16, fp16 and
fp32 alike, so no engine's dtype changes them. Those of q4_0 and q8_0 are exact only in fp32.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

GGML_BLOCK = 32
INT4_GROUPS = (128, 64, 32)  # the sizes that vLLM has kernels for

# A code of four bits times a scale of five significant bits fits in bf16's eight.
_INT4_SCALE_BITS = 5
# With a smaller scale, values would fall between fp16's subnormal numbers, which are 2**-24 apart.
_INT4_MIN_SCALE = 2.0**-20
_FP8_MIN_SCALE = 2.0**-15
_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
_FP32_BITS = 24  # significant ones


class Rounding(ABC):
    """One format's way to round a weight."""

    name: ClassVar[str]
    block_size: int | None  # how many values of a row share a scale, or None if all do

    def quantize(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the codes, in the weight's shape, and the scales, [..., outputs, blocks] in fp32."""
        blocks = weight.float().unflatten(-1, (-1, self.block_size or weight.shape[-1]))
        codes, scales = self._quantize_blocks(blocks)
        return codes.flatten(-2), scales.squeeze(-1)

    @abstractmethod
    def _quantize_blocks(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the codes of blocks: [..., block_size], and their scales, [..., 1]."""

    def rounded(self, weight: Tensor) -> Tensor:
        """Returns the values that a weight has in this format, in fp32."""
        return dequantize(*self.quantize(weight))


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    """Returns the fp32 values of codes: [..., inputs], with scales: [..., blocks], in any of the formats."""
    blocks = codes.float().unflatten(-1, (scales.shape[-1], -1))
    return (blocks * scales.float()[..., None]).flatten(-2)


@dataclass(frozen=True)
class Q4_0(Rounding):
    """ggml's q4_0, to the bit. Codes are from -8 to 7, and the value of largest magnitude gets -8."""

    name = "q4_0"
    block_size = GGML_BLOCK

    def _quantize_blocks(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        extremes = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True))  # the first, in a tie
        scales = extremes / -8
        # As in ggml, the codes come from the scale before it is rounded to fp16.
        unsigned_codes = (blocks * _inverse(scales) + 8.5).clamp(0, 15).to(torch.int8)
        return unsigned_codes - 8, scales.half().float()


@dataclass(frozen=True)
class Q8_0(Rounding):
    """ggml's q8_0, to the bit. Codes are from -127 to 127."""

    name = "q8_0"
    block_size = GGML_BLOCK

    def _quantize_blocks(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        largest = blocks.abs().amax(-1, keepdim=True)
        scales = largest / torch.full_like(largest, 127)  # given a plain number, CUDA multiplies by its inverse
        scaled = blocks * _inverse(scales)
        whole_parts = scaled.trunc()
        codes = whole_parts + (2 * (scaled - whole_parts)).trunc()  # halves go away from zero, as in C's `roundf`
        return codes.to(torch.int8), scales.half().float()


@dataclass(frozen=True)
class Int4(Rounding):
    """Symmetric four-bit integers, as in compressed-tensors' W4A16. Codes are from -8 to 7, and scales are positive."""

    name = "int4"
    block_size: int = INT4_GROUPS[0]

    def _quantize_blocks(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        lowest = blocks.amin(-1, keepdim=True)  # on a CPU, `aminmax` takes five times as long as these two
        highest = blocks.amax(-1, keepdim=True)
        scales = torch.maximum(highest / 7, lowest / -8).clamp(min=_INT4_MIN_SCALE)
        dropped_bits = _FP32_BITS - _INT4_SCALE_BITS
        scales = _without_low_bits(scales, dropped_bits, added=1 << (dropped_bits - 1))  # to the nearest
        codes = (blocks / scales).round().clamp(-8, 7)
        return codes.to(torch.int8), scales


@dataclass(frozen=True)
class ChannelFP8(Rounding):
    """FP8 (e4m3) with a scale for each output. A scale is a power of two, which costs a float format no precision."""

    name = "fp8"
    block_size = None

    def _quantize_blocks(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        scales = (blocks.abs().amax(-1, keepdim=True) / _FP8_MAX).clamp(min=_FP8_MIN_SCALE)
        dropped_bits = _FP32_BITS - 1
        scales = _without_low_bits(scales, dropped_bits, added=(1 << dropped_bits) - 1)  # upwards
        return (blocks / scales).to(torch.float8_e4m3fn), scales


def _inverse(scales: Tensor) -> Tensor:
    """Returns one over each scale, and zero for a block of zeros."""
    return scales.reciprocal().nan_to_num(posinf=0, neginf=0)


def _without_low_bits(values: Tensor, num_bits: int, added: int) -> Tensor:
    """Rounds positive fp32 values: adds a number to the bits of each, and then clears the lowest `num_bits`."""
    bits = values.view(torch.int32) + added
    return (bits & -(1 << num_bits)).view(torch.float32)
