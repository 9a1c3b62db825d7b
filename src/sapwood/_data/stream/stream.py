"""Describes the training data of a run that streams: its shards, how they are tokenized, and what is held out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from sapwood._config.data import Source
from sapwood._data.read.shard import Reading, Shard
from sapwood._data.read.transform import Transform
from sapwood._data.store.dataset import TokenDataset
from sapwood._data.store.token_store import Recipe
from sapwood._data.stream.lanes import Corpus
from sapwood._hashing import digest


@dataclass(frozen=True)
class StreamedSource:
    """One of `data.train`."""

    settings: Source
    shards: Sequence[Shard]
    reading: Reading
    sample: TokenDataset  # without the rows that are held out
    scale: float  # about how many times as large as that sample the source is

    @property
    def recipe(self) -> Recipe:
        """The settings with which its rows are tokenized."""
        return self.sample.stores[0].recipe


@dataclass(frozen=True)
class Stream:
    """All that decides the examples of a streamed run, besides the seed, and how much of the cache it may use."""

    sources: Sequence[StreamedSource]
    held_out: frozenset[int]  # the keys of the examples that are evaluated, and so are left out wherever they come up
    transform: Transform | None
    shuffle: bool
    skips_bad_rows: bool
    cache_bytes: int  # for the windows, beside the sample

    @cached_property
    def corpora(self) -> list[Corpus]:
        """The shards as they are read: each source's apart when they have weights, else all as one."""
        by_source = [[(index, shard) for shard in source.shards] for index, source in enumerate(self.sources)]
        if self.sources[0].settings.weight:
            return [Corpus(shards) for shards in by_source]
        return [Corpus([entry for shards in by_source for entry in shards])]

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the listing and of the settings that make tokens of it, wherever the corpus lies."""
        facts = []
        for source in self.sources:
            recipe = source.recipe
            listing = [(file.relative, file.size) for shard in source.shards for file in shard.files]
            template = recipe.template
            facts.append((listing, recipe.columns, recipe.rules, template.fingerprint, template.tokenizer.fingerprint))
        return digest(facts)

    @property
    def longest(self) -> int:
        """The length to plan for. Windows of text have a limit; a chat may be longer than any in the sample."""
        rules = self.sources[0].recipe.rules
        sampled = max(source.sample.totals.longest for source in self.sources)
        has_replies = any(store.findings.longest_reply for source in self.sources for store in source.sample.stores)
        limit = rules.max_length if has_replies or sampled > rules.window else rules.window
        return min(max(2 * sampled, rules.window), limit)

    def steps_in(self, epochs: float, examples: int | None, tokens: int | None) -> int:
        """Returns about how many steps so many epochs take. A step's size is either `examples` or `tokens`."""
        if tokens:
            in_a_pass = sum(source.scale * source.sample.totals.tokens for source in self.sources) / tokens
        else:
            in_a_pass = sum(source.scale * len(source.sample) for source in self.sources) / (examples or 1)
        return max(math.ceil(round(epochs * in_a_pass, 6)), 1)
