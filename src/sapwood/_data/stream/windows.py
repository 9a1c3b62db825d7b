"""Makes a corpus's windows ahead of need. A window is a piece of every lane, shuffled.

Each lane is read and tokenized by one rank. The ranks leave their portions of a window in a folder that all of them
see, and the last rank to read the window removes it. Only how far they run ahead depends on timing.
"""

import os
import queue
import shutil
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import NamedTuple

from sapwood import _files
from sapwood._data.batching.sampler import permutation
from sapwood._data.examples import Example
from sapwood._data.read.stored_files import StoredFile, give_up_soon
from sapwood._data.stream import portions
from sapwood._data.stream.lanes import LANES, Cursor, LaneReader, Piece, budgets
from sapwood._data.stream.portions import Outcome, Stretch
from sapwood._data.stream.stream import Stream
from sapwood._data.stream.tokenizing import StreamTokenizer
from sapwood._errors import ShardFailed, first_line
from sapwood._hashing import seed_of

_READING_THREADS = 8
_POLL_SECONDS = 0.02
_MAX_SECONDS_BETWEEN_ATTEMPTS = 5
_ROOM_FOR_A_WINDOW = 1.5  # times the largest so far


class Closed(Exception):
    """Ends a stream's threads when the run is over."""


@dataclass(frozen=True)
class Exchange:
    """Where a run's ranks leave their portions for each other."""

    folder: Path
    rank: int
    ranks: int
    closed: threading.Event = field(default_factory=threading.Event)

    def pause(self, seconds: float = _POLL_SECONDS) -> None:
        """Sleeps, or raises `Closed` as soon as the run is over."""
        if self.closed.wait(seconds):
            raise Closed


class WindowStart(NamedTuple):
    """All that is needed to make a window, and those after it."""

    pass_number: int
    number: int  # within the pass
    cursors: tuple[Cursor, ...]  # each lane's


class Window(NamedTuple):
    """A window's examples in their shuffled order."""

    start: WindowStart
    examples: list[Example]
    notices: dict[str, str]


class _Made(NamedTuple):
    """A window whose portions are all in its folder."""

    start: WindowStart
    folder: Path
    outcomes: dict[int, Outcome]  # by rank


class Windows:
    """One corpus's endless windows, from `start` on, or else from the beginning. Every rank iterates over them."""

    def __init__(
        self,
        stream: Stream,
        index: int,
        seed: int,
        start: WindowStart | None,
        tokenizer: StreamTokenizer,
        exchange: Exchange,
    ) -> None:
        """`index` is the corpus's among the stream's."""
        corpus = stream.corpora[index]
        self._index = index
        self._seed = seed_of(seed, index) if stream.shuffle else None
        self._window_bytes = corpus.window_bytes
        self._cache_bytes = stream.cache_bytes * corpus.window_bytes / sum(c.window_bytes for c in stream.corpora)
        self._lanes = corpus.lanes(LANES if stream.shuffle else 1)
        self._lane_sizes = [sum(span.size for span in lane) for lane in self._lanes]
        self._owners = [lane * exchange.ranks // len(self._lanes) for lane in range(len(self._lanes))]
        self._readings = [replace(source.reading, on_error=self._try_again) for source in stream.sources]
        self._tokenizer = tokenizer
        self._exchange = exchange
        self._made: queue.SimpleQueue[_Made | BaseException] = queue.SimpleQueue()
        self._num_read = 0
        self.start = start or self._start_of_pass(0)
        self.delay = ""  # what holds the next window up, if that is known

    def __iter__(self) -> Iterator[Window]:
        while True:
            made = self._made.get()
            if isinstance(made, BaseException):
                raise made
            yield self._read(made)

    def _start_of_pass(self, number: int) -> WindowStart:
        return WindowStart(number, 0, (Cursor(),) * len(self._lanes))

    def _seed_for(self, *context: object) -> int | None:
        return None if self._seed is None else seed_of(self._seed, *context)

    # Making windows, in a thread of its own

    def make(self) -> None:
        """Makes windows until the run is over or a shard fails, which the reader hears of when it gets that far."""
        try:
            with ThreadPool(_READING_THREADS) as threads:  # which, unlike an executor's, can't hold up the exit
                self._make_all(threads)
        except OSError as error:
            cause = f"Can't keep tokens in {self._exchange.folder}: {error.strerror}. Choose another data.cache."
            self._made.put(RuntimeError(cause))  # the other ranks don't know of it, so it is a crash
        except BaseException as error:
            self._made.put(error)

    def _make_all(self, threads: ThreadPool) -> None:
        start = self.start
        readers = self._readers(start)
        unread: deque[tuple[Path, int]] = deque()  # the folders of windows that some rank still needs, with their bytes
        while True:
            self._wait_for_room(unread)
            folder = self._exchange.folder / f"{self._index}-{start.pass_number}-{start.number}"
            folder.mkdir(exist_ok=True)
            if readers:
                outcome, examples = self._portion(start, readers, threads)
                with _files.drafting_file(_portion_file(folder, self._exchange.rank), durable=False) as draft:
                    portions.write(draft, outcome, examples)
            outcomes = self._gather(folder)
            unread.append((folder, _files.bytes_in(folder)))
            self._made.put(_Made(start, folder, outcomes))

            cursors = tuple(cursor for outcome in outcomes.values() for cursor in outcome.cursors)
            start = WindowStart(start.pass_number, start.number + 1, cursors)
            if not self._live_lanes(start):
                start = self._start_of_pass(start.pass_number + 1)
                readers = self._readers(start)

    def _readers(self, start: WindowStart) -> dict[int, LaneReader]:
        """Returns a reader for each of this rank's lanes."""
        readers = {}
        for lane, spans in enumerate(self._lanes):
            if self._owners[lane] == self._exchange.rank:
                seed = self._seed_for("lane", start.pass_number, lane)
                readers[lane] = LaneReader(spans, seed, start.cursors[lane], self._readings)
        return readers

    def _live_lanes(self, start: WindowStart) -> list[int]:
        return [lane for lane, cursor in enumerate(start.cursors) if cursor.slot < len(self._lanes[lane])]

    def _wait_for_room(self, unread: deque[tuple[Path, int]]) -> None:
        """Waits until the cache has room for another window. The lead grows with the run, to waste little."""
        self._exchange.pause(0)
        while unread:
            sizes = [size for _, size in unread]
            fits = sum(sizes) + _ROOM_FOR_A_WINDOW * max(self._window_bytes, *sizes) <= self._cache_bytes
            oldest, _ = unread[0]
            if oldest.name not in os.listdir(oldest.parent):
                unread.popleft()
            elif fits and len(unread) <= self._num_read:
                return
            else:
                self._exchange.pause()

    def _portion(
        self, start: WindowStart, readers: dict[int, LaneReader], threads: ThreadPool
    ) -> tuple[Outcome, list[Example]]:
        """Reads and tokenizes this rank's pieces of a window."""
        live = self._live_lanes(start)
        lane_budgets = dict(
            zip(live, budgets(self._window_bytes, [self._lane_sizes[lane] for lane in live]), strict=True)
        )

        def read(lane: int) -> Piece:
            return readers[lane].piece(lane_budgets.get(lane, 0))

        outcome = Outcome()
        examples: list[Example] = []
        pieces = threads.imap(read, readers)
        try:
            for lane in readers:
                self.delay = f"{readers[lane].name} is slow to read"
                piece = next(pieces)
                for excerpt in piece.excerpts:
                    new_examples = self._tokenizer.examples(excerpt, outcome.notices)
                    outcome.stretches.append(Stretch(excerpt.span.title, len(new_examples)))
                    examples += new_examples
                outcome.cursors.append(piece.after)
                self._exchange.pause(0)
        except ShardFailed as failure:
            return Outcome(failure=str(failure)), []
        return outcome, examples

    def _try_again(self, file: StoredFile, error: Exception, attempt: int) -> None:
        """Waits for a store for as long as the run lasts."""
        if file.is_local:
            give_up_soon(file, error, attempt)
        self.delay = f"{file.name} can't be read ({first_line(error)[:200]})"
        self._exchange.pause(min(attempt / 2, _MAX_SECONDS_BETWEEN_ATTEMPTS))

    def _gather(self, folder: Path) -> dict[int, Outcome]:
        """Waits for every portion of a window. If a shard failed, every rank raises the same error."""
        outcomes = {}
        for rank in dict.fromkeys(self._owners):
            file = _portion_file(folder, rank)
            while file.name not in os.listdir(folder):  # a listing, since NFS remembers that a name was missing
                self.delay = f"rank {rank} is still reading its shards"
                self._exchange.pause()
            outcomes[rank] = portions.read_outcome(file)
            if failure := outcomes[rank].failure:
                raise ShardFailed(failure)
        return outcomes

    # Reading them

    def _read(self, made: _Made) -> Window:
        """Returns a window, and removes its folder if every other rank has read it too."""
        examples: list[Example] = []
        notices: dict[str, str] = {}
        for rank, outcome in made.outcomes.items():
            examples += portions.read_examples(_portion_file(made.folder, rank), outcome)
            notices = outcome.notices | notices
        self._num_read += 1
        (made.folder / f"read-by-{self._exchange.rank}").touch()
        with suppress(FileNotFoundError):
            if sum(name.startswith("read-by-") for name in os.listdir(made.folder)) == self._exchange.ranks:
                shutil.rmtree(made.folder, ignore_errors=True)
        order = permutation(len(examples), self._seed_for("window", made.start.pass_number, made.start.number))
        return Window(made.start, [examples[index] for index in order], notices)


def _portion_file(folder: Path, rank: int) -> Path:
    return folder / f"portion-{rank}.npz"
