"""Defines a batch, one step's examples, and cuts the stored examples' order into batches.

A position is the number of examples that come before some point in that order. A batch depends on the data, the seed
and one position, and never on the hardware.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from sapwood._data.batching.sampler import Entry, MixtureSampler
from sapwood._data.examples import Example
from sapwood._errors import Refused
from sapwood._forest import Array


@dataclass(frozen=True, eq=False)
class Batch:
    """One step's examples. Its sequences are numbered in order, through the examples and through each one's own."""

    step: int  # from 1
    examples: list[Example]
    end: int = 0  # the data position after it
    extras: Mapping[str, Array] = field(default_factory=dict)  # each is [examples], [sequences] or [targets], in order
    temperature: float = 1.0  # that its logits are divided by
    metrics: Mapping[str, float] = field(default_factory=dict)  # about how it was sampled
    is_training: bool = True  # or else it runs without dropout, and is sampled as evaluations are

    @classmethod
    def for_evaluation(cls, examples: list[Example]) -> "Batch":
        """Returns a batch that is only scored. It belongs to no step, so its samples are the same at each."""
        return cls(step=0, examples=examples, is_training=False)

    def with_extras(self, **extras: Array) -> "Batch":
        """Returns a copy of the batch with these extras added."""
        return replace(self, extras={**self.extras, **extras})

    @cached_property
    def tokens(self) -> int:
        """The number of tokens in the batch."""
        return sum(map(len, self.examples))

    @cached_property
    def targets(self) -> int:
        """The number of targets in the batch."""
        return sum(example.targets for example in self.examples)

    @cached_property
    def sequence_targets(self) -> Array:
        """[sequences] The number of targets in each sequence."""
        counts = [is_target.sum() for example in self.examples for _, is_target in example.sequences()]
        return np.array(counts, int)


class BatchSource(Protocol):
    """Gives the batches of the steps after `done`, up to `total`, and the state from which it would go on after any."""

    done: int
    total: int
    runs_ahead: bool  # whether a batch may be fetched before the step before it has been taken

    def __iter__(self) -> Iterator[Batch]: ...

    def is_ready(self, step: int, seconds: float) -> bool:
        """Returns whether a step's batch can be had without waiting for a store, now or within `seconds`."""

    def state_dict(self, after: Batch) -> dict[str, Any]:
        """Returns the state from which to go on after a batch, which is given since the source may have run ahead."""


class StoredBatches:
    """The batches from the token store that follow `done` steps, which ended at `position`."""

    runs_ahead = True

    def __init__(
        self,
        sampler: MixtureSampler,
        examples: int | None,
        tokens: int | None,
        epochs: float,
        steps: int | None,
        done: int = 0,
        position: int = 0,
    ) -> None:
        """A batch's size is either `examples` or `tokens`. For the run's length, `steps` overrides `epochs`."""
        largest = max(dataset.totals.largest for dataset in sampler.datasets)
        if tokens and tokens < largest:
            raise Refused(
                f"batch.tokens={tokens} is less than the longest example's {largest:,} tokens, so some steps would be "
                "empty. Raise it, or lower data.max_length."
            )
        self.sampler = sampler
        self._examples_per_batch = examples or 0
        self._tokens_per_batch = tokens or 0
        self.done = done
        self.position = position
        # `end` is the position after the last step, and `total` is that step's number.
        if steps is None:
            self.end = max(self._position_after_epochs(epochs), position)
            self.total = done + self._steps_until(self.end)
        else:
            self.total = max(steps, done)
            self.end = self._position_after_steps(self.total - done)
        if not self.total:
            raise Refused(f"epochs={epochs:g} is too little for even one example. Raise it, or set steps.")

    @property
    def size(self) -> tuple[int, int]:
        """The examples and the tokens that a batch is asked to have. One of the two is zero."""
        return self._examples_per_batch, self._tokens_per_batch

    def is_ready(self, step: int, seconds: float) -> bool:
        """Returns True, since every example is on the disk."""
        return True

    def state_dict(self, after: Batch) -> dict[str, Any]:
        """Returns the step and the position from which to go on after a batch."""
        return {"step": after.step, "position": after.end}

    def _position_after_epochs(self, epochs: float) -> int:
        """Returns the position after so many epochs, which are counted in tokens if there are several datasets."""
        if len(self.sampler.datasets) == 1:
            num_examples = epochs * len(self.sampler.datasets[0])
            return math.ceil(round(num_examples, 6))
        num_tokens = math.ceil(epochs * self.sampler.tokens_in_a_pass)
        return self.sampler.position_at(num_tokens)

    def _token_span(self, position: int) -> int:
        """Returns which span of `batch.tokens` tokens the example at a position starts in. Each span is one batch."""
        entry = next(self.sampler.from_position(position))
        return entry.start // self._tokens_per_batch

    def _steps_until(self, end: int) -> int:
        """Returns the number of steps from `self.position` to the position `end`."""
        if self._tokens_per_batch and end > self.position:
            return self._token_span(end - 1) - self._token_span(self.position) + 1
        batch_size = self._examples_per_batch or 1
        return -((self.position - end) // batch_size)  # rounded up

    def _position_after_steps(self, num_steps: int) -> int:
        """Returns the position after so many steps from `self.position`."""
        if self._tokens_per_batch and num_steps:
            end_span = self._token_span(self.position) + num_steps
            return self.sampler.position_at(end_span * self._tokens_per_batch)
        return self.position + num_steps * self._examples_per_batch

    def entries(self) -> Iterator[list[Entry]]:
        """Returns an iterator over each step's entries, which say where its examples are. It reads no example."""

        def batch_number(numbered_entry: tuple[int, Entry]) -> int:
            index, entry = numbered_entry
            if self._tokens_per_batch:
                return entry.start // self._tokens_per_batch
            return index // self._examples_per_batch

        entries = itertools.islice(self.sampler.from_position(self.position), self.end - self.position)
        groups = itertools.groupby(enumerate(entries), batch_number)
        return ([entry for _, entry in group] for _, group in groups)

    def __iter__(self) -> Iterator[Batch]:
        position = self.position
        for step, entries in enumerate(self.entries(), self.done + 1):
            position += len(entries)
            yield Batch(step, self.sampler.read(entries), position)
