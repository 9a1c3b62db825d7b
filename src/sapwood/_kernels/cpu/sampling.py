"""Samples tokens on the CPU, with the two-stage Gumbel draw of the plain kernel and from the same hashes.

A token's "score" is its logit less the row's greatest, over the temperature, and its weight is the score's exponential.
Top-k and top-p come down to a lowest score, which a quickselect finds among the few tokens that might have it.
"""

import math

import numpy as np
import torch
from torch import Tensor

from sapwood._kernels.cpu.jit import Kernel, by_rows, inlined, share_of, subroutine, workers_for
from sapwood._kernels.cpu.tiles import round_up
from sapwood._kernels.cpu.vectors import (
    LANES,
    Buffer,
    Pointer,
    at,
    exp,
    full,
    lane_numbers,
    load,
    max_of_lanes,
    maximum,
    scratch,
    store,
    sum_of_lanes,
    where_less,
)

_MIN_SCORE = -100.0  # lower scores are raised to this, whose weight is zero too, since zero times infinity is NaN
_NEGLIGIBLE_SCORE = -40.0  # such tokens are never drawn, and a whole vocabulary of them changes no sum in fp32
_MAX_NOISE = 16.7  # that 23 bits give
_MAX_FP32 = float(np.finfo(np.float32).max)


def sample(
    logits: Tensor, seeds: Tensor, positions: Tensor, distributions: tuple[Tensor, Tensor, Tensor], block_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each row's token, its log-prob and the row's entropy.

    `distributions` has the rows' temperatures, top-k and top-p. The draw's first stage picks `block_size` tokens.
    """
    assert block_size % LANES == 0
    rows, vocab_size = logits.shape
    tokens = torch.empty(rows, dtype=torch.int64)
    log_probs = torch.empty(rows, dtype=torch.float32)
    entropies = torch.empty(rows, dtype=torch.float32)
    workers = min(workers_for(logits), rows)
    workspace = torch.empty(workers, 3, round_up(vocab_size, block_size) + LANES, dtype=torch.float32)
    results = tokens, log_probs, entropies
    _sample(workers, *results, workspace, by_rows(logits), seeds, positions, *distributions, block_size)
    return results


@Kernel
def _sample(
    worker: int,
    workers: int,
    tokens: Buffer,
    log_probs: Buffer,
    entropies: Buffer,
    workspace: Buffer,
    logits: Buffer,
    seeds: Buffer,
    positions: Buffer,
    temperatures: Buffer,
    top_k: Buffer,
    top_p: Buffer,
    block_size: int,
) -> None:
    """Samples this worker's rows. workspace: [workers, 3, more than the vocabulary in whole blocks]."""
    rows, vocab_size = logits.shape
    blocks = round_up(vocab_size, block_size) // block_size
    scores = at(workspace, worker, 0)
    block_maxima = scratch(workspace, blocks + LANES)
    block_weights = scratch(workspace, blocks)
    first, last = share_of(worker, workers, rows)
    for row in range(first, last):
        lane_maxima = full(-math.inf)
        for start in range(0, blocks * block_size, LANES):
            count = vocab_size - start
            values = load(at(logits, row, start), count)
            if count < LANES:
                values = where_less(lane_numbers(), count, values, -math.inf)
            store(scores + start, values, LANES)
            lane_maxima = maximum(lane_maxima, values)
        max_logit = max_of_lanes(lane_maxima)

        is_random = temperatures[row] > 0
        factor = min(1 / temperatures[row], _MAX_FP32) if is_random else 1.0
        sum_exp = total_weight = weighted_scores = 0.0  # in fp64, or small terms would lose most of their digits
        for block in range(blocks):
            lane_maxima = full(_MIN_SCORE)
            lane_exps = lane_weights = lane_weighted_scores = full(0.0)
            for start in range(block * block_size, (block + 1) * block_size, LANES):
                shifted = load(scores + start, LANES) - max_logit
                score = maximum(shifted * factor, _MIN_SCORE)
                store(scores + start, score, LANES)
                weight = exp(score)
                lane_exps += weight if factor == 1 else exp(shifted)
                lane_weights += weight
                lane_weighted_scores += weight * score
                lane_maxima = maximum(lane_maxima, score)
            block_maxima[block] = max_of_lanes(lane_maxima)
            block_weights[block] = sum_of_lanes(lane_weights)
            total_weight += block_weights[block]
            sum_exp += sum_of_lanes(lane_exps)
            weighted_scores += sum_of_lanes(lane_weighted_scores)

        if is_random:
            cutoff = _MIN_SCORE
            if top_k[row] > 0 or top_p[row] < 1:
                buffers = scores, block_maxima, at(workspace, worker, 1), at(workspace, worker, 2)
                filters = np.float64(top_k[row]), np.float64(top_p[row])
                cutoff = _lowest_kept_score(buffers, blocks, block_size, filters, total_weight)
            for block in range(blocks):
                if block_maxima[block] < cutoff:
                    block_weights[block] = 0.0
                elif cutoff > _MIN_SCORE:
                    above, equal = _weights_around(scores + block * block_size, block_size, cutoff, True)
                    block_weights[block] = above + equal
                block_weights[block] = math.log(block_weights[block])
            key = _mix(seeds[row] + _mix(positions[row]))
            block = _gumbel_max(block_weights, blocks, _MIN_SCORE, key + block_size)
            index_in_block = _gumbel_max(scores + block * block_size, block_size, cutoff, key)
        else:
            block = _first_zero(block_maxima, blocks)
            index_in_block = _first_zero(scores + block * block_size, block_size)

        token = min(block * block_size + index_in_block, vocab_size - 1)
        tokens[row] = token
        log_probs[row] = logits[row, token] - max_logit - math.log(sum_exp)
        entropies[row] = math.log(total_weight) - weighted_scores / total_weight


@subroutine
def _lowest_kept_score(
    buffers: tuple[Pointer, ...], blocks: int, block_size: int, filters: tuple[float, float], total_weight: float
) -> float:
    """Returns the lowest score that top-k and then top-p keep.

    `buffers` has the scores, each block's greatest, and two rows of scratch.
    """
    scores, block_maxima, candidates, spare = buffers
    top_k, top_p = filters
    bound = _NEGLIGIBLE_SCORE
    if top_k <= 0:  # all the tokens below this together weigh less than top-p leaves out
        bound = max(bound, math.log((1 - top_p) * total_weight / (blocks * block_size)))
    elif top_k <= blocks:  # that many blocks have a token that is at least this
        bound = max(bound, _select(block_maxima, blocks, spare, top_k, False))
    count = 0
    for block in range(blocks):
        if block_maxima[block] < bound:
            continue
        for start in range(block * block_size, (block + 1) * block_size, LANES):
            if sum_of_lanes(where_less(load(scores + start, LANES), bound, 0.0, 1.0)):
                for token in range(start, start + LANES):
                    candidates[count] = scores[token]
                    count += scores[token] >= bound  # a branch here would often be mispredicted

    cutoff = _MIN_SCORE
    if top_k > 0:
        cutoff = _select(candidates, count, spare, top_k, False)
        tokens_above, ties = _weights_around(candidates, count, cutoff, False)
        weight_above, _ = _weights_around(candidates, count, cutoff, True)
        total_weight = weight_above + min(top_k - tokens_above, ties) * math.exp(cutoff)  # of exactly `top_k` tokens
    if top_p < 1:
        cutoff = max(cutoff, _select(candidates, count, spare, top_p * total_weight, True))
    return cutoff


@subroutine
def _select(scores: Pointer, count: int, spare: Pointer, target: float, is_weighted: bool) -> float:
    """Returns the lowest of the scores for which the higher ones weigh less than `target`, or are fewer than it."""
    lowest = 0.0
    while count:
        pivot = scores[(_mix(count) & 0xFFFFFFFF) % count]
        above, equal = _weights_around(scores, count, np.float64(pivot), is_weighted)
        side = np.float32(1)
        if above < target:
            lowest = pivot
            target -= above + equal
            if target <= 0:
                break
            side = np.float32(-1)
        remaining = 0
        for index in range(count):  # it drops at least the pivot, even a NaN, so the search ends
            score = scores[index]
            spare[remaining] = score
            remaining += score * side > pivot * side
        scores = spare
        count = remaining
    return lowest


@subroutine
def _weights_around(scores: Pointer, count: int, pivot: float, is_weighted: bool) -> tuple[float, float]:
    """Returns the weight, or else the number, of the scores above the pivot, and of those that equal it."""
    above = equal = 0.0
    for first in range(0, count, 16 * LANES):
        lanes_above = lanes_equal = full(0.0)
        for start in range(first, min(first + 16 * LANES, count), LANES):
            score = where_less(lane_numbers(), count - start, load(scores + start, LANES), -math.inf)
            weight = exp(score) if is_weighted else full(1.0)
            lanes_above += where_less(pivot, score, weight, 0.0)
            lanes_equal += where_less(pivot, score, 0.0, where_less(score, pivot, 0.0, weight))
        above += sum_of_lanes(lanes_above)
        equal += sum_of_lanes(lanes_equal)
    return above, equal


@subroutine
def _gumbel_max(scores: Pointer, count: int, cutoff: float, key: int) -> int:
    """Returns the index of the greatest score with its noise added, among those that are at least `cutoff`."""
    best_index = 0
    best = _NEGLIGIBLE_SCORE
    for index in range(count):
        if scores[index] >= cutoff and scores[index] + _MAX_NOISE > best:
            uniform = np.float32(((_mix(key + index) & (2**23 - 1)) + 0.5) / 2**23)
            noisy = scores[index] - math.log(-math.log(uniform))
            if noisy > best:
                best = noisy
                best_index = index
    return best_index


@subroutine
def _first_zero(scores: Pointer, count: int) -> int:
    """Returns the index of the first score that is the row's greatest. Among NaNs there may be none: it is then 0."""
    for index in range(count):
        if scores[index] == 0:
            return index
    return 0


@inlined
def _mix(value: int) -> int:
    """Hashes a signed 64-bit value with SplitMix64."""
    bits = np.uint64(value) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(bits ^ (bits >> np.uint64(31)))  # type: ignore[return-value]
