"""Decides what is the data among files of many formats: rows, token shards or documents."""

import re
from collections import Counter, defaultdict
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from sapwood._console import count
from sapwood._data.read.file_kinds import DOCUMENTS, Kind, kind_by_content, kind_of
from sapwood._data.read.matches import Matches
from sapwood._data.read.notices import Notices
from sapwood._data.read.shard import Shard
from sapwood._data.read.stored_files import StoredFile
from sapwood._data.read.token_shards import has_mds, token_shards

_METADATA_STEMS = ("README", "LICENSE", "LICENCE", "DATASET_INFO", "DATASET_INFOS", "DATASET_DICT")
# These have the suffixes of data, but describe a program or a tokenizer.
_PROJECT_FILE = re.compile(
    r"(package(-lock)?|[jt]sconfig.*|composer|manifest|meta|stats|settings|credentials|config)\.json"
    r"|(tokenizer(_config)?|special_tokens_map|vocab)\.json|(vocab|merges)\.txt"
)

ByKind = defaultdict[Kind, list[StoredFile]]


class DataFiles(NamedTuple):
    """The files that hold a source's data, in order."""

    files: list[StoredFile]
    token_shards: dict[str, Shard]  # under their files' paths, if the data is in another trainer's format


def data_among(matches: Matches, is_literal: bool, notices: Notices) -> DataFiles:
    """Returns the data among the files that a folder or a glob matches, and notes what is left out.

    Rows come first, since scripts, papers and arrays often lie beside them. With `is_literal`, only rows and plain
    text are data.
    """
    files = _without_metadata(matches)
    by_kind: ByKind = defaultdict(list)
    for file in files:
        by_kind[kind_of(file.relative.name)].append(file)
    has_rows = _has_data(by_kind[Kind.ROWS])
    # Beside other data files, a workbook is likely what they were saved from.
    tables = _of_kinds(files, by_kind, Kind.ROWS, Kind.PLAIN) or by_kind[Kind.WORKBOOK]
    has_rows = has_rows or (bool(tables) and tables is by_kind[Kind.WORKBOOK])

    if not is_literal and (has_mds(files) or _is_in_token_shards(by_kind, has_rows)):
        shards, others = token_shards(files)
        if shards:
            _note_other_formats(matches, others, notices)
            return of_token_shards(shards)
    documents = [] if is_literal or has_rows else _documents(matches, files, by_kind, notices)
    if documents:
        return DataFiles(documents, {})

    _note_other_formats(matches, _without(files, tables), notices)
    if not is_literal:
        _warn_if_mostly_left_out(matches, tables, _of_kinds(files, by_kind, Kind.TOKENS, *DOCUMENTS), notices)
    return DataFiles(tables, {})


def of_token_shards(shards: list[Shard]) -> DataFiles:
    """Returns these shards as a source's data."""
    return DataFiles([shard.file for shard in shards], {shard.file.path: shard for shard in shards})


def _without_metadata(matches: Matches) -> list[StoredFile]:
    """Returns the files but for READMEs, licences, and what `datasets` keeps beside the rows that it saves."""
    is_saved_to_disk: dict[str, bool] = {}
    files = []
    for file in matches.files:
        folder, _, name = str(file.relative).rpartition("/")
        if folder not in is_saved_to_disk:
            markers = (PurePosixPath(folder, marker) for marker in ("state.json", "dataset_info.json"))
            is_saved_to_disk[folder] = all(map(matches.has, markers))
        if is_saved_to_disk[folder]:
            is_metadata = not name.endswith(".arrow") or name.startswith("cache-")
        else:
            is_metadata = file.relative.stem.upper() in _METADATA_STEMS
        if not is_metadata:
            files.append(file)
    return files


def _has_data(files: list[StoredFile]) -> bool:
    return not all(_PROJECT_FILE.fullmatch(file.relative.name) for file in files)


def _is_in_token_shards(by_kind: ByKind, has_rows: bool) -> bool:
    """Returns whether files with names such as `.bin` and `.npy` are the data, and don't merely lie beside it."""
    if has_rows or _has_data(by_kind[Kind.PLAIN]):
        return False
    return _size(by_kind[Kind.TOKENS]) > sum(_size(by_kind[kind]) for kind in (Kind.CONVERTED, Kind.SOURCE))


def _documents(matches: Matches, files: list[StoredFile], by_kind: ByKind, notices: Notices) -> list[StoredFile]:
    """Returns the documents, and notes the rest. Only on this machine is a file with an unknown suffix opened."""
    keys = list(by_kind[Kind.KEY])
    binaries = []
    for file in by_kind[Kind.UNKNOWN]:
        kind = kind_by_content(Path(file.path)) if file.is_local else Kind.UNKNOWN
        if kind is Kind.KEY:
            keys.append(file)
        elif kind is Kind.BINARY:
            binaries.append(file)
    documents = _without(_of_kinds(files, by_kind, *DOCUMENTS), keys + binaries)
    if not documents:
        return []

    _note_other_formats(matches, _without(files, documents + keys), notices)
    if keys:
        example = keys[0].relative
        notices.say(f"Left out of {matches.name}: {count(len(keys), 'file')} that may hold keys, such as {example}.")
    if matches.hidden:
        notices.say(f"Left out of {matches.name}: hidden files and folders, such as {matches.hidden[0]}.")
    _warn_if_mostly_left_out(matches, documents, by_kind[Kind.TOKENS], notices)
    return documents


def _note_other_formats(matches: Matches, others: list[StoredFile], notices: Notices) -> None:
    if others:
        example = others[0].relative.name
        notices.say(f"Left out of {matches.name}: {count(len(others), 'file')} in other formats, such as {example}.")


def _warn_if_mostly_left_out(
    matches: Matches, chosen: list[StoredFile], readable: list[StoredFile], notices: Notices
) -> None:
    """Says how to train on the documents or token shards, if a few stray files have taken their place."""
    left_out = _without(readable, chosen)
    if not chosen or len(left_out) <= len(chosen) or _size(left_out) <= _size(chosen):
        return
    [(suffix, _)] = Counter(file.relative.suffix for file in left_out).most_common(1)
    folder = f"{matches.name.rstrip('/')}/" if matches.shape == "folder" else ""
    notices.warn(
        f"most of {matches.name} is left out, since {chosen[0].relative} is taken to be the data. To train on the "
        f"rest, move that away, or name the rest with globs such as '{folder}**/*{suffix}'."
    )


def _of_kinds(files: list[StoredFile], by_kind: ByKind, *kinds: Kind) -> list[StoredFile]:
    paths = {file.path for kind in kinds for file in by_kind[kind]}
    return [file for file in files if file.path in paths]


def _without(files: list[StoredFile], others: list[StoredFile]) -> list[StoredFile]:
    paths = {file.path for file in others}
    return [file for file in files if file.path not in paths]


def _size(files: list[StoredFile]) -> int:
    return sum(file.size or 0 for file in files)
