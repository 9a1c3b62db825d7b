"""Cuts a forest's attention into tiles. A tile is some queries, with only the keys that they can see.

A forest is a microbatch whose sequences share equal prefixes, laid flat in depth-first order with one node for each
token. Query `q` sees key `k` exactly when `k <= q < subtree_end[k]`, and `k` is within the sliding window.
`subtree_end[k]` is one past the last descendant of node `k`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from sapwood._kernels.transfer import to_device

TILE = 128
_MAX_CACHED_MASK_ENTRIES = 2**22


@dataclass(frozen=True)
class Tile:
    """A run of queries, and the runs of keys that any of them can see."""

    rows: slice  # of the queries
    runs: list[slice]  # of the keys

    def gather(self, tensor: Tensor) -> Tensor:
        """Returns the rows of tensor: [nodes, ...] that are this tile's keys."""
        if len(self.runs) == 1:
            return tensor[self.runs[0]]
        return torch.cat([tensor[run] for run in self.runs])

    def add(self, total: Tensor, part: Tensor) -> None:
        """Adds part: [keys, ...] to the rows of total: [nodes, ...] that are this tile's keys."""
        lengths = [run.stop - run.start for run in self.runs]
        for run, piece in zip(self.runs, part.split(lengths), strict=True):
            total[run].add_(piece)


class Tiling:
    """One forest's tiles, worked out once for all the layers. Each query is in one tile.

    tree: [3, nodes] holds each node's `subtree_end`, its position and the last node that it sees.
    queries: [queries] holds the nodes whose output is wanted, ascending.
    """

    def __init__(self, tree: np.ndarray, queries: np.ndarray, window: int, device: torch.device) -> None:
        self._window = window
        self.longest = int(tree[1].max(initial=0)) + 1
        # [nodes, 3] each key's node, `subtree_end` and position
        self._key_table = to_device(np.stack([np.arange(tree.shape[1]), *tree[:2]], axis=1), device)
        # [queries, 3] each query's last seen node, `subtree_end` and position
        self._query_table = to_device(tree[[2, 0, 1]][:, queries].T.copy(), device)
        self.tiles = [self._tile(tree, queries, rows) for rows in _split_queries(tree[1, queries])]

        mask_entries = TILE * sum(run.stop - run.start for tile in self.tiles for run in tile.runs)
        self._masks: dict[int, Tensor] | None = {} if mask_entries <= _MAX_CACHED_MASK_ENTRIES else None

    def _tile(self, tree: np.ndarray, queries: np.ndarray, rows: slice) -> Tile:
        """Finds the keys that these rows of the queries can see."""
        last_seen = tree[2, queries[rows]]
        subtree_end, positions, _ = tree[:, : last_seen[-1] + 1]
        # A key is seen if it is an ancestor of the first query at or after it.
        next_query = np.repeat(last_seen, np.diff(last_seen, prepend=-1))
        is_seen = next_query < subtree_end
        if self._window:
            is_seen &= positions > positions[queries[rows]].min() - self._window
        edges = np.flatnonzero(np.diff(is_seen, prepend=False, append=False))
        runs = [slice(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]
        return Tile(rows, runs)

    def mask(self, tile: Tile) -> Tensor:
        """Returns [queries, keys], which is zero where the query sees the key, and minus infinity elsewhere."""
        if self._masks is not None and tile.rows.start in self._masks:
            return self._masks[tile.rows.start]
        key, subtree_end, _ = tile.gather(self._key_table).T
        query = self._query_table[tile.rows, :1]
        is_masked = (key > query) | (query >= subtree_end)
        if self._window:
            is_masked |= self.distances(tile) >= self._window
        mask = torch.zeros_like(is_masked, dtype=torch.float32).masked_fill_(is_masked, -torch.inf)
        if self._masks is not None:
            self._masks[tile.rows.start] = mask
        return mask

    def key_positions(self, tile: Tile) -> Tensor:
        """Returns the position of each of the tile's keys: [keys]."""
        return tile.gather(self._key_table)[:, 2]

    def distances(self, tile: Tile) -> Tensor:
        """Returns each query's position minus each key's: [queries, keys]."""
        return self._query_table[tile.rows, 2:] - self.key_positions(tile)


def is_in_chosen_groups(chosen: Tensor, key_groups: Tensor, num_groups: int) -> Tensor:
    """Returns whether each query has chosen each key's group, as [..., queries, keys].

    chosen: [..., queries, choices] and key_groups: [keys] hold groups' numbers, which are at most `num_groups`.
    """
    is_chosen = chosen.new_zeros(*chosen.shape[:-1], num_groups + 1, dtype=torch.bool)
    return is_chosen.scatter_(-1, chosen.long(), True).index_select(-1, key_groups)


@lru_cache(maxsize=2)  # by the tensors' identity; a model has at most two kinds of layer
def tiling_of(tree: Tensor, queries: Tensor, window: int, device: torch.device) -> Tiling:
    """Returns the forest's tiling, which is cached so that all the layers share it."""
    return Tiling(tree.numpy(), queries.numpy(), window, device)


def _split_queries(positions: np.ndarray) -> Iterator[slice]:
    """Yields each tile's rows of the queries, given their positions.

    A tile that straddles two long branches would meet the keys of both, so such branches start a new one.
    """
    branches = np.flatnonzero(np.diff(positions) <= -TILE // 2) + 1
    for start, stop in pairwise([0, *branches.tolist(), len(positions)]):
        num_tiles = math.ceil((stop - start) / TILE)
        edges = np.linspace(start, stop, num_tiles + 1).round().astype(int)
        for tile_start, tile_stop in pairwise(edges.tolist()):
            yield slice(tile_start, tile_stop)
