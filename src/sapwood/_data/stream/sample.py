"""Takes a sample of a streamed source. The checks, the plan and the estimates of its size all work from that.

The sample is the first piece of each lane, unshuffled. It depends on the listing alone, and not on the seed, so that
every command holds out the same rows.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from sapwood import _files
from sapwood._data.read.containers import Row
from sapwood._data.read.headers import IsHeader
from sapwood._data.read.shard import Place, Reading, Shard
from sapwood._data.read.sources import Part
from sapwood._data.stream.lanes import LANES, Corpus, Cursor, LaneReader, Span, budgets
from sapwood._hashing import digest

_VERSION = 1  # raise it whenever the same listing would give another sample
_SPANS_OF_A_LANE = 8  # at most, since each becomes a token store
_MIN_BYTES = 2**16
_THREADS = 8


class Sample(NamedTuple):
    """Some of a source's rows."""

    parts: list[Part]
    share: float  # of the source's bytes


class _Extent(NamedTuple):
    """How much of a span is in the sample. It is cached, so that a second command reads no shard."""

    span: int  # its index in the source
    end: int  # the offset of the place after the last row
    stored_bytes: float


def sample_of(shards: Sequence[Shard], reading: Reading, num_sources: int, cache: Path) -> Sample:
    """Returns the sample of one of `num_sources` sources, which together take about as much as one window."""
    corpus = Corpus([(0, shard) for shard in shards])
    size = max(corpus.window_bytes // num_sources, _MIN_BYTES)
    listing = [(file.name, file.size, file.tag, file.modified) for shard in shards for file in shard.files]
    key = digest(_VERSION, listing, size, reading.packing)
    file = cache / "samples" / f"{key}.json"
    file.parent.mkdir(parents=True, exist_ok=True)
    rows_by_span: dict[int, list[Row]] = {}
    with FileLock(file.with_suffix(".lock")):
        if not file.exists():
            read = _read(corpus, reading, size)
            rows_by_span = {extent.span: rows for extent, rows in read}
            _files.write_json(file, [extent for extent, _ in read])
    extents = [_Extent(*fields) for fields in _files.read_json(file)]

    def rows_of(extent: _Extent, _: IsHeader, advance: Callable[[int], None]) -> Iterator[Row]:
        if extent.span in rows_by_span:
            return iter(rows_by_span[extent.span])
        span = corpus.spans[extent.span]
        chunks = span.shard.chunks(span.bytes, Place(), reading)
        return (
            row for chunk in takewhile(lambda chunk: chunk.after.offset <= extent.end, chunks) for row in chunk.rows
        )

    parts = [
        Part(corpus.spans[extent.span].title, (key, extent.span), 1, partial(rows_of, extent)) for extent in extents
    ]
    total_bytes = sum(shard.file.size for shard in shards)
    return Sample(parts, sum(extent.stored_bytes for extent in extents) / max(total_bytes, 1))


def _read(corpus: Corpus, reading: Reading, size: int) -> list[tuple[_Extent, list[Row]]]:
    """Returns about `size` bytes of rows, from the start of every lane."""
    lanes = corpus.lanes(LANES)
    indices = {span: index for index, span in enumerate(corpus.spans)}

    def read_lane(spans: list[Span], budget: int) -> list[tuple[_Extent, list[Row]]]:
        piece = LaneReader(spans[:_SPANS_OF_A_LANE], None, Cursor(), [reading]).piece(budget)
        return [
            (_Extent(indices[span], after.offset, span.shard.bytes_before(span.bytes, after, reading)), rows)
            for span, rows, after in piece.excerpts
        ]

    lane_budgets = budgets(size, [sum(span.size for span in lane) for lane in lanes])
    with ThreadPoolExecutor(_THREADS) as threads:
        return [read for of_lane in threads.map(read_lane, lanes, lane_budgets) for read in of_lane]
