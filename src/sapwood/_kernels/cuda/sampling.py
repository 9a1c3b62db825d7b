"""Samples tokens on a GPU, as `plain_sample` does, in two launches, or in three with top-k or top-p.

The first reads the logits once, and sums up each block of them. The last draws a block from those summaries, and then
reads that block alone. In between, top-k and top-p find their threshold by bisection, with no sort: each try reads only
the blocks whose maximum reaches it, which for a language model are few.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sapwood._kernels.cuda.launching import dense_rows, power_of_two

_SUMMARIZED_BLOCKS = tl.constexpr(8)  # by one program
_SEARCHED_BLOCKS = tl.constexpr(32)  # at a time
_MAX_BISECTIONS = tl.constexpr(300)  # enough to get from the largest number in fp32 to the smallest
_LOWEST = tl.constexpr(-3e38)

# A row's summary has these fields, each with a value for every block. A logit's "exponent" is its difference from its
# block's maximum, over the temperature, and its "mass" is the exponential of that.
_MAXIMUM = tl.constexpr(0)
_UNTEMPERED_MASS = tl.constexpr(1)  # at a temperature of one
_MASS = tl.constexpr(2)
_MASS_TIMES_EXPONENT = tl.constexpr(3)
_KEPT_MASS = tl.constexpr(4)  # of the logits that reach the threshold
_BLOCK_LIST = tl.constexpr(5)  # room for a list of blocks
_FIELDS = tl.constexpr(6)


def sample(
    logits: Tensor, seeds: Tensor, positions: Tensor, settings: tuple[Tensor, ...], is_filtered: bool, block: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each row's token, its log-prob, and the entropy.

    logits: [rows, vocab_size]. `settings` holds the rows' temperatures, top-k and top-p, and `block` is the number of
    tokens in a block of the two-stage draw.
    """
    logits = dense_rows(logits)
    rows, vocab_size = logits.shape
    temperatures, top_k, top_p = (values.contiguous() for values in settings)
    blocks = -(-vocab_size // block)
    padded_blocks = max(power_of_two(blocks), _SEARCHED_BLOCKS.value)
    summaries = logits.new_empty(rows, _FIELDS.value, padded_blocks, dtype=torch.float32)
    thresholds = logits.new_empty(rows, dtype=torch.float32)
    common = logits, logits.stride(0), summaries, thresholds, temperatures
    sizes = vocab_size, block, padded_blocks

    _summarize[rows, padded_blocks // _SUMMARIZED_BLOCKS.value](*common, *sizes)
    if is_filtered:
        _filter[(rows,)](*common, top_k, top_p, *sizes, num_warps=16)
    tokens = logits.new_empty(rows, dtype=torch.int64)
    log_probs = torch.empty_like(thresholds)
    entropies = torch.empty_like(thresholds)
    _draw[(rows,)](*common, seeds.contiguous(), positions.contiguous(), tokens, log_probs, entropies, *sizes)
    return tokens, log_probs, entropies


@triton.jit
def _inverse(temperature: tl.tensor) -> tl.tensor:
    """Returns one over the temperature, which is taken as one for a greedy row."""
    return 1 / tl.where(temperature > 0, tl.maximum(temperature, 1e-30), 1.0)


@triton.jit
def _load_blocks(logits: tl.tensor, blocks: tl.tensor, vocab_size: tl.constexpr, block: tl.constexpr) -> tl.tensor:
    """Returns [blocks, block] of a row's logits, with minus infinity beyond the vocabulary."""
    token = blocks[:, None] * block + tl.arange(0, block)[None, :]
    return tl.load(logits + token, token < vocab_size, float("-inf")).to(tl.float32)


@triton.jit(do_not_specialize=["temperatures"])
def _summarize(
    logits: tl.tensor,
    row_stride: tl.tensor,
    summaries: tl.tensor,
    thresholds: tl.tensor,
    temperatures: tl.tensor,
    vocab_size: tl.constexpr,
    block: tl.constexpr,
    padded_blocks: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    blocks = tl.program_id(1) * _SUMMARIZED_BLOCKS + tl.arange(0, _SUMMARIZED_BLOCKS)
    values = _load_blocks(logits + row * row_stride, blocks, vocab_size, block)
    maxima = tl.max(values, 1)
    differences = values - tl.maximum(maxima, _LOWEST)[:, None]
    exponents = differences * _inverse(tl.load(temperatures + row))
    masses = tl.exp(exponents)
    mass = tl.sum(masses, 1)

    summary = summaries + row * _FIELDS * padded_blocks + blocks
    tl.store(summary + _MAXIMUM * padded_blocks, maxima)
    tl.store(summary + _UNTEMPERED_MASS * padded_blocks, tl.sum(tl.exp(differences), 1))
    tl.store(summary + _MASS * padded_blocks, mass)
    tl.store(summary + _MASS_TIMES_EXPONENT * padded_blocks, tl.sum(masses * tl.maximum(exponents, _LOWEST), 1))
    tl.store(summary + _KEPT_MASS * padded_blocks, mass)
    tl.store(thresholds + row, float("-inf"), tl.program_id(1) == 0)


@triton.jit
def _list_blocks(summary: tl.tensor, maxima: tl.tensor, pivot: tl.tensor) -> tl.tensor:
    """Lists the blocks whose maximum reaches the pivot in the summary, and returns how many they are."""
    padded_blocks: tl.constexpr = maxima.shape[0]
    is_listed = maxima >= pivot
    places = tl.cumsum(is_listed.to(tl.int32), 0) - 1
    tl.debug_barrier()  # the threads share the list, so all must have read the last one, and then written this one
    tl.store(summary + _BLOCK_LIST * padded_blocks + places, tl.arange(0, padded_blocks).to(tl.float32), is_listed)
    tl.debug_barrier()
    return tl.sum(is_listed.to(tl.int32), 0)


@triton.jit
def _listed_blocks(summary: tl.tensor, first: tl.tensor, count: tl.tensor, padded_blocks: tl.constexpr) -> tl.tensor:
    """Returns some of the listed blocks. Beyond the list's end it gives a block that is beyond the vocabulary's."""
    place = first + tl.arange(0, _SEARCHED_BLOCKS)
    return tl.load(summary + _BLOCK_LIST * padded_blocks + place, place < count, padded_blocks).to(tl.int32)


@triton.jit
def _weigh(
    logits: tl.tensor,
    summary: tl.tensor,
    maxima: tl.tensor,
    pivot: tl.tensor,
    inverse: tl.tensor,
    vocab_size: tl.constexpr,
    block: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the mass of the logits that reach the pivot, the least of them, and the greatest of the others.

    The row's maximum has a mass of one. With an `inverse` temperature of zero so has every logit, and this counts them.
    """
    maximum = tl.max(maxima, 0)
    masses = tl.zeros((_SEARCHED_BLOCKS, block), tl.float32)
    above = tl.full((_SEARCHED_BLOCKS, block), float("inf"), tl.float32)
    below = tl.full((_SEARCHED_BLOCKS, block), float("-inf"), tl.float32)
    count = _list_blocks(summary, maxima, pivot)
    for first in range(0, count, _SEARCHED_BLOCKS):
        values = _load_blocks(logits, _listed_blocks(summary, first, count, maxima.shape[0]), vocab_size, block)
        masses += tl.where(values >= pivot, tl.exp((values - maximum) * inverse), 0.0)
        above = tl.where(values >= pivot, tl.minimum(above, values), above)
        below = tl.where(values < pivot, tl.maximum(below, values), below)
    unlisted = tl.max(tl.where(maxima < pivot, maxima, float("-inf")), 0)
    return tl.sum(tl.sum(masses, 1), 0), tl.min(tl.min(above, 1), 0), tl.maximum(tl.max(tl.max(below, 1), 0), unlisted)


@triton.jit
def _bisect(
    logits: tl.tensor,
    summary: tl.tensor,
    maxima: tl.tensor,
    low: tl.tensor,
    goal: tl.tensor,
    inverse: tl.tensor,
    vocab_size: tl.constexpr,
    block: tl.constexpr,
) -> tl.tensor:
    """Returns the highest threshold, from `low` up, at which the logits that reach it have a mass of at least `goal`.

    Each bound moves on to the nearest logit, so the search ends as soon as no other lies between them.
    """
    high = tl.max(maxima, 0)
    tries = 0
    while (low < high) & (tries < _MAX_BISECTIONS):
        middle = 0.5 * low + 0.5 * high
        pivot = tl.where(middle > low, middle, high)
        mass, above, below = _weigh(logits, summary, maxima, pivot, inverse, vocab_size, block)
        low = tl.where(mass >= goal, above, low)
        high = tl.where(mass >= goal, high, below)
        tries += 1
    return low


@triton.jit(do_not_specialize=["temperatures", "top_ks", "top_ps"])
def _filter(
    logits: tl.tensor,
    row_stride: tl.tensor,
    summaries: tl.tensor,
    thresholds: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    vocab_size: tl.constexpr,
    block: tl.constexpr,
    padded_blocks: tl.constexpr,
) -> None:
    """Writes the least logit that top-k and top-p keep, and the kept mass of each block that reaches it."""
    row = tl.program_id(0).to(tl.int64)
    temperature = tl.load(temperatures + row)
    top_k = tl.load(top_ks + row)
    top_p = tl.load(top_ps + row)
    has_top_k = (top_k > 0) & (top_k < vocab_size)
    if (temperature > 0) & (has_top_k | (top_p < 1)):
        row_logits = logits + row * row_stride
        summary = summaries + row * _FIELDS * padded_blocks
        blocks = tl.arange(0, padded_blocks)
        maxima = tl.load(summary + _MAXIMUM * padded_blocks + blocks)
        maximum = tl.max(maxima, 0)
        inverse = _inverse(temperature)
        total = tl.sum(tl.load(summary + _MASS * padded_blocks + blocks) * tl.exp((maxima - maximum) * inverse), 0)

        threshold = tl.full((), _LOWEST, tl.float32)
        if has_top_k:
            has_logits = maxima > _LOWEST
            if tl.sum(has_logits.to(tl.float32), 0) >= top_k:  # the blocks' maxima alone are enough
                threshold = tl.min(tl.where(has_logits, maxima, maximum), 0)
            threshold = _bisect(row_logits, summary, maxima, threshold, top_k, 0.0, vocab_size, block)
        if top_p < 1:
            if has_top_k:  # top-p is a share of exactly k tokens' mass, even if more are tied with the last
                kept, _, _ = _weigh(row_logits, summary, maxima, threshold, 0.0, vocab_size, block)
                total, _, _ = _weigh(row_logits, summary, maxima, threshold, inverse, vocab_size, block)
                total -= tl.maximum(kept - top_k, 0.0) * tl.exp((threshold - maximum) * inverse)
            # Even a whole vocabulary of logits below this would have less mass than top-p leaves out.
            negligible = maximum + tl.log((1 - top_p) / vocab_size) / inverse
            low = tl.maximum(threshold, negligible)
            threshold = _bisect(row_logits, summary, maxima, low, top_p * total, inverse, vocab_size, block)
        tl.store(thresholds + row, threshold)

        count = _list_blocks(summary, maxima, threshold)
        for first in range(0, count, _SEARCHED_BLOCKS):
            listed = _listed_blocks(summary, first, count, padded_blocks)
            values = _load_blocks(row_logits, listed, vocab_size, block)
            masses = tl.where(values >= threshold, tl.exp((values - tl.max(values, 1)[:, None]) * inverse), 0.0)
            tl.store(summary + _KEPT_MASS * padded_blocks + listed, tl.sum(masses, 1), listed < padded_blocks)


@triton.jit
def _mix(values: tl.tensor) -> tl.tensor:
    """Hashes unsigned 64-bit values with SplitMix64."""
    values += 0x9E3779B97F4A7C15
    values = (values ^ (values >> 30)) * 0xBF58476D1CE4E5B9
    values = (values ^ (values >> 27)) * 0x94D049BB133111EB
    return values ^ (values >> 31)


@triton.jit
def _gumbel_noise(key: tl.tensor, indices: tl.tensor) -> tl.tensor:
    bits = (_mix(key + indices.to(tl.uint64)) & 0x7FFFFF).to(tl.int32)
    return -tl.log(-tl.log((bits.to(tl.float32) + 0.5) * 2.0**-23))


@triton.jit
def _argmax(values: tl.tensor) -> tl.tensor:
    """Returns the first index of the maximum, or the last index if every value is NaN."""
    return tl.min(tl.where(values == tl.max(values, 0), tl.arange(0, values.shape[0]), values.shape[0] - 1), 0)


@triton.jit(do_not_specialize=["temperatures", "seeds", "positions"])
def _draw(
    logits: tl.tensor,
    row_stride: tl.tensor,
    summaries: tl.tensor,
    thresholds: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    log_probs: tl.tensor,
    entropies: tl.tensor,
    vocab_size: tl.constexpr,
    block: tl.constexpr,
    padded_blocks: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    row_logits = logits + row * row_stride
    temperature = tl.load(temperatures + row)
    inverse = _inverse(temperature)
    threshold = tl.load(thresholds + row)
    key = _mix(tl.load(seeds + row).to(tl.uint64) + _mix(tl.load(positions + row).to(tl.uint64)))

    blocks = tl.arange(0, padded_blocks)
    summary = summaries + row * _FIELDS * padded_blocks + blocks
    maxima = tl.load(summary + _MAXIMUM * padded_blocks)
    maximum = tl.max(maxima, 0)
    offsets = (maxima - maximum) * inverse
    noisy = offsets + tl.log(tl.load(summary + _KEPT_MASS * padded_blocks)) + _gumbel_noise(key, block + blocks)
    drawn_block = _argmax(tl.where(temperature > 0, tl.where(maxima >= threshold, noisy, float("-inf")), maxima))

    indices = tl.arange(0, block)
    candidates = drawn_block * block + indices
    values = tl.load(row_logits + candidates, candidates < vocab_size, float("-inf")).to(tl.float32)
    noisy_values = (values - maximum) * inverse + _gumbel_noise(key, indices)
    index = _argmax(tl.where(temperature > 0, tl.where(values >= threshold, noisy_values, float("-inf")), values))
    token = tl.minimum(drawn_block * block + index, vocab_size - 1)
    tl.store(tokens + row, token)

    untempered_total = tl.sum(tl.load(summary + _UNTEMPERED_MASS * padded_blocks) * tl.exp(maxima - maximum), 0)
    tl.store(log_probs + row, tl.load(row_logits + token).to(tl.float32) - maximum - tl.log(untempered_total))
    factors = tl.exp(offsets)
    masses = tl.load(summary + _MASS * padded_blocks) * factors
    products = tl.load(summary + _MASS_TIMES_EXPONENT * padded_blocks) * factors + masses * tl.maximum(offsets, _LOWEST)
    total = tl.sum(masses, 0)
    tl.store(entropies + row, tl.log(total) - tl.sum(products, 0) / total)
