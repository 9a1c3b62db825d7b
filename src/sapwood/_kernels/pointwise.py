"""RMSNorm, RoPE and gated activations, with backward passes that save and touch less than autograd's would.

The CPU has a kernel for each, and a GPU has one for passes without gradients. Otherwise, and under the compiler, they
are PyTorch's operations. Without gradients `autograd.Function` is skipped, since decoding makes hundreds of calls.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sapwood._kernels import cpu, cuda
from sapwood._kernels.compiling import unaliased

_TANH_GELUS = "gelu_new", "gelu_fast", "gelu_pytorch_tanh"
# Maps transformers' name of an activation to the function and its backward pass, which takes the gradient and input.
ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor], Tensor]]] = {
    "silu": (functional.silu, torch.ops.aten.silu_backward),
    "sigmoid": (torch.sigmoid, lambda grad, x: torch.ops.aten.sigmoid_backward(grad, x.sigmoid())),
    "relu2": (lambda x: functional.relu(x).square(), lambda grad, x: 2 * grad * functional.relu(x)),
    "gelu": (functional.gelu, torch.ops.aten.gelu_backward),
    **dict.fromkeys(
        _TANH_GELUS,
        (partial(functional.gelu, approximate="tanh"), partial(torch.ops.aten.gelu_backward, approximate="tanh")),
    ),
}
# The activations that are `x * sigmoid(a * x + b * x**3)`, with their a and b.
_SIGMOID_POLYNOMIALS = {
    "silu": (1.0, 0.0),
    **dict.fromkeys(_TANH_GELUS, (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))),
}


def rms_norm(x: Tensor, weight: Tensor | float, eps: float) -> Tensor:
    """Applies RMSNorm to x: [..., width], with statistics in fp32.

    The weight has x's last dimensions, or is a constant.
    """
    if not torch.is_grad_enabled():
        if cpu.takes(x):
            return _cpu_kernels().rms_norm_forward(x, weight, eps)
        if cuda.takes(x):
            return _cuda_kernels().rms_norm(x, weight, eps)
    return _RMSNorm.apply(x, weight, eps)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies the rotary position embedding (RoPE).

    x: [nodes, heads, head_dim]; cos: [nodes, 1, head_dim]; sin: [nodes, 1, half the rotated width].
    """
    if not torch.is_grad_enabled():
        if cpu.takes(x):
            return _cpu_kernels().rotate(x, cos, sin, 1)
        if cuda.takes(x):
            return _cuda_kernels().rotate(x, cos, sin)
    return _Rotate.apply(x, cos, sin)


def gate(gates: Tensor, values: Tensor, activation: str) -> Tensor:
    """Returns `activation(gates) * values`, as in SwiGLU."""
    if not torch.is_grad_enabled():
        if cpu.takes(gates):
            return _gated(gates, values, activation)
        if cuda.takes(gates) and activation in _cuda_kernels().ACTIVATIONS:
            return _cuda_kernels().gate(gates, values, activation)
    return _Gate.apply(gates, values, activation)


def gate_halves(both: Tensor, activation: str) -> Tensor:
    """Returns `activation(gates) * values` from both: [rows, 2 * width], which holds the gates and then the values.

    The gradient comes in one piece too.
    """
    if not torch.is_grad_enabled():
        if _has_cpu_gate(both, activation):
            return _cpu_kernels().gate_halves(both, _SIGMOID_POLYNOMIALS[activation])
        if cuda.takes(both):
            gates, values = both.chunk(2, dim=1)
            return gate(gates, values, activation)
    return _GateHalves.apply(both, activation)


def clamped_gate(gates: Tensor, values: Tensor, limit: float, sharpness: float) -> Tensor:
    """Applies gpt-oss's SwiGLU, which clamps the gates and the values at `limit`."""
    return _ClampedGate.apply(gates, values, limit, sharpness)


@cache
def _cpu_kernels() -> Any:
    """Returns the module of the CPU's kernels. It imports Numba, so it is imported only when it is needed."""
    from sapwood._kernels.cpu import pointwise

    return pointwise


@cache
def _cuda_kernels() -> Any:
    """Returns the module of the GPU's kernels, which imports Triton."""
    from sapwood._kernels.cuda import pointwise

    return pointwise


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | float, eps: float) -> Tensor:
        if cpu.takes(x):
            normed, scale = _cpu_kernels().rms_norm(x, weight, eps)
        else:
            x_fp32 = x.float()
            sum_of_squares = torch.linalg.vector_norm(x_fp32, dim=-1, keepdim=True).square_()
            scale = sum_of_squares.div_(x.shape[-1]).add_(eps).rsqrt_()
            normed = (x_fp32 * scale).mul_(weight).to(x.dtype)
        if isinstance(weight, Tensor):
            ctx.save_for_backward(x, weight, scale)
        else:
            ctx.save_for_backward(x, None, scale)
            ctx.constant = weight
        return unaliased(normed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        factor = ctx.constant if weight is None else weight
        if cpu.takes(x):
            grad_x, grad_weight = _cpu_kernels().rms_norm_backward(grad, x, factor, scale, ctx.needs_input_grad[1])
            return grad_x, grad_weight, None
        x_fp32 = x.float()
        grad = grad.float()
        grad_weight = None
        if ctx.needs_input_grad[1]:
            grad_weight = (grad * x_fp32).mul_(scale).flatten(0, -1 - weight.ndim).sum(0)
        grad = grad * factor
        projection = (grad * x_fp32).mean(-1, keepdim=True).mul_(scale.square())
        grad_x = grad.addcmul_(x_fp32, projection, value=-1).mul_(scale).to(x.dtype)
        return grad_x, grad_weight, None


def _apply_rotary(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    """Rotates x forward if `direction` is 1, and back if it is -1."""
    if cpu.takes(x):
        return _cpu_kernels().rotate(x, cos, sin, direction)
    half = sin.shape[-1]
    y = x * cos
    y[..., :half].addcmul_(x[..., half : 2 * half], sin, value=-direction)
    y[..., half : 2 * half].addcmul_(x[..., :half], sin, value=direction)
    return y


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return unaliased(_apply_rotary(x, cos, sin, 1))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _apply_rotary(grad, cos, sin, -1), None, None


def _has_cpu_gate(gates: Tensor, activation: str) -> bool:
    return cpu.takes(gates) and gates.ndim == 2 and activation in _SIGMOID_POLYNOMIALS


def _gated(gates: Tensor, values: Tensor, activation: str) -> Tensor:
    if _has_cpu_gate(gates, activation):
        return _cpu_kernels().gate(gates, values, _SIGMOID_POLYNOMIALS[activation])
    function, _ = ACTIVATIONS[activation]
    return unaliased(function(gates).mul_(values))


def _gate_gradients(grad: Tensor, gates: Tensor, values: Tensor, activation: str) -> list[Tensor]:
    """Returns the gradients of the gates and of the values: as two tensors, or side by side in one."""
    if _has_cpu_gate(gates, activation):
        return [_cpu_kernels().gate_backward(grad, gates, values, _SIGMOID_POLYNOMIALS[activation])]
    function, backward = ACTIVATIONS[activation]
    return [backward(grad * values, gates), function(gates).mul_(grad)]


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gates: Tensor, values: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(gates, values)
        ctx.activation = activation
        return _gated(gates, values, activation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        gates, values = ctx.saved_tensors
        parts = _gate_gradients(grad, gates, values, ctx.activation)
        grad_gates, grad_values = parts if len(parts) == 2 else parts[0].chunk(2, dim=1)
        return grad_gates, grad_values, None


class _GateHalves(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(both)
        ctx.activation = activation
        gates, values = both.chunk(2, dim=1)
        return _gated(gates, values, activation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        gates, values = ctx.saved_tensors[0].chunk(2, dim=1)
        parts = _gate_gradients(grad, gates, values, ctx.activation)
        grad_both = torch.cat(parts, dim=1) if len(parts) == 2 else parts[0]
        return grad_both, None


class _ClampedGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gates: Tensor, values: Tensor, limit: float, sharpness: float) -> Tensor:
        ctx.save_for_backward(gates, values)
        ctx.limit = limit
        ctx.sharpness = sharpness
        activated = functional.silu(gates.clamp(max=limit).mul_(sharpness), inplace=True).div_(sharpness)
        return unaliased(activated.mul_(values.clamp(-limit, limit).add_(1)))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        gates, values = ctx.saved_tensors
        limit = ctx.limit
        sharpened = gates.clamp(max=limit).mul_(ctx.sharpness)
        grad_gates = torch.ops.aten.silu_backward(values.clamp(-limit, limit).add_(1).mul_(grad), sharpened)
        grad_values = functional.silu(sharpened, inplace=True).div_(ctx.sharpness).mul_(grad)
        grad_gates = grad_gates.masked_fill_(gates > limit, 0)
        grad_values = grad_values.masked_fill_(values.abs() > limit, 0)
        return grad_gates, grad_values, None, None
