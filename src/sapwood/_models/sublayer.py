"""What attention, an MLP and a mixture of experts have in common: colwise projections in, a rowwise one out."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from sapwood._kernels.attention import AttentionKernel
from sapwood._kernels.scores import ScoreConfig
from sapwood._models.costs import ActivationSizes, SublayerMemory
from sapwood._models.factory import NamedModule
from sapwood._models.layers import Projection


class LayerContext(NamedTuple):
    """What a block needs to know about the forest."""

    kernel: AttentionKernel
    scoring: ScoreConfig
    rotation: tuple[Tensor, Tensor] | None  # RoPE's cosines and sines
    attention_noise: Tensor | None  # [nodes] while LoRA dropout is on
    mlp_noise: Tensor | None
    reports_routing: bool = False


class ActivePath(NamedTuple):
    """The projections that one node goes through."""

    colwise: Sequence[Projection]
    rowwise: Projection
    copies: int = 1  # of an expert, that are active


class Sublayer(NamedModule, ABC):
    """Half of a block. It says how tensor parallelism may divide it, and what it costs."""

    @property
    @abstractmethod
    def colwise(self) -> list[Projection]:
        """The projections whose outputs tensor parallelism divides."""

    @property
    @abstractmethod
    def rowwise(self) -> list[Projection]:
        """The projections whose inputs it divides."""

    @property
    def active_path(self) -> ActivePath:
        return ActivePath(self.colwise, self.rowwise[0])

    @abstractmethod
    def can_split(self, ranks: int) -> bool: ...

    def flops_in(self, needs_grad: bool) -> int:
        """For a node, up to the inner activations. `needs_grad` says whether the input needs a gradient."""
        colwise, _, copies = self.active_path
        return copies * sum(projection.flops(needs_grad) for projection in colwise)

    def flops_out(self, needs_grad: bool) -> int:
        """For a node, from the inner activations on."""
        _, rowwise, copies = self.active_path
        return copies * rowwise.flops(needs_grad)

    @abstractmethod
    def memory(self, sizes: ActivationSizes) -> SublayerMemory: ...

    def _projection_memory(self, sizes: ActivationSizes, is_split: bool, saves_inner: bool) -> tuple[float, float]:
        """What the projections and norms save for the backward pass, and the size of the matmuls' results."""
        colwise, rowwise, copies = self.active_path
        rows, ranks = sizes.within(is_split)
        hidden_size, inner_size, every = sizes.hidden_size, rowwise.inputs / ranks, (*colwise, rowwise)

        inputs = hidden_size * any(one.saves_input for one in colwise) + inner_size * (
            saves_inner and rowwise.saves_input
        )
        adapters = sum(one.rank + one.is_dora * one.outputs for one in every)
        dropout_masks = hidden_size * sum(bool(one.dropout) for one in colwise) + inner_size * bool(rowwise.dropout)
        saved = rows * ((inputs + adapters) * sizes.itemsize + dropout_masks) * copies
        norm_inputs = sizes.hidden * len(self.config.norm_places)

        results = sum(one.rank for one in every) + sum(one.outputs for one in colwise) / ranks + hidden_size
        return saved + norm_inputs, rows * results * sizes.itemsize * copies


class Mixer(Sublayer):
    """The sublayer in which a node learns of its ancestors, and of no other node."""

    @abstractmethod
    def forward(self, hidden: Tensor, context: LayerContext, rows: Tensor | None) -> Tensor:
        """hidden: [nodes, hidden_size]. With `rows`, the result is for those nodes alone."""

    @abstractmethod
    def flops_per_key(self, needs_grad: bool) -> int:
        """For each ancestor that a node sees."""


def select(rows: Tensor | None, tensor: Tensor | None) -> Any:
    """Those rows of the tensor, or all of it."""
    return tensor if rows is None or tensor is None else tensor.index_select(0, rows)
