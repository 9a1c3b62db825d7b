"""Sources: a file, folder, glob or hub data set, as the parts that are tokenized one by one."""

import glob
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from sapwood._config.schema import Source
from sapwood._data import containers
from sapwood._data.containers import IsHeader, Row
from sapwood._errors import Refused, did_you_mean, first_line

_LARGEST_HASHED = 2**26
_HUB_ROWS_IN_A_PART = 1_000_000


@dataclass(frozen=True)
class Part:
    """A file, or a span of a hub data set: what one token store is made from."""

    name: str
    identity: object  # changes when the rows may have
    size: int  # in the unit that `read` reports its advance in
    read: Callable[[IsHeader, Callable[[int], None]], Iterator[Row]]


def parts_of(source: Source) -> list[Part]:
    files = _files(os.path.expanduser(source.path))
    if not files:
        return _hub_parts(source)
    if source.name or source.split or source.revision:
        raise Refused(f"name, split and revision are for hub data sets, and {source.path} is on disk.")
    return [Part(str(file), _identity(file), file.stat().st_size, partial(containers.read, file)) for file in files]


def _files(name: str) -> list[Path]:
    """Nothing, if the name could be a hub data set's."""
    path, known = Path(name), ", ".join(containers.SUFFIXES)
    if path.is_file():
        if containers.suffix_of(path) not in containers.SUFFIXES:
            raise Refused(f"{path} isn't in a format that can be read. Save it as one of {known}.")
        return [path]
    pattern = os.path.join(glob.escape(name), "**") if path.is_dir() else name
    found = sorted(Path(match) for match in glob.glob(pattern, recursive=True) if os.path.isfile(match))
    if files := [file for file in found if containers.suffix_of(file) in containers.SUFFIXES and not _is_note(file)]:
        return files
    if path.is_dir() or found:
        raise Refused(f"{name} has no data files. These are read: {known}.")
    if re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", name) and containers.suffix_of(path) not in containers.SUFFIXES:
        return []
    beside = os.listdir(path.parent) if path.parent.is_dir() else []
    raise Refused(f"No file matches {name}{did_you_mean(path.name, beside)}.")


def _is_note(file: Path) -> bool:
    return file.stem.upper() in ("README", "LICENSE", "LICENCE", "DATASET_INFO", "DATASET_INFOS")


def _identity(file: Path) -> object:
    """A small file is known by its content. Reading a large one at every start would cost too much."""
    status = file.stat()
    if status.st_size > _LARGEST_HASHED:
        return str(file.resolve()), status.st_size, status.st_mtime_ns
    try:
        return file.suffixes, hashlib.sha256(file.read_bytes()).hexdigest()
    except OSError as error:
        raise Refused(f"Can't read {file}: {error.strerror}.") from None


def _hub_parts(source: Source) -> list[Part]:
    try:
        import datasets
    except ImportError:
        raise Refused(
            f"{source.path} isn't on disk. For a hub data set, install the extra: sapwood[datasets]."
        ) from None

    def load(streaming: bool) -> Any:
        try:
            return datasets.load_dataset(
                source.path, source.name, split=source.split or "train", revision=source.revision, streaming=streaming
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise Refused(f"{source.path} isn't on disk, and the hub didn't give it: {first_line(error)}") from None

    def part(identity: object, rows: range, fetch: Callable[[], Any]) -> Part:
        def read(_: IsHeader, advance: Callable[[int], None]) -> Iterator[Row]:
            for number, row in containers.columnar(fetch(), rows.start + 1):
                advance(number - rows.start)
                yield number, row

        return Part(source.path, (identity, rows.start), len(rows), read)

    if source.limit:  # streamed, so that the head of a huge data set downloads alone
        identity = source.path, source.name, source.split, source.revision
        return [part(identity, range(source.limit), partial(load, streaming=True))]
    table = load(streaming=False)
    starts = range(0, len(table), _HUB_ROWS_IN_A_PART)
    spans = [range(start, min(start + _HUB_ROWS_IN_A_PART, len(table))) for start in starts]
    return [part(table._fingerprint, rows, partial(table.select, rows)) for rows in spans]  # noqa: SLF001
