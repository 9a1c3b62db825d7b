"""Chooses the keys that each query sees in indexed attention, which is Qwen4's sparse attention (QSA).

A sequence's tokens fall into groups, by position. A query rates each whole group up to itself by the group's mean index
key, and sees the best of them, and its own unfinished group. Equal ratings go to the earlier group, in any batch.

In a forest, which is a microbatch of prefix trees, a group is a node with its nearest ancestors.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sapwood import _compat
from sapwood._kernels.pointwise import rms_norm, rotate
from sapwood._kernels.scores import Index
from sapwood._kernels.segments import parents_of
from sapwood._kernels.tiling import tiling_of
from sapwood._kernels.transfer import to_device


def group_keys(members: Tensor, index: Index) -> Tensor:
    """Returns each group's key, [groups, dim], given its members' states: [groups, group_size, state size].

    RoPE rotates it to the position of the group's first member.
    """
    dim = len(index.norm_weight)
    keys = rms_norm(members[..., :dim].float().mean(1).to(members.dtype), index.norm_weight, index.eps)
    cos, sin = members[:, :1, dim:].chunk(2, dim=2)
    return rotate_with(keys[:, None], cos, sin)[:, 0]


def rotate_with(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies RoPE to x: [rows, heads, dim]. cos and sin: [rows, 1, frequencies], for x's first features."""
    unrotated = x.shape[2] - 2 * sin.shape[2]
    return rotate(x.contiguous(), functional.pad(torch.cat([cos, cos], 2), (0, unrotated), value=1), sin.contiguous())


def best_groups(queries: Tensor, keys: Tensor, is_visible: Tensor, count: int) -> Tensor:
    """Returns the indices of each query's best groups, [..., queries, at most count], with those it can't see last.

    queries: [..., queries, heads, dim]; keys: [..., groups, dim]; is_visible: [..., queries, groups].
    """
    by_head = (queries.float().flatten(-3, -2) @ keys.float().mT).unflatten(-2, queries.shape[-3:-1])
    ratings = by_head.relu_().sum(-2).masked_fill_(~is_visible, -1)
    return ratings.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def chosen_in_sequences(index: Index, queries: Tensor, states: Tensor, positions: Tensor) -> Tensor:
    """Returns the numbers of the groups that each query sees, for whole sequences that start at position zero.

    queries: [sequences, queries, heads, dim]; states: [sequences, keys, state size];
    positions: [sequences, queries, 1].
    """
    sequences, length, _ = states.shape
    groups = length // index.group_size
    members = states[:, : groups * index.group_size].reshape(-1, index.group_size, states.shape[2])
    keys = group_keys(members, index).view(sequences, groups, len(index.norm_weight))
    unfinished = (positions + 1) // index.group_size
    is_visible = torch.arange(groups, device=states.device) < unfinished
    chosen = best_groups(queries, keys, is_visible, index.max_groups).minimum(unfinished)
    return torch.cat([chosen, unfinished], dim=-1)


@_compat.custom_op("sapwood::chosen_in_forest")
def chosen_in_forest(
    index_queries: Tensor,
    states: Tensor,
    norm_weight: Tensor,
    eps: float,
    group_size: int,
    max_groups: int,
    tree: Tensor,
    queries: Tensor,
) -> Tensor:
    """Returns the numbers of the groups that each query sees on its path, as [queries, max_groups + 1] with repeats.

    The first arguments are an `Index`. `tree` and `queries` are as in `tiled_attention`.
    """
    index = Index(index_queries, states, norm_weight, eps, group_size, max_groups)
    device = states.device
    subtree_end, positions, _ = tree.numpy()
    nodes = queries.numpy()
    unfinished = to_device((positions[nodes, None] + 1) // group_size, device).int()
    chosen = unfinished.repeat(1, max_groups + 1)

    ends = np.flatnonzero((positions + 1) % group_size == 0)  # the nodes that finish a group
    parents = parents_of(positions)
    members = [ends]
    for _ in range(group_size - 1):
        members.insert(0, parents[members[0]])
    keys = group_keys(states[to_device(np.stack(members, axis=1), device)], index)

    for tile in tiling_of(tree, queries, 0, device).tiles:
        rows = tile.rows
        is_visible = (ends <= nodes[rows, None]) & (nodes[rows, None] < subtree_end[ends])
        candidates = np.flatnonzero(is_visible.any(0))
        is_visible_here = to_device(is_visible[:, candidates], device)
        best = best_groups(index_queries[rows], keys[to_device(candidates, device)], is_visible_here, max_groups)
        numbers = to_device(positions[ends[candidates]] // group_size, device).int()[best]
        chosen[rows, : best.shape[1]] = torch.where(is_visible_here.gather(1, best), numbers, unfinished[rows])
    return chosen


@chosen_in_forest.register_fake
def _chosen_shape(
    index_queries: Tensor, states: Tensor, weight: Tensor, eps: float, size: int, count: int, *_: Tensor
) -> Tensor:
    return states.new_empty(len(index_queries), count + 1, dtype=torch.int32)
