"""Recognizes other trainers' formats among a source's files: MosaicML's MDS, Megatron's, and flat token files."""

import json
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from sapwood._console import count
from sapwood._data.read import mds, megatron
from sapwood._data.read.flat_tokens import BinShard, NpyShard
from sapwood._data.read.shard import Shard
from sapwood._data.read.stored_files import StoredFile, give_up_soon
from sapwood._errors import Refused, ShardFailed, first_line
from sapwood._remote import promptly

SUFFIXES = (".mds", ".bin", ".idx", ".npy")
SUFFIX_AFTER_A_PREFIX = ".idx"  # Megatron names a pair of files by their prefix, at which there is no file

_MDS_INDEX = "index.json"
_MDS_SHARD = re.compile(r".*\.mds(\.(zstd|gz|bz2|br|snappy))?")
_STARTS_AN_MDS_INDEX = re.compile(r'\s*\{\s*("version"\s*:\s*\d+\s*,\s*)?"shards"\s*:\s*\[')
_MEGATRONS_NAME = re.compile(r".*_text_(document|sentence)\.bin")
_FLAT_SHARDS = {".npy": NpyShard, ".bin": BinShard}


def token_shards(files: Sequence[StoredFile]) -> tuple[list[Shard], list[StoredFile]]:
    """Returns the shards that are in these formats, in the order of their names, and the files that are in none.

    An index or a shard that belongs with one of the files is looked for in its store, so naming either is enough.
    It reads MDS's `index.json` and no shard, and refuses an index whose shards aren't all there.
    """
    finder = _Finder(files)
    try:
        shards: list[Shard] = [*_mds_shards(files, finder), *_megatron_shards(files, finder)]
    except ShardFailed as failure:
        raise Refused(str(failure)) from None
    others = [file for file in files if file.path not in finder.used_paths]
    if not shards:  # beside Megatron's files, `.npy` files are its caches
        shards = [_FLAT_SHARDS[_suffix(file)](file) for file in others if _suffix(file) in _FLAT_SHARDS]
        others = [file for file in others if _suffix(file) not in _FLAT_SHARDS]
    return sorted(shards, key=lambda shard: shard.file.path), others


def has_mds(files: Sequence[StoredFile]) -> bool:
    """Returns whether any of the files is an MDS shard, or else an index of such shards."""
    return any(_MDS_SHARD.fullmatch(file.path) for file in files) or any(map(_is_mds_index, files))


class _Finder:
    """Finds the files that belong with a source's, which it may not have named. It lists a folder at most once."""

    def __init__(self, files: Sequence[StoredFile]) -> None:
        self.used_paths: set[str] = set()  # of the files that some shard accounts for
        self._named = {file.path: file for file in files}
        self._listings: dict[str, dict[str, dict[str, object]]] = {}  # by folder, and then by file's name

    def beside(self, file: StoredFile, *names: str) -> StoredFile | None:
        """Returns a file with one of these names in another's folder. One that the source named comes first."""
        paths = {name: _beside(file.path, name) for name in names}
        for path in paths.values():
            if path in self._named:
                return self._named[path]
        for name, path in paths.items():
            details = self._listing(file, posixpath.dirname(path)).get(posixpath.basename(path))
            if details:
                return StoredFile.listed(file.store, details, _beside(file.name, name), file.relative.parent / name)
        return None

    def _listing(self, file: StoredFile, folder: str) -> dict[str, dict[str, object]]:
        if folder not in self._listings:
            try:
                entries = promptly(lambda: file.store.ls(folder, detail=True))
            except FileNotFoundError:
                entries = []
            except Exception as error:  # each store has its own
                raise Refused(f"The folder of {file.name} can't be listed: {first_line(error)}") from None
            self._listings[folder] = {posixpath.basename(details["name"]): details for details in entries}
        return self._listings[folder]


def _beside(path: str, name: str) -> str:
    return posixpath.join(posixpath.dirname(path), name)


def _suffix(file: StoredFile) -> str:
    return posixpath.splitext(file.path)[1].lower()


def _head(file: StoredFile, size: int) -> bytes:
    with file.open(give_up_soon) as raw:
        return raw.read(size)


def _mds_shards(files: Sequence[StoredFile], finder: _Finder) -> Iterator[Shard]:
    """Yields all the shards of each index among the files, and then each shard that is named without its index."""
    shard_files = {file.path: file for file in files if _MDS_SHARD.fullmatch(file.path)}
    indexes = list(filter(_is_mds_index, files))
    for listed_index in indexes:
        yield from _shards_in_index(listed_index, finder)
    for file in shard_files.values():
        if file.path in finder.used_paths:
            continue
        index = finder.beside(file, _MDS_INDEX)
        if not index:
            raise Refused(f"{file.name} has no {_MDS_INDEX} beside it. Did its writer finish?")
        if index not in indexes:
            indexes.append(index)
            yield from _shards_in_index(index, finder, only=shard_files)


def _is_mds_index(file: StoredFile) -> bool:
    if posixpath.basename(file.path) != _MDS_INDEX:
        return False
    return bool(_STARTS_AN_MDS_INDEX.match(_head(file, 256).decode("utf-8-sig", errors="replace")))


def _shards_in_index(index: StoredFile, finder: _Finder, only: dict[str, StoredFile] | None = None) -> Iterator[Shard]:
    """Yields an index's shards, or `only` those at some paths. One that is in a merged index too is yielded once."""
    finder.used_paths.add(index.path)
    missing = []
    for entry in _entries_of(index):
        paths = [_beside(index.path, name) for name in entry.sizes]  # of the plain file, and the compressed
        if not finder.used_paths.isdisjoint(paths) or (only and only.keys().isdisjoint(paths)):
            continue
        finder.used_paths.update(paths)
        file = finder.beside(index, *entry.sizes)
        if not file:
            missing.append(_beside(index.name, list(entry.sizes)[-1]))
            continue
        yield mds.MdsShard(file, index, entry)
    if missing:
        raise Refused(f"{index.name} lists {count(len(missing), 'shard')} that can't be found, such as {missing[0]}.")


def _entries_of(index: StoredFile) -> list[mds.Entry]:
    try:
        stored = json.loads(_head(index, index.size))
        for shard in stored["shards"]:
            if (shard["format"], shard["version"]) != ("mds", 2):
                form = f"{shard['format']}, version {shard['version']}"
                raise Refused(f"{index.name} lists shards in the format {form}. Only mds, version 2, is read.")
        return [mds.Entry.from_json(shard) for shard in stored["shards"]]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise Refused(f"{index.name} is damaged, or is no MDS index: {first_line(error)}") from None


def _megatron_shards(files: Sequence[StoredFile], finder: _Finder) -> Iterator[Shard]:
    """Yields a shard for each pair of a `.bin` and an `.idx`, of which either is among the files."""
    for file in files:
        if not file.path.endswith((".bin", ".idx")) or file.path in finder.used_paths:
            continue
        path = PurePosixPath(file.path)
        tokens = finder.beside(file, f"{path.stem}.bin")
        index = finder.beside(file, f"{path.stem}.idx")
        if tokens and index:
            finder.used_paths.update([tokens.path, index.path])
            yield megatron.MegatronShard(tokens, index)
        elif index and _head(index, len(megatron.MAGIC)) == megatron.MAGIC:
            raise Refused(f"{_beside(file.name, path.stem)}.bin is missing, and {index.name} is its index.")
        elif _MEGATRONS_NAME.fullmatch(path.name):
            raise Refused(f"{_beside(file.name, path.stem)}.idx is missing, which is the index of {file.name}.")
