"""Frozen weights in four bits, in torchao's NF4 format.

A weight is kept as [outputs, blocks, words]: each block's codes and then its scale, as raw bytes in a tensor of the
activations' dtype. FSDP can then shard and gather it like any other weight, and no layout changes the rounding.
"""

import math
from functools import cache

import torch
from torch import Tensor

from sapwood._errors import Refused
from sapwood._kernels.matmul import Matmuls

_ROWS_AT_A_TIME = 256


def block_size(inputs: int) -> int:
    return math.gcd(inputs, 64)


def packed_shape(outputs: int, inputs: int, dtype: torch.dtype) -> tuple[int, int, int]:
    block = block_size(inputs)
    return outputs, inputs // block, -(-(block // 2 + 2) // dtype.itemsize)


@cache
def _levels() -> Tensor:
    try:
        from torchao.quantization import to_nf4
    except ImportError:
        raise Refused("lora.quantize needs torchao. Install the extra: sapwood[torchao].") from None
    return to_nf4(torch.arange(1.0, 129.0), 64, 2).nf4


def pack(weight: Tensor, block: int, dtype: torch.dtype) -> Tensor:
    """weight: [..., outputs, inputs]."""
    levels, leading, weight = _levels().to(weight.device), weight.shape[:-1], weight.flatten(0, -2)
    from torchao.quantization import NF4Tensor

    words = -(-(block // 2 + 2) // dtype.itemsize)
    packed = weight.new_zeros(len(weight), weight.shape[1] // block, words * dtype.itemsize, dtype=torch.uint8)
    for rows, into in zip(weight.split(_ROWS_AT_A_TIME), packed.split(_ROWS_AT_A_TIME), strict=True):
        blocks = rows.float().reshape(-1, block)
        codes = NF4Tensor.convert_to_norm_float_weight(blocks, len(blocks), block, levels)
        into[..., : block // 2] = codes.view(*into.shape[:2], block // 2)
        into[..., -2:] = blocks.abs().amax(1).bfloat16().view(torch.uint8).view(*into.shape[:2], 2)
    return packed.view(dtype).unflatten(0, leading)


class NF4(Matmuls):
    """Unpacks the weight for each matmul, and keeps no copy."""

    def __init__(self, block: int, device: torch.device) -> None:
        self._block = block
        self._pairs = torch.cartesian_prod(_levels(), _levels()).to(device)  # the two values of each byte

    def unpack(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        raw = weight.view(torch.uint8)
        codes, scales = raw[..., : self._block // 2], raw[..., -2:].contiguous().view(torch.bfloat16)
        both = self._pairs.to(dtype).view({2: torch.int32, 4: torch.int64}[dtype.itemsize]).flatten()
        values = both.index_select(0, codes.int().flatten()).view(dtype).view(*raw.shape[:-1], self._block)
        return values.mul_(scales.to(dtype)).flatten(-2)
