"""The terms in which a model tells the planner and the meter what it costs."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from sapwood._forest import Forest
from sapwood._models.execution import Splits

FP32 = 4  # bytes


class LayerFlops(NamedTuple):
    """Of one layer, forward and backward."""

    per_node: float
    per_key: float = 0  # for each key that a query sees
    window: float = math.inf

    def of_attention(self, length: float) -> float:
        """For a token, in sequences of this length."""
        seen = min(length, self.window)
        return self.per_key * (seen - seen * (seen - 1) / (2 * length))

    def per_token(self, length: float) -> float:
        return self.per_node + self.of_attention(length)


@dataclass(frozen=True)
class Flops:
    """Useful FLOPs, forward and backward: no gradient for frozen weights, no recomputation, a shared node once."""

    per_node: int
    per_predicting_node: int  # the last block after attention, and the head
    per_key: dict[float, int]  # for each key that a query sees, by the layers' window
    layers: tuple[LayerFlops, ...]
    head: int

    def of_forest(self, forest: Forest) -> int:
        depths = forest.positions[: forest.computed] + 1
        attention = sum(cost * int(depths.clip(max=window).sum()) for window, cost in self.per_key.items())
        predicting = len(np.unique(forest.target_nodes[forest.target_weights != 0]))
        return forest.computed * self.per_node + predicting * self.per_predicting_node + attention

    def per_token(self, length: int) -> float:
        """In sequences of this length that share nothing and are trained throughout."""
        return self.per_node + self.per_predicting_node + sum(layer.of_attention(length) for layer in self.layers)

    @property
    def key_cost(self) -> float:
        """Of one more key for a query, relative to the rest of a node's work."""
        return self.per_key.get(math.inf, 0) / (self.per_node + self.per_predicting_node)


@dataclass(frozen=True)
class ActivationSizes:
    """A forest's size, and how much of it one device has."""

    nodes: int
    hidden_size: int
    itemsize: int  # bytes in an activation's element
    context: int = 1
    tensor: int = 1
    splits: Splits = field(default_factory=Splits)
    mlp_chunk: int | None = None

    @property
    def gathered_rows(self) -> float:
        """That a sublayer sees if tensor parallelism divides it."""
        return self.nodes / self.context

    @property
    def rows(self) -> float:
        """Between sublayers."""
        return self.gathered_rows / self.tensor

    @property
    def hidden(self) -> float:
        """Bytes in the hidden states between sublayers."""
        return self.rows * self.hidden_size * self.itemsize

    @property
    def gathered_hidden(self) -> float:
        """Bytes in the copy of them that tensor parallelism gathers."""
        return self.hidden * self.tensor if self.tensor > 1 else 0

    def within(self, is_split: bool) -> tuple[float, int]:
        """The rows that a sublayer's projections see, and the ranks that divide its inner width."""
        return (self.gathered_rows, self.tensor) if is_split else (self.rows, 1)


class SublayerMemory(NamedTuple):
    """Bytes on one device."""

    saved: float  # for the backward pass
    kept: float  # in its place, by selective recomputation
    working: float  # that the backward pass needs besides


class BlockMemory(NamedTuple):
    """Of one block."""

    mixer: SublayerMemory
    mlp: SublayerMemory  # all that follows the mixer


class BlockTraffic(NamedTuple):
    """What ranks exchange in one block's forward pass. Widths are in elements for each node."""

    split_sublayers: int = 0  # that tensor parallelism divides; each gathers its input and scatters its output
    ends_with_a_scatter: bool = False  # which recomputation then has no need of
    keys_and_values: int = 0  # that attention gathers
    recurrent: int = 0  # that a recurrent layer trades, there and back
    routed: int = 0  # that goes to experts, and as much comes back
