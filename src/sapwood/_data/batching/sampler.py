"""Defines the endless order of examples, as a pure function of the seed and a position in it.

A position is the number of examples that come before some point in the order. A pass is one epoch of one dataset. A
stripe is a group of a dataset's rows that is small enough to shuffle in memory.
"""

import heapq
import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sapwood._data.batching.shares import Phase, Share
from sapwood._data.examples import Example
from sapwood._data.store.dataset import TokenDataset
from sapwood._forest import Array, mix
from sapwood._hashing import seed_of

_ROWS_ON_AN_IMAGE = 8  # the most rows about one image that are put together


class Entry(NamedTuple):
    """Where an example is stored, and where it comes in the order."""

    dataset: int
    row: int
    start: int  # the tokens before it in that order
    tokens: int


def permutation(count: int, seed: int | None) -> Array:
    """Returns an order of `count` items that depends on the seed alone, or their own order if there is no seed."""
    if seed is None:
        return np.arange(count)
    return np.argsort(mix(np.arange(count, dtype=np.uint64) + np.uint64(seed)))


class _Passes:
    """The order of one dataset, pass after pass. Each pass shuffles the stripes, and the rows within each stripe."""

    def __init__(self, dataset: TokenDataset, seed: int | None) -> None:
        self.dataset = dataset
        self.seed = seed
        self._pass_layout = lru_cache(2)(self._lay_out_pass)
        self._stripe_layout = lru_cache(2)(self._lay_out_stripe)

    def _permutation(self, count: int, *context: int) -> Array:
        """Returns an order of `count` items that depends on the seed and `context`, or their own if there's no seed."""
        return permutation(count, None if self.seed is None else seed_of(self.seed, *context))

    def _lay_out_pass(self, pass_number: int) -> tuple[Array, Array, Array]:
        """Returns a pass's stripes in order, and the examples and the tokens before each and after the last."""
        totals = self.dataset.totals
        order = self._permutation(self.dataset.stripes, pass_number)
        examples_before = pass_number * totals.examples + np.cumsum([0, *np.take(totals.stripe_examples, order)])
        tokens_before = pass_number * totals.tokens + np.cumsum([0, *np.take(totals.stripe_tokens, order)])
        return order, examples_before, tokens_before

    def _lay_out_stripe(self, pass_number: int, slot: int) -> tuple[Array, Array]:
        """Returns the rows of a pass's `slot`-th stripe in order, and the tokens before each and after the last."""
        stripes, _, tokens_before = self._pass_layout(pass_number)
        rows, lengths = self.dataset.stripe(int(stripes[slot]))
        order = self._permutation(len(rows), pass_number, slot)
        if self.seed is not None and self.dataset.images.examples and len(rows):
            image_keys = self.dataset.image_entries(rows[order])["first"]
            order = order[_order_by_shared_image(image_keys)]
        starts = tokens_before[slot] + np.concatenate([[0], np.cumsum(lengths[order])])
        return rows[order], starts

    def count_before(self, token: int) -> tuple[int, int]:
        """Returns how many examples start before this token, and how many tokens they have."""
        pass_number = token // self.dataset.totals.tokens
        _, examples_before, tokens_before = self._pass_layout(pass_number)
        slot = bisect_right(tokens_before, token) - 1
        _, starts = self._stripe_layout(pass_number, slot)
        index = int(np.searchsorted(starts, token))
        return int(examples_before[slot]) + index, int(starts[index])

    def from_position(self, position: int) -> Iterator[tuple[int, int, int]]:
        """Yields the first token, the row and the length of each example from a position on, without end."""
        while True:
            pass_number = position // len(self.dataset)
            _, examples_before, _ = self._pass_layout(pass_number)
            slot = bisect_right(examples_before, position) - 1
            rows, starts = self._stripe_layout(pass_number, slot)
            index = position - int(examples_before[slot])
            lengths = np.diff(starts)
            yield from zip(starts[index:-1].tolist(), rows[index:].tolist(), lengths[index:].tolist(), strict=True)
            position = int(examples_before[slot + 1])


def _order_by_shared_image(keys: Array) -> Array:
    """Returns an order in which a few rows about one image follow the first of them, so that a step computes it once.

    `keys` has the key of each row's first image, which is zero for a row without images.
    """
    by_image = np.argsort(keys, kind="stable")
    sorted_keys = keys[by_image]
    indices = np.arange(len(keys))
    earlier_with_same_key = indices - np.searchsorted(sorted_keys, sorted_keys)
    distance_to_leader = np.where(sorted_keys > 0, earlier_with_same_key % _ROWS_ON_AN_IMAGE, 0)
    leaders = by_image[indices - distance_to_leader]  # the first row of each row's few
    return by_image[np.argsort(mix(leaders.astype(np.uint64)), kind="stable")]


class MixtureSampler:
    """The order of several datasets, merged so that each has its share of the tokens.

    An example is due at the time when its dataset, flowing at its share, has given all the tokens before it. Both the
    examples and the tokens due before any time can be counted without walking there, so any position is a bisection.
    """

    def __init__(self, datasets: Sequence[TokenDataset], phases: Sequence[Phase], seed: int | None) -> None:
        """With no seed, each dataset is in file order."""
        self.datasets = datasets
        self._passes = []
        for number, dataset in enumerate(datasets):
            dataset_seed = None if seed is None else seed_of(seed, number)
            self._passes.append(_Passes(dataset, dataset_seed))
        self._shares = [Share(phases, dataset) for dataset in range(len(datasets))]

    @property
    def tokens_in_a_pass(self) -> int:
        """The number of tokens in all the datasets."""
        return sum(dataset.totals.tokens for dataset in self.datasets)

    def _due_before(self, time: int) -> list[tuple[int, int]]:
        """Returns for each dataset how many examples are due before a time, and how many tokens they have."""
        due = []
        for passes, share in zip(self._passes, self._shares, strict=True):
            due.append(passes.count_before(math.ceil(share.tokens_at(time))))
        return due

    def _seek(self, is_past: Callable[[int, int], bool]) -> Iterator[tuple[int, Entry]]:
        """Yields positions and entries, from the last time at which the examples and tokens due aren't past a goal.

        `is_past` takes a number of examples and a number of tokens, and says whether they are past the goal.
        """

        def is_too_late(time: int) -> bool:
            examples, tokens = _sum_over_datasets(self._due_before(time))
            return is_past(examples, tokens)

        too_late = 1
        while not is_too_late(too_late):
            too_late *= 2
        start_time = bisect_right(range(too_late), False, lo=too_late // 2, key=is_too_late) - 1
        due = self._due_before(start_time)

        def with_due_times(dataset: int) -> Iterator[tuple[float, int, int, int, int]]:
            """Yields a dataset's examples as tuples that sort by the time at which they are due."""
            share = self._shares[dataset]
            first_position, _ = due[dataset]
            for start, row, tokens in self._passes[dataset].from_position(first_position):
                yield share.time_of(start), dataset, start, row, tokens

        position, start = _sum_over_datasets(due)
        streams = [with_due_times(dataset) for dataset in range(len(self.datasets))]
        for _, dataset, _, row, tokens in heapq.merge(*streams):
            yield position, Entry(dataset, row, start, tokens)
            position += 1
            start += tokens

    def from_position(self, position: int) -> Iterator[Entry]:
        """Returns an endless iterator over the entries from a position on."""
        entries = self._seek(lambda examples, _: examples > position)
        return (entry for entry_position, entry in entries if entry_position >= position)

    def position_at(self, token: int) -> int:
        """Returns how many examples start before this token."""
        entries = self._seek(lambda _, tokens: tokens > token)
        return next(position for position, entry in entries if entry.start >= token)

    def tokens_by_dataset(self, position: int) -> list[float]:
        """Returns about how many tokens each dataset has given before a position."""
        start = next(self.from_position(position)).start
        return [float(share.tokens_at(start)) for share in self._shares]

    def read(self, entries: Sequence[Entry]) -> list[Example]:
        """Returns the examples of some entries, in the same order. Each dataset is read once."""
        examples_by_dataset = []
        for number, dataset in enumerate(self.datasets):
            rows = [entry.row for entry in entries if entry.dataset == number]
            examples_by_dataset.append(iter(dataset.read(rows)))
        return [next(examples_by_dataset[entry.dataset]) for entry in entries]


def _sum_over_datasets(counts: list[tuple[int, int]]) -> tuple[int, int]:
    """Returns the total examples and the total tokens, given both for each dataset."""
    examples, tokens = zip(*counts, strict=True)
    return sum(examples), sum(tokens)
