"""A short causal convolution over a forest, in which each node reads its nearest ancestors.

For nearly all nodes those are the rows just before it, so rows are shifted, and only the others are then gathered.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sapwood._kernels.segments import parents_of
from sapwood._kernels.transfer import to_device


class _Irregular(NamedTuple):
    """The nodes just after a root or a branch."""

    rows: Tensor
    ancestors: Tensor  # [rows, taps] the farthest first, and the node itself last
    exists: Tensor  # [rows, taps, 1]

    def windows(self, x: Tensor) -> Tensor:
        return x[self.ancestors] * self.exists


@lru_cache(maxsize=1)  # by the tensor's identity
def _irregular(tree: Tensor, taps: int, device: torch.device) -> _Irregular:
    nodes, parents = np.arange(tree.shape[1]), np.append(parents_of(tree[1].numpy()), -1)
    chain = [nodes]
    for _ in range(taps - 1):
        chain.append(parents[chain[-1]])
    ancestors = np.stack(chain[::-1], axis=1)
    rows = np.flatnonzero((ancestors[:, 0] < 0) | (ancestors[:, 0] != nodes - (taps - 1)))
    exists = ancestors[rows] >= 0
    tables = rows, np.where(exists, ancestors[rows], rows[:, None]), exists[..., None]
    return _Irregular(*(to_device(table, device) for table in tables))


@torch.library.custom_op("sapwood::convolve", mutates_args=())
def convolve(x: Tensor, weight: Tensor, tree: Tensor) -> Tensor:
    """x: [nodes, channels]; weight: [channels, taps]; tree, on the host, leaves out the filler."""
    taps, irregular = weight.T.contiguous(), _irregular(tree, weight.shape[1], x.device)
    y = torch.mul(x, taps[-1], out=x.new_empty(x.shape))
    for back in range(1, len(taps)):
        y[back:].addcmul_(x[:-back], taps[-1 - back])
    y[tree.shape[1] :].zero_()
    return y.index_copy_(0, irregular.rows, (irregular.windows(x) * taps).sum(1))


@torch.library.custom_op("sapwood::convolve_backward", mutates_args=())
def _convolve_backward(grad: Tensor, x: Tensor, weight: Tensor, tree: Tensor, trains: bool) -> tuple[Tensor, Tensor]:
    taps, irregular = weight.T.contiguous(), _irregular(tree, weight.shape[1], x.device)
    gathered, shifted = grad[irregular.rows, None], grad.index_fill(0, irregular.rows, 0)
    shifted[tree.shape[1] :].zero_()
    grad_x = torch.mul(shifted, taps[-1], out=x.new_empty(x.shape))
    for back in range(1, len(taps)):
        grad_x[:-back].addcmul_(shifted[back:], taps[-1 - back])
    grad_x.index_add_(0, irregular.ancestors.flatten(), (gathered * taps * irregular.exists).flatten(0, 1))
    if not trains:
        return grad_x, weight.new_zeros(weight.shape)
    grad_taps = (irregular.windows(x) * gathered).sum(0, dtype=torch.float32)
    for back in range(len(taps)):
        grad_taps[-1 - back] += (shifted[back:] * x[: max(len(x) - back, 0)]).sum(0, dtype=torch.float32)
    return grad_x, weight.new_empty(weight.shape).copy_(grad_taps.T)


@convolve.register_fake
def _output_only(x: Tensor, weight: Tensor, tree: Tensor) -> Tensor:
    return x.new_empty(x.shape)


@_convolve_backward.register_fake
def _gradients_only(grad: Tensor, x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weight.new_empty(weight.shape)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
    x, weight, tree = ctx.saved_tensors
    grad_x, grad_weight = _convolve_backward(grad, x, weight, tree, trains := ctx.needs_input_grad[1])
    return grad_x, grad_weight if trains else None, None


convolve.register_autograd(_backward, setup_context=_save)
