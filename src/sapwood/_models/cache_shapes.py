"""What a model's layers remember while it generates, and how many bytes that is."""

from dataclasses import dataclass
from typing import NamedTuple

from sapwood._kernels.tiling import TILE
from sapwood._models.config import Heads
from sapwood._models.costs import FP32

_COPIES_OF_SCORES = 3
_COPIES_OF_LOGITS = 5


class KeysShape(NamedTuple):
    """Of an attention layer, which remembers each token."""

    heads: Heads
    window: int | None = None
    is_borrowed: bool = False  # from the last layer with this window that has its own


class StateShape(NamedTuple):
    """Of a recurrent layer, which remembers the same amount however many tokens it has seen."""

    channels: int  # of the convolution
    taps: int
    state: tuple[int, int, int] = (0, 0, 0)  # heads, key size and value size


class CacheSize(NamedTuple):
    """How much a round of sampling has room for."""

    rows: int  # that are decoded together
    prompts: int  # that those rows belong to
    shared: int  # nodes that many prompts have in common
    prompt_length: int  # besides those
    reply_length: int
    prefilled: int  # nodes in one forward pass


@dataclass(frozen=True)
class CacheShapes:
    """By layer, for those that have a mixer."""

    layers: dict[int, KeysShape | StateShape]
    vocab_size: int
    working_size: int  # elements that a node needs at once on its way through a block

    def bytes_for(self, size: CacheSize, itemsize: int) -> int:
        """The cache, and the larger of what prefilling and decoding work in."""
        keys = [shape for shape in self.layers.values() if isinstance(shape, KeysShape)]
        states = [shape for shape in self.layers.values() if isinstance(shape, StateShape)]
        held = sum(_of_keys(shape, size, itemsize) for shape in keys if not shape.is_borrowed)
        held += sum(_of_state(shape, size, itemsize) for shape in states)

        heads, seen = max((one.heads.queries for one in keys), default=0), size.shared + size.prompt_length
        scores = _COPIES_OF_SCORES * FP32 * heads
        for_a_row = scores * (seen + size.reply_length) + _COPIES_OF_LOGITS * FP32 * self.vocab_size
        decoding = size.rows * (for_a_row + self.working_size * itemsize)
        prefilling = max(size.prefilled, size.shared) * self.working_size * itemsize + scores * TILE * seen
        return held + max(decoding, prefilling)


def _of_keys(shape: KeysShape, size: CacheSize, itemsize: int) -> int:
    own = size.rows * min(size.reply_length, shape.window or size.reply_length)
    return (size.shared + size.prompts * size.prompt_length + own) * 2 * shape.heads.keys * shape.heads.dim * itemsize


def _of_state(shape: StateShape, size: CacheSize, itemsize: int) -> int:
    """A shared node keeps what went into the convolution and the recurrence."""
    heads, key_size, value_size = shape.state
    for_a_row = shape.taps * shape.channels * itemsize + heads * key_size * value_size * FP32
    return size.rows * for_a_row + size.shared * (2 * shape.channels * itemsize + 2 * heads * FP32)
