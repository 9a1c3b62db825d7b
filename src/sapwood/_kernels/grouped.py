"""Runs one grouped matmul for all the experts, each on its own run of rows.

With a GPU's grouped kernels the host never learns the runs' lengths. Otherwise it loops over the runs.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sapwood import _compat
from sapwood._kernels.compiling import unaliased
from sapwood._kernels.matmul import Matmuls

_ALIGNMENT = 8  # elements; PyTorch's kernel needs rows of a multiple of 16 bytes


class Runs(NamedTuple):
    """Describes rows that are sorted by expert, so that each expert has one run of them."""

    experts: Tensor  # [rows]
    ends: Tensor  # [experts] int32, one past each expert's last row
    is_fused: bool  # whether a GPU takes them in one kernel

    @classmethod
    def of(cls, sorted_experts: Tensor, count: int, is_fused: bool) -> "Runs":
        """Finds the runs of `count` experts from each row's expert, without waiting for the device."""
        expert_ids = torch.arange(count, device=sorted_experts.device)
        ends = torch.searchsorted(sorted_experts, expert_ids, right=True, out_int32=True)
        return cls(sorted_experts, ends, is_fused)


def grouped_linear(x: Tensor, runs: Runs, weight: Tensor, matmuls: Matmuls) -> Tensor:
    """Applies each expert's linear layer to its run of rows.

    x: [rows, inputs]; weight: [experts, outputs, inputs], as `matmuls` stores it.
    """
    return _Grouped.apply(x, runs.ends, weight, matmuls, runs.is_fused)


class _Grouped(torch.autograd.Function):
    """Casts or unpacks the weight again in the backward pass, if it needs that, so that the copy is never kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ends: Tensor, weight: Tensor, matmuls: Matmuls, is_fused: bool) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, ends, weight)
        ctx.matmuls = matmuls
        ctx.is_fused = is_fused
        return unaliased(grouped_matmul(x, matmuls.unpack(weight, x.dtype).to(x.dtype), ends, True, is_fused))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, ends, weight = ctx.saved_tensors
        grad = grad.contiguous()
        grad_x = None
        grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_x = grouped_matmul(
                grad, ctx.matmuls.unpack(weight, grad.dtype).to(grad.dtype), ends, False, ctx.is_fused
            )
        if x is not None:
            grad_weight = grouped_weight_gradient(grad, x, ends, ctx.is_fused)
        return grad_x, None, grad_weight, None, None


@_compat.custom_op("sapwood::grouped_matmul")
def grouped_matmul(x: Tensor, matrices: Tensor, ends: Tensor, transposed: bool, is_fused: bool) -> Tensor:
    """Multiplies each run of x's rows by its own matrix, or by that matrix's transpose."""
    x = x.contiguous()
    matrices = matrices.contiguous()
    if transposed:
        matrices = matrices.mT
    if is_fused and _suits_pytorchs_kernel(x, matrices):
        return functional.grouped_mm(x, matrices, offs=ends)
    if is_fused and x.is_cuda:
        from sapwood._kernels import grouped_triton

        return grouped_triton.matmul(x, matrices, ends)
    y = x.new_empty(len(x), matrices.shape[2])
    lengths = run_lengths(ends, len(x))
    for rows, matrix, out in zip(x.split(lengths), matrices, y.split(lengths), strict=True):
        torch.mm(rows, matrix, out=out)
    return y


@_compat.custom_op("sapwood::grouped_weight_gradient")
def grouped_weight_gradient(grad: Tensor, x: Tensor, ends: Tensor, is_fused: bool) -> Tensor:
    """Returns the weights' gradient, [experts, outputs, inputs], from grad: [rows, outputs] and x: [rows, inputs]."""
    grad = grad.contiguous()
    x = x.contiguous()
    if is_fused and _suits_pytorchs_kernel(x, grad):
        is_idle = ends.diff(prepend=ends.new_zeros(1)) == 0  # the kernel may leave such an expert's result unwritten
        return functional.grouped_mm(grad.T, x, offs=ends).masked_fill_(is_idle[:, None, None], 0)
    if is_fused and x.is_cuda:
        from sapwood._kernels import grouped_triton

        return grouped_triton.weight_gradient(grad, x, ends)
    result = x.new_empty(len(ends), grad.shape[1], x.shape[1])
    lengths = run_lengths(ends, len(x))
    for columns, rows, out in zip(grad.T.split(lengths, dim=1), x.split(lengths), result, strict=True):
        torch.mm(columns, rows, out=out)
    return result


@grouped_matmul.register_fake
def _output_shape(x: Tensor, matrices: Tensor, ends: Tensor, transposed: bool, is_fused: bool) -> Tensor:
    return x.new_empty(x.shape[0], matrices.shape[1 if transposed else 2])


@grouped_weight_gradient.register_fake
def _gradient_shape(grad: Tensor, x: Tensor, ends: Tensor, is_fused: bool) -> Tensor:
    return x.new_empty(ends.shape[0], grad.shape[1], x.shape[1])


def fused_forward_agrees(inputs: int, outputs: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Returns whether the fused kernel agrees with the loop over experts, on random inputs with one expert idle.

    This is for a model that only generates, and so has no start-up check.
    """
    generator = torch.Generator(device).manual_seed(0)
    x = torch.randn((70, inputs), generator=generator, dtype=dtype, device=device)
    matrices = torch.randn((4, outputs, inputs), generator=generator, dtype=dtype, device=device)
    ends = torch.tensor([1, 1, 50, 70], dtype=torch.int32, device=device)
    fused = grouped_matmul(x, matrices, ends, True, True).float()
    looped = grouped_matmul(x, matrices, ends, True, False).float()
    is_close = (fused - looped).norm(dim=1) <= 0.02 * looped.norm(dim=1)  # false for a NaN
    return bool(is_close.all())


def _suits_pytorchs_kernel(x: Tensor, other: Tensor) -> bool:
    """Returns whether `grouped_mm` runs these as one kernel.

    Otherwise it refuses them, or waits for the device and loops over the groups.
    """
    if not x.is_cuda or torch.version.hip or torch.cuda.get_device_capability(x.device)[0] not in (9, 10):
        return False
    if x.dtype != torch.bfloat16 or len(x) == 0:
        return False
    return x.shape[1] % _ALIGNMENT == 0 and other.shape[-1] % _ALIGNMENT == 0


def run_lengths(ends: Tensor, rows: int) -> list[int]:
    """Returns the length of each run, for which it waits for the device. The last run goes up to `rows`."""
    return [stop - start for start, stop in pairwise([0, *ends[:-1].tolist(), rows])]
