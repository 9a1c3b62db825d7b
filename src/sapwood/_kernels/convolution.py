"""Runs a short causal convolution over a forest, in which each node reads its nearest ancestors.

A forest is a microbatch whose sequences share equal prefixes, as trees of tokens (nodes) in depth-first order.
For nearly all nodes the nearest ancestors are the rows just before it, so the convolution shifts whole rows. Only the
other nodes, called irregular here, then gather their ancestors.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sapwood import _compat
from sapwood._kernels.segments import parents_of
from sapwood._kernels.transfer import to_device


class _Irregular(NamedTuple):
    """The nodes just after a root or a branch, whose ancestors aren't simply the rows before them."""

    rows: Tensor
    ancestors: Tensor  # [rows, taps] the farthest first, and the node itself last
    exists: Tensor  # [rows, taps, 1]

    def windows(self, x: Tensor) -> Tensor:
        """Returns each node's inputs, with zeros for ancestors that don't exist: [rows, taps, channels]."""
        return x[self.ancestors] * self.exists


@lru_cache(maxsize=2)  # by the tensor's identity; a model has convolutions of at most two sizes
def _irregular(tree: Tensor, taps: int, device: torch.device) -> _Irregular:
    """Finds the forest's irregular nodes."""
    nodes = np.arange(tree.shape[1])
    parents = np.append(parents_of(tree[1].numpy()), -1)  # the last entry makes the parent of -1 be -1 too
    generations = [nodes]
    for _ in range(taps - 1):
        generations.append(parents[generations[-1]])
    ancestors = np.stack(generations[::-1], axis=1)
    farthest = ancestors[:, 0]
    rows = np.flatnonzero((farthest < 0) | (farthest != nodes - (taps - 1)))
    exists = ancestors[rows] >= 0
    return _Irregular(
        rows=to_device(rows, device),
        ancestors=to_device(np.where(exists, ancestors[rows], rows[:, None]), device),
        exists=to_device(exists[..., None], device),
    )


@_compat.custom_op("sapwood::convolve")
def convolve(x: Tensor, weight: Tensor, tree: Tensor) -> Tensor:
    """Returns the depthwise causal convolution of x: [nodes, channels] with weight: [channels, taps].

    `tree`, on the host, holds each node's `subtree_end` and position. It leaves out the filler (padding) at the end of
    x, whose output is zero.
    """
    taps = weight.T.contiguous()
    irregular = _irregular(tree, weight.shape[1], x.device)
    y = torch.mul(x, taps[-1], out=x.new_empty(x.shape))
    for shift in range(1, len(taps)):
        y[shift:].addcmul_(x[:-shift], taps[-1 - shift])
    y[tree.shape[1] :].zero_()
    return y.index_copy_(0, irregular.rows, (irregular.windows(x) * taps).sum(1))


@_compat.custom_op("sapwood::convolve_backward")
def _convolve_backward(
    grad: Tensor, x: Tensor, weight: Tensor, tree: Tensor, needs_weight_grad: bool
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of x and of the weight. The latter is zeros if it isn't needed."""
    taps = weight.T.contiguous()
    irregular = _irregular(tree, weight.shape[1], x.device)
    grad_irregular = grad[irregular.rows, None]
    grad_regular = grad.index_fill(0, irregular.rows, 0)
    grad_regular[tree.shape[1] :].zero_()
    grad_x = torch.mul(grad_regular, taps[-1], out=x.new_empty(x.shape))
    for shift in range(1, len(taps)):
        grad_x[:-shift].addcmul_(grad_regular[shift:], taps[-1 - shift])
    grad_x.index_add_(0, irregular.ancestors.flatten(), (grad_irregular * taps * irregular.exists).flatten(0, 1))
    if not needs_weight_grad:
        return grad_x, weight.new_zeros(weight.shape)
    grad_taps = (irregular.windows(x) * grad_irregular).sum(0, dtype=torch.float32)
    for shift in range(len(taps)):
        earlier_x = x[: max(len(x) - shift, 0)]
        grad_taps[-1 - shift] += (grad_regular[shift:] * earlier_x).sum(0, dtype=torch.float32)
    return grad_x, weight.new_empty(weight.shape).copy_(grad_taps.T)


@convolve.register_fake
def _output_shape(x: Tensor, weight: Tensor, tree: Tensor) -> Tensor:
    return x.new_empty(x.shape)


@_convolve_backward.register_fake
def _gradient_shapes(grad: Tensor, x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weight.new_empty(weight.shape)


def _save_for_backward(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
    x, weight, tree = ctx.saved_tensors
    needs_weight_grad = ctx.needs_input_grad[1]
    grad_x, grad_weight = _convolve_backward(grad, x, weight, tree, needs_weight_grad)
    if not needs_weight_grad:
        return grad_x, None, None
    return grad_x, grad_weight, None


convolve.register_autograd(_backward, setup_context=_save_for_backward)
