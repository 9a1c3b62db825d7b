"""Balancing the experts' load, in ways that don't depend on how a step is cut or shared."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from sapwood._forest import Array
from sapwood._models.execution import ForestSharding, TokenShard


def paths_of(shard: TokenShard) -> tuple[Array, Array]:
    """[sequences, nodes] one over its length along each sequence's path; and [sequences] the weight of its targets."""
    forest, ends = shard.forest, shard.forest.sequence_ends[:, None]
    on_path = (shard.between <= ends) & (ends < forest.subtree_end[shard.between])
    weights = (forest.target_sequences == forest.sequence_ids[:, None]) @ forest.target_weights
    return (on_path / (forest.positions[ends] + 1)).astype(np.float32), weights


def balancing_term(routings: list[Tensor], paths: Tensor, weights: Tensor, forests: ForestSharding) -> Tensor:
    """For each sequence alone, transformers' term over its path; weighted by its targets, as the loss is."""
    probabilities, chosen = (paths @ part for part in torch.stack(routings).mean(0).unbind(1))
    by_sequence = (forests.sum_over_nodes(chosen) * probabilities).sum(1)
    return chosen.shape[1] * (by_sequence * weights).sum()


def loads_of(routings: list[Tensor], paths: Tensor) -> Tensor:
    """[layers, experts] the tokens that each expert got, as if nothing were shared."""
    sequences = (paths > 0).sum(0)[:, None]
    return torch.stack([(routing[:, 1].long() * sequences).sum(0) for routing in routings])


def move_biases(biases: Iterable[Tensor], loads: Tensor, rate: float) -> None:
    """DeepSeek-V3's rule: up for an expert that got less than the mean in the step, and down for one that got more."""
    for bias, own in zip(biases, loads, strict=True):
        bias.add_((own.sum() - own * len(own)).sign(), alpha=rate)
