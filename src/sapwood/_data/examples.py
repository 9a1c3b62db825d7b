"""Defines an example: one record as token sequences with their targets, packed as the token store keeps it.

A target is a token that the model is trained to predict. Each token is one uint32, with its id in the low bits and
flags in the high ones. A forest, which some methods speak of, is a microbatch.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sapwood._forest import Array, common_prefix
from sapwood._image import Image, images_in, with_images

# The high bits of a stored token.
TARGET = np.uint32(1 << 31)
STARTS_SEQUENCE = np.uint32(1 << 30)  # on every sequence but the example's first
STARTS_REPLY = np.uint32(1 << 29)
# One of these two is on the first token, if the row has a true or false label.
DESIRABLE = np.uint32(1 << 28)
UNDESIRABLE = np.uint32(1 << 27)
_TOKEN_ID_MASK = UNDESIRABLE - np.uint32(1)
IMAGE = _TOKEN_ID_MASK  # the id that stands for any of an image's tokens
_OPENING_TOKENS = 32


@dataclass(frozen=True)
class Example:
    """A tokenized record, which is usually one sequence.

    A preference pair has two. A chat whose template rewrites earlier turns has one for each turn.
    """

    packed: Array  # [tokens] uint32
    is_pair: bool = False  # its two sequences are the chosen and the rejected
    file: str = ""
    line: int = 0
    row_digest: int | None = None  # of the row that it came from, before any setting was applied
    images: tuple[Image, ...] = ()  # in the order of `packed`, each as often as it stands there
    content_key: int | None = None  # of what was read of that row; known only as it is tokenized
    # If training replays the experts that sampling chose: each sequence's, as [its first tokens, moe_layers, top_k].
    experts: tuple[Array, ...] = ()

    @classmethod
    def of_turn(
        cls, context: list[int], reply: list[int], positions: int = 0, images: Iterable[Image] = ()
    ) -> "Example":
        """Returns the example of one turn, whose targets are the reply's tokens.

        If the model has learned only so many `positions`, the reply is cut to fit. `images` has the context's images.
        """
        if positions:
            reply = reply[: positions - len(context)]
        tokens = np.array(context + reply, np.int64)
        return cls.of_sequences([(tokens, range(len(context), len(tokens)))], images)

    @classmethod
    def of_sequences(cls, sequences: Iterable[tuple[Array, Sequence[int]]], images: Iterable[Image] = ()) -> "Example":
        """Returns the example of some sequences, each given as its tokens and the indices of its targets."""
        known_images = list(images)
        parts: list[Array] = []
        placed_images: list[Image] = []
        for tokens, targets in sequences:
            packed = np.where(tokens < 0, IMAGE, tokens).astype(np.uint32)  # an image's tokens are negative
            packed[np.array(targets, int)] |= TARGET
            if parts:
                packed[0] |= STARTS_SEQUENCE
            parts.append(packed)
            placed_images += images_in(tokens, known_images)
        return cls(np.concatenate(parts), images=tuple(placed_images))

    @classmethod
    def of_pair(cls, chosen: tuple[Array, Sequence[int]], rejected: tuple[Array, Sequence[int]]) -> "Example":
        """Returns the example of a preference pair, each side given as its tokens and the indices of its targets."""
        return replace(cls.of_sequences([chosen, rejected]), is_pair=True)

    def __len__(self) -> int:
        return len(self.packed)

    @property
    def content(self) -> bytes:
        """Bytes that are equal for equal examples."""
        image_digests = "".join(image.digest for image in self.images)
        return self.packed.astype("<u4", copy=False).tobytes() + image_digests.encode()

    @property
    def targets(self) -> int:
        """The number of its tokens that are targets."""
        return int(np.count_nonzero(self.packed >= TARGET))

    @property
    def is_desirable(self) -> bool | None:
        """Whether its row labels the reply as good, or None if the row has no label."""
        first = self.packed[0]
        if not first & (DESIRABLE | UNDESIRABLE):
            return None
        return bool(first & DESIRABLE)

    @property
    def longest(self) -> int:
        """The most of its tokens that must stand in one forest: both sides of a pair, or else its longest sequence."""
        if self.is_pair:
            return len(self)
        return max(map(len, self._split_into_sequences(self.packed)))

    @property
    def most_nodes(self) -> int:
        """The most nodes that it takes where prefixes are shared. Only a pair's sides are sure to be in one forest."""
        if not self.is_pair:
            return len(self)
        (chosen, _), (rejected, _) = self.sequences()
        return len(self) - common_prefix(chosen, rejected)

    def sequences(self) -> list[tuple[Array, Array]]:
        """Returns each sequence's token ids, with a mask of those that are targets."""
        tokens = self._split_into_sequences(self._token_ids())
        is_target = self._split_into_sequences(self.packed >= TARGET)
        return list(zip(tokens, is_target, strict=True))

    def groups(self) -> list[list[tuple[Array, Array]]]:
        """Returns its sequences in the groups that must each stand in one forest. Only a pair's sides share a group."""
        if self.is_pair:
            return [self.sequences()]
        return [[sequence] for sequence in self.sequences()]

    def replies(self) -> Iterator[tuple[Array, Array]]:
        """Yields the context and the reply of each trained turn, which for a pair are the chosen side's.

        Plain text has none. Where contexts are trained too, a reply runs on through the next turn's context.
        """
        packed_sequences = self._split_into_sequences(self.packed)
        token_sequences = self._split_into_sequences(self._token_ids())
        for packed, tokens in zip(packed_sequences, token_sequences, strict=True):
            starts_reply = (packed & STARTS_REPLY) != 0
            ends = np.append(np.flatnonzero(starts_reply | (packed < TARGET)), len(packed))
            for start in np.flatnonzero(starts_reply):
                end = ends[np.searchsorted(ends, start, side="right")]
                yield tokens[:start], tokens[start:end]
            if self.is_pair:
                return

    def last_reply(self) -> tuple[list[int], list[int]] | None:
        """Returns the context and the reply of the last trained turn, or None for plain text."""
        turns = list(self.replies())
        if not turns:
            return None
        context, reply = turns[-1]
        return context.tolist(), reply.tolist()

    def opening(self, max_continued: int) -> tuple[list[int], list[int]]:
        """Returns the first few tokens of a plain text, for a model to go on from, and the tokens that follow them."""
        tokens, _ = self.sequences()[0]
        length = min(_OPENING_TOKENS, len(tokens) // 2)
        return tokens[:length].tolist(), tokens[length : length + max_continued].tolist()

    def _token_ids(self) -> Array:
        """Returns all the token ids without their flags, and with each image's own tokens in its place."""
        tokens = self.packed & _TOKEN_ID_MASK
        return with_images(tokens, tokens == IMAGE, self.images)

    def _split_into_sequences(self, values: Array) -> list[Array]:
        """Splits an array that has a value for each token into one array for each sequence."""
        (starts,) = (self.packed & STARTS_SEQUENCE).nonzero()
        return np.split(values, starts) if len(starts) else [values]
