"""The kinds of shard for files of rows and text: JSON Lines, Parquet, and any other container as a whole."""

import io
import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from sapwood._data.read import containers, documents
from sapwood._data.read.containers import Row
from sapwood._data.read.shard import BYTES_PER_TOKEN, Chunk, Place, Reading, Shard
from sapwood._data.read.stored_files import StoredFile
from sapwood._data.records import MAX_ROW_CHARACTERS, Text
from sapwood._errors import Refused, ShardFailed, first_line

_MAX_LINE_BYTES = 4 * (MAX_ROW_CHARACTERS + 2)
_USUAL_COMPRESSION = 3.0
_PROBED_BYTES = 2**20
_MAX_CHUNK_CHARACTERS = 2**20  # of one document


def shard_of_rows(file: StoredFile) -> Shard:
    """Returns the shard that reads a file, by its suffix."""
    suffix = containers.suffix_of(file.path)
    if suffix == ".parquet":
        return ParquetShard(file)
    if suffix in (".jsonl", ".ndjson"):
        return LinesShard(file)
    if suffix == ".json":
        return JsonShard(file)
    return WholeShard(file)


@contextmanager
def naming_damage(file: StoredFile) -> Iterator[None]:
    """Turns the error of a library that can't decode a file into a `ShardFailed` that names the file."""
    import pyarrow

    try:
        yield
    except Refused as refusal:
        raise ShardFailed(str(refusal)) from None
    except (OSError, pyarrow.ArrowException) as error:
        raise ShardFailed(f"{file.name} is damaged: {first_line(error)}") from None


def size_of(value: Any) -> int:
    """Returns about how many bytes of text a row holds. A number in it counts as a token."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, Text):
        return len(value.text)
    if isinstance(value, dict):
        return sum(map(size_of, value.values()))
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return sum(map(size_of, value))
    return BYTES_PER_TOKEN * (len(value) if isinstance(value, list) else 1)


class WholeShard(Shard):
    """Any container, which is always read from its start. A place's offset counts the rows and pieces of text."""

    def __init__(self, file: StoredFile) -> None:
        super().__init__(file)
        self._is_compressed = containers.is_compressed(file.path)
        self.expansion = documents.EXPANSIONS.get(containers.suffix_of(file.path), 1.0)
        if self._is_compressed:
            self.expansion *= _USUAL_COMPRESSION

    def chunks(self, span: range, place: Place, reading: Reading) -> Iterator[Chunk]:
        with naming_damage(self.file), reading.open(self.file) as raw:
            yield from self._chunks_in(raw, place, reading)

    def _chunks_in(self, raw: IO[bytes], place: Place, reading: Reading) -> Iterator[Chunk]:
        rows = containers.rows_in(raw, self.file.name, reading.is_header)
        waiting: list[Row] = []
        size = 0
        for offset, (line, row) in itertools.islice(enumerate(rows, 1), place.offset, None):
            waiting.append((line, row))
            size += size_of(row)
            if isinstance(row, Text) and not row.last:
                if size < _MAX_CHUNK_CHARACTERS:
                    continue
                waiting.append((line, Text("", first=False)))  # ends the last window, with no end token
            yield Chunk(waiting, max(size, 1), Place(offset, line))
            waiting = []
            size = 0

    def bytes_before(self, span: range, place: Place, reading: Reading) -> float:
        size_before = 0
        for chunk in self.chunks(span, Place(), reading):
            if chunk.after.offset > place.offset:
                break
            size_before += chunk.size
        else:
            return self.file.size
        if containers.suffix_of(self.file.path) in documents.SUFFIXES:  # whose head can't be read alone
            return min(size_before / self.expansion, self.file.size)
        head = self._head(reading)
        size_of_head = 0
        with suppress(ShardFailed), naming_damage(self.file):  # it fails where the head is cut off
            for _, row in containers.rows_in(io.BytesIO(head), self.file.name, reading.is_header):
                size_of_head += size_of(row)
        expansion = size_of_head / len(head) or self.expansion
        return min(size_before / expansion, self.file.size)

    def _head(self, reading: Reading) -> bytes:
        """Returns the file's first bytes as they are stored, from which to see how much it expands."""
        with reading.open(self.file) as raw:
            return raw.read(_PROBED_BYTES)


class LinesShard(WholeShard):
    """JSON Lines. A span has the lines that start in it, and a place's offset counts bytes after decompressing."""

    def __init__(self, file: StoredFile) -> None:
        super().__init__(file)
        self.is_divisible = not self._is_compressed

    def title(self, span: range) -> str:
        return f"{self.file.name} from byte {span.start:,}" if span.start else self.file.name

    def chunks(self, span: range, place: Place, reading: Reading) -> Iterator[Chunk]:
        with naming_damage(self.file), reading.open(self.file) as raw:
            file, offset = self._from_place(raw, span, place)
            line = place.line
            while offset < len(span) or self._is_compressed:
                text, length = _read_line(file)
                if not length:
                    return
                offset += length
                line += 1
                rows = containers.json_line_rows(line, text.decode(errors="surrogateescape"))
                yield Chunk(rows, len(text), Place(offset, line))

    def _from_place(self, raw: IO[bytes], span: range, place: Place) -> tuple[IO[bytes], int]:
        """Returns the decompressed file at the start of the next line, and that line's offset."""
        if self._is_compressed:
            file = containers.decompressed(raw, Path(self.file.path))
            for start in range(0, place.offset, _PROBED_BYTES):
                file.read(min(place.offset - start, _PROBED_BYTES))
            return file, place.offset
        if place.offset or not span.start:
            raw.seek(span.start + place.offset)
            return raw, place.offset
        raw.seek(span.start - 1)
        _, length = _read_line(raw)  # which ends the last line of the span before
        return raw, length - 1

    def bytes_before(self, span: range, place: Place, reading: Reading) -> float:
        if self._is_compressed:
            head = self._head(reading)
            file = containers.decompressed(io.BytesIO(head), Path(self.file.path))
            size_of_head = 0
            with suppress(OSError):  # which it raises where the head is cut off
                while block := file.read(2**12):
                    size_of_head += len(block)
            return min(place.offset * len(head) / max(size_of_head, 1), self.file.size)
        with reading.open(self.file) as raw:
            _, first_offset = self._from_place(raw, span, Place())
        return place.offset - first_offset


def _read_line(file: IO[bytes]) -> tuple[bytes, int]:
    """Returns the next line and its length. Only the start is kept of one that is far too long for a row."""
    line = rest = file.readline(_MAX_LINE_BYTES)
    length = len(line)
    while rest and not rest.endswith(b"\n"):
        rest = file.readline(_MAX_LINE_BYTES)
        length += len(rest)
    return line, length


class JsonShard(LinesShard):
    """A `.json` file. It may hold lines, as C4's do, or an array, and only its first characters tell."""

    def __init__(self, file: StoredFile) -> None:
        super().__init__(file)
        self.is_divisible = False

    def chunks(self, span: range, place: Place, reading: Reading) -> Iterator[Chunk]:
        return self._kind(reading).chunks(span, place, reading)

    def bytes_before(self, span: range, place: Place, reading: Reading) -> float:
        return self._kind(reading).bytes_before(span, place, reading)

    def _kind(self, reading: Reading) -> Shard:
        with naming_damage(self.file), reading.open(self.file) as raw:
            head = containers.decompressed(raw, Path(self.file.path)).read(2**12)
        has_lines = containers.are_json_lines(head.decode("utf-8-sig", errors="ignore"))
        return LinesShard(self.file) if has_lines else WholeShard(self.file)


class ParquetShard(Shard):
    """Parquet. A span has the row groups that start in it, and a place's offset counts its rows."""

    is_divisible = True
    expansion = 2.0

    def chunks(self, span: range, place: Place, reading: Reading) -> Iterator[Chunk]:
        with naming_damage(self.file), reading.open(self.file) as raw:
            parquet = containers.open_parquet(raw)
            first_row = None
            for group, numbers in self._row_groups(parquet.metadata, span):
                first_row = first_row or numbers.start
                num_skipped = max(first_row + place.offset - numbers.start, 0)
                if num_skipped >= len(numbers):
                    continue
                batches = parquet.iter_batches(batch_size=64, row_groups=[group], use_threads=False)
                for number, row in containers.arrow_rows(batches, numbers.start, num_skipped):
                    yield Chunk([(number, row)], max(size_of(row), 1), Place(number - first_row + 1, number))

    def _row_groups(self, metadata: Any, span: range) -> Iterator[tuple[int, range]]:
        """Yields a span's row groups, each with its rows' numbers. The rows are taken to be evenly spread."""
        rows_before = 0
        for group in range(metadata.num_row_groups):
            num_rows = metadata.row_group(group).num_rows
            if num_rows and self.file.size * rows_before // metadata.num_rows in span:
                yield group, range(rows_before + 1, rows_before + num_rows + 1)
            rows_before += num_rows

    def bytes_before(self, span: range, place: Place, reading: Reading) -> float:
        with naming_damage(self.file), reading.open(self.file) as raw:
            num_rows = containers.open_parquet(raw).metadata.num_rows
        return float(self.file.size * place.offset / max(num_rows, 1))
