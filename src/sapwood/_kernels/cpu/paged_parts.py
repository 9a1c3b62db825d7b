"""The two inner kernels of the CPU's paged attention: one for spans with many rows, and one for those with few.

A span is a run of queries with a run of the keys that they see, and a row is a query in one of the heads that share a
key head. Both kernels run an online softmax over blocks of keys, and write a "part" for each query of a span:
sums: [parts, heads, head_dim] has the values weighted by `exp(score - max_score)`, and softmaxes: [parts, heads, 2] has
that `max_score` and the sum of the weights. places: [2, queries] has each query's position and the last key it sees.
No slot outside a span is read, since it may hold NaNs.

With `is_invariant`, a span goes on from what its parts already hold, and both kernels take every sum in the same order.
Blocks end at multiples of `BLOCK`, and a hidden key adds exactly zero, so a row's bits then depend on that row alone.
"""

import math

from sapwood._kernels.cpu.attention_tiles import (
    BLOCK,
    HEIGHT,
    clear,
    multiply_keys,
    query_and_head,
    read_tile,
    scale_rows,
    write_tile,
)
from sapwood._kernels.cpu.functions import tanh
from sapwood._kernels.cpu.jit import Kernel, inlined, subroutine
from sapwood._kernels.cpu.tiles import copy_row, multiply_tile, round_up, transpose_words
from sapwood._kernels.cpu.vectors import (
    LANES,
    Buffer,
    Pointer,
    Vector,
    at,
    exp,
    full,
    lane_numbers,
    load,
    max_of_lanes,
    maximum,
    prefetch,
    scratch,
    store,
    sum_of_lanes,
    where_less,
)

INITIAL_MAX_SCORE = -3e38  # the running maximum before any key is seen; minus infinity would give NaNs
_PREFETCH_KEYS = 8  # how far ahead keys are prefetched while they are gathered
_LINE = 16  # fp32 values in a cache line
# The offsets of the vectors that describe a tile's lanes, and the size of them all.
_POSITIONS, _LAST_SEEN, _SLOPES, _MAX_SCORE, _SUM_EXP, _LANE_FIELDS = range(0, 6 * LANES, LANES)


@inlined
def _masked_scores(
    products: Vector,
    keys: Vector,
    positions: Vector,
    last_seen: Vector,
    slopes: Vector,
    settings: tuple[int, float, float],
) -> Vector:
    """Returns the scores for these products of queries and keys, and minus infinity where a query can't see the key."""
    window, scale, cap = settings
    scores = products * scale
    if cap:
        scores = tanh(scores * (1 / cap)) * cap
    distances = positions - keys
    scores = where_less(distances, window, scores - slopes * distances, -math.inf)
    return where_less(last_seen, keys, -math.inf, scores)


@Kernel
def attend_by_tiles(
    worker: int,
    workers: int,
    bounds: Buffer,
    spans: Buffer,
    sums: Buffer,
    softmaxes: Buffer,
    q: Buffer,
    cache: Buffer,
    table: Buffer,
    places: Buffer,
    slopes: Buffer,
    window: int,
    scale: float,
    cap: float,
    is_invariant: bool,
) -> None:
    """Writes the parts of this worker's spans with a row in each lane, as in training.

    Each block of keys and values is gathered once, in fp32, for all the tiles of a span.
    """
    _, _, kv_heads, head_dim = cache.shape
    group = q.shape[1] // kv_heads
    width = round_up(head_dim, LANES)
    pitch = width + _LINE  # rows that were a power of two apart would compete for a few sets of the cache
    max_rows = 0
    for span in range(bounds[worker], bounds[worker + 1]):
        first_query, end_query, _, _, _, _ = _fields(spans, span)
        max_rows = max(max_rows, round_up((end_query - first_query) * group, LANES))
    q_rows = scratch(sums, LANES * width)
    q_columns = scratch(sums, max_rows * width)
    weighted_values = scratch(sums, max_rows * width)
    all_lanes = scratch(sums, max_rows // LANES * _LANE_FIELDS)
    keys = scratch(sums, BLOCK * pitch)
    values = scratch(sums, BLOCK * pitch)
    scores = scratch(sums, BLOCK * LANES)
    clear(keys, BLOCK * pitch)  # the rows beyond a short block are multiplied too, and denormals would slow that

    for span in range(bounds[worker], bounds[worker + 1]):
        first_query, end_query, first_key, end_key, table_start, first_part = _fields(spans, span)
        rows = (end_query - first_query) * group
        span_sums = sums[first_part : first_part + end_query - first_query]
        for kv_head in range(kv_heads):
            clear(weighted_values, round_up(rows, LANES) * width)
            for row in range(round_up(rows, LANES)):
                query, head = query_and_head(min(row, rows - 1), kv_head, group)
                lane = all_lanes + row // LANES * _LANE_FIELDS + row % LANES
                lane[_POSITIONS] = places[0, first_query + query]
                lane[_LAST_SEEN] = places[1, first_query + query]
                lane[_SLOPES] = slopes[head]
                lane[_MAX_SCORE] = softmaxes[first_part + query, head, 0] if is_invariant else INITIAL_MAX_SCORE
                lane[_SUM_EXP] = softmaxes[first_part + query, head, 1] if is_invariant else 0.0
            for row in range(0, rows, LANES):
                read_tile(q_rows, q_columns + row * width, q, first_query * group + row, kv_head, group)
                if is_invariant:
                    read_tile(q_rows, weighted_values + row * width, span_sums, row, kv_head, group)

            for block_start in _block_starts(first_key, end_key, is_invariant):
                start = max(block_start, first_key)
                stop = min(block_start + BLOCK, end_key)
                for key in range(start, stop):
                    slot = table[table_start + key]
                    later_slot = table[table_start + min(key + _PREFETCH_KEYS, end_key - 1)]
                    prefetch(at(cache, later_slot, 0, kv_head), head_dim)
                    prefetch(at(cache, later_slot, 1, kv_head), head_dim)
                    copy_row(keys + (key - start) * pitch, width, at(cache, slot, 0, kv_head), head_dim)
                    copy_row(values + (key - start) * pitch, width, at(cache, slot, 1, kv_head), head_dim)
                for row in range(0, rows, LANES):
                    lanes = all_lanes + row // LANES * _LANE_FIELDS
                    last_seen = int(max_of_lanes(load(lanes + _LAST_SEEN, LANES)))
                    count = min(stop, last_seen + 1) - start
                    if count <= 0:
                        continue
                    total = weighted_values + row * width
                    multiply_keys(scores, keys, q_columns + row * width, pitch, head_dim, count)
                    rescale = _weigh_tile(scores, lanes, start, count, (window, scale, cap))
                    scale_rows(total, head_dim, rescale)
                    for feature in range(0, head_dim, HEIGHT):
                        target = total + feature * LANES, LANES
                        left = values + feature, 1, pitch, HEIGHT
                        multiply_tile(HEIGHT, LANES, target, True, left, (scores, LANES), count)

            for row in range(0, rows, LANES):
                write_tile(span_sums, weighted_values + row * width, full(1.0), row, kv_head, group)
            for row in range(rows):
                query, head = query_and_head(row, kv_head, group)
                lane = all_lanes + row // LANES * _LANE_FIELDS + row % LANES
                softmaxes[first_part + query, head, 0] = lane[_MAX_SCORE]
                softmaxes[first_part + query, head, 1] = lane[_SUM_EXP]


@inlined
def _fields(spans: Buffer, span: int) -> tuple[int, int, int, int, int, int]:
    """Returns a span's first and end query, its first and end key, its start in the table, and its first part."""
    fields = at(spans, span)
    return fields[0], fields[1], fields[2], fields[3], fields[4], fields[5]


@inlined
def _block_starts(first_key: int, end_key: int, is_invariant: bool) -> range:
    """Returns where the blocks of a span's keys start. An invariant span's first block may start before its keys."""
    return range(first_key - first_key % BLOCK if is_invariant else first_key, end_key, BLOCK)


@subroutine
def _weigh_tile(scores: Pointer, lanes: Pointer, start: int, count: int, settings: tuple[int, float, float]) -> Vector:
    """Turns a tile's products, [count, LANES], into weights. Returns the factors that rescale its earlier sums."""
    positions = load(lanes + _POSITIONS, LANES)
    last_seen = load(lanes + _LAST_SEEN, LANES)
    slopes = load(lanes + _SLOPES, LANES)
    max_score = previous_max_score = load(lanes + _MAX_SCORE, LANES)
    key = full(start)
    for offset in range(0, count * LANES, LANES):
        score = _masked_scores(load(scores + offset, LANES), key, positions, last_seen, slopes, settings)
        store(scores + offset, score, LANES)
        max_score = maximum(max_score, score)
        key += 1.0
    rescale = exp(previous_max_score - max_score)
    sum_exp = full(0.0)
    for offset in range(0, count * LANES, LANES):
        weight = exp(load(scores + offset, LANES) - max_score)
        store(scores + offset, weight, LANES)
        sum_exp += weight
    store(lanes + _MAX_SCORE, max_score, LANES)
    store(lanes + _SUM_EXP, load(lanes + _SUM_EXP, LANES) * rescale + sum_exp, LANES)
    return rescale


@inlined
def row_size(head_dim: int) -> int:
    """Returns the size of a row of `attend_by_rows`'s workspace: a block's scores, a query, and its weighted values."""
    return BLOCK + 2 * round_up(head_dim, LANES) + _LINE


@Kernel
def attend_by_rows(
    worker: int,
    workers: int,
    bounds: Buffer,
    spans: Buffer,
    workspace: Buffer,
    sums: Buffer,
    softmaxes: Buffer,
    q: Buffer,
    cache: Buffer,
    table: Buffer,
    places: Buffer,
    slopes: Buffer,
    window: int,
    scale: float,
    cap: float,
    is_invariant: bool,
) -> None:
    """Writes the parts of this worker's spans with a feature in each lane, straight from the cache.

    It waits for memory, so it prefetches a block's values while it reads the keys, and then the next block's keys.
    workspace: [workers, kv_heads, rows in whole fours, row_size].
    """
    _, _, kv_heads, head_dim = cache.shape
    group = q.shape[1] // kv_heads
    width = round_up(head_dim, LANES)
    pitch = row_size(head_dim)
    settings = window, scale, cap
    for span in range(bounds[worker], bounds[worker + 1]):
        first_query, end_query, first_key, end_key, table_start, first_part = _fields(spans, span)
        rows = (end_query - first_query) * group
        for kv_head in range(kv_heads):
            clear(at(workspace, worker, kv_head), round_up(rows, HEIGHT) * pitch)
            for row in range(rows):
                query, head = query_and_head(row, kv_head, group)
                copy_row(at(workspace, worker, kv_head, row, BLOCK), width, at(q, first_query + query, head), head_dim)
                if is_invariant:
                    total = at(workspace, worker, kv_head, row, BLOCK + width)
                    copy_row(total, width, at(sums, first_part + query, head), head_dim)
                else:
                    softmaxes[first_part + query, head, 0] = INITIAL_MAX_SCORE
                    softmaxes[first_part + query, head, 1] = 0.0

        for block_start in _block_starts(first_key, end_key, is_invariant):
            start = max(block_start, first_key)
            count = min(block_start + BLOCK, end_key) - start
            block = table_start + start
            next_block = block + count
            if start + count == end_key and span + 1 < len(spans):
                _, _, next_first_key, _, next_table_start, _ = _fields(spans, span + 1)
                next_block = next_table_start + next_first_key
            if is_invariant:
                _multiply_keys_in_order(workspace, worker, rows, cache, at(table, block), count)
            else:
                for key in range(count):
                    slot = table[block + key]
                    for kv_head in range(kv_heads):
                        prefetch(at(cache, slot, 1, kv_head), head_dim)
                        for row in range(0, rows, HEIGHT):
                            scores = at(workspace, worker, kv_head, row)
                            _multiply_key(scores + key, scores + BLOCK, pitch, at(cache, slot, 0, kv_head), head_dim)
            for kv_head in range(kv_heads):
                for row in range(rows):
                    query, head = query_and_head(row, kv_head, group)
                    place = places[0, first_query + query], min(places[1, first_query + query], start + count - 1)
                    scores = at(workspace, worker, kv_head, row)
                    softmax = at(softmaxes, first_part + query, head)
                    rescale = _weigh_row(scores, softmax, start, count, place, slopes[head], settings, is_invariant)
                    scale_rows(scores + BLOCK + width, width // LANES, rescale)
                for row in range(0, rows, HEIGHT):
                    weights = at(workspace, worker, kv_head, row)
                    _add_values(weights + BLOCK + width, weights, cache, kv_head, table, block, next_block, count)

        for kv_head in range(kv_heads):
            for row in range(rows):
                query, head = query_and_head(row, kv_head, group)
                total = at(workspace, worker, kv_head, row, BLOCK + width)
                copy_row(at(sums, first_part + query, head), head_dim, total, head_dim)


@inlined
def _multiply_key(products: Pointer, queries: Pointer, pitch: int, key: Pointer, head_dim: int) -> None:
    """Writes the products of four queries with one key. The queries, and the products, are `pitch` apart."""
    first = second = third = fourth = full(0.0)
    for start in range(0, head_dim, LANES):
        features = load(key + start, head_dim - start)
        first += features * load(queries + start, LANES)
        second += features * load(queries + pitch + start, LANES)
        third += features * load(queries + 2 * pitch + start, LANES)
        fourth += features * load(queries + 3 * pitch + start, LANES)
    products[0] = sum_of_lanes(first)
    products[pitch] = sum_of_lanes(second)
    products[2 * pitch] = sum_of_lanes(third)
    products[3 * pitch] = sum_of_lanes(fourth)


@subroutine
def _multiply_keys_in_order(
    workspace: Buffer, worker: int, rows: int, cache: Buffer, slots: Pointer, count: int
) -> None:
    """Writes the rows' products with a block's keys. With a key in each lane, each sum runs as a tile's does."""
    _, _, kv_heads, head_dim = cache.shape
    width = round_up(head_dim, LANES)
    pitch = row_size(head_dim)
    key_rows = scratch(workspace, LANES * width)
    key_columns = scratch(workspace, LANES * width)
    for first in range(0, count, LANES):
        for kv_head in range(kv_heads):
            for lane in range(LANES):
                slot = slots[min(first + lane, count - 1)]
                prefetch(at(cache, slot, 1, kv_head), head_dim)
                copy_row(key_rows + lane * width, width, at(cache, slot, 0, kv_head), head_dim)
            transpose_words(key_columns, LANES, key_rows, width, LANES, width)
            for row in range(0, rows, HEIGHT):
                scores = at(workspace, worker, kv_head, row)
                queries = scores + BLOCK, pitch, 1, HEIGHT
                multiply_tile(HEIGHT, LANES, (scores + first, pitch), False, queries, (key_columns, LANES), head_dim)


@subroutine
def _weigh_row(
    scores: Pointer,
    softmax: Pointer,
    start: int,
    count: int,
    place: tuple[int, int],
    slope: float,
    settings: tuple[int, float, float],
    is_invariant: bool,
) -> Vector:
    """Turns a row's products, [count], into weights. Returns, in each lane, what rescales its earlier sums."""
    position, last_seen = place
    lane_maxima = full(softmax[0])
    for offset in range(0, count, LANES):
        keys = lane_numbers() + (start + offset)
        score = _masked_scores(
            load(scores + offset, LANES), keys, full(position), full(last_seen), full(slope), settings
        )
        store(scores + offset, score, LANES)
        lane_maxima = maximum(lane_maxima, score)
    max_score = max_of_lanes(lane_maxima)
    rescale = exp(softmax[0] - max_score)
    sum_exp = full(0.0)
    for offset in range(0, count, LANES):
        weights = exp(load(scores + offset, LANES) - max_score)
        store(scores + offset, weights, LANES)
        sum_exp += weights
    softmax[0] = max_score
    if is_invariant:  # key after key, as a tile's lane adds them
        sum_in_order = scores[0]
        for key in range(1, count):
            sum_in_order += scores[key]
        softmax[1] = max_of_lanes(rescale * softmax[1] + sum_in_order)
    else:
        softmax[1] = sum_of_lanes(rescale * (softmax[1] / LANES) + sum_exp)
    return rescale


@inlined
def _slot(table: Buffer, index: int) -> int:
    """Returns the slot at this index of the table, or the last if the index is beyond it."""
    return at(table, min(index, len(table) - 1))[0]


@subroutine
def _add_values(
    totals: Pointer,
    weights: Pointer,
    cache: Buffer,
    kv_head: int,
    table: Buffer,
    block: int,
    next_block: int,
    count: int,
) -> None:
    """Adds a block's weighted values to the totals of four rows. The blocks are given by their starts in `table`."""
    _, _, kv_heads, head_dim = cache.shape
    pitch = row_size(head_dim)
    # Each head prefetches its share of the next block's slots, in the order in which their keys lie in memory.
    upcoming_index = next_block + kv_head * count // kv_heads
    upcoming = at(cache, _slot(table, upcoming_index))
    prefetched = 0
    for start in range(0, head_dim, LANES):
        first = load(totals + start, LANES)
        second = load(totals + pitch + start, LANES)
        third = load(totals + 2 * pitch + start, LANES)
        fourth = load(totals + 3 * pitch + start, LANES)
        for key in range(count):
            prefetch(upcoming + prefetched, LANES)
            prefetched += LANES
            if prefetched >= kv_heads * head_dim:
                prefetched = 0
                upcoming_index += 1
                upcoming = at(cache, _slot(table, upcoming_index))
            features = load(at(cache, table[block + key], 1, kv_head, start), head_dim - start)
            first += features * weights[key]
            second += features * weights[pitch + key]
            third += features * weights[2 * pitch + key]
            fourth += features * weights[3 * pitch + key]
        store(totals + start, first, LANES)
        store(totals + pitch + start, second, LANES)
        store(totals + 2 * pitch + start, third, LANES)
        store(totals + 3 * pitch + start, fourth, LANES)
