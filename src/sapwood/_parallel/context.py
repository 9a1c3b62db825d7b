"""Context parallelism: divides a forest's nodes, which are a microbatch's tokens, among the ranks that work on it.

Attention then all-gathers the keys and values. A recurrent layer uses an all-to-all to trade all heads of this rank's
nodes for all nodes of some of the heads.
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
from sapwood._kernels.scores import Index, ScoreConfig
from sapwood._kernels.transfer import to_device
from sapwood._models.execution import ForestSharding, TensorShard, TokenShard
from sapwood._parallel.collectives import Group
from sapwood._parallel.mesh import Mesh

_BLOCK_SIZE = 128


def assign_nodes_to_ranks(nodes: int, ranks: int, multiple: int) -> Array:
    """Returns the indices of the nodes that each rank gets: [ranks, nodes per rank].

    The nodes are cut into blocks, whose size is a multiple of `multiple`. Later nodes see more keys, so the blocks go
    to the ranks in zigzag order. Indices from `nodes` on are padding.
    """
    if ranks == 1:
        rounds = 1
    else:
        zigzags = -(-nodes // (2 * ranks * _BLOCK_SIZE))
        rounds = 2 * zigzags
    block_size = -(-nodes // (rounds * ranks * multiple)) * multiple
    blocks = np.arange(rounds * ranks * block_size).reshape(rounds, ranks, block_size)
    blocks[1::2] = blocks[1::2, ::-1]  # every other round goes through the ranks backwards
    return blocks.transpose(1, 0, 2).reshape(ranks, -1)


@dataclass(frozen=True)
class _AllGatherAttention:
    """An attention kernel that takes this rank's keys and values, and gathers the other ranks'."""

    kernel: AttentionKernel
    groups: tuple[Group, ...]
    to_forest_order: Tensor  # where each of the forest's nodes stands among those gathered

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scoring: ScoreConfig) -> Tensor:
        kv = self._gathered(torch.stack([k, v], dim=1))
        if scoring.key_index is not None:
            queries, states, *settings = scoring.key_index
            scoring = ScoreConfig(scoring.scale, key_index=Index(queries, self._gathered(states), *settings))  # type: ignore[arg-type]
        return self.kernel(q, kv[:, 0], kv[:, 1], scoring)

    def _gathered(self, rows: Tensor) -> Tensor:
        """Returns every rank's rows, in the forest's order."""
        for group in self.groups:
            rows = group.all_gather(rows)
        return rows.index_select(0, self.to_forest_order)


@dataclass(frozen=True)
class _AllToAllRecurrence:
    """Recurrent kernels that take this rank's nodes, and run on all nodes for some of the heads."""

    kernel: RecurrentKernel
    groups: tuple[Group, ...]
    to_forest_order: Tensor  # where each of the forest's nodes stands among those gathered
    to_rank_order: Tensor  # which node stands in each of those places

    @property
    def _ranks(self) -> int:
        return math.prod([group.size for group in self.groups])

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        """Runs the short convolution. x: [local nodes, channels]; weight: [channels, taps]."""
        local_weight = self._pad_heads(weight[None])[0]
        for group in self.groups:
            local_weight = local_weight.chunk(group.size)[group.rank]
        return self._shard_by_nodes(self.kernel.convolve(self._shard_by_heads(x), local_weight), x.shape[1])

    def scan(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, use_delta_rule: bool) -> Tensor:
        """Runs the recurrence. Each tensor, and the result, is [local nodes, heads, ...]."""
        heads = v.shape[1]
        if k.shape[1] % self._ranks:  # a key head's value heads would straddle ranks
            q = q.repeat_interleave(heads // q.shape[1], 1)
            k = k.repeat_interleave(heads // k.shape[1], 1)
        local_q = self._shard_by_heads(q)
        local_k = self._shard_by_heads(k)
        local_v = self._shard_by_heads(v)
        local_decay = self._shard_by_heads(log_decay)
        local_beta = self._shard_by_heads(beta)
        return self._shard_by_nodes(
            self.kernel.scan(local_q, local_k, local_v, local_decay, local_beta, use_delta_rule), heads
        )

    def _pad_heads(self, x: Tensor) -> Tensor:
        """Appends heads of zeros in dimension 1, until the ranks divide the heads evenly."""
        extra_heads = -x.shape[1] % self._ranks
        if not extra_heads:
            return x
        later_dims = (0, 0) * (x.ndim - 2)
        return functional.pad(x, later_dims + (0, extra_heads))

    def _shard_by_heads(self, x: Tensor) -> Tensor:
        """Turns [local nodes, heads, ...] into [all nodes, local heads, ...], with the nodes in the forest's order."""
        x = self._pad_heads(x)
        for group in self.groups:
            x = x.unflatten(1, (group.size, -1)).transpose(0, 1)
            x = group.all_to_all(x).flatten(0, 1)
        return x.index_select(0, self.to_forest_order)

    def _shard_by_nodes(self, x: Tensor, heads: int) -> Tensor:
        """Turns [all nodes, local heads, ...] back into [local nodes, heads, ...], without the heads of padding."""
        x = x.index_select(0, self.to_rank_order)
        for group in reversed(self.groups):
            x = x.unflatten(0, (group.size, -1))
            x = group.all_to_all(x).transpose(0, 1).flatten(1, 2)
        return x[:, :heads]


class DividedForests(ForestSharding):
    """Divides each forest among context-parallel and tensor-parallel ranks.

    Context ranks each take blocks of a forest's nodes, and tensor ranks divide those again between sublayers.
    """

    def __init__(self, mesh: Mesh, tensor: TensorShard) -> None:
        self._mesh = mesh
        self._tensor = tensor
        self.ranks = mesh.layout.ranks_per_forest
        self._tensor_groups = () if mesh.tensor is None else (Group(mesh.tensor.get_group()),)
        self._context_groups = () if mesh.context_group is None else (Group(mesh.context_group),)

    def _nodes_by_rank(self, nodes: int) -> Array:
        """Returns the indices of each rank's nodes: [context, tensor, nodes per rank]."""
        layout = self._mesh.layout
        # Tensor ranks that can't divide the heads divide the queries instead.
        query_ranks = layout.context if self._tensor.splits.attention else self.ranks
        indices = assign_nodes_to_ranks(max(nodes, 1), query_ranks, self.ranks // query_ranks)
        return indices.reshape(layout.context, layout.tensor, -1)

    def shard(self, forest: Forest) -> TokenShard:
        """Returns which of a forest's nodes and targets this rank works on."""
        mesh = self._mesh
        nodes_by_rank = self._nodes_by_rank(len(forest))
        local_nodes = nodes_by_rank[mesh.context_rank, mesh.tensor_rank]
        context_nodes = nodes_by_rank[mesh.context_rank].ravel()  # those of all tensor ranks together
        return TokenShard(
            forest=forest.padded(nodes_by_rank.size),
            nodes=context_nodes,
            between=local_nodes,
            attention=context_nodes if self._tensor.splits.attention else local_nodes,
            targets=np.flatnonzero(np.isin(forest.target_nodes, context_nodes)),
        )

    def with_all_keys(self, kernel: AttentionKernel, forest: Forest) -> AttentionKernel:
        """Wraps a kernel that takes every node's keys and values in one that takes only this rank's."""
        groups = self._context_groups if self._tensor.splits.attention else self._tensor_groups + self._context_groups
        if not groups:
            return kernel
        rank_order = self._nodes_by_rank(len(forest)).ravel()
        to_forest_order = to_device(np.argsort(rank_order), self._mesh.world.device)
        return _AllGatherAttention(kernel, groups, to_forest_order)

    def with_all_nodes(self, kernel: RecurrentKernel, forest: Forest) -> RecurrentKernel:
        """Wraps recurrent kernels that take every node in ones that take only this rank's."""
        rank_order = self._nodes_by_rank(len(forest)).ravel()
        device = self._mesh.world.device
        return _AllToAllRecurrence(
            kernel,
            self._tensor_groups + self._context_groups,
            to_forest_order=to_device(np.argsort(rank_order), device),
            to_rank_order=to_device(rank_order, device),
        )

    def sum_over_nodes(self, local_sum: Tensor) -> Tensor:
        """Completes a sum over the nodes that this rank holds between sublayers. No gradient goes through."""
        return _sum_over(self._tensor_groups + self._context_groups, local_sum)

    def sum_over_targets(self, local_sum: Tensor) -> Tensor:
        """Completes a sum over the targets that this rank scores. No gradient goes through."""
        return _sum_over(self._context_groups, local_sum)


def _sum_over(groups: tuple[Group, ...], tensor: Tensor) -> Tensor:
    for group in groups:
        tensor = group.all_reduce(tensor)
    return tensor.detach()
