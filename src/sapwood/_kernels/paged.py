"""Attention over a paged KV cache, in which each token has a "slot" and a sequence's slots may lie anywhere.

A forward pass takes "chains": for each sequence, a run of consecutive new tokens. A chain is a piece of a prompt, or a
reply's latest token with any drafts after it. Sequences that share a prefix have the same slots for it.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from sapwood._forest import Array
from sapwood._kernels import cuda
from sapwood._kernels.indexed import chosen_in_sequences
from sapwood._kernels.matmul import fp32_bmm
from sapwood._kernels.scores import ScoreConfig
from sapwood._kernels.tiling import TILE, is_in_chosen_groups

_MAX_GATHERED_KEYS = 2**15


class PagedKV:
    """One attention layer's keys and values, by slot."""

    def __init__(
        self, kv_heads: int, head_dim: int, dtype: torch.dtype, device: torch.device, index_size: int = 0
    ) -> None:
        self.tensor = torch.empty(0, 2, kv_heads, head_dim, dtype=dtype, device=device)  # [slots, 2, ...]
        self.index_states = self.tensor.new_empty(0, index_size)  # under indexed attention, each slot's `Index.states`
        # A GPU's kernels read the tensor's address from here, so a CUDA graph stays valid when the tensor moves.
        self.address = torch.zeros(1, dtype=torch.int64, device=device)

    def resize(self, slots: int) -> None:
        """Moves the keys and values to a tensor with this many slots. New slots hold anything, even NaNs."""
        self.tensor = with_slots(self.tensor, slots)
        self.index_states = with_slots(self.index_states, slots)
        self.address.fill_(self.tensor.data_ptr())


def with_slots(tensor: Tensor, slots: int) -> Tensor:
    """Returns a copy of a cache's tensor with this many slots, of which any new ones are uninitialized."""
    resized = tensor.new_empty(slots, *tensor.shape[1:])
    kept = min(slots, len(tensor))
    resized[:kept] = tensor[:kept]
    return resized


class PagedQueries(NamedTuple):
    """Says where the tokens of one forward pass are in their sequences. The tensors are int64, on the device.

    Query `i` is stored in slot `table[starts[i] + positions[i]]`. It sees the key in slot `table[starts[i] + j]` for
    each `j` up to `last_seen[i]`, unless `positions[i] - j` is at least the layer's window.
    """

    table: Tensor  # the slots of each sequence in turn
    starts: Tensor  # [queries] where the query's sequence starts in `table`
    positions: Tensor  # [queries]
    last_seen: Tensor  # [queries] its own position, or its image's last where attention is bidirectional
    chain_lengths: Array  # [chains] on the host; the chains of one token come first


class PagedAttention(Protocol):
    """An attention kernel that has been prepared for one forward pass, and for the layers that have one window."""

    def __call__(self, kv: PagedKV, q: Tensor, k: Tensor | None, v: Tensor | None, scoring: ScoreConfig) -> Tensor:
        """Stores all the new keys and values, and then returns the attention output.

        q and the result: [queries, heads, head_dim]. k and v: [queries, kv_heads, head_dim], or None if an earlier
        layer has stored them.
        """


def prepare(
    queries: PagedQueries, window: int | None, dtype: torch.dtype, is_invariant: bool = False
) -> PagedAttention:
    """Returns the fastest kernel for the queries' device and the model's dtype.

    `is_invariant` asks for a result whose bits don't depend on the other queries. Only the CPU's kernel gives that.
    """
    if cuda.takes(queries.positions):
        from sapwood._kernels.cuda.paged import TritonPagedAttention

        return TritonPagedAttention(queries, window)
    if queries.table.is_cpu and dtype in (torch.float32, torch.bfloat16):
        from sapwood._kernels.cpu.paged import CpuPagedAttention

        return CpuPagedAttention(*queries, window, is_invariant)
    return PlainPagedAttention(queries, window)


@dataclass(frozen=True)
class IndexedPagedAttention:
    """The kernel of indexed attention. It stores the indexer's states, and leaves the rest to another."""

    queries: PagedQueries
    dense_kernel: PagedAttention | None  # if no query is yet so far on that it sees only some of its keys

    def __call__(self, kv: PagedKV, q: Tensor, k: Tensor | None, v: Tensor | None, scoring: ScoreConfig) -> Tensor:
        assert scoring.key_index is not None
        table, starts, positions, _, _ = self.queries
        kv.index_states[table[starts + positions]] = scoring.key_index.states
        if self.dense_kernel:
            return self.dense_kernel(kv, q, k, v, scoring._replace(key_index=None))
        return PlainPagedAttention(self.queries, window=None)(kv, q, k, v, scoring)


@dataclass(frozen=True)
class PlainPagedAttention:
    """The kernel in plain PyTorch, for any device. It gathers the keys, and waits for the device to learn how many."""

    queries: PagedQueries
    window: int | None

    def __call__(self, kv: PagedKV, q: Tensor, k: Tensor | None, v: Tensor | None, scoring: ScoreConfig) -> Tensor:
        table, starts, positions, last_seen, chain_lengths = self.queries
        if k is not None and v is not None:
            kv.tensor[table[starts + positions]] = torch.stack([k, v], dim=1)

        outputs = []
        single_tokens = int((chain_lengths == 1).sum())
        chains_at_once = max(_MAX_GATHERED_KEYS // (int(last_seen.max()) + 1), 1)
        for first in range(0, single_tokens, chains_at_once):
            rows = slice(first, min(first + chains_at_once, single_tokens))
            outputs.append(self._attend(kv, q, rows, 1, scoring))
        chain_ends = np.cumsum(chain_lengths).tolist()
        for end, length in zip(chain_ends[single_tokens:], chain_lengths[single_tokens:].tolist(), strict=True):
            for first in range(end - length, end, TILE):
                rows = slice(first, min(first + TILE, end))
                outputs.append(self._attend(kv, q, rows, rows.stop - first, scoring))
        return torch.cat(outputs)

    def _attend(self, kv: PagedKV, q: Tensor, rows: slice, chain_length: int, scoring: ScoreConfig) -> Tensor:
        """Returns the output for these rows of q, of which each `chain_length` in turn belong to one sequence."""
        positions = self.queries.positions[rows].view(-1, chain_length, 1)
        last_seen = self.queries.last_seen[rows].view(-1, chain_length, 1)
        first_key = max(int(positions.min()) - self.window + 1, 0) if self.window else 0
        key_positions = torch.arange(first_key, int(last_seen.max()) + 1, device=q.device)
        distances = positions - key_positions  # [chains, queries, keys]
        is_hidden = key_positions > last_seen
        if self.window:
            is_hidden |= distances >= self.window

        # A shorter sequence is padded with its own last key, since a slot that was never written may hold a NaN.
        starts = self.queries.starts[rows][::chain_length, None]
        slots = self.queries.table[starts + key_positions.minimum(last_seen[:, -1])]
        keys, values = kv.tensor[slots].permute(2, 0, 3, 1, 4).flatten(1, 2)  # [chains * kv_heads, keys, head_dim]
        chains = len(slots)
        if index := scoring.key_index:
            index_queries = index.queries[rows].unflatten(0, (chains, chain_length))
            chosen = chosen_in_sequences(index, index_queries, kv.index_states[slots], positions)
            num_groups = len(key_positions) // index.group_size
            is_hidden |= ~is_in_chosen_groups(chosen, key_positions // index.group_size, num_groups)
        _, _, kv_heads, head_dim = kv.tensor.shape
        by_head = (q[rows] * scoring.scale).unflatten(0, (chains, chain_length)).transpose(1, 2)
        scores = fp32_bmm(by_head.reshape(chains * kv_heads, -1, head_dim), keys.mT)
        scores = scores.view(chains, -1, chain_length, len(key_positions))

        if scoring.cap:
            scores.div_(scoring.cap).tanh_().mul_(scoring.cap)
        if scoring.slopes is not None:
            scores.sub_(scoring.slopes[:, None, None] * distances[:, None])
        scores.masked_fill_(is_hidden[:, None], -torch.inf)
        if scoring.sinks is not None:
            scores = torch.cat([scores, scoring.sinks[:, None, None].expand(chains, -1, chain_length, 1)], dim=-1)
        weights = scores.softmax(-1)[..., : len(key_positions)].to(q.dtype)
        output = weights.reshape(chains * kv_heads, -1, len(key_positions)) @ values
        return output.view(chains, -1, chain_length, head_dim).transpose(1, 2).flatten(0, 1)
