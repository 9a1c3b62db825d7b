"""Qwen4's n-gram embeddings: tables that are looked up by hashes of the latest tokens, and the layers' use of them.

A "node" is a token of the microbatch, and the tokens before it are its ancestors in a prefix tree.
"""

import math
from itertools import count, islice

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sapwood._forest import Array, Forest, mix
from sapwood._kernels.recurrence import RecurrentKernel
from sapwood._kernels.segments import parents_of
from sapwood._models.cache_shapes import StateShape
from sapwood._models.config import NGramConfig
from sapwood._models.costs import ActivationSizes, SublayerMemory
from sapwood._models.nn.factory import ModuleFactory
from sapwood._models.nn.layers import Embedding, Projection
from sapwood._models.nn.recurrent import Convolution
from sapwood._models.nn.sublayer import Sublayer

_SEED_STRIDE = 10007  # between one table's seed and the next
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15  # SplitMix64's step
_MIN_AFFINITY = 1e-6  # below which the root of a key's affinity has no gradient


def ngrams_in(forest: Forest, settings: NGramConfig) -> Array:
    """Returns each node's token after those of its nearest ancestors: [nodes, order]. End tokens fill the gaps."""
    parents = np.append(parents_of(forest.positions), -1)  # the last entry makes the parent of -1 be -1 too
    nodes = [np.arange(len(forest))]
    for _ in range(settings.order - 1):
        nodes.insert(0, parents[nodes[0]])
    return np.append(forest.tokens, settings.end_token)[np.stack(nodes, axis=1)]


def _primes_from(start: int, amount: int) -> list[int]:
    """Returns this many primes, from `start` on."""
    numbers = count(max(start, 2))
    return list(islice((n for n in numbers if all(n % factor for factor in range(2, math.isqrt(n) + 1))), amount))


class NGramTable(nn.Module):
    """One layer's n-gram embeddings. The hashes' constants are buffers, which a checkpoint's own replace."""

    def __init__(self, factory: ModuleFactory, settings: NGramConfig, number: int) -> None:
        """`number` counts the model's tables."""
        super().__init__()
        self.settings = settings
        heads = (settings.order - 1) * settings.heads_per_order
        rows_by_head = torch.tensor(_primes_from(settings.min_rows, (number + 1) * heads)[-heads:])
        self.ngram_heads_vocab_sizes: Tensor = nn.Buffer(rows_by_head)
        self.ngram_heads_offsets: Tensor = nn.Buffer(rows_by_head.cumsum(0) - rows_by_head)

        # Each multiplier is odd, and so small that its product with a token fits in 63 bits.
        states = [
            (settings.seed + _SEED_STRIDE * number + _GOLDEN_GAMMA * step) % 2**64
            for step in range(1, settings.order + 1)
        ]
        half_bound = max((2**63 - 1) // factory.config.vocab_size // 2, 1)
        multipliers = [2 * (drawn % half_bound) + 1 for drawn in mix(np.array(states, np.uint64)).tolist()]
        self.layer_multipliers: Tensor = nn.Buffer(torch.tensor(multipliers))

        rows = math.ceil(int(rows_by_head.sum()) / settings.row_multiple) * settings.row_multiple
        self.ngram_embedding = Embedding(rows, settings.size // heads, factory.execution.tensor.chunk(rows).start)

    def forward(self, ngrams: Tensor) -> Tensor:
        """Returns the embeddings, [nodes, size], for ngrams: [nodes, order] with each node's own token last."""
        settings = self.settings
        own_token, *earlier_tokens = ngrams.where(ngrams >= 0, settings.image_token).flip(1).unbind(1)
        hashes = [own_token * self.layer_multipliers[0]]
        has_ended = torch.zeros_like(own_token, dtype=torch.bool)
        for token, multiplier in zip(earlier_tokens, self.layer_multipliers[1:], strict=True):
            has_ended = has_ended | (token == settings.end_token)
            hashes.append(hashes[-1] ^ (token.masked_fill(has_ended, settings.end_token) * multiplier))
        by_head = torch.stack(hashes[1:], dim=1)[..., None].expand(-1, -1, settings.heads_per_order).flatten(1)
        rows = by_head % self.ngram_heads_vocab_sizes + self.ngram_heads_offsets
        return self.ngram_embedding(rows.flatten()).view(-1, settings.size)


class NGramInput(Sublayer):
    """The sublayer that adds a node's n-gram embeddings to each residual stream, as far as they agree with it."""

    def __init__(self, factory: ModuleFactory, settings: NGramConfig) -> None:
        super().__init__(factory, splits_with=None)
        hidden_size = factory.config.hidden_size
        width = factory.config.stream_count * hidden_size
        self.add("key_proj", factory.projection("key_proj", settings.size, width, bias=False))
        self.add("value_proj", factory.projection("value_proj", settings.size, hidden_size, bias=False))
        for role in ("norm_key", "norm_query", "norm_conv"):
            self.add(role, factory.norm_of_streams())
        self.add("convolution", Convolution(width, settings.taps, bias=False, dilation=settings.order))

    @property
    def colwise(self) -> list[Projection]:
        """Returns the projection that makes a key for each stream."""
        return [self.child("key_proj")]

    @property
    def rowwise(self) -> list[Projection]:
        """Returns the projection that makes the value."""
        return [self.child("value_proj")]

    def cache_shape(self) -> StateShape:
        """Returns the shape of the convolution's cache."""
        return self.child("convolution").cache_shape()

    def forward(self, streams: Tensor, embeddings: Tensor, kernel: RecurrentKernel, noise: Tensor | None) -> Tensor:
        """Returns what to add to the streams, given the nodes' n-gram embeddings: [nodes, size]."""
        hidden_size = self.config.hidden_size
        keys = self.normalize("norm_key", self.child("key_proj")(embeddings, noise))
        products = (keys * self.normalize("norm_query", streams)).unflatten(1, (-1, hidden_size))
        affinity = products.sum(2, keepdim=True) * hidden_size**-0.5
        gates = (affinity.abs().clamp_min(_MIN_AFFINITY).sqrt() * affinity.sign()).sigmoid()
        values = (gates * self.child("value_proj")(embeddings, noise)[:, None]).flatten(1)
        return values + functional.silu(self.child("convolution")(self.normalize("norm_conv", values), kernel))

    def memory(self, sizes: ActivationSizes) -> SublayerMemory:
        """Returns the bytes of activations that the sublayer needs on one device."""
        for_projections, matmul_results = self._projection_memory(sizes, self.active_paths[0], saves_inner=False)
        # The inputs of the three norms, the outputs of all of them, and the convolution's output.
        return SublayerMemory(for_projections + 7 * sizes.residual + sizes.hidden, matmul_results, 3 * sizes.residual)
