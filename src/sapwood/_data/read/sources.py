"""Makes parts, which are tokenized one by one, of a source that isn't streamed. It fetches those in a store."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from sapwood import _files
from sapwood._config import given_rows
from sapwood._config.data import Columns, Data, Source
from sapwood._console import count
from sapwood._data.read import containers, workbooks
from sapwood._data.read.containers import Row
from sapwood._data.read.file_kinds import Kind, kind_by_content, kind_of
from sapwood._data.read.headers import IsHeader
from sapwood._data.read.hub_files import datasets_library
from sapwood._data.read.listing import Selection, select, select_on_hub
from sapwood._data.read.notices import Notices
from sapwood._data.read.shard import NO_PACKING, Packing, Place, Reading, Shard
from sapwood._data.read.splits import Purpose, evaluation_split
from sapwood._errors import Refused, ShardFailed, Unlisted, first_line
from sapwood._hashing import digest
from sapwood._remote import LocalCopy, is_url, warn_of_old_copy

_MAX_HASHED_BYTES = 2**26
_ROWS_BETWEEN_CHECKS = 16
_HUB_ROWS_IN_A_PART = 1_000_000
_MAX_UNUSED_HUB_BYTES = 2 * 10**9  # of other splits, which `datasets` downloads along with the one that is asked for


@dataclass(frozen=True)
class Part:
    """A file, or a span of a hub data set. One token store is made from each."""

    name: str
    identity: object  # changes when the rows may have
    size: int  # in the unit that `read` reports its advance in
    read: Callable[[IsHeader, Callable[[int], None]], Iterator[Row]]

    def images_folder(self, columns: Columns) -> Path:
        """Returns the folder that the paths in its rows start from."""
        if columns.image_root:
            return _files.path_of(columns.image_root).absolute()
        folder = Path(self.name).parent
        if os.path.isfile(self.name) and folder.name != given_rows.FOLDER:
            return folder.absolute()
        return Path.cwd()


def parts_of(
    source: Source,
    purpose: Purpose,
    data: Data | None = None,
    is_literal: bool = False,
    packing: Packing = NO_PACKING,
    is_repeat: bool = False,
) -> list[Part]:
    """Finds a source's parts. `data` has the cache, and the sheet for a source that names none.

    With `is_literal`, a CSV's row of totals is a row like any other, any word in a file's name may name its split, and
    a hub data set gives its training split for either purpose. Token shards are cut as `packing` says. With
    `is_repeat`, nothing is said of what is left out, since another call says it.
    """
    data = data or Data()
    cache = _files.cache_folder(data.cache)
    use = digest(purpose, source.name, source.split, is_literal)

    def file_parts(files: list[Path]) -> list[Part]:
        is_workbook = _is_workbook(Path(source.path))  # whose subsets are its sheets
        sheet = source.sheet or (source.name if is_workbook else None) or data.sheet
        return [_file_part(file, sheet, is_literal) for file in files]

    try:
        selection = select(source, purpose, is_literal)
    except Unlisted as failure:
        files = _copy_from_last_time(LocalCopy(source.path, cache), use, source, purpose, is_literal)
        if not files:
            raise
        warn_of_old_copy(failure)
        return file_parts(files)
    if not selection and not is_literal:
        selection = _small_split_of_large_set(source, purpose)
    if not selection:
        return _hub_parts(source, "train" if is_literal else purpose)

    if selection.token_shards or not (selection.matches.root or is_url(source.path)):
        parts = [_shard_part(shard, packing) for shard in selection.shards()]
    elif is_url(source.path):
        parts = file_parts(_fetched(selection, LocalCopy(source.path, cache), use))
    else:
        parts = file_parts([Path(file.name) for file in selection.files])
    if not is_repeat:
        selection.notices.show()
    return parts


def _fetched(selection: Selection, copy: LocalCopy, use: str) -> list[Path]:
    """Downloads the selected files, with any pictures that their rows may name, and returns those that are data."""
    pictures = []
    if any(kind_of(file.relative.name) in (Kind.ROWS, Kind.WORKBOOK) for file in selection.files):
        for file in selection.matches.files:
            if kind_of(file.relative.name) is Kind.PICTURE or not file.relative.suffix:
                pictures.append(file.path)
    files = copy.update(selection.matches.listing, [file.path for file in selection.files], use, also=pictures)
    return _without_unreadable(files, selection.matches.name, selection.notices)


def _without_unreadable(files: list[Path], name: str, notices: Notices) -> list[Path]:
    """Leaves out the binary files and keys that a store's listing couldn't tell from documents."""
    others = {file for file in files if kind_by_content(file) in (Kind.BINARY, Kind.KEY)}
    if len(others) == len(files):  # which are then reported as bad rows
        return files
    if others:
        notices.say(
            f"Left out of {name}: {count(len(others), 'file')} with keys or no text, such as {min(others).name}."
        )
    return [file for file in files if file not in others]


def _copy_from_last_time(copy: LocalCopy, use: str, source: Source, purpose: Purpose, is_literal: bool) -> list[Path]:
    """Returns the cache's files for a source whose store doesn't answer, or none if some may be missing."""
    if files := copy.files_for(use):
        return _without_unreadable(files, source.path, Notices())
    if not copy.is_whole:
        return []
    selection = select(source.model_copy(update={"path": str(copy.path)}), purpose, is_literal)
    return [Path(file.name) for file in selection.files] if selection else []


def _small_split_of_large_set(source: Source, purpose: Purpose) -> Selection | None:
    """Returns a hub data set's files, if `datasets` would download far more than those to read them."""
    if source.limit or (purpose == "train" and not source.split):
        return None
    with suppress(Unlisted):
        selection = select_on_hub(source, purpose)
        unused_bytes = sum(file.size for file in selection.matches.files) - sum(file.size for file in selection.files)
        if unused_bytes > _MAX_UNUSED_HUB_BYTES:
            return selection
    return None


def _shard_part(shard: Shard, packing: Packing) -> Part:
    """Returns the part that reads a whole shard where it is."""
    size = shard.file.size

    def read(is_header: IsHeader, advance: Callable[[int], None]) -> Iterator[Row]:
        size_read = 0
        try:
            for chunk in shard.chunks(range(size), Place(), Reading(is_header, packing)):
                yield from chunk.rows
                size_read += chunk.size
                advance(min(round(size_read / shard.expansion), size))
        except ShardFailed as failure:
            raise Refused(str(failure)) from None

    versions = [(file.path if file.is_local else file.name, file.size, file.tag, file.modified) for file in shard.files]
    return Part(shard.file.name, (versions, packing), size, read)


def _file_part(file: Path, sheet: str | None, is_literal: bool) -> Part:
    """Returns the part that reads one file. `sheet` matters only to a workbook."""
    version = _version_of(file)
    identity = _file_identity(file)
    may_have_totals = _is_workbook(file)
    read = partial(containers.read, file)
    if _is_workbook(file):
        identity = identity, sheet
        read = partial(workbooks.read, file, sheet)
    elif containers.suffix_of(file) in (".csv", ".tsv") and not is_literal:
        identity = identity, "without totals"
        may_have_totals = True

    def checked_rows(is_header: IsHeader, advance: Callable[[int], None]) -> Iterator[Row]:
        rows = _while_unchanged(read(is_header, advance), file, version)
        return containers.with_totals_refused(rows) if may_have_totals else rows

    return Part(str(file), identity, file.stat().st_size, checked_rows)


def _version_of(file: Path) -> tuple[int, ...]:
    """Returns a file's inode, size and time of modification, which show whether it has been changed."""
    try:
        status = file.stat()
    except OSError as error:
        raise Refused(f"Can't read {file}: {error.strerror}.") from None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _while_unchanged(rows: Iterator[Row], file: Path, version: tuple[int, ...]) -> Iterator[Row]:
    """Yields rows only once it is known that they were read from the file as it was when it was identified."""
    while True:
        batch = list(islice(rows, _ROWS_BETWEEN_CHECKS))
        if _version_of(file) != version:
            raise Refused(f"{file} was changed while it was being used. Run the same command again.")
        if not batch:
            return
        yield from batch


def _is_workbook(file: Path) -> bool:
    return kind_of(file.name) is Kind.WORKBOOK


def _file_identity(file: Path) -> object:
    """Returns a value that changes when a file's rows may have.

    A small file is known by its content. Reading a large one at every start would cost too much, so that is known by
    its path, size and time of modification.
    """
    status = file.stat()
    if status.st_size > _MAX_HASHED_BYTES:
        return str(file.resolve()), status.st_size, status.st_mtime_ns
    try:
        return file.suffixes, hashlib.sha256(file.read_bytes()).hexdigest()
    except OSError as error:
        raise Refused(f"Can't read {file}: {error.strerror}.") from None


def _hub_parts(source: Source, purpose: Purpose) -> list[Part]:
    """Loads a split of a hub data set, and returns a part for each span of its rows."""
    datasets = datasets_library(source)
    if "[" in (source.split or "") and source.limit:
        raise Refused("A source takes a slice in its split, or a limit, but not both.")

    def load_split(split: str | None, streaming: bool) -> Any:
        try:
            return datasets.load_dataset(
                source.path, source.name, split=split, revision=source.revision, streaming=streaming
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise Refused(f"{source.path} isn't on disk, and the hub didn't give it: {first_line(error)}") from None

    split = source.split or "train"
    if purpose == "eval" and not source.split:
        split_names = list(map(str, load_split(None, streaming=True)))
        notices = Notices()
        split = evaluation_split(source.path, split_names, notices)
        notices.show()

    def make_part(identity: object, rows: range, fetch: Callable[[], Any]) -> Part:
        def read(_: IsHeader, advance: Callable[[int], None]) -> Iterator[Row]:
            for number, row in containers.columnar(fetch(), rows.start + 1):
                advance(number - rows.start)
                yield number, row

        return Part(source.path, (identity, rows.start), len(rows), read)

    if source.limit:  # streamed, so that the head of a huge data set downloads alone
        identity = source.path, source.name, split, source.revision
        return [make_part(identity, range(source.limit), partial(load_split, split, streaming=True))]
    table = load_split(split, streaming=False)
    parts = []
    for start in range(0, len(table), _HUB_ROWS_IN_A_PART):
        rows = range(start, min(start + _HUB_ROWS_IN_A_PART, len(table)))
        parts.append(make_part(table._fingerprint, rows, partial(table.select, rows)))  # noqa: SLF001
    return parts
