"""Grouped matmul in Triton, for the GPUs, dtypes and widths that PyTorch's own kernel doesn't take."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_DEPTH = 32  # of a tile, along the dimension that is summed over


def _tile(length: int, dtype: torch.dtype) -> int:
    """Narrow for an adapter's rank, and in fp32 small enough for any GPU's shared memory."""
    return min(max(triton.next_power_of_2(length), 16), 64 if dtype == torch.float32 else 128)


def matmul(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """x: [rows, inner], contiguous; matrices: [experts, inner, columns], with any strides."""
    experts, inner, columns = matrices.shape
    out = x.new_empty(len(x), columns)
    height, width = _tile(128, x.dtype), _tile(columns, x.dtype)
    most_tiles = triton.cdiv(len(x), height) + experts  # each expert's last tile may be partly empty
    sizes = experts, triton.next_power_of_2(experts), inner, columns, *matrices.stride()
    _matmul[triton.cdiv(columns, width), most_tiles](x, matrices, ends, out, *sizes, height, width, _DEPTH)
    return out


def weight_gradient(grad: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    """grad: [rows, outputs] and x: [rows, inputs], both contiguous."""
    outputs, inputs = grad.shape[1], x.shape[1]
    out = x.new_empty(len(ends), outputs, inputs)
    height, width = _tile(outputs, x.dtype), _tile(inputs, x.dtype)
    grid = triton.cdiv(inputs, width), triton.cdiv(outputs, height), len(ends)
    _weight_gradient[grid](grad, x, ends, out, outputs, inputs, height, width, _DEPTH)
    return out


@triton.jit
def _matmul(
    x: tl.tensor,
    matrices: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    experts: tl.constexpr,
    padded_experts: tl.constexpr,
    inner: tl.constexpr,
    columns: tl.constexpr,
    expert_stride: tl.constexpr,
    inner_stride: tl.constexpr,
    column_stride: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    # Tiles are numbered through all the experts' runs. Each program finds the run that its own lies in.
    tile, numbers = tl.program_id(1), tl.arange(0, padded_experts)
    stops = tl.load(ends + numbers, numbers < experts, 0)
    starts = tl.load(ends + numbers - 1, (numbers > 0) & (numbers < experts), 0)
    tiles = tl.cdiv(stops - starts, height)
    tiles_through = tl.cumsum(tiles, 0)
    expert = tl.sum((tiles_through <= tile).to(tl.int32), 0)
    if expert < experts:
        first_rows = starts + (tile - tiles_through + tiles) * height
        rows = tl.sum(tl.where(numbers == expert, first_rows, 0), 0).to(tl.int64) + tl.arange(0, height)
        has_row = rows[:, None] < tl.load(ends + expert)
        own_columns = tl.program_id(0) * width + tl.arange(0, width)[None, :]
        matrix = matrices + expert.to(tl.int64) * expert_stride + own_columns * column_stride
        total = tl.zeros((height, width), tl.float32)
        for start in range(0, inner, depth):
            summed = start + tl.arange(0, depth)
            left = tl.load(x + rows[:, None] * inner + summed[None, :], has_row & (summed[None, :] < inner), 0.0)
            is_within = (summed[:, None] < inner) & (own_columns < columns)
            right = tl.load(matrix + summed[:, None] * inner_stride, is_within, 0.0)
            total = tl.dot(left, right, total, input_precision="ieee")
        tl.store(out + rows[:, None] * columns + own_columns, total, has_row & (own_columns < columns))


@triton.jit
def _weight_gradient(
    grad: tl.tensor,
    x: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    expert = tl.program_id(2)
    start, stop = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
    own_outputs = tl.program_id(1) * height + tl.arange(0, height)[:, None]
    own_inputs = tl.program_id(0) * width + tl.arange(0, width)[None, :]
    total = tl.zeros((height, width), tl.float32)
    for first in range(start, stop, depth):
        rows = (first + tl.arange(0, depth)).to(tl.int64)
        is_left = (rows[None, :] < stop) & (own_outputs < outputs)
        is_right = (rows[:, None] < stop) & (own_inputs < inputs)
        left = tl.load(grad + rows[None, :] * outputs + own_outputs, is_left, 0.0)
        right = tl.load(x + rows[:, None] * inputs + own_inputs, is_right, 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    matrix = out + expert.to(tl.int64) * outputs * inputs
    tl.store(matrix + own_outputs * inputs + own_inputs, total, (own_outputs < outputs) & (own_inputs < inputs))
