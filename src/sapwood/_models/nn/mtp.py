"""The multi-token prediction (MTP) layer, by which an engine drafts the token after the one that was just sampled.

At each token, or "node", it takes that token's embedding and the model's output at the node's parent. So it predicts
what the model predicts at the node, without the model's having run there. The first token of a sequence has no part.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sapwood._forest import Forest
from sapwood._kernels.recurrence import RecurrentKernel
from sapwood._models.config import INLINE
from sapwood._models.costs import ActivationSizes, SublayerMemory
from sapwood._models.nn.blocks import Block, BlockOutput
from sapwood._models.nn.factory import ModuleFactory
from sapwood._models.nn.layers import Projection
from sapwood._models.nn.streams import StreamGates
from sapwood._models.nn.sublayer import ActivePath, LayerContext, Sublayer, select


def without_roots(forest: Forest) -> Forest:
    """Returns the forest as the MTP layer's attention sees it, with each root cut off from its descendants."""
    is_root = forest.positions == 0
    subtree_end = np.where(is_root, np.arange(1, len(forest) + 1), forest.subtree_end)
    return replace(forest, subtree_end=subtree_end, positions=np.maximum(forest.positions - 1, 0))


def of_parents(hidden: Tensor, kernel: RecurrentKernel) -> Tensor:
    """Returns each node's parent's row of hidden: [nodes, size], on whichever rank that is. A root gets zeros."""
    only_the_parent = torch.cat([hidden.new_ones(hidden.shape[1], 1), hidden.new_zeros(hidden.shape[1], 1)], dim=1)
    return kernel.convolve(hidden, only_the_parent)


class MTPInput(Sublayer):
    """Joins a node's embedding and the model's output at its parent into the MTP layer's input."""

    def __init__(self, factory: ModuleFactory) -> None:
        super().__init__(factory, splits_with=None)
        size = factory.config.hidden_size
        self.add("enorm", factory.norm(size))
        self.add("hnorm", factory.norm_of_streams())
        input_sizes = {"e_proj": size, "h_proj": size} if factory.config.streams else {"eh_proj": 2 * size}
        self._roles = tuple(input_sizes)
        for role, inputs in input_sizes.items():
            self.add(role, factory.projection(role, inputs, size, bias=False))

    @property
    def colwise(self) -> list[Projection]:
        """Returns no projections, since the sublayer has no inner activations."""
        return []

    @property
    def rowwise(self) -> list[Projection]:
        """Returns the projections, each of which writes to the residual."""
        return [self.child(role) for role in self._roles]

    @property
    def active_paths(self) -> list[ActivePath]:
        """Returns the projections, of which the last runs once for each residual stream."""
        *others, last = self.rowwise
        return [*(ActivePath([], projection) for projection in others), ActivePath([], last, self.config.stream_count)]

    def forward(self, hidden: Tensor, embedded: Tensor, noise: Tensor | None) -> Tensor:
        """Returns the layer's residual, given the parents' outputs and embedded: [nodes, hidden_size]."""
        embedded = self.normalize("enorm", embedded)
        hidden = self.normalize("hnorm", hidden)
        if not self.config.streams:
            return self.child("eh_proj")(torch.cat([embedded, hidden], dim=1), noise)
        from_embedding = self.child("e_proj")(embedded, noise)
        streams = hidden.split(self.config.hidden_size, dim=1)
        return torch.cat([self.child("h_proj")(stream, noise) + from_embedding for stream in streams], dim=1)

    def memory(self, sizes: ActivationSizes) -> SublayerMemory:
        """Returns the bytes of the two inputs before and after their norms, and of the layer's output before its."""
        return SublayerMemory(3 * sizes.residual + 2 * sizes.hidden, sizes.residual, 2 * sizes.residual)


class MTPBlock(Block):
    """The MTP layer: an ordinary block, with its own input and its own final norm."""

    def __init__(self, factory: ModuleFactory, number: int) -> None:
        config = factory.config
        assert config.mtp
        config = replace(config, names={**config.names, **config.mtp.names, "mtp_input": INLINE})
        # It has an adapter on every projection, since `lora.targets` speaks of the model's own.
        lora = factory.lora and factory.lora.model_copy(update={"targets": ("all",)})
        factory = replace(factory, config=config, lora=lora)
        super().__init__(factory, number)
        self.add("mtp_input", MTPInput(factory))
        if config.streams:
            self.add("final_streams", StreamGates(factory.within("final_streams"), config.streams, writes=False))
        else:
            self.add("post_norm", factory.norm(config.hidden_size))

    @property
    def sublayers(self) -> list[Sublayer]:
        """Returns all of the block's sublayers, in the order in which they run."""
        final_gates = [self.child("final_streams")] if self.config.streams else []
        return [self.child("mtp_input"), *super().sublayers, *final_gates]

    def forward(self, hidden: Tensor, context: LayerContext, rows: Tensor | None) -> BlockOutput:
        """Returns the head's input, given the model's output at each node's parent. The context has the embeddings."""
        noise = context.noises[0]
        residual = self.child("mtp_input")(hidden, context.per_layer_input, noise)
        hidden = super().forward(residual, context._replace(per_layer_input=None), rows).hidden
        if self.config.streams:
            hidden = self.child("final_streams")(hidden, select(rows, noise)).mixed
        return BlockOutput(self.normalize("post_norm", hidden), None, ())
