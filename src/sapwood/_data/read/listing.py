"""Lists a source's shards, wherever they are, without reading them."""

from pathlib import PurePosixPath

from sapwood._config.data import Source
from sapwood._data.read.row_shards import shard_of_rows
from sapwood._data.read.shard import Shard
from sapwood._data.read.splits import Purpose
from sapwood._data.read.stored_files import StoredFile
from sapwood._errors import Refused
from sapwood._remote import file_system_of, is_url


def shards_of(source: Source, purpose: Purpose, is_literal: bool = False) -> list[Shard]:
    """Returns a source's shards, in the order of their names. It refuses a source that can't be listed or streamed."""
    store, path = file_system_of(source.path)
    listing = store.glob(path, detail=True) if "*" in path else store.find(path, detail=True)
    if not listing:
        raise Refused(f"There is nothing at {source.path}.")
    shards = []
    for name, details in sorted(listing.items()):
        shown = store.unstrip_protocol(name) if is_url(source.path) else name
        shards.append(shard_of_rows(StoredFile.listed(store, details, shown, PurePosixPath(PurePosixPath(name).name))))
    return shards
