"""Reads and writes the residual streams of hyper-connections, which lie side by side as [nodes, streams * size]."""

import torch
from torch import Tensor

from sapwood._kernels.pointwise import gate


def mix_streams(logits: Tensor, streams: Tensor, count: int) -> Tensor:
    """Returns the mean over `count` streams of `sigmoid(logits) * streams`, as [nodes, size]."""
    return gate(logits, streams, "sigmoid").unflatten(1, (count, -1)).mean(1)


def add_to_streams(streams: Tensor, update: Tensor, gates: Tensor) -> Tensor:
    """Returns the streams with update: [nodes, size] added to each, times its entry in gates: [nodes, streams]."""
    return torch.addcmul(streams.unflatten(1, (gates.shape[1], -1)), update[:, None], gates[..., None]).flatten(1)
