"""The indexer of indexed attention, which makes the queries and keys by which groups of keys are rated."""

from dataclasses import replace

import torch
from torch import Tensor

from sapwood._kernels.indexed import rotate_with
from sapwood._kernels.scores import Index
from sapwood._models.config import IndexerConfig, RopeConfig
from sapwood._models.nn.factory import ModuleFactory, NamedModule


def index_state_size(indexer: IndexerConfig, rope: RopeConfig) -> int:
    """Returns the number of values that each token leaves for the indexer's later queries."""
    return indexer.head_dim + 2 * len(rope.frequencies)


class Indexer(NamedModule):
    """One attention layer's indexer. It only makes a choice, through which no gradient goes."""

    gets_no_gradient = True

    def __init__(self, factory: ModuleFactory, settings: IndexerConfig) -> None:
        super().__init__(factory.config)
        self._settings = settings
        outputs = (settings.heads + 1) * settings.head_dim  # all heads share one key
        frozen = replace(factory, is_frozen=True)
        self.add("index_qk_proj", frozen.projection("index_qk_proj", factory.config.hidden_size, outputs, bias=False))
        self.add("q_layernorm", factory.norm(settings.head_dim))
        self.add("k_layernorm", factory.norm(settings.head_dim))

    @torch.no_grad()
    def forward(self, hidden: Tensor, rotation: tuple[Tensor, Tensor]) -> Index:
        """Returns the index for hidden: [nodes, hidden_size], given the attention's own RoPE cosines and sines."""
        settings = self._settings
        padded_cos, sin = rotation
        cos = padded_cos[..., : sin.shape[2]]
        heads = self.child("index_qk_proj")(hidden).unflatten(1, (-1, settings.head_dim))
        queries = rotate_with(self.normalize("q_layernorm", heads[:, :-1]), cos, sin)
        states = torch.cat([heads[:, -1:], cos, sin], dim=2)[:, 0]
        key_norm = self.child("k_layernorm")
        weight = key_norm.weight.float() + key_norm.norm.offset
        max_groups = settings.budget // settings.group_size
        return Index(queries, states, weight, key_norm.norm.eps, settings.group_size, max_groups)
