"""Divides a forest's nodes among the ranks that work on it together.

Attention then gathers the keys and values. A recurrent layer trades all heads of its nodes for all nodes of its heads.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sapwood._forest import Array, Forest
from sapwood._kernels.attention import AttentionKernel
from sapwood._kernels.recurrence import RecurrentKernel
from sapwood._kernels.scores import ScoreConfig
from sapwood._kernels.transfer import to_device
from sapwood._models.execution import ForestSharding, TensorShard, TokenShard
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
    kernel: AttentionKernel
    groups: tuple[Group, ...]
    order: Tensor  # where each of the forest's nodes stands among those gathered

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scoring: ScoreConfig) -> Tensor:
        both = torch.stack([k, v], dim=1)
        for group in self.groups:
            both = group.all_gather(both)
        both = both.index_select(0, self.order)
        return self.kernel(q, both[:, 0], both[:, 1], scoring)


@dataclass(frozen=True)
class _WithAllNodes:
    kernel: RecurrentKernel
    groups: tuple[Group, ...]
    order: Tensor  # where each of the forest's nodes stands among those gathered
    gathered: Tensor  # and which node stands in each place

    @property
    def _ranks(self) -> int:
        return math.prod([group.size for group in self.groups])

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        own = self._padded(weight[None])[0]
        for group in self.groups:
            own = own.chunk(group.size)[group.rank]
        return self._by_nodes(self.kernel.convolve(self._by_heads(x), own), x.shape[1])

    def scan(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor, corrects: bool) -> Tensor:
        if k.shape[1] % self._ranks:  # a key head's value heads would straddle ranks
            q, k = (tensor.repeat_interleave(v.shape[1] // tensor.shape[1], 1) for tensor in (q, k))
        own_q, own_k, own_v, own_decay, own_rate = (self._by_heads(one) for one in (q, k, v, log_decay, rate))
        return self._by_nodes(self.kernel.scan(own_q, own_k, own_v, own_decay, own_rate, corrects), v.shape[1])

    def _padded(self, x: Tensor) -> Tensor:
        """With heads of zeros, until the ranks divide them."""
        extra = -x.shape[1] % self._ranks
        return functional.pad(x, (0, 0) * (x.ndim - 2) + (0, extra)) if extra else x

    def _by_heads(self, x: Tensor) -> Tensor:
        x = self._padded(x)
        for group in self.groups:
            x = group.all_to_all(x.unflatten(1, (group.size, -1)).transpose(0, 1)).flatten(0, 1)
        return x.index_select(0, self.order)

    def _by_nodes(self, x: Tensor, heads: int) -> Tensor:
        x = x.index_select(0, self.gathered)
        for group in reversed(self.groups):
            x = group.all_to_all(x.unflatten(0, (group.size, -1))).transpose(0, 1).flatten(1, 2)
        return x[:, :heads]


class DividedForests(ForestSharding):
    """Context ranks each take blocks of a forest's nodes, and tensor ranks divide those again between sublayers."""

    def __init__(self, mesh: Mesh, tensor: TensorShard) -> None:
        self._mesh, self._tensor, self.ranks = mesh, tensor, mesh.layout.ranks_per_forest
        self._tensor_groups = () if mesh.tensor is None else (Group(mesh.tensor.get_group()),)
        self._context_groups = () if mesh.context_group is None else (Group(mesh.context_group),)

    def _dealt(self, nodes: int) -> Array:
        """[context, tensor, nodes each]. Tensor ranks that can't divide the heads divide the queries instead."""
        layout = self._mesh.layout
        hands = layout.context if self._tensor.splits.attention else self.ranks
        return deal(max(nodes, 1), hands, self.ranks // hands).reshape(layout.context, layout.tensor, -1)

    def shard(self, forest: Forest) -> TokenShard:
        dealt, mesh = self._dealt(len(forest)), self._mesh
        own, gathered = dealt[mesh.context_rank, mesh.tensor_rank], dealt[mesh.context_rank].ravel()
        return TokenShard(
            forest=forest.padded(dealt.size),
            nodes=gathered,
            between=own,
            attention=gathered if self._tensor.splits.attention else own,
            targets=np.flatnonzero(np.isin(forest.target_nodes, gathered)),
        )

    def with_all_keys(self, kernel: AttentionKernel, forest: Forest) -> AttentionKernel:
        groups = self._context_groups if self._tensor.splits.attention else self._tensor_groups + self._context_groups
        if not groups:
            return kernel
        order = to_device(np.argsort(self._dealt(len(forest)).ravel()), self._mesh.world.device)
        return _WithAllKeys(kernel, groups, order)

    def with_all_nodes(self, kernel: RecurrentKernel, forest: Forest) -> RecurrentKernel:
        gathered, device = self._dealt(len(forest)).ravel(), self._mesh.world.device
        tables = to_device(np.argsort(gathered), device), to_device(gathered, device)
        return _WithAllNodes(kernel, self._tensor_groups + self._context_groups, *tables)

    def sum_over_nodes(self, own: Tensor) -> Tensor:
        return _sum_over(self._tensor_groups + self._context_groups, own)

    def sum_over_targets(self, own: Tensor) -> Tensor:
        return _sum_over(self._context_groups, own)


def _sum_over(groups: tuple[Group, ...], own: Tensor) -> Tensor:
    for group in groups:
        own = group.all_reduce(own)
    return own.detach()
