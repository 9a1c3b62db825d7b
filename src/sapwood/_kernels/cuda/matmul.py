"""Matmuls for a GPU that read NF4 and FP8 weights as they are packed, and unpack each tile in registers.

A few rows take as long as reading the weight does, so this is faster than unpacking the weight to memory first. Each
value is rounded as `unpack` rounds it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sapwood._kernels.cuda.launching import dense_rows, gpu_of

_PROGRAMS_PER_PROCESSOR = 4
# A tile's rows, outputs and inputs, for few rows and for more.
_TENSOR_CORE_TILES = (16, 64, 128), (64, 64, 128)
_PLAIN_TILES = (4, 32, 64), (32, 32, 64)


def nf4_matmul(x: Tensor, weight: Tensor, levels: Tensor, block: int, is_masked: bool) -> Tensor:
    """Returns `x @ unpacked.T`. x: [rows, inputs]; weight: [outputs, blocks, words], as `nf4.pack` gives it.

    levels: [16] are the codes' values in x's dtype. The block size must be a multiple of four.
    """
    words = weight.contiguous().view(torch.int16)
    return _matmul(x, words, levels, 0, nf4_block=block, is_masked=is_masked)


def fp8_matmul(x: Tensor, weight: Tensor, scales: Tensor, stored_as: torch.dtype) -> Tensor:
    """Returns `x @ unpacked.T`. x: [rows, inputs]; weight: [outputs, inputs / 2, casts], as `FrozenFP8` packs it.

    scales: [outputs or 1, 1] in fp32. `stored_as` is one of the two E4M3 dtypes.
    """
    words = weight.contiguous().view(torch.int16)
    # E4M3's bits are read as those of fp16, whose least normal value is smaller by this factor.
    fp8_factor = torch.finfo(stored_as).smallest_normal / torch.finfo(torch.float16).smallest_normal
    return _matmul(x, words, scales, scales.stride(0) if len(scales) > 1 else 0, fp8_factor=fp8_factor)


def _matmul(
    x: Tensor,
    words: Tensor,
    factors: Tensor,
    factor_stride: int,
    nf4_block: int = 0,
    is_masked: bool = False,
    fp8_factor: float = 0.0,
) -> Tensor:
    x = dense_rows(x)
    rows, inputs = x.shape
    outputs = len(words)
    gpu = gpu_of(x.device)
    small_tile, large_tile = _TENSOR_CORE_TILES if gpu.uses_tensor_cores(x.dtype) else _PLAIN_TILES
    tile = small_tile if rows <= small_tile[0] else large_tile
    tile_rows, tile_outputs, depth = tile
    row_tiles = -(-rows // tile_rows)
    output_tiles = -(-outputs // tile_outputs)
    # So few tiles would leave most processors idle, so the inputs are split too, and each part's sum is kept in fp32.
    splits = min(max(_PROGRAMS_PER_PROCESSOR * gpu.processors // (row_tiles * output_tiles), 1), -(-inputs // depth))
    sums = x.new_empty(splits, rows, outputs, dtype=torch.float32)

    tensors = sums, x, x.stride(0), words, factors, factor_stride
    sizes = rows, inputs, outputs, words.stride(0), words.shape[2]
    packing = nf4_block, is_masked, fp8_factor
    _packed_matmul[row_tiles, output_tiles, splits](*tensors, *sizes, *packing, *tile, num_stages=1)
    return (sums.sum(0) if splits > 1 else sums[0]).to(x.dtype)


@triton.jit
def _repeat(values: tl.tensor, times: tl.constexpr) -> tl.tensor:
    """Repeats each column of values: [outputs, blocks] in place."""
    repeated = tl.broadcast_to(values[:, :, None], (values.shape[0], values.shape[1], times))
    return tl.reshape(repeated, (values.shape[0], values.shape[1] * times))


@triton.jit
def _nf4_tile(
    weight_rows: tl.tensor,
    step: tl.tensor,
    inputs: tl.tensor,
    levels: tl.tensor,
    block: tl.constexpr,
    block_words: tl.constexpr,
    is_masked: tl.constexpr,
    depth: tl.constexpr,
) -> tl.tensor:
    """Returns [outputs, depth] of the weight. A 16-bit word has four codes, and a byte's first is in its high bits."""
    code_words: tl.constexpr = block // 4
    word = step * (depth // 4) + tl.arange(0, depth // 4)[None, :]
    codes = tl.load(weight_rows + word // code_words * block_words + word % code_words, word < inputs // 4, 0)
    blocks = step * (depth // block) + tl.arange(0, depth // block)[None, :]
    last_words = weight_rows + (blocks + 1) * block_words - 1
    if is_masked:
        codes ^= _repeat(tl.load(last_words - 1, blocks < inputs // block, 0), code_words)
    scale_bits = tl.load(last_words, blocks < inputs // block, 0).to(tl.int32) << 16  # bf16 is fp32's high half
    dtype: tl.constexpr = levels.dtype.element_ty
    scales = _repeat(scale_bits.to(tl.float32, bitcast=True).to(dtype), block)

    codes = codes.to(tl.int32)
    even = tl.interleave(tl.load(levels + ((codes >> 4) & 15)), tl.load(levels + ((codes >> 12) & 15)))
    odd = tl.interleave(tl.load(levels + (codes & 15)), tl.load(levels + ((codes >> 8) & 15)))
    # The scales come last, since Triton 3.6 can't compile a matmul that directly follows an interleave on some GPUs.
    return (tl.interleave(even, odd) * scales).to(dtype)


@triton.jit
def _fp8_value(bits: tl.tensor, fp8_factor: tl.constexpr) -> tl.tensor:
    """Returns the value of the low byte in fp32. It moves the bits itself, which needs no GPU with FP8."""
    fp16_bits = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
    return fp16_bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * fp8_factor


@triton.jit(do_not_specialize=["rows", "factor_stride"])
def _packed_matmul(
    sums: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    words: tl.tensor,
    factors: tl.tensor,  # NF4's levels, or FP8's scales
    factor_stride: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    words_per_output: tl.tensor,
    last_dimension: tl.constexpr,  # of the words: a block's in NF4, and the casts in FP8
    nf4_block: tl.constexpr,
    is_masked: tl.constexpr,
    fp8_factor: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)
    output = tl.program_id(1).to(tl.int64) * tile_outputs + tl.arange(0, tile_outputs)[:, None]
    split = tl.program_id(2)
    read_output = tl.minimum(output, outputs - 1)  # those beyond the weight's end aren't stored
    weight_rows = words + read_output * words_per_output
    total = tl.zeros((tile_outputs, tile_rows), tl.float32)
    for step in range(split, tl.cdiv(inputs, depth), tl.num_programs(2)):
        column = step * depth + tl.arange(0, depth)[None, :]
        activations = tl.load(x + row[:, None] * x_stride + column, (row[:, None] < rows) & (column < inputs), 0.0)
        if nf4_block > 0:
            weights = _nf4_tile(weight_rows, step, inputs, factors, nf4_block, last_dimension, is_masked, depth)
        else:
            word = step * (depth // 2) + tl.arange(0, depth // 2)[None, :]
            bits = tl.load(weight_rows + word * last_dimension, word < inputs // 2, 0).to(tl.int32)
            scales = tl.load(factors + read_output * factor_stride)
            weights = (_fp8_value(tl.interleave(bits, bits >> 8), fp8_factor) * scales).to(activations.dtype)
        total = tl.dot(weights, tl.trans(activations), total, input_precision="ieee")
    target = sums + (split * rows + row[None, :]) * outputs + output
    tl.store(target, total, (row[None, :] < rows) & (output < outputs))
