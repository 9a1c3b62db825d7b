"""Cuts packed tokens into documents, and defines the kind of shard whose file is one long array of tokens.

Runs store their places in such a shard, so where it is cut must never change.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import IO, NamedTuple

import numpy as np

from sapwood._data.read.row_shards import naming_damage
from sapwood._data.read.shard import BYTES_PER_TOKEN, Chunk, Packing, Place, Reading, Shard
from sapwood._data.read.stored_files import StoredFile
from sapwood._data.records import TokenDocument
from sapwood._errors import ShardFailed
from sapwood._forest import Array

_MIN_BLOCK_TOKENS = 2**14
NO_STARTS = np.zeros(0, np.int64)

# It returns the positions in a range at which a format says that documents start. The ranges come in order.
StatedStarts = Callable[[range], Array]


def marked_starts(ids: Array, packing: Packing) -> Array:
    """Returns the positions, after the first, that follow an end token or hold a begin token."""
    is_start = np.zeros(max(len(ids) - 1, 0), bool)
    if packing.end_token is not None:
        is_start |= ids[:-1] == packing.end_token
    if packing.begin_token not in (None, packing.end_token):
        is_start |= ids[1:] == packing.begin_token
    return np.flatnonzero(is_start) + 1


def read_exactly(raw: IO[bytes], size: int) -> bytes:
    """Returns the next bytes of a file. It raises `OSError` if there are too few."""
    content = raw.read(size)
    if len(content) != size:
        raise OSError("it ends too early")
    return content


def check_size(file: StoredFile, expected: int, witness: str) -> None:
    """Raises `ShardFailed` unless a file has the size that `witness`, such as its header, gives it."""
    if file.size != expected:
        cause = "is cut short" if file.size < expected else "is too long"
        raise ShardFailed(f"{file.name} {cause}: it has {file.size:,} bytes, and {witness} says {expected:,}.")


class Layout(NamedTuple):
    """Where a file's tokens are. They run to its end."""

    dtype: np.dtype
    header_bytes: int = 0
    row_length: int = 0  # if they are a table, whose rows have nothing to do with each other

    def position_at(self, byte: int) -> int:
        """Returns how many tokens start before a byte of the file."""
        return max(-(-(byte - self.header_bytes) // self.dtype.itemsize), 0)  # rounded up


class PackedShard(Shard):
    """An array of tokens. A span has the documents that start in it, and a place's offset counts tokens.

    The array is read in blocks. A document that fills a whole block is cut at that block's end, so that even a file
    without end tokens can be divided, by looking back no further than one block.
    """

    is_divisible = True
    expansion = BYTES_PER_TOKEN / 2
    states_documents = False  # whether the format itself says where they start

    def __init__(self, file: StoredFile) -> None:
        super().__init__(file)
        self._known_layout: Layout | None = None

    @abstractmethod
    def _read_layout(self, reading: Reading) -> Layout:
        """Reads and checks what the format says of the tokens."""

    def _layout(self, reading: Reading) -> Layout:
        self._known_layout = self._known_layout or self._read_layout(reading)
        return self._known_layout

    def _stated_starts(self, reading: Reading) -> AbstractContextManager[StatedStarts]:
        """Returns, for a `with` block, the function that finds the starts of the array's rows."""
        length = self._layout(reading).row_length
        if not length:
            return nullcontext(lambda _: NO_STARTS)
        return nullcontext(lambda block: np.arange(block.start + -block.start % length, block.stop, length))

    def title(self, span: range) -> str:
        return f"{self.file.name} from byte {span.start:,}" if span.start else self.file.name

    def chunks(self, span: range, place: Place, reading: Reading) -> Iterator[Chunk]:
        layout = self._layout(reading)
        first = layout.position_at(span.start)
        line = place.line
        for positions, ids in self._documents(range(first + place.offset, layout.position_at(span.stop)), reading):
            if len(ids) > 1:  # a lone token, such as padding, has no target
                line += 1
                rows = [(line, TokenDocument(ids, self.states_documents))]
                yield Chunk(rows, BYTES_PER_TOKEN * len(ids), Place(positions.stop - first, line))

    def bytes_before(self, span: range, place: Place, reading: Reading) -> float:
        layout = self._layout(reading)
        first = layout.position_at(span.start)
        before = range(first, first + place.offset)
        for positions, _ in self._documents(before, reading):
            return (before.stop - positions.start) * layout.dtype.itemsize
        return 0

    def _documents(self, wanted: range, reading: Reading) -> Iterator[tuple[range, Array]]:
        """Yields the positions and the ids of the documents that start in a range of positions.

        One that is cut also has the first id of its next part, so that this token is still a target.
        """
        if not wanted:
            return
        layout = self._layout(reading)
        num_tokens = layout.position_at(self.file.size)
        stride = reading.packing.window - 1  # as windows overlap by one token
        block_length = -(-_MIN_BLOCK_TOKENS // stride) * stride  # rounded up to whole windows

        start = max(wanted.start // block_length - 1, 0) * block_length  # of the document at hand
        pending = np.zeros(0, layout.dtype)  # its ids so far
        with naming_damage(self.file), reading.open(self.file) as raw, self._stated_starts(reading) as stated_starts:
            raw.seek(layout.header_bytes + start * layout.dtype.itemsize)
            for block_start in range(start, num_tokens, block_length):
                block = range(block_start, min(block_start + block_length, num_tokens))
                content = read_exactly(raw, len(block) * layout.dtype.itemsize)
                ids = np.concatenate([pending, np.frombuffer(content, layout.dtype)])
                origin = start  # the position of `ids[0]`
                starts = np.union1d(origin + marked_starts(ids, reading.packing), stated_starts(block))
                ends = [(end, 0) for end in starts.tolist() if end > origin]  # each with its overlap
                if len(pending) >= block_length and block.start not in starts:
                    ends.insert(0, (block.start, 1))
                if block.stop == num_tokens:
                    ends.append((num_tokens, 0))
                for end, overlap in ends:
                    if start in wanted:
                        yield range(start, end), ids[start - origin : end - origin + overlap]
                    start = end
                    if start >= wanted.stop:
                        return
                pending = ids[start - origin :]
