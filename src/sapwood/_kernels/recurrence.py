"""What recurrent layers do over a forest: a short convolution, and a linear recurrence.

Each head has a state, a matrix from keys to values, which starts at zero and goes from a node to all its children:

    state = exp(log_decay) * state
    state = state + rate * outer(k, v)                Mamba-2
    state = state + rate * outer(k, v - k @ state)    the delta rule, which corrects what the state recalls
    output = q @ state
"""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from sapwood._forest import Forest
from sapwood._kernels.chunked_scan import ChunkedScan
from sapwood._kernels.convolution import convolve
from sapwood._kernels.fla_scan import FlaScan


class RecurrentKernel(Protocol):
    """The kernels, made ready for one forest."""

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        """x: [nodes, channels]; weight: [channels, taps]."""

    def scan(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor, corrects: bool) -> Tensor:
        """q, k: [nodes, key heads, key size]; v and the result: [nodes, heads, size]; the others: [nodes, heads]."""


@dataclass(frozen=True)
class _OnOneDevice:
    tree: Tensor
    uses_fla: bool

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        return convolve(x, weight, self.tree)

    def scan(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor, corrects: bool) -> Tensor:
        return _scan(q, k, v, log_decay, rate, self.tree, corrects, self.uses_fla)


def prepare(forest: Forest, uses_fla: bool) -> RecurrentKernel:
    return _OnOneDevice(tree_of(forest), uses_fla)


def tree_of(forest: Forest) -> Tensor:
    """As the kernels take it: on the host, and without the filler."""
    return torch.from_numpy(np.stack([forest.subtree_end[: forest.computed], forest.positions[: forest.computed]]))


@torch.library.custom_op("sapwood::scan", mutates_args=())
def _scan(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor, tree: Tensor, corrects: bool, uses_fla: bool
) -> Tensor:
    return (FlaScan if uses_fla else ChunkedScan)((q, k, v, log_decay, rate), tree, corrects).output()


@torch.library.custom_op("sapwood::scan_backward", mutates_args=())
def _scan_backward(grad: Tensor, inputs: list[Tensor], tree: Tensor, corrects: bool, uses_fla: bool) -> list[Tensor]:
    """The states are computed again, so only the inputs are ever saved."""
    return (FlaScan if uses_fla else ChunkedScan)(tuple(inputs), tree, corrects).gradients(grad)


@_scan.register_fake
def _output_only(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return v.new_empty(v.shape)


@_scan_backward.register_fake
def _gradients_only(grad: Tensor, inputs: list[Tensor], *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.settings = inputs[6:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, tree = ctx.saved_tensors
    return *_scan_backward(grad, inputs, tree, *ctx.settings), None, None, None


_scan.register_autograd(_backward, setup_context=_save)
