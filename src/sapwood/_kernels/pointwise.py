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
    "relu2": (lambda x: functional.relu(x).square(), lambda grad, x: 2 * grad * functional.relu(x)),
    "gelu": (functional.gelu, torch.ops.aten.gelu_backward),
    **dict.fromkeys(
        ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"),
        (partial(functional.gelu, approximate="tanh"), partial(torch.ops.aten.gelu_backward, approximate="tanh")),
    ),
}


def rms_norm(x: Tensor, weight: Tensor | float, eps: float) -> Tensor:
    """x: [..., width]; the weight has x's last dimensions, or is a constant. The statistics are fp32."""
    return _RMSNorm.apply(x, weight, eps)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE. x: [nodes, heads, head_dim]; cos: [nodes, 1, head_dim]; sin: [nodes, 1, half the rotated width]."""
    return _Rotate.apply(x, cos, sin)


def gate(gates: Tensor, values: Tensor, activation: str) -> Tensor:
    return _Gate.apply(gates, values, activation)


def clamped_gate(gates: Tensor, values: Tensor, limit: float, sharpness: float) -> Tensor:
    """gpt-oss's SwiGLU."""
    return _ClampedGate.apply(gates, values, limit, sharpness)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | float, eps: float) -> Tensor:
        wide = x.float()
        squares = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_()
        scale = squares.div_(x.shape[-1]).add_(eps).rsqrt_()
        if isinstance(weight, Tensor):
            ctx.save_for_backward(x, weight, scale)
            return unaliased((wide * scale).mul_(weight).to(x.dtype))
        ctx.save_for_backward(x, None, scale)
        ctx.constant = weight
        return unaliased((wide * (scale * weight)).to(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        wide, grad = x.float(), grad.float()
        grad_weight = (grad * wide).mul_(scale).flatten(0, -1 - weight.ndim).sum(0) if ctx.needs_input_grad[1] else None
        grad = grad * (ctx.constant if weight is None else weight)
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


class _ClampedGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gates: Tensor, values: Tensor, limit: float, sharpness: float) -> Tensor:
        ctx.save_for_backward(gates, values)
        ctx.limit, ctx.sharpness = limit, sharpness
        opened = functional.silu(gates.clamp(max=limit).mul_(sharpness), inplace=True).div_(sharpness)
        return unaliased(opened.mul_(values.clamp(-limit, limit).add_(1)))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (gates, values), limit = ctx.saved_tensors, ctx.limit
        sharpened = gates.clamp(max=limit).mul_(ctx.sharpness)
        grad_gates = torch.ops.aten.silu_backward(values.clamp(-limit, limit).add_(1).mul_(grad), sharpened)
        grad_values = functional.silu(sharpened, inplace=True).div_(ctx.sharpness).mul_(grad)
        return grad_gates.masked_fill_(gates > limit, 0), grad_values.masked_fill_(values.abs() > limit, 0), None, None
