"""Defines the types in which a model reports its FLOPs, memory and communication to the planner and the meter.

A "forest" is a microbatch whose sequences are merged into prefix trees, and a "node" is one of its tokens. A block's
"mixer" is its attention or recurrent sublayer.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from sapwood._forest import Forest
from sapwood._models.execution import Splits

FP32 = 4  # bytes


class LayerFlops(NamedTuple):
    """The FLOPs of one layer's forward and backward pass."""

    per_node: float
    per_key: float = 0  # for each key that a query sees
    window: float = math.inf

    def of_attention(self, length: float) -> float:
        """Returns the mean FLOPs of attention for a token, in sequences of this length."""
        max_keys = min(length, self.window)
        mean_keys = max_keys - max_keys * (max_keys - 1) / (2 * length)
        return self.per_key * mean_keys

    def per_token(self, length: float) -> float:
        """Returns all of the layer's FLOPs for a token, in sequences of this length."""
        return self.per_node + self.of_attention(length)


@dataclass(frozen=True)
class Flops:
    """The useful FLOPs of a model's forward and backward pass.

    They count no gradient for frozen weights and no recomputation, and a node that sequences share counts once.
    """

    per_node: int
    per_predicting_node: int  # the last block after attention, and the head
    per_key: dict[float, int]  # for each key that a query sees, by the layers' window
    layers: tuple[LayerFlops, ...]
    head: int
    has_mtp: bool = False  # whether the last of the layers is an MTP layer, which runs beside the head

    def of_forest(self, forest: Forest) -> int:
        """Returns the FLOPs of training on one forest."""
        depths = forest.positions[: forest.computed] + 1
        attention = 0
        for window, flops_per_key in self.per_key.items():
            attended_keys = int(depths.clip(max=window).sum())
            attention += flops_per_key * attended_keys
        predicting_nodes = len(np.unique(forest.target_nodes[forest.target_weights != 0]))
        return forest.computed * self.per_node + predicting_nodes * self.per_predicting_node + attention

    def per_token(self, length: int) -> float:
        """Returns the FLOPs for a token, in sequences of this length that share nothing and are trained throughout."""
        attention = sum(layer.of_attention(length) for layer in self.layers)
        return self.per_node + self.per_predicting_node + attention

    @property
    def key_cost(self) -> float:
        """Returns the cost of one more key for a query, relative to the rest of a node's work."""
        return self.per_key.get(math.inf, 0) / (self.per_node + self.per_predicting_node)


@dataclass(frozen=True)
class ActivationSizes:
    """The size of a forest's activations, and how they are divided among devices."""

    nodes: int
    hidden_size: int
    itemsize: int  # bytes in an activation's element
    context: int = 1  # ranks of context parallelism
    tensor: int = 1  # ranks of tensor parallelism
    splits: Splits = field(default_factory=Splits)
    mlp_chunk: int | None = None  # the rows that an MLP takes at a time, if it works in chunks
    overlaps_tensor: bool = False  # whether tensor parallelism takes the tokens in halves
    streams: int = 1  # the number of residual streams

    @property
    def gathered_rows(self) -> float:
        """Returns the number of rows that a sublayer sees if tensor parallelism divides it."""
        return self.nodes / self.context

    @property
    def rows(self) -> float:
        """Returns the number of rows that a device holds between sublayers."""
        return self.gathered_rows / self.tensor

    @property
    def hidden(self) -> float:
        """Returns the bytes of a sublayer's input or output."""
        return self.rows * self.hidden_size * self.itemsize

    @property
    def residual(self) -> float:
        """Returns the bytes of the hidden states between blocks, which hold all the residual streams."""
        return self.streams * self.hidden

    @property
    def gathered_hidden(self) -> float:
        """Returns the bytes of the copy of the hidden states that tensor parallelism gathers."""
        return self.hidden * self.tensor if self.tensor > 1 else 0

    def within(self, is_split: bool) -> tuple[float, int]:
        """Returns how many rows a sublayer's projections see, and how many ranks divide its inner width."""
        if is_split:
            return self.gathered_rows, self.tensor
        return self.rows, 1


class SublayerMemory(NamedTuple):
    """The bytes of activations that one sublayer needs on one device."""

    saved: float  # saved for the backward pass
    kept: float  # saved instead of that, under selective recomputation
    working: float  # needed besides, during the backward pass


class BlockMemory(NamedTuple):
    """The bytes of activations that one block needs on one device."""

    mixer: SublayerMemory
    mlp: SublayerMemory  # all that follows the mixer


class BlockTraffic(NamedTuple):
    """The data that ranks exchange in one block's forward pass. Widths are in elements for each node."""

    split_sublayers: int = 0  # how many tensor parallelism divides; each gathers its input and scatters its output
    ends_with_a_scatter: bool = False  # if so, recomputation can skip that last scatter
    keys_and_values: int = 0  # the width that attention gathers
    recurrent: int = 0  # the width that a recurrent layer exchanges, there and back
    routed: int = 0  # the width that is sent to experts; as much comes back
