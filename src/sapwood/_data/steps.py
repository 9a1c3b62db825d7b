"""Steps: the stream cut into batches. They depend on the data, the seed and one position, never on the hardware."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from sapwood._data.examples import Example
from sapwood._data.order import Stream
from sapwood._errors import Refused


@dataclass(frozen=True, eq=False)
class Step:
    number: int  # from 1
    examples: list[Example]
    end: int = 0  # the position in the stream after it

    @cached_property
    def tokens(self) -> int:
        return sum(map(len, self.examples))

    @cached_property
    def targets(self) -> int:
        return sum(example.targets for example in self.examples)


class Steps:
    """The steps that follow `done` steps, which ended at `position`."""

    def __init__(
        self,
        stream: Stream,
        examples: int | None,
        tokens: int | None,
        epochs: float,
        steps: int | None,
        done: int = 0,
        position: int = 0,
    ) -> None:
        """Give one of `examples` and `tokens`. `steps` wins over `epochs`."""
        largest = max(pool.totals.largest for pool in stream.pools)
        if tokens and tokens < largest:
            raise Refused(
                f"batch.tokens={tokens} is less than the longest example's {largest:,} tokens, so some steps would be "
                "empty. Raise it, or lower data.max_length."
            )
        self.stream, self._examples, self._tokens = stream, examples or 0, tokens or 0
        self.done, self.position = done, position
        if steps is None:
            self.end = max(self._position_after(epochs), position)
            self.total = done + self._steps_until(self.end)
        else:
            self.total = max(steps, done)
            self.end = self._end_of(self.total - done)

    def _position_after(self, epochs: float) -> int:
        if len(self.stream.pools) == 1:
            return math.ceil(round(epochs * len(self.stream.pools[0]), 6))
        return self.stream.position_at(math.ceil(epochs * self.stream.tokens_in_a_pass))

    def _span(self, position: int) -> int:
        """Which span of `batch.tokens` tokens the example at this position starts in."""
        return next(self.stream.from_position(position)).start // self._tokens

    def _steps_until(self, end: int) -> int:
        if self._tokens and end > self.position:
            return self._span(end - 1) - self._span(self.position) + 1
        return -((self.position - end) // (self._examples or 1))

    def _end_of(self, count: int) -> int:
        if self._tokens and count:
            return self.stream.position_at((self._span(self.position) + count) * self._tokens)
        return self.position + count * self._examples

    def __iter__(self) -> Iterator[Step]:
        entries = enumerate(itertools.islice(self.stream.from_position(self.position), self.end - self.position))
        groups = itertools.groupby(
            entries, lambda item: item[1].start // self._tokens if self._tokens else item[0] // self._examples
        )
        position = self.position
        for number, (_, group) in enumerate(groups, self.done + 1):
            examples = self.stream.read([entry for _, entry in group])
            position += len(examples)
            yield Step(number, examples, position)
