"""One matmul for all the experts, each on its own run of rows. On a GPU the host never learns the runs' lengths."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sapwood._kernels.compiling import unaliased

Unpack = Callable[[Tensor, torch.dtype], Tensor]  # from a stack as it is stored, to [experts, outputs, inputs]
_ALIGNMENT = 8  # elements; PyTorch's kernel needs rows of a multiple of 16 bytes


def grouped_linear(x: Tensor, ends: Tensor, weights: Sequence[Tensor], stack: Tensor | None, unpack: Unpack) -> Tensor:
    """x: [rows, inputs], sorted by expert; ends: [experts] int32, one past each expert's last row.

    `stack` is the memory of all the `weights`, where they lie side by side.
    """
    return _Grouped.apply(x, ends, unpack, stack, *weights)


class _Grouped(torch.autograd.Function):
    """A stack that has to be copied together or unpacked is made again for the backward pass, and never kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ends: Tensor, unpack: Unpack, stack: Tensor | None, *weights: Tensor) -> Tensor:
        trains = any(weight.requires_grad for weight in weights)
        ctx.save_for_backward(x if trains else None, ends, stack, *(weights if stack is None else ()))
        ctx.unpack, ctx.dtype = unpack, weights[0].dtype
        matrices = unpack(torch.stack(weights) if stack is None else stack, x.dtype)
        return unaliased(grouped_matmul(x, matrices, ends, transposed=True))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, ends, stack, *weights = ctx.saved_tensors
        grad, grad_x, grad_weights = grad.contiguous(), None, [None] * len(ends)
        if ctx.needs_input_grad[0]:
            matrices = ctx.unpack(torch.stack(weights) if stack is None else stack, grad.dtype)
            grad_x = grouped_matmul(grad, matrices, ends, transposed=False)
        if x is not None:
            grad_weights = grouped_weight_gradient(grad, x, ends).to(ctx.dtype).unbind()
        return grad_x, None, None, None, *grad_weights


@torch.library.custom_op("sapwood::grouped_matmul", mutates_args=())
def grouped_matmul(x: Tensor, matrices: Tensor, ends: Tensor, transposed: bool) -> Tensor:
    """Each run of x's rows times its own matrix, or that matrix's transpose."""
    x, matrices = x.contiguous(), matrices.contiguous()
    matrices = matrices.mT if transposed else matrices
    if _suits_pytorchs_kernel(x, matrices):
        return functional.grouped_mm(x, matrices, offs=ends)
    if x.is_cuda:
        from sapwood._kernels import grouped_triton

        return grouped_triton.matmul(x, matrices, ends)
    return torch.cat([x[rows] @ matrix for rows, matrix in zip(_runs(ends), matrices, strict=True)])


@torch.library.custom_op("sapwood::grouped_weight_gradient", mutates_args=())
def grouped_weight_gradient(grad: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    """[experts, outputs, inputs], from grad: [rows, outputs] and x: [rows, inputs]."""
    grad, x = grad.contiguous(), x.contiguous()
    if _suits_pytorchs_kernel(x, grad):
        is_idle = ends.diff(prepend=ends.new_zeros(1)) == 0  # the kernel may leave such an expert's result unwritten
        return functional.grouped_mm(grad.T, x, offs=ends).masked_fill_(is_idle[:, None, None], 0)
    if x.is_cuda:
        from sapwood._kernels import grouped_triton

        return grouped_triton.weight_gradient(grad, x, ends)
    return torch.stack([grad[rows].T @ x[rows] for rows in _runs(ends)])


@grouped_matmul.register_fake
def _output_only(x: Tensor, matrices: Tensor, ends: Tensor, transposed: bool) -> Tensor:
    return x.new_empty(x.shape[0], matrices.shape[1 if transposed else 2])


@grouped_weight_gradient.register_fake
def _gradient_only(grad: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    return x.new_empty(ends.shape[0], grad.shape[1], x.shape[1])


def _suits_pytorchs_kernel(x: Tensor, other: Tensor) -> bool:
    """Otherwise `grouped_mm` refuses, or waits for the device and loops over the groups."""
    if not x.is_cuda or torch.version.hip or torch.cuda.get_device_capability(x.device)[0] not in (9, 10):
        return False
    return x.dtype == torch.bfloat16 and len(x) > 0 and x.shape[1] % _ALIGNMENT == other.shape[-1] % _ALIGNMENT == 0


def _runs(ends: Tensor) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise([0, *ends.tolist()])]
