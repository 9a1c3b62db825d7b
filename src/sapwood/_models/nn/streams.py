"""Hyper-connections, as in Qwen4: several residual streams, which each sublayer reads and writes through gates.

The streams lie side by side, as [nodes, streams * hidden_size]. A "node" is a token of the microbatch.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sapwood._kernels.streams import mix_streams
from sapwood._models.config import StreamsConfig
from sapwood._models.costs import ActivationSizes, SublayerMemory
from sapwood._models.nn.factory import ModuleFactory
from sapwood._models.nn.fusion import FusedProjections
from sapwood._models.nn.layers import Projection
from sapwood._models.nn.sublayer import Sublayer


class StreamReading(NamedTuple):
    """What a sublayer takes from the residual streams, and how much of its output each of them gets back."""

    mixed: Tensor  # [nodes, hidden_size]
    write_gates: Tensor | None  # [nodes, streams]


class StreamGates(Sublayer, FusedProjections):
    """Makes a sublayer's input from the residual streams, in place of the norm before it."""

    def __init__(self, factory: ModuleFactory, streams: StreamsConfig, writes: bool = True) -> None:
        """The gates before the head have nothing to write."""
        super().__init__(factory, splits_with=None)
        self._count = streams.count
        width = streams.count * factory.config.hidden_size
        output_sizes = {"input_mix_weight_down": streams.rank}
        if writes:
            output_sizes["block_inject_weight"] = streams.count
        self._input_roles = tuple(output_sizes)
        self.add("hc_norm", factory.norm_of_streams())
        for role, outputs in output_sizes.items():
            self.add(role, factory.projection(role, width, outputs, bias=False))
        self.add("input_mix_weight_up", factory.projection("input_mix_weight_up", streams.rank, width, bias=False))

    @property
    def colwise(self) -> list[Projection]:
        """Returns the projections that take the normed streams."""
        return [self.child(role) for role in self._input_roles]

    @property
    def rowwise(self) -> list[Projection]:
        """Returns the projection that makes the gates for reading."""
        return [self.child("input_mix_weight_up")]

    def forward(self, streams: Tensor, noise: Tensor | None) -> StreamReading:
        """Returns the mean of the normed streams under their gates, and the gates for writing."""
        normed = self.normalize("hc_norm", streams)
        projected = torch.cat(self.project(normed, noise), dim=1) / self._count
        read_projection = self.rowwise[0]
        rank = read_projection.inputs
        read_logits = read_projection(functional.silu(projected[:, :rank]), noise)
        write_gates = 2 * projected[:, rank:].sigmoid() if len(self._input_roles) > 1 else None
        return StreamReading(mix_streams(read_logits, normed, self._count), write_gates)

    def memory(self, sizes: ActivationSizes) -> SublayerMemory:
        """Returns the bytes of activations that reading and writing need on one device."""
        for_projections, matmul_results = self._projection_memory(sizes, self.active_paths[0], saves_inner=True)
        normed = 0 if any(projection.saves_input for projection in self.colwise) else sizes.residual
        # The norm's input, the logits of the gates for reading, and the sublayer's output.
        saved = for_projections + normed + 2 * sizes.residual + sizes.hidden
        return SublayerMemory(saved, matmul_results, 3 * sizes.residual)
