"""Presents the examples of several token stores as one dataset, with the totals that ordering them needs.

A row here is an example's number, counted through the stores one after another. A stripe is a group of rows that is
small enough to shuffle in memory.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sapwood import _files
from sapwood._data.examples import Example
from sapwood._data.store import image_store
from sapwood._data.store.token_store import LABELLED, PAIR, Store
from sapwood._forest import Array
from sapwood._hashing import digest

STRIPE = 2**16
_CHUNK = 2**20  # index entries that are read at a time
_ALL_DIGESTS = range(2**64)


@dataclass(frozen=True)
class Totals:
    """Counts over a dataset. They are kept as JSON under these names."""

    examples: int
    tokens: int
    targets: int
    pairs: int
    longest: int  # the most tokens that must share a forest (a microbatch)
    largest: int  # the most tokens in an example
    stripe_examples: list[int]
    stripe_tokens: list[int]
    labelled: int = 0  # the examples that are labelled as desirable or not

    @property
    def sequences_together(self) -> int:
        """How many of an example's sequences must share a forest."""
        return 2 if self.pairs else 1


class ImageTotals(NamedTuple):
    """Counts of the images in a dataset."""

    examples: int  # the examples that have any image
    tokens: int
    largest: int  # the most tokens in an image


@dataclass(frozen=True)
class TokenDataset:
    """Tokenized examples, read in stripes of at most `STRIPE` rows so that memory doesn't grow with the corpus.

    Interleaved stripes each take every nth row, and so are samples of the whole. The others are runs in file order.
    """

    stores: Sequence[Store]
    interleaved: bool = False
    digests: range = _ALL_DIGESTS  # only the examples whose digest is in this range
    by: str = "digest"  # the index field that has that digest: "digest" (of the tokens), "row_digest" or "content_key"
    lines: Mapping[str, Array] | None = None  # only the examples from these lines of each file
    row_digests: Array | None = None  # only the examples from rows with these digests

    @cached_property
    def _first_rows(self) -> Array:
        """[stores + 1] Each store's first row, and then the number of rows."""
        return np.cumsum([0, *(store.examples for store in self.stores)])

    @property
    def stripes(self) -> int:
        """The number of stripes."""
        num_rows = int(self._first_rows[-1])
        return -(-num_rows // STRIPE)  # rounded up

    @property
    def fingerprint(self) -> str:
        """A digest of the stores' examples and of the filters on them."""
        return digest([store.fingerprint for store in self.stores], self.digests, *self._further_filters)

    @property
    def _further_filters(self) -> list[object]:
        """The filters besides `digests`, which are part of the fingerprint only where they are set."""
        filters: list[object] = []
        if self.by != "digest":
            filters.append(self.by)
        if self.lines:
            filters.append({file: lines.tolist() for file, lines in self.lines.items()})
        if self.row_digests is not None:
            filters.append(self.row_digests.tolist())
        return filters

    def __len__(self) -> int:
        return self.totals.examples

    @cached_property
    def totals(self) -> Totals:
        """The dataset's counts. Those of more than one stripe are cached in a file beside the first store."""
        if self.stripes <= 1:
            return self._count()
        key = digest(self.fingerprint, self.interleaved, STRIPE)
        cache_file = self.stores[0].folder.with_name(f"{key}.json")
        if not cache_file.exists():
            _files.write_json(cache_file, asdict(self._count()))
        return Totals(**_files.read_json(cache_file))

    def _count(self) -> Totals:
        stripe_examples, stripe_tokens = np.zeros((2, self.stripes), np.int64)
        targets = pairs = labelled = longest = largest = 0
        for rows, entries in self.chunks():
            stripe_of_row = rows % self.stripes if self.interleaved else rows // STRIPE
            np.add.at(stripe_examples, stripe_of_row, 1)
            np.add.at(stripe_tokens, stripe_of_row, entries["tokens"].astype(np.int64))
            targets += int(entries["targets"].sum())
            pairs += int((entries["kind"] == PAIR).sum())
            labelled += int((entries["kind"] == LABELLED).sum())
            longest = max(longest, int(entries["longest"].max(initial=0)))
            largest = max(largest, int(entries["tokens"].max(initial=0)))
        return Totals(
            examples=int(stripe_examples.sum()),
            tokens=int(stripe_tokens.sum()),
            targets=targets,
            pairs=pairs,
            longest=longest,
            largest=largest,
            stripe_examples=stripe_examples.tolist(),
            stripe_tokens=stripe_tokens.tolist(),
            labelled=labelled,
        )

    def chunks(self) -> Iterator[tuple[Array, Array]]:
        """Yields the dataset's rows and their index entries, in file order, some at a time."""
        for store, first_row in zip(self.stores, self._first_rows, strict=False):
            for start in range(0, store.examples, _CHUNK):
                entries = store.index()[start : start + _CHUNK]
                kept = self._kept_indices(store, entries)
                yield first_row + start + kept, entries[kept]

    def stripe(self, number: int) -> tuple[Array, Array]:
        """Returns a stripe's rows and their lengths in tokens."""
        num_rows = int(self._first_rows[-1])
        if self.interleaved:
            rows = np.arange(number, num_rows, self.stripes)
        else:
            rows = np.arange(number * STRIPE, min((number + 1) * STRIPE, num_rows))
        kept_rows = []
        lengths = []
        for store, indices, store_rows in self._by_store(rows):
            entries = store.index()[store_rows]
            kept = self._kept_indices(store, entries)
            kept_rows.append(rows[indices][kept])
            lengths.append(entries["tokens"][kept])
        return np.concatenate(kept_rows), np.concatenate(lengths).astype(np.int64)

    def image_entries(self, rows: Array) -> Array:
        """Returns each row's entry in its store's image index, which is all zeros for a row without images."""
        entries_by_store = []
        indices_by_store = []
        for store, indices, store_rows in self._by_store(rows):
            entries_by_store.append(image_store.entries_for(store.folder, store_rows))
            indices_by_store.append(indices)
        entries = np.concatenate(entries_by_store)
        original_order = np.argsort(np.concatenate(indices_by_store))
        return entries[original_order]

    @cached_property
    def images(self) -> ImageTotals:
        """The counts of the dataset's images."""
        examples = tokens = largest = 0
        has_images = any(len(image_store.index_of(store.folder)) for store in self.stores)
        if has_images:
            for rows, _ in self.chunks():
                if not len(rows):
                    continue
                entries = self.image_entries(rows)
                examples += int(np.count_nonzero(entries["tokens"]))
                tokens += int(entries["tokens"].sum())
                largest = max(largest, int(entries["largest"].max()))
        return ImageTotals(examples, tokens, largest)

    def entries(self) -> Iterator[tuple[Store, Array]]:
        """Yields each store, with the index entries of its examples that are in the dataset."""
        for store in self.stores:
            index = store.index()
            yield store, index[self._kept_indices(store, index)]

    def read(self, rows: Sequence[int] | Array) -> list[Example]:
        """Returns the examples in these rows, in the order given."""
        examples: dict[int, Example] = {}
        for store, indices, store_rows in self._by_store(np.asarray(rows, np.int64)):
            examples.update(zip(indices.tolist(), store.read(store_rows), strict=True))
        return [examples[index] for index in range(len(rows))]

    def in_order(self, at_a_time: int, limit: int | None = None, spread: bool = True) -> Iterator[list[Example]]:
        """Yields the examples in file order, in lists of up to `at_a_time`.

        Under a `limit`, they are spread evenly over the dataset if `spread`, and are otherwise its first.
        """
        num_wanted = min(limit or len(self), len(self))
        num_seen = 0
        for rows, _ in self.chunks():
            positions = np.arange(num_seen, num_seen + len(rows))
            num_seen += len(rows)
            is_wanted = positions * num_wanted % len(self) < num_wanted if spread else positions < num_wanted
            rows = rows[is_wanted]
            for start in range(0, len(rows), at_a_time):
                yield self.read(rows[start : start + at_a_time])

    def _by_store(self, rows: Array) -> Iterator[tuple[Store, Array, Array]]:
        """Yields each store that has some of the rows, with their indices in `rows` and their numbers in the store."""
        store_of_row = np.searchsorted(self._first_rows, rows, side="right") - 1
        order = np.argsort(store_of_row, kind="stable")
        store_numbers, group_starts = np.unique(store_of_row[order], return_index=True)
        for number, indices in zip(store_numbers, np.split(order, group_starts[1:]), strict=False):
            yield self.stores[number], indices, rows[indices] - self._first_rows[number]

    def _kept_indices(self, store: Store, entries: Array) -> Array:
        """Returns the indices of those of a store's index entries that pass the dataset's filters."""
        is_kept = (entries[self.by] >= self.digests.start) & (entries[self.by] < self.digests.stop)
        if self.lines is not None:
            is_kept &= np.isin(entries["line"], self.lines.get(store.file, ()))
        if self.row_digests is not None:
            is_kept &= np.isin(entries["row_digest"], self.row_digests)
        return np.flatnonzero(is_kept)


def hold_out(stores: Sequence[Store], fraction: float, by: str) -> tuple[range, range]:
    """Returns the range of digests to train on and the range to evaluate on. `by` names the digest's index field.

    A row's own key decides its side, so duplicates go together, and no other row moves it. Only data so small that a
    side would be empty has the border moved.
    """
    border = int(fraction * _ALL_DIGESTS.stop)
    bad_row_digests = []
    if by == "row_digest":
        bad_row_digests = [store.bad_row_digests() for store in stores]
    num_rows = sum(store.examples for store in stores) + sum(map(len, bad_row_digests))
    if 0 < num_rows <= _CHUNK:
        example_digests = [store.index()[by] for store in stores]
        digests = np.sort(np.concatenate([*example_digests, *bad_row_digests]))
        if by == "content_key":
            border = min(border, int(digests[-1]))
            border = max(border, int(digests[0]) + 1)
        else:  # the other keys hold out an exact count
            num_held_out = max(round(fraction * num_rows), 1)
            border = int(digests[num_held_out - 1]) + 1
    return range(border, _ALL_DIGESTS.stop), range(border)
