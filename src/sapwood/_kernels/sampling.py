"""Samples tokens from logits. The noise is a hash of each row's seed and position, so no generator is involved."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sapwood._kernels import cpu, cuda
from sapwood._kernels.transfer import to_device

_BLOCK = 256


class Distribution(NamedTuple):
    """The sampling parameters, which are applied in transformers' order. A temperature of zero is greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0


class RowDistributions(NamedTuple):
    """Each row's `Distribution`, as tensors of [rows] in fp32 on the device."""

    temperatures: Tensor
    top_k: Tensor
    top_p: Tensor
    is_random: bool  # whether any row has a temperature
    is_filtered: bool  # whether any such row has a top-k or a top-p

    @classmethod
    def of(cls, distributions: Sequence[Distribution], device: torch.device) -> "RowDistributions":
        """Puts the rows' distributions on the device."""
        values = np.array(distributions, np.float32).T
        temperatures, top_k, top_p = values
        is_random = temperatures > 0
        is_filtered = is_random & ((top_k > 0) | (top_p < 1))
        temperatures_there, top_k_there, top_p_there = to_device(values, device)
        return cls(temperatures_there, top_k_there, top_p_there, bool(is_random.any()), bool(is_filtered.any()))


class Samples(NamedTuple):
    """A token for each row. All fields are [rows]."""

    tokens: Tensor
    log_probs: Tensor  # under the model's unmodified softmax
    entropies: Tensor  # in nats, of the softmax at the row's temperature, or at one if the row is greedy


def sample(logits: Tensor, seeds: Tensor, positions: Tensor, distributions: RowDistributions) -> Samples:
    """Samples a token for each row. logits: [rows, vocab_size] in fp32; seeds, positions: [rows]."""
    if cuda.takes(logits):
        from sapwood._kernels.cuda import sampling

        return Samples(*sampling.sample(logits, seeds, positions, distributions[:3], distributions.is_filtered, _BLOCK))
    if cpu.takes(logits):
        from sapwood._kernels.cpu.sampling import sample as cpu_sample

        return Samples(*cpu_sample(logits, seeds, positions, distributions[:3], _BLOCK))
    return plain_sample(logits, seeds, positions, distributions)


def plain_sample(logits: Tensor, seeds: Tensor, positions: Tensor, distributions: RowDistributions) -> Samples:
    """Does what `sample` does in plain PyTorch, for any device. A logit of minus infinity rules its token out."""
    log_probs = logits.log_softmax(1)
    tokens = logits.argmax(1)
    scaled = log_probs
    if distributions.is_random:
        is_random = distributions.temperatures > 0
        scaled = log_probs / distributions.temperatures.where(is_random, 1)[:, None]
        kept = _apply_top_k_top_p(scaled, distributions) if distributions.is_filtered else scaled
        tokens = _gumbel_max(kept, _mix(seeds + _mix(positions))).where(is_random, tokens)
    tempered = scaled.log_softmax(1).clamp(min=torch.finfo(scaled.dtype).min)  # zero times minus infinity is a NaN
    entropies = -(tempered.exp() * tempered).sum(1)
    return Samples(tokens, log_probs.gather(1, tokens[:, None])[:, 0], entropies)


def _apply_top_k_top_p(logits: Tensor, distributions: RowDistributions) -> Tensor:
    """Returns the logits with minus infinity for the tokens that top-k and top-p leave out. Ties are all kept."""
    top_k = distributions.top_k[:, None]
    top_p = distributions.top_p[:, None]
    descending = logits.sort(descending=True).values
    is_beyond_k = (torch.arange(logits.shape[1], device=logits.device) >= top_k) & (top_k > 0)
    probabilities = descending.masked_fill(is_beyond_k, -torch.inf).softmax(1)
    is_beyond_p = (probabilities.cumsum(1) - probabilities >= top_p) & (top_p < 1)  # those before it reach top_p
    thresholds = descending.masked_fill(is_beyond_k | is_beyond_p, torch.inf).amin(1, keepdim=True)
    return logits.masked_fill(logits < thresholds, -torch.inf)


def _gumbel_max(logits: Tensor, keys: Tensor) -> Tensor:
    """Draws a token for each row by the Gumbel-max trick: first a block of tokens, and then a token within it.

    Two stages need little noise. Inverting the cumulative distribution would need less still, but there rounding
    changes every draw from the tail.
    """
    vocab_size = logits.shape[1]
    blocks = functional.pad(logits, (0, -vocab_size % _BLOCK), value=-torch.inf).unflatten(1, (-1, _BLOCK))
    noise = _gumbel_noise(keys, _BLOCK + blocks.shape[1])
    block = (blocks.logsumexp(2) + noise[:, _BLOCK:]).argmax(1)
    block_logits = blocks.gather(1, block[:, None, None].expand(-1, 1, _BLOCK))[:, 0]
    index_in_block = (block_logits + noise[:, :_BLOCK]).argmax(1)
    return (block * _BLOCK + index_in_block).clamp(max=vocab_size - 1)


def _gumbel_noise(keys: Tensor, count: int) -> Tensor:
    """Returns [rows, count] of Gumbel noise, which is a hash of keys: [rows]."""
    bits = _mix(keys[:, None] + torch.arange(count, device=keys.device)) & (2**23 - 1)
    return -(-((bits.float() + 0.5) / 2**23).log()).log()


def _mix(values: Tensor) -> Tensor:
    """Hashes signed 64-bit values with SplitMix64."""

    def xor_shift(x: Tensor, shift: int) -> Tensor:
        return x ^ ((x >> shift) & (2 ** (64 - shift) - 1))  # the mask makes the signed shift a logical one

    values = xor_shift(values + (0x9E3779B97F4A7C15 - 2**64), 30) * (0xBF58476D1CE4E5B9 - 2**64)
    values = xor_shift(values, 27) * (0x94D049BB133111EB - 2**64)
    return xor_shift(values, 31)
