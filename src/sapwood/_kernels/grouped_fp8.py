"""Runs the experts' grouped matmuls in FP8.

PyTorch's kernel takes only E4M3, with a scale for each row of both sides. So activations and gradients have a scale for
each row under either kind of FP8, and the two kinds differ only in the weights' scales.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sapwood import _compat
from sapwood._kernels.compiling import unaliased
from sapwood._kernels.fp8 import MULTIPLE, Cast, FP8Stack, cast
from sapwood._kernels.grouped import Runs, run_lengths


def fp8_grouped_linear(x: Tensor, runs: Runs, weight: Tensor, matmuls: FP8Stack) -> Tensor:
    """Applies each expert's linear layer to its run of rows, in FP8.

    x: [rows, inputs]; weight: [experts, outputs, inputs], as `matmuls` stores it.
    """
    return _GroupedFP8.apply(x, runs.experts, runs.ends, weight, matmuls)


class _GroupedFP8(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, experts: Tensor, ends: Tensor, weight: Tensor, matmuls: FP8Stack) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, experts, ends, weight)
        ctx.matmuls = matmuls
        return unaliased(_matmul(x, matmuls.cast_weight(weight), ends, x.dtype, is_gradient=False))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, experts, ends, weight = ctx.saved_tensors
        grad_x = None
        grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_x = _grad_input(grad, ctx.matmuls.cast_weight(weight), experts, ends)
        if x is not None:
            grad_weight = _grad_weight(grad, x, experts, ends, ctx.matmuls.fp8_dtype)
        return grad_x, None, None, grad_weight, None


def _grad_input(grad: Tensor, weight: Cast, experts: Tensor, ends: Tensor) -> Tensor:
    """Returns the input's gradient, from the same cast of the weight that the forward pass took.

    This matmul sums over the weight's rows, so their scales go into the gradient before that is cast.
    """
    values, scales = weight
    largest_scales = scales.amax(1, keepdim=True)
    relative_scales = (scales / largest_scales).squeeze(2)  # which keep the gradient's magnitude
    scaled_grad = grad * relative_scales.index_select(0, experts)
    return _matmul(scaled_grad, (values.mT, largest_scales), ends, grad.dtype, is_gradient=True)


def _matmul(left: Tensor, right: Cast, ends: Tensor, dtype: torch.dtype, is_gradient: bool) -> Tensor:
    """Casts the rows of `left`, and multiplies each run of them by the transpose of its expert's matrix."""
    values, scales = right
    num_experts, columns, inner = values.shape
    extra_inner = -inner % MULTIPLE
    extra_columns = -columns % MULTIPLE
    scales = scales.squeeze(2).expand(num_experts, columns)
    if extra_inner or extra_columns:
        left = functional.pad(left, (0, extra_inner))
        values = functional.pad(values.view(torch.uint8), (0, extra_inner, 0, extra_columns)).view(values.dtype)
        scales = functional.pad(scales, (0, extra_columns))
    left, left_scales = cast(left, values.dtype, rowwise=True)
    operands = [tensor.contiguous() for tensor in (left, values, left_scales.squeeze(1), scales)]
    return scaled_grouped_matmul(*operands, ends, dtype, not is_gradient)[:, :columns]


def _grad_weight(grad: Tensor, x: Tensor, experts: Tensor, ends: Tensor, fp8_dtype: torch.dtype) -> Tensor:
    """Returns the weights' gradient, [experts, outputs, inputs]. Both sides have a scale for each feature.

    The kernel needs each run to be a multiple of 16 rows long, so zeros go between the runs. Every run gets some, since
    the kernel might leave an empty one's result unwritten.
    """
    lengths = ends.diff(prepend=ends.new_zeros(1))
    gaps = MULTIPLE - lengths % MULTIPLE
    shifts = gaps.cumsum(0)
    places = torch.arange(x.shape[0], device=x.device) + (shifts - gaps).index_select(0, experts)
    max_rows = (x.shape[0] // MULTIPLE + ends.shape[0]) * MULTIPLE  # known without waiting for the device

    def cast_features(rows: Tensor) -> Cast:
        rows = functional.pad(rows, (0, -rows.shape[1] % MULTIPLE))
        spread = rows.new_zeros(max_rows, rows.shape[1]).index_copy(0, places, rows)
        values, scales = cast(spread.T, fp8_dtype, rowwise=True)
        return values.contiguous(), scales.squeeze(1)

    left, left_scales = cast_features(grad)
    right, right_scales = cast_features(x)
    result = scaled_grouped_weight_gradient(left, right, left_scales, right_scales, (ends + shifts).int(), x.dtype)
    return result[:, : grad.shape[1], : x.shape[1]]


@_compat.custom_op("sapwood::scaled_grouped_matmul")
def scaled_grouped_matmul(
    x: Tensor,
    matrices: Tensor,
    x_scales: Tensor,
    matrix_scales: Tensor,
    ends: Tensor,
    dtype: torch.dtype,
    fast_accumulation: bool,
) -> Tensor:
    """Multiplies each run of FP8 rows by the transpose of its FP8 matrix, and by their scales. A CPU does so in fp32.

    x: [rows, inner]; matrices: [experts, columns, inner]; x_scales: [rows]; matrix_scales: [experts, columns].
    """
    if x.is_cuda and len(x):
        return _compat.scaled_grouped_mm(x, matrices.mT, x_scales, matrix_scales, ends, fast_accumulation)
    y = x.new_empty(len(x), matrices.shape[1], dtype=torch.float32)
    if len(x):
        lengths = run_lengths(ends, len(x))
        for rows, matrix, scales, out in zip(x.split(lengths), matrices, matrix_scales, y.split(lengths), strict=True):
            torch.mm(rows.float(), matrix.float().T, out=out).mul_(scales)
    return y.mul_(x_scales[:, None]).to(dtype)


@_compat.custom_op("sapwood::scaled_grouped_weight_gradient")
def scaled_grouped_weight_gradient(
    grad: Tensor, x: Tensor, grad_scales: Tensor, x_scales: Tensor, ends: Tensor, dtype: torch.dtype
) -> Tensor:
    """Returns `grad @ x.T` over each run of FP8 columns, times their scales, as [experts, outputs, inputs].

    grad: [outputs, rows]; x: [inputs, rows]; grad_scales: [outputs]; x_scales: [inputs]. A CPU does it in fp32.
    """
    num_experts = len(ends)
    if x.is_cuda:
        scales = grad_scales.repeat(num_experts), x_scales.repeat(num_experts)
        return _compat.scaled_grouped_mm(grad, x.T, *scales, ends, fast_accumulation=False)
    lengths = run_lengths(ends, x.shape[1])
    result = x.new_empty(num_experts, len(grad), len(x), dtype=dtype)
    for left, right, out in zip(grad.split(lengths, dim=1), x.split(lengths, dim=1), result, strict=True):
        out.copy_(left.float() @ right.float().T * grad_scales[:, None] * x_scales)
    return result


@scaled_grouped_matmul.register_fake
def _output_shape(
    x: Tensor,
    matrices: Tensor,
    x_scales: Tensor,
    matrix_scales: Tensor,
    ends: Tensor,
    dtype: torch.dtype,
    fast_accumulation: bool,
) -> Tensor:
    return x.new_empty(x.shape[0], matrices.shape[1], dtype=dtype)


@scaled_grouped_weight_gradient.register_fake
def _gradient_shape(
    grad: Tensor, x: Tensor, grad_scales: Tensor, x_scales: Tensor, ends: Tensor, dtype: torch.dtype
) -> Tensor:
    return x.new_empty(ends.shape[0], grad.shape[0], x.shape[0], dtype=dtype)
