"""Mixes a stream's corpora by their weights, and cuts the result into batches.

A step's examples depend on the data, the seed and the state after the step before, and never on the number of ranks.
"""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, Self

from sapwood._console import duration, warn
from sapwood._data.batching.batches import Batch, StoredBatches
from sapwood._data.examples import Example
from sapwood._data.stream.lanes import Cursor
from sapwood._data.stream.stream import Stream
from sapwood._data.stream.tokenizing import StreamTokenizer
from sapwood._data.stream.windows import Closed, Exchange, Windows, WindowStart

STATE_KEY = "stream"  # in a checkpoint's manifest
_BATCHES_AHEAD = 3
_SECONDS_BEFORE_SAYING = 10
_SECONDS_BETWEEN_SAYING = 300
_SECONDS_TO_END = 5


class _CorpusState(NamedTuple):
    """How far a corpus has been trained on."""

    window: WindowStart
    offset: int  # the window's examples that are done
    owed: float  # the tokens by which it is behind its share


class _State(NamedTuple):
    """The place in the stream after a step."""

    corpora: list[_CorpusState]
    overshoot: int  # the tokens by which the step's last example went past `batch.tokens`

    @classmethod
    def from_json(cls, stored: list[Any]) -> "_State":
        corpora = []
        stored_corpora, overshoot = stored
        for (pass_number, number, cursors), offset, owed in stored_corpora:
            window = WindowStart(pass_number, number, tuple(Cursor(*fields) for fields in cursors))
            corpora.append(_CorpusState(window, offset, owed))
        return cls(corpora, overshoot)


class _Reader:
    """Takes one corpus's examples, one at a time."""

    def __init__(self, windows: Windows, offset: int, owed: float, said: set[str]) -> None:
        """`said` has the keys of the notices that the user has had."""
        self.windows = windows
        self.owed = owed
        self._remaining = iter(windows)
        self._start = windows.start
        self._examples: list[Example] | None = None
        self._offset = offset
        self._said = said

    @property
    def state(self) -> _CorpusState:
        return _CorpusState(self._start, self._offset, self.owed)

    def take(self) -> Example:
        while self._examples is None or self._offset >= len(self._examples):
            if self._examples is not None:
                self._offset = 0
            self._start, self._examples, notices = next(self._remaining)
            for key in notices.keys() - self._said:
                warn(notices[key])
            self._said.update(notices)
        self._offset += 1
        return self._examples[self._offset - 1]


class StreamedBatches:
    """The batches of a stream, which other threads make ahead of need for as long as its `with` block lasts."""

    runs_ahead = True

    def __init__(
        self, stream: Stream, planned: StoredBatches, seed: int, saved: list[Any] | None, exchange: Exchange
    ) -> None:
        """`planned` has the size and the number of the steps. `saved` is the state after those that are done."""
        self.done = planned.done
        self.total = planned.total
        self._planned = planned
        self._stream = stream
        self._exchange = exchange
        state = _State.from_json(saved) if saved else None
        self._overshoot = state.overshoot if state else 0
        tokenizer = StreamTokenizer(stream)
        said: set[str] = set()
        self._readers = []
        for index in range(len(stream.corpora)):
            start, offset, owed = state.corpora[index] if state else (None, 0, 0.0)
            self._readers.append(_Reader(Windows(stream, index, seed, start, tokenizer, exchange), offset, owed, said))
        self._awaited = self._readers[0]

        self._changed = threading.Condition()
        self._made: deque[Batch | BaseException] = deque()
        self._last_made = self.done  # the last step for which `_made` has had a batch; all of them, after an error
        self._states: dict[int, _State] = {}  # by step
        self._waiting_since: float | None = None
        self._next_saying = 0.0
        work = [self._make_batches, *(reader.windows.make for reader in self._readers)]
        self._threads = [threading.Thread(target=function, daemon=True) for function in work]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._exchange.closed.set()
        with self._changed:
            self._changed.notify_all()
        deadline = time.monotonic() + _SECONDS_TO_END  # a store that hangs isn't waited for
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def __iter__(self) -> Iterator[Batch]:
        for _ in range(self.done, self.total):
            with self._changed:
                self._changed.wait_for(lambda: self._made)
                made = self._made.popleft()
                self._changed.notify_all()
            if isinstance(made, BaseException):
                raise made
            self._states.pop(made.step - _BATCHES_AHEAD, None)
            yield made

    def is_ready(self, step: int, seconds: float) -> bool:
        """Returns whether a step's batch is at hand, or comes within `seconds`. It tells the user of a long wait."""
        with self._changed:
            is_ready = self._changed.wait_for(lambda: self._last_made >= min(step, self.total), seconds)
        now = time.monotonic()
        if is_ready:
            self._waiting_since = None
        elif self._waiting_since is None:
            self._waiting_since = now
            self._next_saying = now + _SECONDS_BEFORE_SAYING
        elif now > self._next_saying:
            waited = duration(now - self._waiting_since)
            warn(f"the run has waited {waited} for data, and goes on waiting: {self._awaited.windows.delay}.")
            self._next_saying = now + _SECONDS_BETWEEN_SAYING
        return is_ready

    def state_dict(self, after: Batch) -> dict[str, Any]:
        """Returns the state from which to go on after a batch."""
        return self._planned.state_dict(after) | {STATE_KEY: self._states[after.step]}

    def _make_batches(self) -> None:
        position = self._planned.position
        try:
            for step in range(self.done + 1, self.total + 1):
                examples = self._examples_of(step)
                position += len(examples)
                self._states[step] = _State([reader.state for reader in self._readers], self._overshoot)
                self._hand_over(Batch(step, examples, position), step)
        except BaseException as error:
            with suppress(Closed):
                self._hand_over(error, self.total)

    def _hand_over(self, made: Batch | BaseException, step: int) -> None:
        with self._changed:
            self._made.append(made)
            self._last_made = step
            self._changed.notify_all()
            self._changed.wait_for(lambda: len(self._made) < _BATCHES_AHEAD or self._exchange.closed.is_set())
        self._exchange.pause(0)

    def _examples_of(self, step: int) -> list[Example]:
        """Returns a step's examples. Each comes from the corpus that is furthest behind its share of the tokens."""
        fraction = (step - 1) / self.total
        weights = [source.settings.weight_at(fraction) for source in self._stream.sources[: len(self._readers)]]
        shares = {
            reader: weight / sum(weights) for reader, weight in zip(self._readers, weights, strict=True) if weight
        }
        num_examples, num_tokens = self._planned.size
        tokens = self._overshoot
        examples: list[Example] = []
        while not examples or len(examples) < num_examples or tokens < num_tokens:
            self._awaited = max(shares, key=lambda reader: reader.owed)
            example = self._awaited.take()
            examples.append(example)
            length = len(example)
            tokens += length
            self._awaited.owed -= length
            for reader, share in shares.items():
                reader.owed += share * length
        self._overshoot = min(tokens - num_tokens, num_tokens)
        return examples
