"""Chooses an attention kernel and prepares it for one forest.

A forest is a microbatch whose sequences share equal prefixes, laid flat in depth-first order with one node for each
token. Query `q` sees key `k` exactly when `k <= q < subtree_end[k]`, and `k` is within the sliding window.
`subtree_end[k]` is one past the last descendant of node `k`.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from sapwood._forest import Array, Forest
from sapwood._kernels.flash import Flash
from sapwood._kernels.indexed import chosen_in_forest
from sapwood._kernels.scores import ScoreConfig
from sapwood._kernels.tiled import tiled_attention


class AttentionKernel(Protocol):
    """An attention kernel that has been prepared for one forest."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scoring: ScoreConfig) -> Tensor:
        """Returns the attention output.

        q and the result: [queries, num_heads, head_dim]; k, v: [nodes, num_kv_heads, head_dim].
        """


@dataclass(frozen=True)
class _Tiled:
    """Calls `tiled_attention` with one forest's tables."""

    tree: Tensor
    queries: Tensor
    window: int

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scoring: ScoreConfig) -> Tensor:
        index = scoring.key_index
        chosen = None if index is None else chosen_in_forest(*index, self.tree, self.queries)
        group_size = 0 if index is None else index.group_size
        settings = scoring.slopes, scoring.sinks, self.window, scoring.scale, scoring.cap
        return tiled_attention(q, k, v, self.tree, self.queries, *settings, chosen, group_size)[0]


def prepare(
    kernel: str,
    forest: Forest,
    queries: Array,
    window: int | None,
    device: torch.device,
    is_two_way: bool = False,
    cudnn_length: int | None = None,
) -> AttentionKernel:
    """Returns the kernel named `tiled`, `flex` or `flash`, prepared for this forest.

    `queries` are the nodes, ascending, whose output this device computes. With `is_two_way`, attention is bidirectional
    within an image: each of its nodes sees all that its last node does, though the window still counts from the node.

    Flash attention can't express a bidirectional mask, nor take only some of the queries without a copy of the keys for
    each run of them, so FlexAttention then stands in for it. It leaves chains of `cudnn_length` keys to cuDNN.
    """
    is_two_way = is_two_way and bool(forest.images)
    last_seen = forest.last_seen_two_ways() if is_two_way else np.arange(len(forest))
    if kernel == "tiled":
        tree = torch.from_numpy(np.stack([forest.subtree_end, forest.positions, last_seen]))
        return _Tiled(tree, torch.from_numpy(queries), window or 0)
    if kernel == "flash" and not is_two_way and len(queries) == len(forest):
        return Flash.of(forest, window, device, cudnn_length)
    from sapwood._kernels.flex import Flex

    return Flex.of(forest, queries, window, device, last_seen[queries])
