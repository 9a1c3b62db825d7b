"""RMSNorm, RoPE and gated activations for a GPU, each as one launch.

They round where PyTorch's operations in `_kernels.pointwise` do, so generating gives what training scores.
"""

import triton
import triton.language as tl
from torch import Tensor

from sapwood._kernels.cuda.launching import dense_rows, power_of_two

_TILE = 1024  # the values that one program takes, unless one group alone is wider
# Maps transformers' name of each activation that `gate` takes to its formula.
ACTIVATIONS = {
    "silu": "silu",
    "sigmoid": "sigmoid",
    "relu2": "relu2",
    "gelu": "gelu",
    "gelu_new": "tanh_gelu",
    "gelu_fast": "tanh_gelu",
    "gelu_pytorch_tanh": "tanh_gelu",
}


def rms_norm(x: Tensor, weight: Tensor | float, eps: float) -> Tensor:
    """Applies RMSNorm to x: [..., width]. The weight is [width], [groups, width] or a constant."""
    out = x.new_empty(x.shape)
    x = dense_rows(x if x.ndim == 3 else x.reshape(len(x), -1, x.shape[-1]))
    rows, groups, width = x.shape
    weights = None
    weight_stride = 0
    constant = 1.0
    if isinstance(weight, Tensor):
        weights = dense_rows(weight.expand(groups, width))
        weight_stride = weights.stride(0) if groups > 1 else 0
    else:
        constant = float(weight)
    tile_groups, tile_width = _tile_shape(groups, width)
    warps = min(max(tile_width // 512, 4), 16)
    sizes = groups, width, tile_groups, tile_width
    _rms_norm[rows, -(-groups // tile_groups)](
        out, x, *x.stride()[:2], weights, weight_stride, constant, float(eps), *sizes, num_warps=warps
    )
    return out


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies RoPE. x: [nodes, heads, head_dim]; cos: [nodes, 1, head_dim]; sin: [nodes, 1, half the rotated width]."""
    nodes, heads, head_dim = x.shape
    assert len(cos) == len(sin) == nodes and cos.shape[2] == head_dim >= 2 * sin.shape[2]
    out = x.new_empty(x.shape)
    x = dense_rows(x)
    cos = dense_rows(cos)
    sin = dense_rows(sin)
    tile_heads, tile_width = _tile_shape(heads, head_dim)
    sizes = heads, head_dim, sin.shape[2], tile_heads, tile_width
    _rotate[nodes, -(-heads // tile_heads)](out, x, *x.stride()[:2], cos, cos.stride(0), sin, sin.stride(0), *sizes)
    return out


def gate(gates: Tensor, values: Tensor, activation: str) -> Tensor:
    """Returns `activation(gates) * values`, for an activation in `ACTIVATIONS`. gates, values: [..., width]."""
    assert gates.shape == values.shape
    out = gates.new_empty(gates.shape)
    width = gates.shape[-1]
    gates = dense_rows(gates.reshape(-1, width))
    values = dense_rows(values.reshape(-1, width))
    _gate[len(gates), -(-width // _TILE)](
        out, gates, gates.stride(0), values, values.stride(0), width, ACTIVATIONS[activation], _TILE
    )
    return out


def _tile_shape(groups: int, width: int) -> tuple[int, int]:
    """Returns the shape of a tile that holds some whole groups of this width."""
    tile_width = power_of_two(width)
    return min(max(_TILE // tile_width, 1), power_of_two(groups)), tile_width


@triton.jit
def _rms_norm(
    out: tl.tensor,
    x: tl.tensor,
    row_stride: tl.tensor,
    group_stride: tl.tensor,
    weights: tl.tensor | None,
    weight_stride: tl.tensor,
    constant: tl.tensor,
    eps: tl.tensor,
    groups: tl.constexpr,
    width: tl.constexpr,
    tile_groups: tl.constexpr,
    tile_width: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1).to(tl.int64) * tile_groups + tl.arange(0, tile_groups)[:, None]
    column = tl.arange(0, tile_width)[None, :]
    exists = (group < groups) & (column < width)
    values = tl.load(x + row * row_stride + group * group_stride + column, exists, 0.0).to(tl.float32)
    normed = values * tl.rsqrt(tl.sum(values * values, 1) / width + eps)[:, None]
    if weights is None:
        normed *= constant
    else:
        normed *= tl.load(weights + group * weight_stride + column, exists, 0.0).to(tl.float32)
    tl.store(out + (row * groups + group) * width + column, normed, exists)


@triton.jit
def _rotate(
    out: tl.tensor,
    x: tl.tensor,
    node_stride: tl.tensor,
    head_stride: tl.tensor,
    cos: tl.tensor,
    cos_stride: tl.tensor,
    sin: tl.tensor,
    sin_stride: tl.tensor,
    heads: tl.constexpr,
    head_dim: tl.constexpr,
    half: tl.constexpr,
    tile_heads: tl.constexpr,
    tile_width: tl.constexpr,
) -> None:
    node = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64) * tile_heads + tl.arange(0, tile_heads)[:, None]
    column = tl.arange(0, tile_width)[None, :]
    exists = (head < heads) & (column < head_dim)
    is_first = column < half
    is_second = (column >= half) & (column < 2 * half)

    source = x + node * node_stride + head * head_stride + column
    cosines = tl.load(cos + node * cos_stride + column, column < head_dim, 0.0).to(tl.float32)
    rotated = (tl.load(source, exists, 0.0).to(tl.float32) * cosines).to(out.dtype.element_ty).to(tl.float32)
    # Each half is loaded under a mask of its own, so that the addresses stay consecutive and the loads wide.
    angles = sin + node * sin_stride + column
    first_sines = tl.load(angles, is_first, 0.0).to(tl.float32)
    second_sines = tl.load(angles - half, is_second, 0.0).to(tl.float32)
    rotated -= tl.load(source + half, exists & is_first, 0.0).to(tl.float32) * first_sines
    rotated += tl.load(source - half, exists & is_second, 0.0).to(tl.float32) * second_sines
    tl.store(out + (node * heads + head) * head_dim + column, rotated, exists)


@triton.jit
def _gate(
    out: tl.tensor,
    gates: tl.tensor,
    gate_stride: tl.tensor,
    values: tl.tensor,
    value_stride: tl.tensor,
    width: tl.tensor,
    formula: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * tile + tl.arange(0, tile)
    exists = column < width
    x = tl.load(gates + row * gate_stride + column, exists, 0.0).to(tl.float32)
    if formula == "silu":
        activated = x * tl.sigmoid(x)
    elif formula == "sigmoid":
        activated = tl.sigmoid(x)
    elif formula == "tanh_gelu":
        activated = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # the factor is sqrt(8 / pi)
    elif formula == "gelu":
        activated = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    else:
        activated = tl.where(x < 0, 0.0, x * x)
    activated = activated.to(out.dtype.element_ty).to(tl.float32)
    gated = activated * tl.load(values + row * value_stride + column, exists, 0.0).to(tl.float32)
    tl.store(out + row * width + column, gated, exists)
