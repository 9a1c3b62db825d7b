"""The kernels of quantization-aware training: a weight as a shipped format will round it, and the gradient past that.

The gradient is straight-through: it treats the rounding as if it changed nothing.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sapwood import _compat
from sapwood._kernels.block_rounding import Q4_0, Q8_0, Int4, Rounding
from sapwood._kernels.compiling import unaliased
from sapwood._kernels.matmul import LowRank, Matmuls

# Weights and adapters are cut to this dtype before they are merged and rounded. A run in bf16 has no more of them at
# hand, once FSDP has gathered them. So every precision and layout, and the export, start from the same numbers.
INPUT_DTYPE = torch.bfloat16

# The values that are rounded at once. On a CPU their temporaries stay in the cache, and elsewhere they are bounded.
MAX_CHUNK_ON_A_CPU = 2**17
MAX_CHUNK = 2**25


class Update(NamedTuple):
    """What a LoRA adapter adds to a weight: `scale * up @ down`."""

    down: Tensor  # [..., rank, inputs]
    up: Tensor  # [..., outputs, rank]
    scale: float


def fake_quantize(weight: Tensor, rounding: Rounding, dtype: torch.dtype, update: Update | None = None) -> Tensor:
    """Returns weight: [..., outputs, inputs], with any update merged in and then rounded. It has no gradient."""
    assert rounding.block_size
    if update is None:
        return _fake_quantize(weight.detach(), None, None, 0.0, rounding.name, rounding.block_size, dtype)
    down = update.down.detach()
    up = update.up.detach()
    return _fake_quantize(weight.detach(), down, up, update.scale, rounding.name, rounding.block_size, dtype)


@_compat.custom_op("sapwood::fake_quantize")
def _fake_quantize(
    weight: Tensor, down: Tensor | None, up: Tensor | None, scale: float, name: str, block_size: int, dtype: torch.dtype
) -> Tensor:
    """Merges and rounds a weight, a chunk of its first dimension at a time.

    It is an operator so that the compiler can't see into it. Fused, its arithmetic would round otherwise than an
    export's does.
    """
    rounding = {"q4_0": Q4_0(), "q8_0": Q8_0(), "int4": Int4(block_size)}[name]
    rounded = weight.new_empty(weight.shape, dtype=dtype)
    chunk = MAX_CHUNK_ON_A_CPU if weight.is_cpu else MAX_CHUNK
    step = max(chunk // weight.shape[1:].numel(), 1)
    if down is not None and up is not None:
        down = _as_input(down)
        up = _as_input(up)
    for start in range(0, len(weight), step):
        part = slice(start, start + step)
        merged = _as_input(weight[part])
        if down is not None and up is not None:
            if weight.ndim == 3:
                merged.baddbmm_(up[part], down[part], alpha=scale)
            else:
                merged.addmm_(up[part], down, alpha=scale)
        rounded[part] = rounding.rounded(merged)
    return rounded


@_fake_quantize.register_fake
def _output_shape(
    weight: Tensor, down: Tensor | None, up: Tensor | None, scale: float, name: str, block_size: int, dtype: torch.dtype
) -> Tensor:
    return weight.new_empty(weight.shape, dtype=dtype)


def _as_input(values: Tensor) -> Tensor:
    return values.to(INPUT_DTYPE).float()


def straight_through(rounded: Tensor, original: Tensor) -> Tensor:
    """Returns `rounded`, such that its gradient goes to `original` as it is."""
    if not torch.is_grad_enabled() or not original.requires_grad:
        return rounded
    return _StraightThrough.apply(rounded, original)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rounded: Tensor, original: Tensor) -> Tensor:
        return unaliased(rounded)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


class MergedMatmuls(Matmuls):
    """The matmuls of a weight that holds its adapter's update already, so that they leave out the adapter's term.

    The adapter still gets the gradient that it would beside the weight, which is the straight-through one. That needs
    only the input and the output's gradient, so the whole weight's gradient is never formed.
    """

    def forward(self, x: Tensor, weight: Tensor, term: LowRank | None) -> Tensor:
        return super().forward(x, weight, None)

    def grad_input(self, grad: Tensor, weight: Tensor, term: LowRank | None) -> Tensor:
        return super().grad_input(grad, weight, None)
