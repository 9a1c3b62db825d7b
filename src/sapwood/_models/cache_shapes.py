"""Describes what a model's layers cache while it generates, and estimates how many bytes that takes."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from sapwood._models.config import Heads
from sapwood._models.costs import FP32

_COPIES_OF_LOGITS = 3
_COPIES_OF_A_LAYERS_STATE = 2  # a pass gathers the states of one layer at a time, and works on that copy


# A mixer's cache goes by its layer's number. Any other has a name besides.
CacheKey = int | tuple[int, str]


def ngram_cache_key(layer: int) -> CacheKey:
    """Returns the key of the cache of the convolution over a layer's n-gram embeddings."""
    return layer, "ngrams"


class KeysShape(NamedTuple):
    """The shape of an attention layer's KV cache, which has an entry for each token."""

    heads: Heads
    window: int | None = None
    is_borrowed: bool = False  # the layer reads the cache of the last layer with this window that has its own
    index_size: int = 0  # the further values that an indexer keeps for each token


class StateShape(NamedTuple):
    """The shape of a recurrent layer's state, which is the same however many tokens the layer has seen."""

    channels: int  # of the convolution
    taps: int  # the convolution's kernel size
    state: tuple[int, int, int] = (0, 0, 0)  # heads, key size and value size


class CacheSize(NamedTuple):
    """How much a device has room for while it generates."""

    rows: int  # replies that are decoded together
    tokens: int  # in the KV cache, where a prefix that several sequences share counts once
    prefilled: int  # tokens of prompts in one forward pass


def max_snapshots(rows: int) -> int:
    """Returns how many recurrent states are kept for cached prefixes, besides one for each of `rows` replies."""
    return rows // 4 + 8


@dataclass(frozen=True)
class CacheShapes:
    """The cache shapes of a model's layers, with the other sizes that decide how much memory generation needs."""

    layers: dict[CacheKey, KeysShape | StateShape]  # for the layers that have attention or a recurrence
    vocab_size: int
    working_size: int  # elements that a token needs at once on its way through a block
    output_size: int = 0  # elements of each token's final hidden states, which are kept for an MTP layer

    def bytes_per_token(self, itemsize: int) -> int:
        """Returns the bytes of one token's keys and values, in all the layers."""
        shapes = [shape for shape in self.layers.values() if isinstance(shape, KeysShape) and not shape.is_borrowed]
        in_layers = sum(2 * shape.heads.keys * shape.heads.dim + shape.index_size for shape in shapes)
        return (in_layers + self.output_size) * itemsize

    def bytes_for(self, size: CacheSize, itemsize: int) -> int:
        """Returns the bytes of the cache and the recurrent states, plus the working memory of a forward pass."""
        state_shapes = [shape for shape in self.layers.values() if isinstance(shape, StateShape)]
        state_bytes = [shape.taps * shape.channels * itemsize + prod(shape.state) * FP32 for shape in state_shapes]
        states = (size.rows + max_snapshots(size.rows)) * sum(state_bytes)
        states_in_use = size.rows * _COPIES_OF_A_LAYERS_STATE * max(state_bytes, default=0)
        activations = (size.rows + size.prefilled) * self.working_size * itemsize
        logits = size.rows * _COPIES_OF_LOGITS * FP32 * self.vocab_size
        return size.tokens * self.bytes_per_token(itemsize) + states + max(activations + states_in_use, logits)
