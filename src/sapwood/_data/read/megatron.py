"""The kind of shard for Megatron's indexed data sets: tokens in a `.bin` file, and their index in an `.idx` file.

After its header, an index has each sequence's length (int32), each sequence's first byte (int64), and the number of
each document's first sequence (int64). It may be gigabytes, so only the ranges that are needed are read.
"""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import IO, NamedTuple

import numpy as np

from sapwood._data.read.packed_tokens import NO_STARTS, Layout, PackedShard, StatedStarts, check_size, read_exactly
from sapwood._data.read.row_shards import naming_damage
from sapwood._data.read.shard import Reading
from sapwood._data.read.stored_files import StoredFile
from sapwood._errors import ShardFailed
from sapwood._forest import Array

MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # the magic, the version, the dtype's code, and the counts of an `_Index`
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # the other codes are floats
_BLOCK_ENTRIES = 2**13


class _Index(NamedTuple):
    """What an index's header says."""

    dtype: np.dtype
    sequences: int
    document_entries: int  # one more than there are documents

    @property
    def pointers_at(self) -> int:
        return _HEADER.size + 4 * self.sequences

    @property
    def documents_at(self) -> int:
        return self.pointers_at + 8 * self.sequences


class MegatronShard(PackedShard):
    """A `.bin` file whose documents start where its index says, and after any end token within them."""

    states_documents = True
    _index: _Index  # once the layout has been read

    def __init__(self, file: StoredFile, index_file: StoredFile) -> None:
        super().__init__(file)
        self._index_file = index_file

    @property
    def files(self) -> tuple[StoredFile, ...]:
        return self.file, self._index_file

    def _read_layout(self, reading: Reading) -> Layout:
        name = self._index_file.name
        with naming_damage(self._index_file), reading.open(self._index_file) as raw:
            magic, version, code, *counts = _HEADER.unpack(read_exactly(raw, _HEADER.size))
            if (magic, version) != (MAGIC, 1):
                raise ShardFailed(f"{name} is damaged, or isn't the kind of index that Megatron writes today.")
            if code not in _DTYPES:
                raise ShardFailed(f"{name} says that {self.file.name} holds something other than whole numbers.")
            index = _Index(np.dtype(_DTYPES[code]), *counts)
            expected_size = index.documents_at + 8 * index.document_entries
            if self._index_file.size == expected_size + index.sequences:
                raise ShardFailed(f"{name} is of a multimodal data set, and only text's tokens are read.")
            check_size(self._index_file, expected_size, "its header")

            last_length = 0
            last_pointer = 0
            if index.sequences:
                raw.seek(index.pointers_at - 4)
                (last_length,) = struct.unpack("<i", read_exactly(raw, 4))
                raw.seek(index.documents_at - 8)
                (last_pointer,) = struct.unpack("<q", read_exactly(raw, 8))
        check_size(self.file, last_pointer + last_length * index.dtype.itemsize, name)
        self._index = index
        return Layout(index.dtype)

    @contextmanager
    def _stated_starts(self, reading: Reading) -> Iterator[StatedStarts]:
        token_bytes = self._layout(reading).dtype.itemsize
        index = self._index
        # Usually each sequence is a document. So it is here if the writer never ended one.
        has_sentences = index.document_entries not in (0, 1, index.sequences + 1)
        with reading.open(self._index_file) as for_pointers, reading.open(self._index_file) as for_documents:
            pointers = _RisingArray(for_pointers, index.pointers_at, index.sequences, self.file.size)
            documents = _RisingArray(for_documents, index.documents_at, index.document_entries, index.sequences)

            def starts_in(block: range) -> Array:
                with naming_damage(self._index_file):
                    first_sequence, first_bytes = pointers.between(block.start * token_bytes, block.stop * token_bytes)
                    if has_sentences:
                        _, numbers = documents.between(first_sequence, first_sequence + len(first_bytes))
                        first_bytes = first_bytes[numbers - first_sequence]
                return first_bytes // token_bytes

            yield starts_in


class _RisingArray:
    """An array of int64 in a file, which never falls. It is searched once, and then read in order."""

    def __init__(self, raw: IO[bytes], first_byte: int, length: int, max_value: int) -> None:
        self._raw = raw
        self._first_byte = first_byte
        self._length = length
        self._max_value = max_value
        self._values: Array = NO_STARTS  # those that were read and may still be asked for
        self._next: int | None = None  # the index of the entry after them

    def between(self, low: int, high: int) -> tuple[int, Array]:
        """Returns the values from `low` up to `high`, and the first one's index. No call may go back on the last."""
        if self._next is None:
            self._next = self._index_shortly_before(low)
        while self._next < self._length and not (len(self._values) and self._values[-1] >= high):
            block = self._block_at(self._next)
            self._values = np.concatenate([self._values, block])
            self._next += len(block)
            if self._values[0] < 0 or self._values[-1] > self._max_value or np.any(np.diff(self._values) < 0):
                raise OSError("its entries are out of order")
        self._values = self._values[np.searchsorted(self._values, low) :]
        return self._next - len(self._values), self._values[: np.searchsorted(self._values, high)]

    def _block_at(self, index: int) -> Array:
        self._raw.seek(self._first_byte + 8 * index)
        return np.frombuffer(read_exactly(self._raw, 8 * min(_BLOCK_ENTRIES, self._length - index)), "<i8")

    def _index_shortly_before(self, value: int) -> int:
        """Returns an index within a block before the first entry that is at least `value`.

        Each look is a request to a store, so it interpolates. Every third look halves, in case the values are skewed.
        """
        indices = range(self._length)
        values = range(self._max_value)
        looks = count(1)
        while len(indices) > _BLOCK_ENTRIES:
            share = (value - values.start) / max(len(values), 1) if next(looks) % 3 else 0.5
            start = indices.start + int(share * len(indices)) - _BLOCK_ENTRIES // 2
            start = min(max(start, indices.start), indices.stop - _BLOCK_ENTRIES)
            block = self._block_at(start).clip(0, self._max_value)  # a damaged one is refused as it is read in order
            if value <= block[0]:
                indices = range(indices.start, start)
                values = range(values.start, block[0])
            elif value > block[-1]:
                indices = range(start + _BLOCK_ENTRIES, indices.stop)
                values = range(block[-1], values.stop)
            else:
                return start
        return indices.start
