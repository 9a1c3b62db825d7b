"""Defines `Execution`, the one constructor argument that tells a model how to run: its dtypes, kernels and sharding.

It holds all that the plan (a run's speed and memory choices) and the parallel layout decide. The sharding classes here
are for one device, and `_parallel` overrides them. A "forest" is a microbatch whose sequences are merged into prefix
trees, and a "node" is one of its tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sapwood._forest import Array, Forest
from sapwood._kernels.attention import AttentionKernel
from sapwood._kernels.grouped import Runs
from sapwood._kernels.logprobs import HeadConfig
from sapwood._kernels.recurrence import RecurrentKernel
from sapwood._models.feature_cache import FeatureCache

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def chunk_of(length: int, index: int, count: int) -> range:
    """Returns the indices in chunk `index` of `count`. As with `torch.chunk`, the last chunks may be short or empty."""
    size = -(-length // count)  # rounded up
    return range(length)[index * size : (index + 1) * size]


class Splits(NamedTuple):
    """Says which kinds of sublayer tensor parallelism divides.

    A sublayer that isn't divided keeps whole weights, and works on its device's nodes alone.
    """

    attention: bool = True
    mlps: bool = True
    mixtures: bool = True  # of experts


@dataclass(frozen=True)
class TensorShard:
    """This device's place in tensor parallelism."""

    rank: int = 0
    size: int = 1
    splits: Splits = field(default_factory=Splits)

    def chunk(self, length: int) -> range:
        """Returns the indices that this rank has, in a dimension of this length."""
        return chunk_of(length, self.rank, self.size)


@dataclass(frozen=True)
class TokenShard:
    """The nodes of a forest that this device works on."""

    forest: Forest  # padded with whatever filler the division needs
    nodes: Array  # those that are embedded and scored, and that a sublayer split by tensor parallelism sees
    between: Array  # those that are held between sublayers
    attention: Array  # those whose queries attention computes here, in ascending order
    targets: Array  # the indices of the forest's targets that `nodes` predict


class ForestSharding:
    """Divides a forest's nodes among the devices that work on it. In this base class one device has them all."""

    ranks = 1

    def shard(self, forest: Forest) -> TokenShard:
        """Returns this device's part of the forest."""
        forest = forest.padded(1)
        nodes = np.arange(len(forest))
        targets = np.arange(len(forest.target_nodes))
        return TokenShard(forest, nodes=nodes, between=nodes, attention=nodes, targets=targets)

    def with_all_keys(self, kernel: AttentionKernel, forest: Forest) -> AttentionKernel:
        """Wraps a kernel that needs every node's keys and values, so that it takes only this device's."""
        return kernel

    def with_all_nodes(self, kernel: RecurrentKernel, forest: Forest) -> RecurrentKernel:
        """Wraps kernels that need every node, so that they take only those this device holds between sublayers."""
        return kernel

    def sum_over_nodes(self, local_sum: Tensor) -> Tensor:
        """Returns the total of each device's sum over the nodes it holds between sublayers, with no gradient."""
        return local_sum.detach()

    def sum_over_targets(self, local_sum: Tensor) -> Tensor:
        """Returns the total of each device's sum over the targets that it scores, with no gradient."""
        return local_sum.detach()


# Takes rows that are sorted by expert, each row's expert, and dropout's noise. Returns each row's output.
RunExperts = Callable[[Tensor, Runs, Tensor | None], Tensor]
# Two pieces of work that don't need the experts: for while the rows go to them, and for while their outputs come back.
OtherWork = tuple[Callable[[], None], Callable[[], None]]


class ExpertSharding:
    """Divides a layer's experts among devices. In this base class one device has them all."""

    rank = 0
    ranks = 1
    overlaps = False  # whether `run` takes other work

    def run(
        self, experts: RunExperts, rows: Tensor, runs: Runs, noise: Tensor | None, other_work: OtherWork | None
    ) -> Tensor:
        """Returns each row's output from its expert, on whichever device that is.

        `experts` runs this device's experts, which it numbers from zero.
        """
        return experts(rows, runs, noise)


class Stage(NamedTuple):
    """The pipeline stage of a model that is built. The first stage has the embedding, and the last the head."""

    layers: tuple[int, ...] | None = None  # None if the stage has them all
    is_first: bool = True
    is_last: bool = True


@dataclass(frozen=True)
class Execution:
    """The choices of how a model runs.

    Apart from the rounding of its dtypes and formats, nothing here changes what the model computes.
    """

    dtype: torch.dtype = torch.float32  # of activations and frozen weights
    trained_dtype: torch.dtype = torch.float32
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    weight_format: str = "plain"  # of the projections: a name in `WEIGHT_FORMATS`
    keeps_rounded: bool = False  # under `qat`: whether a step's microbatches share one rounding of the weights
    gathers_frozen_weights: bool = False  # with FSDP, whose copies don't keep a NaN's bits
    fused_attention: bool = False
    fused_recurrence: bool = False
    grouped_experts: bool = False  # in one GPU kernel, and not by a loop that waits for the device
    fp8_experts: bool = False  # under an FP8 format: whether the routed experts' matmuls are in FP8 too
    lora_in_place: bool = True  # selective recomputation refuses a matmul whose result is changed afterwards
    row_multiple: int = 1  # the number of nodes that predict a target is rounded up to a multiple of this
    recomputes_tower: bool = False  # recompute the vision tower's activations for each image, if it trains
    feature_cache: FeatureCache | None = None  # used only if the vision tower is frozen
    head: HeadConfig = field(default_factory=HeadConfig)
    tensor: TensorShard = field(default_factory=TensorShard)
    forests: ForestSharding = field(default_factory=ForestSharding)
    experts: ExpertSharding = field(default_factory=ExpertSharding)
    stage: Stage = field(default_factory=Stage)
