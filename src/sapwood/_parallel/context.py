"""Divides a forest's nodes among the ranks that work on it together. Attention then gathers the keys and values."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sapwood._forest import Array, Forest
from sapwood._kernels.attention import Attend, Scoring
from sapwood._kernels.transfer import to_device
from sapwood._model.decoder import Decoder, Share
from sapwood._parallel.collectives import Group
from sapwood._parallel.mesh import Mesh

_BLOCK = 128


def deal(nodes: int, hands: int, multiple: int) -> Array:
    """[hands, nodes each] with filler past `nodes`. Later nodes see more keys, so blocks are dealt back and forth."""
    rounds = 1 if hands == 1 else 2 * -(-nodes // (2 * hands * _BLOCK))
    block = -(-nodes // (rounds * hands * multiple)) * multiple
    blocks = np.arange(rounds * hands * block).reshape(rounds, hands, block)
    blocks[1::2] = blocks[1::2, ::-1]
    return blocks.transpose(1, 0, 2).reshape(hands, -1)


@dataclass(frozen=True)
class _WithAllKeys:
    attend: Attend
    groups: tuple[Group, ...]
    order: Tensor  # where each of the forest's nodes stands among those gathered

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        both = torch.stack([k, v], dim=1)
        for group in self.groups:
            both = group.gather(both)
        both = both.index_select(0, self.order)
        return self.attend(q, both[:, 0], both[:, 1], scoring)


def divide_nodes(model: Decoder, mesh: Mesh, splits: tuple[bool, bool]) -> None:
    layout, alone = mesh.layout, model.prepare_attention
    by_heads, by_columns = splits
    hands = layout.context if by_heads else layout.per_forest
    groups = [] if by_heads else [Group(mesh.tensor.get_group())]
    groups += [Group(mesh.context_group)] if layout.context > 1 else []

    def dealt(nodes: int) -> Array:
        return deal(max(nodes, 1), hands, layout.per_forest // hands).reshape(layout.context, layout.tensor, -1)

    def share(forest: Forest) -> Share:
        pieces = dealt(len(forest))
        own, part = pieces[mesh.context_rank, mesh.tensor_rank], pieces[mesh.context_rank].ravel()
        targets = np.flatnonzero(np.isin(forest.target_nodes, part))
        return Share(
            forest.padded(pieces.size), part, own, part if by_heads else own, part if by_columns else own, targets
        )

    def prepare_attention(forest: Forest, queries: Array, window: int | None, device: torch.device) -> Attend:
        order = to_device(np.argsort(dealt(len(forest)).ravel()), device)
        return _WithAllKeys(alone(forest, queries, window, device), tuple(groups), order)

    def sum_over_nodes(own: Tensor) -> Tensor:
        for group in filter(None, (mesh.tensor and mesh.tensor.get_group(), mesh.context_group)):
            own = Group(group).reduce(own)
        return own

    model.share, model.sum_over_nodes = share, sum_over_nodes
    if groups:
        model.prepare_attention = prepare_attention
