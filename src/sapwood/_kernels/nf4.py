"""Stores frozen weights in four bits, in torchao's NF4 format.

A weight is kept as [outputs, blocks, words]: each block's codes and then its scale, as raw bytes in a tensor of the
activations' dtype. FSDP can then shard and gather it like any other weight, and no layout changes the rounding.

On CUDA, FSDP copies through fp32, which turns every NaN into the same one. So a weight that FSDP gathers is masked:
each block's codes are XORed with two bytes, stored before its scale, that leave no word a NaN in any float dtype.
"""

import math
from functools import cache

import torch
from torch import Tensor

from sapwood._errors import require_extra
from sapwood._kernels import cuda
from sapwood._kernels.matmul import LowRank, Matmuls

_ROWS_AT_A_TIME = 256


def block_size(inputs: int) -> int:
    """Returns how many values share a scale, in a weight with this many input features."""
    return math.gcd(inputs, 64)


def block_bytes(block: int, itemsize: int, is_masked: bool) -> int:
    """Returns the bytes that a block takes, in whole words."""
    needed = block // 2 + 2  # two codes to a byte, and a bf16 scale
    if is_masked:
        needed += 2
    return -(-needed // itemsize) * itemsize


def packed_shape(outputs: int, inputs: int, dtype: torch.dtype, is_masked: bool) -> tuple[int, int, int]:
    """Returns the shape that `pack` gives a weight of [outputs, inputs]."""
    block = block_size(inputs)
    return outputs, inputs // block, block_bytes(block, dtype.itemsize, is_masked) // dtype.itemsize


@cache
def _levels() -> Tensor:
    """Returns the 16 values that NF4's codes stand for."""
    require_extra("torchao", "lora.quantize")
    from torchao.quantization import to_nf4

    return to_nf4(torch.arange(1.0, 129.0), 64, 2).nf4


def pack(weight: Tensor, block: int, dtype: torch.dtype, is_masked: bool = False) -> Tensor:
    """Quantizes weight: [..., outputs, inputs]. Returns raw bytes as [..., outputs, blocks, words] of `dtype`."""
    levels = _levels().to(weight.device)
    from torchao.quantization import NF4Tensor

    matrix = weight.flatten(0, -2)
    shape = len(matrix), matrix.shape[1] // block, block_bytes(block, dtype.itemsize, is_masked)
    packed = matrix.new_zeros(shape, dtype=torch.uint8)
    for rows, packed_rows in zip(matrix.split(_ROWS_AT_A_TIME), packed.split(_ROWS_AT_A_TIME), strict=True):
        blocks = rows.float().reshape(-1, block)
        codes = NF4Tensor.convert_to_norm_float_weight(blocks, len(blocks), block, levels)
        packed_rows[..., : block // 2] = codes.view(*packed_rows.shape[:2], block // 2)
        scales = blocks.abs().amax(1).bfloat16()
        packed_rows[..., -2:] = scales.view(torch.uint8).view(*packed_rows.shape[:2], 2)
        if is_masked:
            _mask_in_place(packed_rows.view(torch.int16), block)
    return packed.view(dtype).unflatten(0, weight.shape[:-1])


def _mask_in_place(words: Tensor, block: int) -> None:
    """XORs each block's codes with a mask that leaves no NaN, and stores it. words: [rows, blocks, 16-bit words].

    A NaN has ones in all five bits after its sign. Each of a block's 16 words rules out one of the 32 masks for those
    bits, so one of the first 17 is free.
    """
    codes = words[..., : block // 4]
    ruled_out = ((~codes >> 10) & 31).long()
    is_ruled_out = words.new_zeros(*words.shape[:2], 32).scatter_(2, ruled_out, 1)
    masks = is_ruled_out.argmin(2, keepdim=True).short() << 10
    codes ^= masks
    words[..., -2:-1] = masks


class NF4(Matmuls):
    """A projection's matmuls for an NF4 weight. It dequantizes the weight for each matmul, and keeps no copy."""

    def __init__(self, block: int, device: torch.device, is_masked: bool = False) -> None:
        self._block = block
        self._is_masked = is_masked
        self._pairs = torch.cartesian_prod(_levels(), _levels()).to(device)  # the two values of each byte

    def unpack(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the dequantized weight: [..., outputs, inputs] in `dtype`."""
        raw = weight.view(torch.uint8)
        codes = raw[..., : self._block // 2]
        if self._is_masked:
            masks = raw[..., None, -4:-2]
            codes = (codes.unflatten(-1, (-1, 2)) ^ masks).flatten(-2)
        scales = raw[..., -2:].contiguous().view(torch.bfloat16)
        # Each pair of values is viewed as one integer, so that a single lookup decodes a whole byte.
        pair_dtype = {2: torch.int32, 4: torch.int64}[dtype.itemsize]
        pairs = self._pairs.to(dtype).view(pair_dtype).flatten()
        values = pairs.index_select(0, codes.int().flatten())
        values = values.view(dtype).view(*raw.shape[:-1], self._block)
        return values.mul_(scales.to(dtype)).flatten(-2)

    def for_sampling(self) -> Matmuls:
        return _NF4ForSampling(self._block, self._pairs.device, self._is_masked)


class _NF4ForSampling(NF4):
    """NF4's matmuls for generating. On a GPU, a few rows read the weight as it is packed."""

    def __init__(self, block: int, device: torch.device, is_masked: bool) -> None:
        super().__init__(block, device, is_masked)
        self._levels: dict[torch.dtype, Tensor] = {}

    def forward(self, x: Tensor, weight: Tensor, term: LowRank | None) -> Tensor:
        if self._block % 4 or not cuda.reads_packed_weights(x):
            return super().forward(x, weight, term)
        from sapwood._kernels.cuda.matmul import nf4_matmul

        if x.dtype not in self._levels:
            self._levels[x.dtype] = self._pairs[:16, 1].to(x.dtype).contiguous()
        y = nf4_matmul(x, weight, self._levels[x.dtype], self._block, self._is_masked)
        return y if term is None else term.added_to(y)

    def for_sampling(self) -> Matmuls:
        return self
