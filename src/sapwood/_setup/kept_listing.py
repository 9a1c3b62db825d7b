"""Keeps the listing of a streamed corpus in its run's folder, so that a resumed run can name a shard that changed."""

from typing import NamedTuple

from sapwood import _files
from sapwood._console import count, warn
from sapwood._data.stream.stream import Stream
from sapwood._runs.run import SHARDS, Run

_NAMES_SHOWN = 3


class _Listed(NamedTuple):
    """What is kept of a `StoredFile`."""

    name: str
    size: int
    tag: str
    modified: str


def _listing_of(stream: Stream) -> dict[str, _Listed]:
    """Returns each file under its source's index and its path in that source, which outlast a move."""
    listing = {}
    for index, source in enumerate(stream.sources):
        for shard in source.shards:
            for file in shard.files:
                listing[f"{index}/{file.relative}"] = _Listed(file.name, file.size, file.tag, file.modified)
    return listing


def keep_listing(stream: Stream, run: Run) -> None:
    """Writes the listing into the run's folder."""
    _files.write_json(run.folder / SHARDS, _listing_of(stream))


def changed_shards(stream: Stream, run: Run) -> list[str]:
    """Describes the shards that are missing, new or changed since the run last started.

    A disk doesn't say whether a file's content has changed, so one that was only written again gets a warning.
    """
    if not (run.folder / SHARDS).exists():
        return []
    before = {key: _Listed(*fields) for key, fields in _files.read_json(run.folder / SHARDS).items()}
    now = _listing_of(stream)
    names: dict[str, list[str]] = {"missing": [], "changed": [], "new": []}
    written_again = []
    for key, old in before.items():
        new = now.get(key)
        if not new:
            names["missing"].append(old.name)
        elif new.size != old.size or (new.name == old.name and new.tag != old.tag):
            names["changed"].append(new.name)
        elif new.name == old.name and new.modified != old.modified:
            written_again.append(new.name)
    names["new"] = [new.name for key, new in now.items() if key not in before]
    if written_again:
        warn(f"{_some_of(written_again, 'rewritten')}. The sizes are the same, so the content is taken to be too.")
    return [_some_of(files, what) for what, files in names.items() if files]


def _some_of(names: list[str], what: str) -> str:
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return f"{count(len(names), f'{what} shard')}: {', '.join(names[:_NAMES_SHOWN])}{more}"
