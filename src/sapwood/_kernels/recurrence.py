"""Prepares the two kernels of a recurrent layer for one forest: a short convolution, and a linear recurrence.

A forest is a microbatch whose sequences share equal prefixes, as trees of tokens (nodes) in depth-first order.

Each head has a state, a matrix from keys to values, which starts at zero and goes from a node to all its children:

    state = exp(log_decay) * state
    state = state + beta * outer(k, v)                Mamba-2
    state = state + beta * outer(k, v - k @ state)    the delta rule, which corrects what the state recalls
    output = q @ state
"""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from sapwood import _compat
from sapwood._forest import Forest
from sapwood._kernels.chunked_scan import ChunkedScan
from sapwood._kernels.convolution import convolve
from sapwood._kernels.fla_scan import FlaScan


class RecurrentKernel(Protocol):
    """The kernels of a recurrent layer, prepared for one forest."""

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        """Returns the depthwise causal convolution of x: [nodes, channels] with weight: [channels, taps]."""

    def scan(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, use_delta_rule: bool) -> Tensor:
        """Returns the output of the linear recurrence, which is Mamba-2's unless `use_delta_rule` is set.

        q, k: [nodes, key heads, key size]; v and the result: [nodes, heads, size]; log_decay, beta: [nodes, heads].
        """


@dataclass(frozen=True)
class _OnOneDevice:
    """The kernels for a forest that is whole on this device."""

    tree: Tensor
    uses_fla: bool

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        return convolve(x, weight, self.tree)

    def scan(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, use_delta_rule: bool) -> Tensor:
        return _scan(q, k, v, log_decay, beta, self.tree, use_delta_rule, self.uses_fla)


def prepare(forest: Forest, uses_fla: bool) -> RecurrentKernel:
    """Returns the kernels for this forest. The recurrence is in plain PyTorch unless it uses `fla-core`."""
    return _OnOneDevice(tree_of(forest), uses_fla)


def tree_of(forest: Forest) -> Tensor:
    """Returns each node's `subtree_end` and position, without the filler (padding): [2, nodes] on the host.

    A node's `subtree_end` is one past its last descendant.
    """
    return torch.from_numpy(np.stack([forest.subtree_end[: forest.computed], forest.positions[: forest.computed]]))


@_compat.custom_op("sapwood::scan")
def _scan(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, tree: Tensor, use_delta_rule: bool, uses_fla: bool
) -> Tensor:
    scan_class = FlaScan if uses_fla else ChunkedScan
    return scan_class((q, k, v, log_decay, beta), tree, use_delta_rule).output()


@_compat.custom_op("sapwood::scan_backward")
def _scan_backward(
    grad: Tensor, inputs: list[Tensor], tree: Tensor, use_delta_rule: bool, uses_fla: bool
) -> list[Tensor]:
    """Returns the gradient of each input. The states are computed again, so only the inputs are ever saved."""
    scan_class = FlaScan if uses_fla else ChunkedScan
    return scan_class(tuple(inputs), tree, use_delta_rule).gradients(grad)


@_scan.register_fake
def _output_shape(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return v.new_empty(v.shape)


@_scan_backward.register_fake
def _gradient_shapes(grad: Tensor, inputs: list[Tensor], *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs]


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.settings = inputs[6:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, tree = ctx.saved_tensors
    return *_scan_backward(grad, inputs, tree, *ctx.settings), None, None, None


_scan.register_autograd(_backward, setup_context=_save_for_backward)
