"""The examples of several stores as one set, with the totals that ordering them needs."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property

import numpy as np

from sapwood import _files
from sapwood._data.examples import Example
from sapwood._data.store import Store
from sapwood._forest import Array
from sapwood._hashing import digest

STRIPE = 2**16
_CHUNK = 2**20
_ALL_DIGESTS = range(2**64)


@dataclass(frozen=True)
class Totals:
    """Counts over a dataset. They are kept as JSON under these names."""

    examples: int
    tokens: int
    targets: int
    pairs: int
    longest: int  # the most tokens that must share a forest
    largest: int  # the most tokens in an example
    stripe_examples: list[int]
    stripe_tokens: list[int]


@dataclass(frozen=True)
class TokenDataset:
    """Tokenized examples, read in stripes of at most `STRIPE` rows so that memory doesn't grow with the corpus.

    Interleaved stripes each take every nth row, and so are samples of the whole. The others are runs in file order.
    """

    stores: Sequence[Store]
    interleaved: bool = False
    digests: range = _ALL_DIGESTS  # only the examples whose digest is in this range

    @cached_property
    def _starts(self) -> Array:
        return np.cumsum([0, *(store.examples for store in self.stores)])

    @property
    def stripes(self) -> int:
        return -(-int(self._starts[-1]) // STRIPE)

    @property
    def fingerprint(self) -> str:
        return digest([store.fingerprint for store in self.stores], self.digests)

    def __len__(self) -> int:
        return self.totals.examples

    @cached_property
    def totals(self) -> Totals:
        if self.stripes <= 1:
            return self._count()
        kept = self.stores[0].folder.with_name(f"{digest(self.fingerprint, self.interleaved, STRIPE)}.json")
        if not kept.exists():
            _files.write_json(kept, asdict(self._count()))
        return Totals(**_files.read_json(kept))

    def _count(self) -> Totals:
        examples, tokens = np.zeros((2, self.stripes), np.int64)
        targets = pairs = longest = largest = 0
        for rows, entries in self.chunks():
            stripe = rows % self.stripes if self.interleaved else rows // STRIPE
            np.add.at(examples, stripe, 1)
            np.add.at(tokens, stripe, entries["tokens"].astype(np.int64))
            targets, pairs = targets + int(entries["targets"].sum()), pairs + int(entries["is_pair"].sum())
            longest = max(longest, int(entries["longest"].max(initial=0)))
            largest = max(largest, int(entries["tokens"].max(initial=0)))
        sums = int(examples.sum()), int(tokens.sum()), targets, pairs, longest, largest
        return Totals(*sums, examples.tolist(), tokens.tolist())

    def chunks(self) -> Iterator[tuple[Array, Array]]:
        """The rows and their index entries, in file order, some at a time."""
        for store, first in zip(self.stores, self._starts, strict=False):
            for start in range(0, store.examples, _CHUNK):
                entries = store.index()[start : start + _CHUNK]
                kept = self._kept(entries)
                yield first + start + kept, entries[kept]

    def stripe(self, number: int) -> tuple[Array, Array]:
        """The stripe's rows and their lengths."""
        end = int(self._starts[-1])
        bounds = (number, end, self.stripes) if self.interleaved else (number * STRIPE, min((number + 1) * STRIPE, end))
        rows = np.arange(*bounds)
        entries = np.concatenate([store.index()[own] for store, _, own in self._by_store(rows)])
        kept = self._kept(entries)
        return rows[kept], entries["tokens"][kept].astype(np.int64)

    def read(self, rows: Sequence[int] | Array) -> list[Example]:
        found: dict[int, Example] = {}
        for store, where, own in self._by_store(np.asarray(rows, np.int64)):
            found.update(zip(where.tolist(), store.read(own), strict=True))
        return [found[index] for index in range(len(rows))]

    def in_order(self, at_a_time: int, limit: int | None = None, spread: bool = True) -> Iterator[list[Example]]:
        """The examples in file order. Under a limit, ones spread evenly over the dataset, or else the first."""
        wanted, seen = min(limit or len(self), len(self)), 0
        for rows, _ in self.chunks():
            ranks = np.arange(seen, seen + len(rows))
            seen += len(rows)
            rows = rows[ranks * wanted % len(self) < wanted if spread else ranks < wanted]
            for start in range(0, len(rows), at_a_time):
                yield self.read(rows[start : start + at_a_time])

    def _by_store(self, rows: Array) -> Iterator[tuple[Store, Array, Array]]:
        """For each store that has some of the rows: where in `rows` they stand, and their numbers in the store."""
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        order = np.argsort(owners, kind="stable")
        numbers, firsts = np.unique(owners[order], return_index=True)
        for number, where in zip(numbers, np.split(order, firsts[1:]), strict=False):
            yield self.stores[number], where, rows[where] - self._starts[number]

    def _kept(self, entries: Array) -> Array:
        return np.flatnonzero((entries["digest"] >= self.digests.start) & (entries["digest"] < self.digests.stop))


def hold_out(stores: Sequence[Store], fraction: float) -> tuple[range, range]:
    """The digests to train on and to evaluate on.

    Only an example's content decides its side: not the seed, and its duplicates go with it.
    """
    rows = sum(store.examples for store in stores)
    if 0 < rows <= _CHUNK:
        digests = np.sort(np.concatenate([store.index()["digest"] for store in stores]))
        border = int(digests[max(round(fraction * rows), 1) - 1]) + 1
    else:
        border = int(fraction * _ALL_DIGESTS.stop)
    return range(border, _ALL_DIGESTS.stop), range(border)
