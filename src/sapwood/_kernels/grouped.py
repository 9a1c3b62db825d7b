"""One product for all the experts, each on its own run of rows, with no wait for the device to give their lengths."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sapwood._kernels.matmul import Products, local

_ALIGNMENT = 8  # elements; the kernel needs rows of a multiple of 16 bytes


def has_grouped_kernel(x: Tensor) -> bool:
    """Elsewhere PyTorch loops over the groups, and stacking the weights for it would be a needless copy."""
    return x.is_cuda and x.dtype == torch.bfloat16


def suits_grouping(projection: Any, x: Tensor) -> bool:
    sizes = *local(projection.weight).shape, projection.rank
    is_plain = type(projection.products) is Products and not projection.is_dora
    return has_grouped_kernel(x) and is_plain and len(x) > 0 and all(size % _ALIGNMENT == 0 for size in sizes)


def grouped_linear(x: Tensor, ends: Tensor, projections: Sequence[Any]) -> Tensor:
    """x: [rows, inputs], sorted by expert; ends: [experts] one past each one's last row."""
    ends = ends.int()
    y = _Grouped.apply(x, ends, *(local(one.weight) for one in projections))
    if not projections[0].rank:
        return y
    inner = _Grouped.apply(x, ends, *(local(one.lora_A.weight) for one in projections)) * projections[0].scale
    return y + _Grouped.apply(inner, ends, *(local(one.lora_B.weight) for one in projections))


class _Grouped(torch.autograd.Function):
    """The weights are stacked again for the backward pass, so that no second copy of them is kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ends: Tensor, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(x if weights[0].requires_grad else None, ends, *weights)
        return functional.grouped_mm(x, torch.stack(weights).to(x.dtype).mT, offs=ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, ends, *weights = ctx.saved_tensors
        grad = grad.contiguous()
        grad_x = functional.grouped_mm(grad, torch.stack(weights).to(grad.dtype), offs=ends)
        if x is None:
            return grad_x, None, *[None] * len(weights)
        is_idle = ends.diff(prepend=ends.new_zeros(1)) == 0  # the kernel may leave such a group's result unwritten
        return grad_x, None, *functional.grouped_mm(grad.T, x, offs=ends).masked_fill_(is_idle[:, None, None], 0)
