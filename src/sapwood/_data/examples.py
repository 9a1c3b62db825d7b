"""An example: one record as token sequences with their targets, packed as the token store keeps it."""

from dataclasses import dataclass

import numpy as np

from sapwood._forest import Array

# The high bits of a stored token.
TARGET = np.uint32(1 << 31)
STARTS_SEQUENCE = np.uint32(1 << 30)  # on every sequence but the example's first
STARTS_REPLY = np.uint32(1 << 29)
DESIRABLE, UNDESIRABLE = np.uint32(1 << 28), np.uint32(1 << 27)  # on the first, if the row has a true or false label
_TOKEN = UNDESIRABLE - np.uint32(1)


@dataclass(frozen=True)
class Example:
    """Usually one sequence. A pair has two, and a chat whose template rewrites earlier turns one for each turn."""

    packed: Array  # [tokens] uint32
    is_pair: bool = False  # its two sequences are the chosen and the rejected
    file: str = ""
    line: int = 0
    row_digest: int | None = None  # of the row that it came from, before any setting was applied

    @classmethod
    def of_turn(cls, context: list[int], reply: list[int], positions: int = 0) -> "Example":
        """The reply is cut to fit a model that has learned only so many `positions`."""
        if positions:
            reply = reply[: positions - len(context)]
        packed = np.array(context + reply, np.uint32)
        packed[len(context) :] |= TARGET
        return cls(packed)

    def __len__(self) -> int:
        return len(self.packed)

    @property
    def targets(self) -> int:
        return int(np.count_nonzero(self.packed >= TARGET))

    @property
    def is_desirable(self) -> bool | None:
        """Nothing, if its row has no label."""
        return bool(self.packed[0] & DESIRABLE) if self.packed[0] & (DESIRABLE | UNDESIRABLE) else None

    @property
    def longest(self) -> int:
        """The most of its tokens that must stand in one forest."""
        return len(self) if self.is_pair else max(map(len, self._split()))

    def sequences(self) -> list[tuple[Array, Array]]:
        """Each sequence's tokens, and which of them are targets."""
        return [(packed & _TOKEN, packed >= TARGET) for packed in self._split()]

    def groups(self) -> list[list[tuple[Array, Array]]]:
        """Its sequences, in the groups that must each stand in one forest."""
        return [self.sequences()] if self.is_pair else [[sequence] for sequence in self.sequences()]

    def last_reply(self) -> tuple[list[int], list[int]] | None:
        """The context and tokens of the last trained turn; of a pair, the chosen one's. Plain text has none."""
        packed = self._split()[0 if self.is_pair else -1]
        starts = np.flatnonzero(packed & STARTS_REPLY)
        if not len(starts):
            return None
        return (packed[: starts[-1]] & _TOKEN).tolist(), (packed[starts[-1] :] & _TOKEN).tolist()

    def _split(self) -> list[Array]:
        (starts,) = (self.packed & STARTS_SEQUENCE).nonzero()
        return np.split(self.packed, starts) if len(starts) else [self.packed]
