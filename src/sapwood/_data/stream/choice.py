"""Decides whether a run streams its training data, and if so lists its shards."""

from collections.abc import Sequence

from sapwood._config.data import Data, Source
from sapwood._config.values import size_in_bytes
from sapwood._console import count, quietly, say
from sapwood._data.read.listing import shards_of
from sapwood._data.read.shard import Shard
from sapwood._data.read.splits import Purpose
from sapwood._data.store.dataset import TokenDataset
from sapwood._data.store.token_store import Store
from sapwood._errors import Refused

_AUTO_FROM_BYTES = 2 * 10**9
_AUTO_CACHE_BYTES = 10**9


def cache_bytes(data: Data) -> int:
    """Returns how much of the cache a streamed corpus may take up."""
    return _AUTO_CACHE_BYTES if data.cache_limit == "auto" else size_in_bytes(data.cache_limit)


def shards_to_stream(data: Data, obstacle: str | None, is_literal: bool) -> list[list[Shard]] | None:
    """Returns each training source's shards, or None if the data is to be tokenized before the run starts.

    `obstacle` says why this run can't stream, if it can't. A run that `is_literal` began before any could.
    """
    sources = data.train or ()
    if data.stream is False or (data.stream == "auto" and is_literal):
        return None
    if any(source.limit for source in sources):
        if data.stream == "auto" and all(source.limit for source in sources):
            return None
        obstacle = obstacle or "a source has a limit (set steps instead)"
    if data.stream == "auto" and not _is_large(data, [source for source in sources if not source.limit]):
        return None
    if obstacle:
        give_up_streaming(data, obstacle)
        return None
    return _without_evaluated([shards_of(source, "train", is_literal) for source in sources], data)


def _is_large(data: Data, sources: Sequence[Source]) -> bool:
    """Returns whether the sources are large enough to stream unasked. Those that can't be listed count as empty."""
    total = sum(shard.file.size for source in sources for shard in _shards_if_any(source, "train"))
    return total > (_AUTO_FROM_BYTES if data.cache_limit == "auto" else min(_AUTO_FROM_BYTES, cache_bytes(data)))


def _shards_if_any(source: Source, purpose: Purpose) -> list[Shard]:
    """Returns a source's shards, or none. Reading it in the usual way says all that there is to say of it."""
    try:
        with quietly(True):
            return shards_of(source, purpose)
    except Refused:
        return []


def give_up_streaming(data: Data, obstacle: str) -> None:
    """Refuses a run that was asked to stream, or else says why it doesn't."""
    if data.stream is True:
        raise Refused(f"The data can't be streamed, since {obstacle}. Leave data.stream out.")
    say(f"The data is large, but is tokenized before the run starts, since {obstacle}.")


def obstacle_in(stores: Sequence[Store]) -> str | None:
    """Returns why data of which these stores are a sample can't be streamed, or None if it can."""
    sample = TokenDataset(stores)
    if sample.totals.pairs or sample.totals.labelled:
        return "its rows are preferences"
    return "its rows have images" if sample.images.examples else None


def _without_evaluated(by_source: list[list[Shard]], data: Data) -> list[list[Shard]]:
    """Leaves out the shards that `data.eval` names. A source that has no other is taken at its word."""
    if not isinstance(data.eval, dict):
        return by_source
    evaluated = set()
    for sources in data.eval.values():
        evaluated |= {_address(shard) for source in sources for shard in _shards_if_any(source, "eval")}
    kept_by_source = []
    for shards in by_source:
        kept = [shard for shard in shards if _address(shard) not in evaluated] or shards
        if len(kept) < len(shards):
            example = next(shard.file.name for shard in shards if _address(shard) in evaluated)
            say(f"Left out of data.train: {count(len(shards) - len(kept), 'file')} in data.eval, such as {example}.")
        kept_by_source.append(kept)
    return kept_by_source


def _address(shard: Shard) -> str:
    return str(shard.file.store.unstrip_protocol(shard.file.path))
