"""The norm, the rotation and the gate, with backward passes that save and touch less than autograd's would."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sapwood._kernels.compiling import unaliased

# By transformers' name: the function, and its backward pass from the gradient and the input.
ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor], Tensor]]] = {
    "silu": (functional.silu, torch.ops.aten.silu_backward),
    "gelu": (functional.gelu, torch.ops.aten.gelu_backward),
    **dict.fromkeys(
        ("gelu_new", "gelu_pytorch_tanh"),
        (partial(functional.gelu, approximate="tanh"), partial(torch.ops.aten.gelu_backward, approximate="tanh")),
    ),
}


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x: [..., width]. The statistics are fp32."""
    return _RMSNorm.apply(x, weight, eps)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE. x: [nodes, heads, head_dim]; cos: [nodes, 1, head_dim]; sin: [nodes, 1, half the rotated width]."""
    return _Rotate.apply(x, cos, sin)


def gate(gates: Tensor, values: Tensor, activation: str) -> Tensor:
    return _Gate.apply(gates, values, activation)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.float()
        squares = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_()
        scale = squares.div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return unaliased((wide * scale).mul_(weight).to(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        wide, grad = x.float(), grad.float()
        grad_weight = (grad * wide).mul_(scale).flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        grad = grad * weight
        along_x = (grad * wide).mean(-1, keepdim=True).mul_(scale.square())
        return grad.addcmul_(wide, along_x, value=-1).mul_(scale).to(x.dtype), grad_weight, None


def _turned(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    half = sin.shape[-1]
    y = x * cos
    y[..., :half].addcmul_(x[..., half : 2 * half], sin, value=-direction)
    y[..., half : 2 * half].addcmul_(x[..., :half], sin, value=direction)
    return y


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return unaliased(_turned(x, cos, sin, 1))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turned(grad, cos, sin, -1), None, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gates: Tensor, values: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(gates, values)
        ctx.activation = activation
        return unaliased(ACTIVATIONS[activation][0](gates).mul_(values))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        gates, values = ctx.saved_tensors
        function, backward = ACTIVATIONS[ctx.activation]
        return backward(grad * values, gates), function(gates).mul_(grad), None
