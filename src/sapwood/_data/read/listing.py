"""Decides which files a source names, from a listing, wherever they are and whether or not they will be streamed."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from sapwood._config.data import Source
from sapwood._console import count
from sapwood._data.read import containers, documents, hub_files, token_shards, workbooks
from sapwood._data.read.data_files import DataFiles, data_among, of_token_shards
from sapwood._data.read.file_kinds import DOCUMENTS, Kind, kind_by_content, kind_of
from sapwood._data.read.matches import Matches, matches_of
from sapwood._data.read.notices import Notices
from sapwood._data.read.row_shards import shard_of_rows
from sapwood._data.read.shard import Shard
from sapwood._data.read.splits import Purpose, evaluation_split, files_of_split, split_of
from sapwood._data.read.stored_files import StoredFile
from sapwood._errors import Refused, ShardFailed, Unlisted, did_you_mean
from sapwood._remote import is_glob, is_url

_SUFFIXES = (*containers.SUFFIXES, *workbooks.SUFFIXES)
_FORMATS = f"{', '.join((*_SUFFIXES, *documents.SUFFIXES))}, any other text, and token shards"
_NUMBERED = re.compile(r"(.*?)(\d+)-of-(\d+)")
_MAX_NUMBERED = 10**6


@dataclass(frozen=True)
class Selection:
    """The files that a source names, among all that its path matches."""

    matches: Matches
    files: list[StoredFile]
    token_shards: dict[str, Shard]  # under their files' paths, if the data is in another trainer's format
    notices: Notices

    def shards(self) -> list[Shard]:
        """Returns a shard for each file. It raises `Unlisted` if they can't be read where they are."""
        if self.token_shards:
            return [self.token_shards[file.path] for file in self.files]
        if kind_of(self.files[0].relative.name) is Kind.WORKBOOK:
            raise Unlisted(f"{self.files[0].name} is a workbook, which can't be streamed. Save it as CSV.")
        if any(file.size is None for file in self.files):
            raise Unlisted(f"{self.matches.name} can't be streamed, since its server doesn't give its size.")
        return [shard_of_rows(file) for file in self.files]


def select_anywhere(source: Source, purpose: Purpose, is_literal: bool = False) -> Selection:
    """Returns the files that a source names, on this machine, in a store or on the hub. It prints nothing."""
    return select(source, purpose, is_literal) or select_on_hub(source, purpose)


def select(source: Source, purpose: Purpose, is_literal: bool = False) -> Selection | None:
    """Returns the files that a source names, or None if its name could be a hub data set's. It prints nothing.

    With `is_literal`, only rows and plain text are data, and any word in a file's name may name its split.
    """
    try:
        selection = _select(source, purpose, is_literal)
    except ShardFailed as failure:  # of an index
        raise Refused(str(failure)) from None
    kinds = [kind_of(file.relative.name) for file in selection.files[:1]] if selection else []
    if source.sheet and Kind.WORKBOOK not in kinds:
        raise Refused(f"sheet is for a workbook, and {source.path} isn't one.")
    return selection


def _select(source: Source, purpose: Purpose, is_literal: bool) -> Selection | None:
    matches = matches_of(source.path)
    if not matches.files and not is_literal and not is_glob(source.path):
        after_prefix = matches_of(source.path + token_shards.SUFFIX_AFTER_A_PREFIX)
        if after_prefix.files:
            matches = after_prefix
    if not matches.files and (matches.shape != "folder" or is_url(source.path)):
        _refuse_unless_on_hub(matches.name)
        return None
    _check_settings(source, matches)

    notices = Notices()
    if matches.shape == "file":
        files, shards = _named_file(matches.files[0], is_literal)
    else:
        files, shards = data_among(matches, is_literal, notices)
    if not files:
        raise Refused(f"{matches.name} has no data files. These are read: {_FORMATS}.")
    if matches.shape == "folder":
        by_relative = {file.relative: file for file in files}
        in_split = files_of_split(matches, list(by_relative), source, purpose, is_literal, notices)
        files = [by_relative[relative] for relative in in_split]
    elif matches.shape == "glob":
        _warn_of_mixed_splits(matches.name, files, notices)
    _warn_of_gaps(matches, files, notices)
    converted = next((file for file in files if containers.suffix_of(file.path) in documents.SUFFIXES), None)
    if converted:
        documents.check_extra(converted.name)
    return Selection(matches, files, shards, notices)


def select_on_hub(source: Source, purpose: Purpose) -> Selection:
    """Returns the files of a hub data set's split. It raises `Unlisted` if only `datasets` can give its rows."""
    by_split = hub_files.files_by_split(source)
    notices = Notices()
    split = source.split or "train"
    if purpose == "eval" and not source.split:
        split = evaluation_split(source.path, list(by_split), notices)
    if not by_split.get(split):
        raise Unlisted(f"{source.path} has no split {split} to stream. It has {', '.join(by_split)}.")
    matches = Matches(source.path, "glob", [file for files in by_split.values() for file in files])
    _warn_of_gaps(matches, by_split[split], notices)
    return Selection(matches, by_split[split], {}, notices)


def _refuse_unless_on_hub(name: str) -> None:
    """Refuses a name that matches no file, unless it could be a hub data set's."""
    if is_url(name):
        raise Refused(f"There is nothing at {name}.")
    path = Path(name)
    has_folder = os.path.isdir(path.parent)
    is_a_files = containers.suffix_of(name) in _SUFFIXES or (has_folder and kind_of(path.name) is not Kind.UNKNOWN)
    if is_a_files or not re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", name):
        neighbours = os.listdir(path.parent) if has_folder and os.access(path.parent, os.R_OK) else []
        raise Refused(f"No file matches {name}{did_you_mean(path.name, neighbours)}.")


def _check_settings(source: Source, matches: Matches) -> None:
    """Refuses a source's settings that don't apply to what it names. A workbook's subsets are its sheets."""
    is_workbook = matches.shape != "folder" and kind_of(os.path.basename(matches.name)) is Kind.WORKBOOK
    names_a_part = source.split or (source.name and not is_workbook)
    if matches.files and (source.revision or (names_a_part and matches.shape != "folder")):
        raise Refused(
            f"name and split are for folders and hub data sets, and revision for the hub. {matches.name} is neither."
        )


def _named_file(file: StoredFile, is_literal: bool) -> DataFiles:
    """Returns the data in a file that a source names by itself."""
    kind = kind_by_content(Path(file.path)) if file.is_local else kind_of(file.relative.name)
    if not is_literal and (kind is Kind.TOKENS or file.relative.name == "index.json"):
        shards, _ = token_shards.token_shards([file])
        if shards:
            return of_token_shards(shards)
    if kind is Kind.KEY:
        raise Refused(
            f"{file.name} looks like a file of keys, which a model would learn. If it isn't, save it as .txt."
        )
    if kind not in (Kind.ROWS, Kind.WORKBOOK, *DOCUMENTS):
        raise Refused(f"{file.name} isn't in a format that can be read. Save it as one of {_FORMATS}.")
    return DataFiles([file], {})


def _warn_of_mixed_splits(pattern: str, files: list[StoredFile], notices: Notices) -> None:
    """Warns if a glob matches files of several splits. A glob is taken at its word, so all of them are read."""
    top = os.path.commonpath({str(file.relative).rpartition("/")[0] for file in files})
    named = [file for file in files if kind_of(file.relative.name) is not Kind.SOURCE]  # `eval.py` is no split
    splits = {split_of(str(file.relative)[len(top) :].lstrip("/")) for file in named} - {None}
    if len(splits) > 1:
        names = ", ".join(sorted(map(str, splits)))
        notices.warn(f"{pattern} matches files of several splits ({names}), and all are read.")


def _warn_of_gaps(matches: Matches, files: list[StoredFile], notices: Notices) -> None:
    """Warns if names such as `train-00003-of-00010` show that a file is missing.

    A glob may be meant to take only some, so for one of those only a gap between two matches counts.
    """
    numbers_by_series = defaultdict(set)
    for file in files:
        folder, slash, name = str(file.relative).rpartition("/")
        if "-of-" in name and (match := _NUMBERED.match(name)):
            prefix, number, total = match.groups()
            if len(number) == len(total) > 2 and int(number) <= int(total) <= _MAX_NUMBERED:
                numbers_by_series[folder + slash + prefix, total].add(int(number))
    missing = []
    for (prefix, total), numbers in numbers_by_series.items():
        first = int(int(total) in numbers)  # some count from one
        expected = range(first, first + int(total))
        if matches.shape != "folder":
            expected = range(min(numbers), max(numbers))
        missing += [f"{prefix}{number:0{len(total)}}-of-{total}" for number in expected if number not in numbers]
    if missing:
        notices.warn(f"{matches.name} lacks {count(len(missing), 'file')} of a numbered series, such as {missing[0]}.")
