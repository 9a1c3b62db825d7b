"""Cuts a forest's attention into tiles: some queries, and only the keys that they can see."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from sapwood._kernels.transfer import to_device

TILE = 128
_MOST_MASK_ENTRIES_KEPT = 2**22


@dataclass(frozen=True)
class Tile:
    """Some queries, and their keys."""

    rows: slice  # of the queries
    runs: list[slice]  # of the keys
    is_dense: bool = False  # every query sees every key

    def gather(self, tensor: Tensor) -> Tensor:
        return tensor[self.runs[0]] if len(self.runs) == 1 else torch.cat([tensor[run] for run in self.runs])

    def add(self, total: Tensor, part: Tensor) -> None:
        for run, piece in zip(self.runs, part.split([run.stop - run.start for run in self.runs]), strict=True):
            total[run].add_(piece)


class Tiling:
    """One forest's tiles, worked out once for all the layers.

    Each query is in one masked tile. With `dense_prefixes`, a long shared prefix is left out of its descendants' tiles,
    and is the keys of one dense tile for all of them. Those come last.
    """

    def __init__(
        self, tree: np.ndarray, queries: np.ndarray, window: int, dense_prefixes: bool, device: torch.device
    ) -> None:
        self._window = window
        self._tree = to_device(np.stack([np.arange(tree.shape[1]), *tree[:2]], axis=1), device)
        self._queries = to_device(tree[[2, 0, 1]][:, queries].T.copy(), device)
        dense = list(_shared_prefixes(tree[0], tree[2, queries])) if dense_prefixes and not window else []
        masked = [self._tile(tree, queries, rows, dense) for rows in _cut(tree[1, queries], dense)]
        self.tiles = masked + dense
        entries = TILE * sum(run.stop - run.start for tile in masked for run in tile.runs)
        self._masks: dict[tuple[int, int], Tensor] | None = {} if entries <= _MOST_MASK_ENTRIES_KEPT else None

    def _tile(self, tree: np.ndarray, queries: np.ndarray, rows: slice, dense: list[Tile]) -> Tile:
        own = tree[2, queries[rows]]
        subtree_end, positions, _ = tree[:, : own[-1] + 1]
        # A key is seen if it is an ancestor of the first query at or after it.
        next_query = np.repeat(own, np.diff(own, prepend=-1))
        seen = next_query < subtree_end
        if self._window:
            seen &= positions > positions[queries[rows]].min() - self._window
        for prefix in dense:
            if prefix.rows.start <= rows.start < prefix.rows.stop:
                seen[prefix.runs[0]] = False
        edges = np.flatnonzero(np.diff(seen, prepend=False, append=False)).reshape(-1, 2).tolist()
        return Tile(rows, [slice(*edge) for edge in edges])

    def mask(self, tile: Tile, repeats: int = 1) -> Tensor:
        """[repeats * queries, keys] zero where the query sees the key, and minus infinity elsewhere."""
        if self._masks is not None and (tile.rows.start, repeats) in self._masks:
            return self._masks[tile.rows.start, repeats]
        key, subtree_end, _ = tile.gather(self._tree).T
        query = self._queries[tile.rows, :1]
        hidden = (key > query) | (query >= subtree_end)
        if self._window:
            hidden |= self.distances(tile) >= self._window
        mask = torch.zeros_like(hidden, dtype=torch.float32).masked_fill_(hidden, -torch.inf).repeat(repeats, 1)
        if self._masks is not None:
            self._masks[tile.rows.start, repeats] = mask
        return mask

    def distances(self, tile: Tile) -> Tensor:
        return self._queries[tile.rows, 2:] - tile.gather(self._tree)[:, 2]


@lru_cache(maxsize=2)  # by the tensors' identity; a model has at most two kinds of layer
def tiling_of(tree: Tensor, queries: Tensor, window: int, dense_prefixes: bool, device: torch.device) -> Tiling:
    return Tiling(tree.numpy(), queries.numpy(), window, dense_prefixes, device)


def _shared_prefixes(subtree_end: np.ndarray, last_seen: np.ndarray) -> Iterator[Tile]:
    """Neighbours whose subtrees end together are one unbranched run, all of which its descendants see."""
    edges = np.flatnonzero(np.diff(subtree_end, prepend=-1, append=-1))
    for start, stop in pairwise(edges.tolist()):
        if stop - start >= TILE:
            first, last = np.searchsorted(last_seen, [stop, subtree_end[start]]).tolist()
            if last - first >= TILE:
                yield Tile(slice(first, last), [slice(start, stop)], is_dense=True)


def _cut(positions: np.ndarray, dense: list[Tile]) -> Iterator[slice]:
    """A tile that straddles two long branches would meet the keys of both, so such branches start a new one.

    Where they can, tiles have an even number of rows, which threads share without padding.
    """
    branches = np.flatnonzero(np.diff(positions) <= -TILE // 2) + 1
    fixed = {0, len(positions), *(edge for tile in dense for edge in (tile.rows.start, tile.rows.stop))}
    for first, last in pairwise(sorted(fixed)):
        within = [branch - first for branch in branches.tolist() if first < branch < last]
        spans = pairwise([0, *within, last - first])
        even = (np.linspace(start, stop, -((start - stop) // TILE) + 1) for start, stop in spans)
        edges = np.unique(np.minimum(first + 2 * np.ceil(np.concatenate(list(even)) / 2).astype(int), last))
        yield from (slice(*edge) for edge in pairwise(edges.tolist()))
