"""Paged attention for a GPU: FlashAttention's online softmax, over keys that are gathered by slot.

A tile's rows are "pairs" of a query and a head, all of one chain and of one key head, so they read their keys once.
Where there are too few tiles to fill the GPU, each one's keys are split over several programs, as in flash-decoding.

For chains of one token nothing is copied from the host and no length is read there, so a CUDA graph can replay them.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from sapwood._kernels.cuda.launching import Gpu, dense_rows, gpu_of, power_of_two
from sapwood._kernels.scores import ScoreConfig
from sapwood._kernels.transfer import to_device

_MAX_SPLITS = 32
_PROGRAMS_PER_PROCESSOR = 8  # more than run at once, so that a long row doesn't leave the other processors idle
_NO_WINDOW = 2**30
_TABLES = ["table", "starts", "positions", "last_seen"]


class _Tiling(NamedTuple):
    height: int  # in pairs of a query and a head
    keys: int
    warps: int
    stages: int


def _tiling(gpu: Gpu, dtype: torch.dtype, width: int, is_decoding: bool) -> _Tiling:
    """Returns the largest tiles that fit in registers and shared memory, for heads that are padded to `width`."""
    if not gpu.uses_tensor_cores(dtype):
        return _Tiling(height=4 if is_decoding else min(2048 // width, 32), keys=16, warps=4, stages=1)
    keys = min(max(8192 // width, 16), 64)
    stages = 3 if gpu.shared_bytes >= 2**17 else 2
    if is_decoding:
        return _Tiling(16, keys, warps=4, stages=stages)
    pairs = min(max(16384 // width, 16), 128)
    return _Tiling(pairs, keys, warps=8 if pairs == 128 else 4, stages=stages)


class TritonPagedAttention:
    """A `PagedAttention`: the kernel for one pass's `PagedQueries`, and for the layers that have one window."""

    def __init__(self, queries: Any, window: int | None) -> None:
        self._tables = [tensor.contiguous() for tensor in queries[:4]]
        self._chain_lengths = queries.chain_lengths
        self._single_tokens = int((queries.chain_lengths == 1).sum())
        self._window = min(window or _NO_WINDOW, _NO_WINDOW)
        self._tiles: dict[tuple[int, int], Tensor] = {}  # by the arguments of `_tiles_of_longer_chains`

    def __call__(self, kv: Any, q: Tensor, k: Tensor | None, v: Tensor | None, scoring: ScoreConfig) -> Tensor:
        _, _, kv_heads, head_dim = kv.tensor.shape
        assert q.dtype == kv.tensor.dtype
        width = max(power_of_two(head_dim), 16)
        if k is not None and v is not None:
            assert k.dtype == v.dtype == q.dtype and k.shape == v.shape == (len(q), kv_heads, head_dim)
            k = dense_rows(k)
            v = dense_rows(v)
            tile_heads = min(max(1024 // width, 1), power_of_two(kv_heads))
            sizes = kv_heads, head_dim, tile_heads, width
            _store[len(q), -(-kv_heads // tile_heads)](
                kv.address, *self._tables[:3], k, *k.stride()[:2], v, *v.stride()[:2], *sizes
            )

        out = q.new_empty(q.shape)
        q = dense_rows(q)
        if self._single_tokens:
            self._attend(out, kv, q, scoring, width, is_decoding=True)
        if self._single_tokens < len(q):
            self._attend(out, kv, q, scoring, width, is_decoding=False)
        return out

    def _attend(self, out: Tensor, kv: Any, q: Tensor, scoring: ScoreConfig, width: int, is_decoding: bool) -> None:
        """Writes the output for the chains of one token if `is_decoding`, or else for all the others."""
        _, heads, head_dim = q.shape
        kv_heads = kv.tensor.shape[2]
        group = heads // kv_heads
        gpu = gpu_of(q.device)
        tiling = _tiling(gpu, q.dtype, width, is_decoding)
        tiles = None
        splits = 1
        if is_decoding:
            tile_count = self._single_tokens * -(-group // tiling.height)
            splits = min(max(_PROGRAMS_PER_PROCESSOR * gpu.processors // (tile_count * kv_heads), 1), _MAX_SPLITS)
        else:
            tiles = self._tiles_of_longer_chains(group, tiling.height)
            tile_count = len(tiles)

        split_rows = self._single_tokens * heads if splits > 1 else 0
        split_outputs = q.new_empty(split_rows, splits, head_dim, dtype=torch.float32)
        split_log_sums = q.new_empty(split_rows, splits, dtype=torch.float32)
        _attend[tile_count * kv_heads, splits](
            out,
            split_outputs,
            split_log_sums,
            kv.address,
            *self._tables,
            tiles,
            q,
            *q.stride()[:2],
            self._window,
            float(scoring.scale),
            None if scoring.slopes is None else scoring.slopes.contiguous(),
            None if scoring.sinks is None else scoring.sinks.contiguous(),
            float(scoring.cap or 0),
            kv_heads,
            group,
            head_dim,
            width,
            tiling.height,
            tiling.keys,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        if splits > 1:
            _merge_splits[(split_rows,)](out, split_outputs, split_log_sums, splits, head_dim, width, _MAX_SPLITS)

    def _tiles_of_longer_chains(self, group: int, tile_pairs: int) -> Tensor:
        """Returns [tiles, 2]: each tile's first pair, and the end of its chain's. Query `i` has pairs from `i * group`.

        Later tiles see more keys, so they are put first.
        """
        if (group, tile_pairs) not in self._tiles:
            ends = (np.cumsum(self._chain_lengths) * group).tolist()
            chains = list(zip([0, *ends], ends, strict=False))[self._single_tokens :]
            tiles = [(first, end) for start, end in chains for first in range(start, end, tile_pairs)]
            self._tiles[group, tile_pairs] = to_device(np.array(tiles[::-1], np.int32), self._tables[0].device)
        return self._tiles[group, tile_pairs]


@triton.jit
def _cache_at(address: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Returns a pointer to the cache. Unless the compiler is told its alignment, it loads one value at a time."""
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(dtype)), 16)


@triton.jit(do_not_specialize=_TABLES[:3])
def _store(
    address: tl.tensor,
    table: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    k: tl.tensor,
    k_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v: tl.tensor,
    v_stride: tl.tensor,
    v_head_stride: tl.tensor,
    kv_heads: tl.constexpr,
    head_dim: tl.constexpr,
    tile_heads: tl.constexpr,
    width: tl.constexpr,
) -> None:
    query = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64) * tile_heads + tl.arange(0, tile_heads)[:, None]
    dim = tl.arange(0, width)[None, :]
    exists = (head < kv_heads) & (dim < head_dim)
    keys = tl.load(k + query * k_stride + head * k_head_stride + dim, exists)
    values = tl.load(v + query * v_stride + head * v_head_stride + dim, exists)
    slot = tl.load(table + tl.load(starts + query) + tl.load(positions + query))
    target = _cache_at(address, k.dtype.element_ty) + (slot * 2 * kv_heads + head) * head_dim + dim
    tl.store(target, keys, exists)
    tl.store(target + kv_heads * head_dim, values, exists)


@triton.jit(do_not_specialize=[*_TABLES, "window"])
def _attend(
    out: tl.tensor,
    split_outputs: tl.tensor,
    split_log_sums: tl.tensor,
    address: tl.tensor,
    table: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    last_seen: tl.tensor,
    tiles: tl.tensor | None,
    q: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    slopes: tl.tensor | None,
    sinks: tl.tensor | None,
    cap: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    head_dim: tl.constexpr,
    width: tl.constexpr,
    tile_pairs: tl.constexpr,
    tile_keys: tl.constexpr,
) -> None:
    tile = tl.program_id(0) // kv_heads
    kv_head = tl.program_id(0) % kv_heads
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    if tiles is None:  # each chain is one query
        tiles_per_query = (group + tile_pairs - 1) // tile_pairs
        first_pair = tile // tiles_per_query * group + tile % tiles_per_query * tile_pairs
        end_pair = (tile // tiles_per_query + 1) * group
    else:
        first_pair = tl.load(tiles + 2 * tile)
        end_pair = tl.load(tiles + 2 * tile + 1)

    # Rows beyond the chain's end repeat its last pair, and aren't stored.
    has_pair = first_pair + tl.arange(0, tile_pairs) < end_pair
    pair = tl.minimum(first_pair + tl.arange(0, tile_pairs), end_pair - 1)
    query = (pair // group).to(tl.int64)
    head = (kv_head * group + pair % group).to(tl.int64)
    dim = tl.arange(0, width)[None, :]
    has_dim = dim < head_dim
    queries = tl.load(q + (query * q_stride + head * q_head_stride)[:, None] + dim, has_dim, 0.0)
    position = tl.load(positions + query).to(tl.int32)
    last_key = tl.load(last_seen + query).to(tl.int32)
    slots = table + tl.load(starts + first_pair // group)
    cache = _cache_at(address, q.dtype.element_ty) + kv_head * head_dim

    first_key = tl.maximum(tl.min(position, 0) - window + 1, 0)
    end_key = tl.max(last_key, 0) + 1
    keys_per_split = tl.cdiv(end_key - first_key, splits * tile_keys) * tile_keys
    first_key += split * keys_per_split
    end_key = tl.minimum(first_key + keys_per_split, end_key)

    maximum = tl.full((tile_pairs,), -1e30, tl.float32)  # finite, since a row may see none of a tile's keys
    total = tl.zeros((tile_pairs,), tl.float32)
    weighted = tl.zeros((tile_pairs, width), tl.float32)
    if sinks is not None:  # a sink is a key of the first split, with no value
        maximum = tl.where(split == 0, tl.load(sinks + head).to(tl.float32), maximum)
        total = tl.where(split == 0, 1.0, total)
    if slopes is not None:
        slope = tl.load(slopes + head).to(tl.float32)[:, None]

    for start in range(first_key, end_key, tile_keys):
        key = start + tl.arange(0, tile_keys)
        has_key = key < end_key  # any other slot may hold a NaN, which a weight of zero wouldn't hide
        source = cache + tl.load(slots + key, has_key, 0)[:, None] * (2 * kv_heads * head_dim) + dim
        keys = tl.load(source, has_key[:, None] & has_dim, 0.0)
        values = tl.load(source + kv_heads * head_dim, has_key[:, None] & has_dim, 0.0)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        distance = position[:, None] - key[None, :]
        if cap > 0:
            scores = cap * (2 * tl.sigmoid(scores * (2 / cap)) - 1)  # which is `cap * tanh(scores / cap)`
        if slopes is not None:
            scores -= slope * distance.to(tl.float32)
        scores = tl.where((key[None, :] <= last_key[:, None]) & (distance < window), scores, float("-inf"))

        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        decay = tl.exp(maximum - new_maximum)
        weights = tl.exp(scores - new_maximum[:, None])
        total = total * decay + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * decay[:, None], input_precision="ieee")
        maximum = new_maximum

    output = weighted / total[:, None]
    row = query * (kv_heads * group) + head
    is_stored = has_pair[:, None] & has_dim
    if splits == 1:
        tl.store(out + row[:, None] * head_dim + dim, output, is_stored)
    elif tiles is None:
        split_row = row * splits + split
        tl.store(split_log_sums + split_row, maximum + tl.log(total), has_pair)  # minus infinity if it had no keys
        tl.store(split_outputs + split_row[:, None] * head_dim + dim, output, is_stored & (first_key < end_key))


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    out: tl.tensor,
    split_outputs: tl.tensor,
    split_log_sums: tl.tensor,
    splits: tl.tensor,
    head_dim: tl.constexpr,
    width: tl.constexpr,
    max_splits: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    split = tl.arange(0, max_splits)
    dim = tl.arange(0, width)
    log_sums = tl.load(split_log_sums + row * splits + split, split < splits, float("-inf"))
    weights = tl.exp(log_sums - tl.max(log_sums, 0))
    was_written = (log_sums > float("-inf"))[:, None] & (dim < head_dim)[None, :]
    outputs = tl.load(split_outputs + (row * splits + split)[:, None] * head_dim + dim[None, :], was_written, 0.0)
    merged = tl.sum(outputs * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + row * head_dim + dim, merged, dim < head_dim)
