"""Divides a corpus into lanes, and reads a lane piece by piece.

A span is a shard, or a range of a large one. The listing is cut into lanes of about equal size, each a run of
neighbouring spans, which a pass goes through in a shuffled order. A window takes a piece from every lane, so each part
of a corpus that is sorted by source has its share of every window.

All of this is a function of the listing and the seed. Runs store their cursors, so none of it may ever change.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from sapwood._data.batching.sampler import permutation
from sapwood._data.read.containers import Row
from sapwood._data.read.shard import Chunk, Place, Reading, Shard

LANES = 32
_SPANS_IN_A_CORPUS = 256  # at least, if its shards can be divided
_SPAN_BYTES = range(2**12, 2**26)
_WINDOWS_IN_A_CORPUS = 64  # at least, unless it is tiny
_WINDOW_BYTES = range(2**16, 2**22)


class Span(NamedTuple):
    """A range of a shard's bytes."""

    source: int  # the index in `data.train`
    shard: Shard
    bytes: range

    @property
    def size(self) -> int:
        """A guess at the size of its rows."""
        return max(round(len(self.bytes) * self.shard.expansion), 1)

    @property
    def title(self) -> str:
        """The name under which the lines of its rows are shown."""
        return self.shard.title(self.bytes)


class Cursor(NamedTuple):
    """How far a lane has been read in a pass."""

    slot: int = 0  # the spans that are done
    offset: int = 0  # this and the next are the `Place` in the span that is being read
    line: int = 0
    overdraft: int = 0  # how much more it has given than it was asked for, since a row can't be divided


class Excerpt(NamedTuple):
    """Rows that follow each other in a span."""

    span: Span
    rows: list[Row]
    after: Place


class Piece(NamedTuple):
    """What a lane gives to one window."""

    excerpts: list[Excerpt]
    after: Cursor


@dataclass(frozen=True)
class Corpus:
    """Shards that are read as one: those of a source with a weight, or those of all sources if none has."""

    shards: Sequence[tuple[int, Shard]]  # each with its source's index in `data.train`

    @cached_property
    def size(self) -> int:
        """A guess at the size of its rows, in bytes of text."""
        return round(sum(shard.file.size * shard.expansion for _, shard in self.shards))

    @property
    def window_bytes(self) -> int:
        """The size of the rows in one window."""
        return _within(_WINDOW_BYTES, self.size // _WINDOWS_IN_A_CORPUS)

    @cached_property
    def spans(self) -> list[Span]:
        """All the spans, in the order of the listing."""
        span_bytes = _within(_SPAN_BYTES, self.size // _SPANS_IN_A_CORPUS)
        spans = []
        for source, shard in self.shards:
            size = shard.file.size
            step = span_bytes if shard.is_divisible else max(size, 1)
            spans += [Span(source, shard, range(start, min(start + step, size))) for start in range(0, size, step)]
        return spans

    def lanes(self, num_lanes: int) -> list[list[Span]]:
        """Returns up to `num_lanes` lanes. A span is in the lane in which its middle falls."""
        total = sum(span.size for span in self.spans)
        before = 0
        numbered = []
        for span in self.spans:
            numbered.append(((before + span.size // 2) * num_lanes // total, span))
            before += span.size
        return [[span for _, span in lane] for _, lane in groupby(numbered, key=lambda pair: pair[0])]


def _within(limits: range, value: int) -> int:
    return min(max(value, limits.start), limits.stop)


def budgets(window_bytes: int, lane_sizes: Sequence[int]) -> list[int]:
    """Returns how much each lane gives to a window, so that all of them end together."""
    total = sum(lane_sizes)
    return [-(-window_bytes * size // total) for size in lane_sizes]  # rounded up


class LaneReader:
    """Reads one pass through a lane from a cursor on, and keeps its shard open from piece to piece."""

    def __init__(self, spans: Sequence[Span], seed: int | None, cursor: Cursor, readings: Sequence[Reading]) -> None:
        """With no seed, the spans keep their order. `readings` has each source's."""
        self._spans = [spans[index] for index in permutation(len(spans), seed)]
        self._cursor = cursor
        self._readings = readings
        self._chunks: Iterator[Chunk] | None = None

    @property
    def name(self) -> str:
        """The name of the shard that the next piece starts in, or of the last."""
        return self._spans[min(self._cursor.slot, len(self._spans) - 1)].shard.file.name

    def piece(self, budget: int) -> Piece:
        """Returns the next rows, up to and including the one that uses up `budget`."""
        slot, offset, line, overdraft = self._cursor
        place = Place(offset, line)
        left = budget - overdraft
        excerpts = []
        while left > 0 and slot < len(self._spans):
            span = self._spans[slot]
            self._chunks = self._chunks or span.shard.chunks(span.bytes, place, self._readings[span.source])
            rows: list[Row] = []
            for chunk in self._chunks:
                rows += chunk.rows
                place = chunk.after
                left -= chunk.size
                if left <= 0:
                    break
            if rows:
                excerpts.append(Excerpt(span, rows, place))
            if left > 0:
                slot += 1
                place = Place()
                self._chunks = None
        self._cursor = Cursor(slot, *place, overdraft=max(-left, 0))
        return Piece(excerpts, self._cursor)
