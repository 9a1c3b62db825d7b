"""Decides whether a run streams its training data, and if so lists its shards."""

from collections.abc import Sequence
from contextlib import suppress

from sapwood._config.data import Data, Source
from sapwood._config.values import size_in_bytes
from sapwood._console import count, say
from sapwood._data.read.listing import Selection, select_anywhere
from sapwood._data.read.shard import Shard
from sapwood._data.read.splits import Purpose
from sapwood._data.read.stored_files import StoredFile
from sapwood._data.store.dataset import TokenDataset
from sapwood._data.store.token_store import Store
from sapwood._errors import Refused, Unlisted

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
    selections: list[Selection | None] = [None] * len(sources)
    if data.stream == "auto":
        selections = [None if source.limit else _selection_if_any(source, "train") for source in sources]
        if not _is_large(data, selections):
            return None
    if obstacle:
        give_up_streaming(data, obstacle)
        return None
    try:
        listed = [
            selection or select_anywhere(source, "train", is_literal)
            for source, selection in zip(sources, selections, strict=True)
        ]
        by_source = [selection.shards() for selection in listed]
    except Unlisted as failure:
        if data.stream is True:
            raise
        say(f"The data is large, but is tokenized before the run starts. {failure}")
        return None
    for selection in listed:
        selection.notices.show()
    return _without_evaluated(by_source, data)


def _is_large(data: Data, selections: Sequence[Selection | None]) -> bool:
    """Returns whether the sources are large enough to stream unasked. Those that can't be listed count as empty."""
    total = sum(file.size or 0 for selection in selections if selection for file in selection.files)
    return total > (_AUTO_FROM_BYTES if data.cache_limit == "auto" else min(_AUTO_FROM_BYTES, cache_bytes(data)))


def _selection_if_any(source: Source, purpose: Purpose) -> Selection | None:
    """Returns a source's files, or None. Reading it in the usual way says all that there is to say of it."""
    with suppress(Refused):
        return select_anywhere(source, purpose)
    return None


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
        selections = [_selection_if_any(source, "eval") for source in sources]
        evaluated |= {_address(file) for selection in selections if selection for file in selection.files}
    kept_by_source = []
    for shards in by_source:
        kept = [shard for shard in shards if _address(shard.file) not in evaluated] or shards
        if len(kept) < len(shards):
            example = next(shard.file.name for shard in shards if _address(shard.file) in evaluated)
            say(f"Left out of data.train: {count(len(shards) - len(kept), 'file')} in data.eval, such as {example}.")
        kept_by_source.append(kept)
    return kept_by_source


def _address(file: StoredFile) -> str:
    return str(file.store.unstrip_protocol(file.path))
