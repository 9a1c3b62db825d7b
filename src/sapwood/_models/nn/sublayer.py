"""Defines what a block's sublayers have in common: column-parallel projections in, and a row-parallel one out.

The sublayers are mixers (attention or a recurrence), MLPs and mixtures of experts. They work on a "forest": a
microbatch whose sequences are merged into prefix trees. Each token of a forest is a "node".
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from sapwood._kernels.attention import AttentionKernel
from sapwood._kernels.recurrence import RecurrentKernel
from sapwood._kernels.scores import ScoreConfig
from sapwood._models.cache_shapes import KeysShape, StateShape
from sapwood._models.costs import ActivationSizes, SublayerMemory
from sapwood._models.execution import Splits
from sapwood._models.nn.factory import ModuleFactory, NamedModule
from sapwood._models.nn.layers import Projection

# The kinds of sublayer, as indices into `Splits`. Tensor parallelism splits each kind in all layers or in none.
ATTENTION, MLPS, MIXTURES = range(3)


class AttentionContext(NamedTuple):
    """What a layer's attention needs to know about the forest."""

    kernel: AttentionKernel
    scoring: ScoreConfig
    rotation: tuple[Tensor, Tensor] | None  # RoPE's cosines and sines
    query_scales: Tensor | None  # [nodes, 1, 1]
    keys_and_values: tuple[Tensor, ...] | None  # an earlier layer's, if this layer reuses them
    needs_index: bool = False  # whether an indexer must run, for this pass or for the cache


class LayerContext(NamedTuple):
    """What a block needs to know about the forest."""

    attention: AttentionContext | None
    recurrence: RecurrentKernel | None
    # LoRA dropout's noise, while that is on: for this device's nodes, and for those that tensor parallelism gathers.
    noises: tuple[Tensor | None, Tensor | None]
    per_layer_input: Tensor | None = None  # Gemma 4's per-layer embeddings, or Qwen4's n-gram embeddings
    ngram_kernel: RecurrentKernel | None = None  # for the convolution of the latter
    reports_routing: bool = False  # whether the block is to return its experts' routing
    # The experts that sampling chose, if they are replayed: each is [nodes, top_k], for the same nodes as in `noises`.
    replayed_experts: tuple[Tensor | None, Tensor | None] = (None, None)
    expert_record: Tensor | None = None  # [nodes, top_k] to which the chosen experts are written, while sampling


class ActivePath(NamedTuple):
    """A set of projections that one node goes through, from which a sublayer's costs are estimated."""

    in_projections: Sequence[Projection]  # those that take the sublayer's input
    out_projection: Projection
    copies: int = 1  # for experts, how many of them a node goes through


class Sublayer(NamedModule, ABC):
    """A part of a block that adds to the residual. It says how tensor parallelism may divide it, and what it costs."""

    def __init__(self, factory: ModuleFactory, splits_with: int | None) -> None:
        """`splits_with` is the kind of sublayer with which tensor parallelism divides this one.

        If it is None, the sublayer keeps whole weights, and works on this device's nodes alone.
        """
        super().__init__(factory.config)
        self.splits_with = splits_with
        self.is_split = self.is_split_by(factory.execution.tensor.splits)

    def is_split_by(self, splits: Splits) -> bool:
        """Returns whether tensor parallelism divides this sublayer, if it divides the kinds in `splits`."""
        return self.splits_with is not None and splits[self.splits_with]

    def noise(self, context: LayerContext) -> Tensor | None:
        """Returns LoRA dropout's noise for the nodes that this sublayer sees, or None if dropout is off."""
        local_noise, gathered_noise = context.noises
        return gathered_noise if self.is_split else local_noise

    @property
    @abstractmethod
    def colwise(self) -> list[Projection]:
        """Returns the projections whose outputs tensor parallelism divides."""

    @property
    @abstractmethod
    def rowwise(self) -> list[Projection]:
        """Returns the projections whose inputs tensor parallelism divides."""

    @property
    def active_paths(self) -> list[ActivePath]:
        """Returns the projections that one node goes through."""
        return [ActivePath(self.colwise, self.rowwise[0])]

    def can_split(self, ranks: int) -> bool:
        """Returns whether tensor parallelism can divide this sublayer among this many ranks."""
        return False

    def split_weights(self) -> Iterator[tuple[nn.Module, str, int]]:
        """Yields each weight that tensor parallelism divides, as its module, its name there, and the dimension."""
        for projection in self.colwise:
            yield projection, "weight", projection.output_dim
            if projection.bias is not None:
                yield projection, "bias", projection.bias.ndim - 1
            if projection.rank:
                yield projection.lora_B, "weight", len(projection.stack)
        for projection in self.rowwise:
            yield projection, "weight", projection.input_dim
            if projection.rank:
                yield projection.lora_A, "weight", len(projection.stack) + 1

    def flops_in(self, needs_grad: bool) -> int:
        """Returns a node's FLOPs up to the inner activations. `needs_grad` says whether the input needs a gradient."""
        flops = 0
        for path in self.active_paths:
            for projection in path.in_projections:
                flops += path.copies * projection.flops(needs_grad)
        return flops

    def flops_out(self, needs_grad: bool) -> int:
        """Returns a node's FLOPs from the inner activations on. `needs_grad` says whether those need a gradient."""
        return sum(path.copies * path.out_projection.flops(needs_grad) for path in self.active_paths)

    @abstractmethod
    def memory(self, sizes: ActivationSizes) -> SublayerMemory:
        """Returns the bytes of activations that the sublayer needs on one device."""

    def _norm_input_bytes(self, sizes: ActivationSizes) -> float:
        """Returns the bytes of the inputs that the norms around the sublayer save."""
        return sizes.hidden * len(self.config.norm_places)

    def _projection_memory(self, sizes: ActivationSizes, path: ActivePath, saves_inner: bool) -> tuple[float, float]:
        """Returns the bytes that a path's projections save for the backward pass, and those of their matmuls' results.

        The output projection's input is counted only if `saves_inner`.
        """
        in_projections, out_projection, copies = path
        all_projections = (*in_projections, out_projection)
        rows, ranks = sizes.within(self.is_split_by(sizes.splits))
        input_size = in_projections[0].inputs
        inner_size = out_projection.inputs / ranks
        lora_width = sum(projection.rank for projection in all_projections)
        dora_width = sum(projection.outputs for projection in all_projections if projection.is_dora)

        saved_width = 0.0
        if any(projection.saves_input for projection in in_projections):
            saved_width += input_size
        if saves_inner and out_projection.saves_input:
            saved_width += inner_size
        saved_width += lora_width + dora_width

        dropout_mask_bytes: float = sum(input_size for projection in in_projections if projection.dropout)
        if out_projection.dropout:
            dropout_mask_bytes += inner_size
        saved = rows * (saved_width * sizes.itemsize + dropout_mask_bytes) * copies

        projected_width = sum(projection.outputs for projection in in_projections) / ranks
        results_width = lora_width + projected_width + out_projection.outputs
        return saved, rows * results_width * sizes.itemsize * copies


class Mixer(Sublayer):
    """The sublayer that mixes tokens: attention or a recurrence. In it a node sees its ancestors, and no other node."""

    @abstractmethod
    def forward(self, hidden: Tensor, context: LayerContext, rows: Tensor | None) -> Tensor | tuple[Tensor, ...]:
        """Returns the output for hidden: [nodes, hidden_size], or for its `rows` alone if they are given.

        If later layers reuse this layer's keys and values, it returns them after the output.
        """

    @abstractmethod
    def cache_shape(self) -> KeysShape | StateShape:
        """Returns the shape of what the mixer caches while the model generates.

        Its `forward` decodes too, given kernels that use the cache.
        """

    def flops_per_key(self, needs_grad: bool) -> int:
        """Returns the FLOPs for each ancestor that a node attends to."""
        return 0

    def flops_of_state(self, needs_grad: bool) -> int:
        """Returns a node's FLOPs in a recurrence, which don't depend on how many ancestors it has."""
        return 0

    def scratch(self, sizes: ActivationSizes, longest: int, is_fused: bool) -> float:
        """Returns the bytes of the kernel's working memory, if the longest sequence has `longest` tokens."""
        return 0


def select(rows: Tensor | None, tensor: Tensor | None) -> Any:
    """Returns the given rows of the tensor. If either is None, returns the tensor as it is."""
    if rows is None or tensor is None:
        return tensor
    return tensor.index_select(0, rows)
