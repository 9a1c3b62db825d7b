"""The kind of shard for MosaicML's MDS format, whose `index.json` describes a folder's shards.

A shard has its number of samples and each one's first byte, then where the last ends, all as uint32, and then the
samples. The whole of it may be compressed.
"""

import hashlib
import io
import struct
from collections.abc import Iterator, Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import IO, Any, NamedTuple

import numpy as np

from sapwood._data.read import mds_samples
from sapwood._data.read.mds_samples import Column
from sapwood._data.read.packed_tokens import check_size, read_exactly
from sapwood._data.read.row_shards import naming_damage, size_of
from sapwood._data.read.shard import BYTES_PER_TOKEN, Chunk, Place, Reading, Shard
from sapwood._data.read.stored_files import StoredFile
from sapwood._data.records import BadRow
from sapwood._errors import ShardFailed, first_line
from sapwood._forest import Array

_CODECS = {"zstd": "zstd", "gz": "gzip", "bz2": "bz2", "br": "brotli"}  # pyarrow's names, by MDS's
_MAX_HASHED_BYTES = 2**27  # twice the usual size of a shard
_SKIPPED_AT_A_TIME = 2**20


class Entry(NamedTuple):
    """What an index says of a shard."""

    columns: tuple[Column, ...]
    samples: int
    sizes: dict[str, int]  # by its name in the index's folder: first of the plain file, then of any compressed one
    hashes: dict[str, str]  # of the plain file, by algorithm
    compression: str  # without its level

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Entry":
        """Returns one of an index's `shards`."""
        fields = zip(stored["column_names"], stored["column_encodings"], stored["column_sizes"], strict=True)
        versions = filter(None, [stored["raw_data"], stored.get("zip_data")])
        return cls(
            columns=tuple(Column(str(name), str(encoding), int(size or 0)) for name, encoding, size in fields),
            samples=int(stored["samples"]),
            sizes={str(version["basename"]): int(version["bytes"]) for version in versions},
            hashes=dict(stored["raw_data"].get("hashes") or {}),
            compression=str(stored.get("compression") or "").partition(":")[0],
        )

    @property
    def plain_size(self) -> int:
        """The shard's size once it is decompressed."""
        return next(iter(self.sizes.values()))


class MdsShard(Shard):
    """An MDS shard. A span has its share of the samples, and a place's offset counts them.

    One that is compressed, or has a hash, is always read from its start, and the hash is checked at its end.
    """

    def __init__(self, file: StoredFile, index_file: StoredFile, entry: Entry) -> None:
        """It raises `ShardFailed` if the file's size isn't the one in the index, or its compression can't be read."""
        super().__init__(file)
        is_compressed = bool(entry.compression) and file.path.endswith(f".{entry.compression}")
        if is_compressed and entry.compression not in _CODECS:
            raise ShardFailed(f"{file.name} is compressed with {entry.compression}. Write it with zstd, or plain.")
        sizes = list(entry.sizes.values())
        check_size(file, sizes[-1] if is_compressed else sizes[0], index_file.name)
        self._index_file = index_file
        self._entry = entry
        self._codec = _CODECS[entry.compression] if is_compressed else None
        self._has_hash = bool(entry.hashes) and (is_compressed or file.size <= _MAX_HASHED_BYTES)
        self.is_divisible = not is_compressed and not self._has_hash
        self.expansion = entry.plain_size / max(file.size, 1)

    @property
    def files(self) -> tuple[StoredFile, ...]:
        return self.file, self._index_file

    def chunks(self, span: range, place: Place, reading: Reading) -> Iterator[Chunk]:
        is_packed = self._is_packed(reading)
        numbers = self._samples_in(span)
        with naming_damage(self.file), reading.open(self.file) as raw:
            content = _Content(raw, self._codec, self._entry.hashes if self._has_hash else {})
            bounds = self._bounds(content, numbers[place.offset :])
            content.skip_to(int(bounds[0]))
            for offset, size in enumerate(map(int, np.diff(bounds)), place.offset + 1):
                line = numbers.start + offset
                rows, text_bytes = self._rows(content.read(size), line, is_packed, reading)
                yield Chunk([(line, row) for row in rows], max(text_bytes, 1), Place(offset, line))
            if numbers.stop == self._entry.samples:
                content.check_end(self._entry.plain_size)

    def bytes_before(self, span: range, place: Place, reading: Reading) -> float:
        with naming_damage(self.file), reading.open(self.file) as raw:
            bounds = self._bounds(_Content(raw, self._codec, {}), self._samples_in(span)[: place.offset])
        table_bytes = 4 * place.offset
        return (int(bounds[-1] - bounds[0]) + table_bytes) / self.expansion

    def _samples_in(self, span: range) -> range:
        """Returns the numbers of a span's samples, from zero. The samples are taken to be evenly spread."""
        samples = self._entry.samples
        return range(samples * span.start // self.file.size, samples * span.stop // self.file.size)

    def _is_packed(self, reading: Reading) -> bool:
        """Returns whether what is to be trained on is the column `tokens`. As in llm-foundry, text comes first."""
        columns = {column.name: column for column in self._entry.columns}
        if "tokens" not in columns or "text" in columns or reading.is_header(list(columns)):
            return False
        if columns["tokens"].encoding == "pkl":
            raise ShardFailed(
                f"{self.file.name} has its tokens in a pickle, which is never loaded, since it could run code. "
                "Write them as an ndarray."
            )
        return columns["tokens"].holds_array

    def _bounds(self, content: "_Content", numbers: range) -> Array:
        """Returns the first byte of each of some samples, and then the end of the last."""
        samples = self._entry.samples
        (stored_samples,) = struct.unpack("<I", content.read(4))
        if stored_samples != samples:
            raise OSError(f"it has {stored_samples:,} samples, and {self._index_file.name} says {samples:,}")
        content.skip_to(4 + 4 * numbers.start)
        bounds = np.frombuffer(content.read(4 * len(numbers) + 4), "<u4").astype(np.int64)
        if bounds[0] < 4 * samples + 8 or bounds[-1] > self._entry.plain_size or np.any(np.diff(bounds) < 0):
            raise OSError("its table of samples is out of order")
        return bounds

    def _rows(self, sample: bytes, line: int, is_packed: bool, reading: Reading) -> tuple[list[Any], int]:
        """Returns a sample's rows, and about how many bytes of text they hold."""
        try:
            cells = mds_samples.cells_of(sample, self._entry.columns)
            if is_packed:
                documents = mds_samples.documents_in(cells, reading.packing)
                return documents, BYTES_PER_TOKEN * sum(len(document.ids) for document in documents)
        except (ValueError, LookupError, struct.error, BadRow) as error:
            raise ShardFailed(f"{self.file.name}, sample {line}, can't be decoded: {first_line(error)}.") from None
        row = mds_samples.row_of(cells, reading.packing.end_token)
        return [row], size_of(row)


class _Content:
    """A shard's plain bytes, which are read forwards only, and are hashed on the way if a hash is known."""

    def __init__(self, raw: IO[bytes], codec: str | None, hashes: dict[str, str]) -> None:
        import pyarrow

        self._file = io.BufferedReader(pyarrow.input_stream(raw, compression=codec)) if codec else raw
        self._hasher, self._expected_hash = _quickest_hash(hashes)
        self._may_seek = not codec and not self._hasher
        self._position = 0

    def read(self, size: int) -> bytes:
        content = read_exactly(self._file, size)
        self._position += size
        if self._hasher:
            self._hasher.update(content)
        return content

    def skip_to(self, position: int) -> None:
        if self._may_seek:
            self._position = self._file.seek(position)
        while self._position < position:
            self.read(min(position - self._position, _SKIPPED_AT_A_TIME))

    def check_end(self, size: int) -> None:
        """Raises `OSError` unless the content ends here, at this size, and has its hash."""
        if self._position != size or self._file.read(1):
            raise OSError("its samples don't end where it does")
        if self._hasher and self._hasher.hexdigest() != self._expected_hash:
            raise OSError("its hash isn't the one in its index")


def _quickest_hash(hashes: dict[str, str]) -> tuple[Any, str]:
    """Returns a new hasher for one of these hashes, and what it should come to. It is None if none can be computed."""
    for algorithm in sorted(hashes, key=lambda name: not name.startswith("xxh")):
        library = import_module("xxhash") if algorithm.startswith("xxh") and find_spec("xxhash") else hashlib
        if algorithm in library.algorithms_available and hasattr(library, algorithm):
            return getattr(library, algorithm)(), hashes[algorithm]
    return None, ""
